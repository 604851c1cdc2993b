//! A switch's shared buffer, and the thresholds at which PFC pauses and resumes.
//!
//! A lossless packet is charged to the port and priority by which it came in: first to a small
//! reserve, then to the shared pool, and past the threshold to headroom. The threshold is a share
//! of what is free in the pool, so it falls as the switch fills.

/// Bytes that each ingress queue has to itself.
pub(super) const RESERVE: u64 = 4096;

/// What one priority of one ingress port holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Account {
    /// Reserve and shared bytes together.
    held: u32,
    headroom: u32,
    pub pausing: bool,
}

impl Account {
    /// Takes a packet for which there was no room.
    pub fn overdraw(&mut self, size: u32) {
        self.headroom += size;
    }

    #[inline]
    fn shared(&self) -> u64 {
        u64::from(self.held).saturating_sub(RESERVE)
    }
}

/// What one ingress port may take.
#[derive(Clone, Copy, Default)]
pub(super) struct Allowance {
    pub headroom: u32,
    /// The threshold is the free pool shifted right by this.
    pub shift: u8,
}

#[derive(Clone, Copy)]
pub(super) struct Pool {
    size: u64,
    used: u64,
    /// The highest that a threshold goes.
    pub ceiling: u64,
    /// How far below the threshold a paused queue must drain, so that pauses do not chatter.
    pub resume_offset: u64,
}

pub(super) enum Admission {
    Accept,
    AcceptAndPause,
    Drop,
}

impl Pool {
    pub fn new(size: u64) -> Self {
        Self { size, used: 0, ceiling: u64::MAX, resume_offset: 3072 }
    }

    #[inline]
    fn free(&self) -> u64 {
        self.size.saturating_sub(self.used)
    }

    #[inline]
    fn threshold(&self, allowance: Allowance) -> u64 {
        (self.free() >> allowance.shift).min(self.ceiling)
    }

    #[inline]
    pub fn admit(&mut self, account: &mut Account, allowance: Allowance, size: u32) -> Admission {
        let before = account.shared();
        let after = u64::from(account.held + size).saturating_sub(RESERVE);
        if after <= self.threshold(allowance) {
            account.held += size;
            self.used += after - before;
        } else if account.headroom + size <= allowance.headroom {
            account.headroom += size;
        } else {
            return Admission::Drop;
        }
        let full = account.shared() >= self.threshold(allowance).max(1);
        if (full || account.headroom > 0) && !account.pausing {
            account.pausing = true;
            return Admission::AcceptAndPause;
        }
        Admission::Accept
    }

    /// Returns whether the sender may now resume.
    #[inline]
    pub fn release(&mut self, account: &mut Account, allowance: Allowance, size: u32) -> bool {
        let from_headroom = account.headroom.min(size);
        let before = account.shared();
        account.headroom -= from_headroom;
        account.held -= size - from_headroom;
        let shared = account.shared();
        self.used -= before - shared;
        let resume = account.pausing
            && account.headroom == 0
            && (shared == 0 || shared + self.resume_offset <= self.threshold(allowance));
        account.pausing &= !resume;
        resume
    }

    /// A lossy queue may grow to the size of what is still free, and always holds one packet.
    #[inline]
    pub fn admit_lossy(&mut self, queued: u64, size: u32) -> Admission {
        if queued > 0 && queued + u64::from(size) > self.free() {
            return Admission::Drop;
        }
        self.used += u64::from(size);
        Admission::Accept
    }

    #[inline]
    pub fn release_lossy(&mut self, size: u32) {
        self.used -= u64::from(size);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fills `queues` ingress queues in turn, and returns the shared bytes at which one pauses.
    fn pause_level(queues: usize) -> u64 {
        let mut pool = Pool::new(9_000_000);
        let mut accounts = vec![Account::default(); queues];
        let allowance = Allowance { headroom: 37_500, shift: 3 };
        for turn in 0.. {
            let account = &mut accounts[turn % queues];
            if let Admission::AcceptAndPause = pool.admit(account, allowance, 100) {
                return account.shared();
            }
        }
        unreachable!()
    }

    #[test]
    fn the_threshold_falls_as_more_queues_fill() {
        assert!(pause_level(1).abs_diff(1_000_000) <= 100);
        assert!(pause_level(8).abs_diff(562_500) <= 100);
    }
}

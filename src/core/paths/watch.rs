//! Whether the fabric slows a flow, judged from its reports over a few round trips at a time.

use crate::pacer::Progress;
use crate::units::{Bytes, Rate, Span, Time};

/// In base RTTs: how long a flow is judged over, and the least silence that is a pause of its job.
const EPOCH: u64 = 8;
/// In base RTTs: the least time for which a move waits for a pause.
const PATIENCE: u64 = 256;
const MOST_PATIENCE: Span = Span::secs(2);
/// A NIC that sends more than this share of its rate has little to gain.
const FULL_ENOUGH: f64 = 0.8;
/// With more busy flows than this, the hash spreads a host's traffic well enough by itself.
const MOST_FLOWS: u32 = 8;
/// So many moves or vain surveys cost a flow nothing. Each further one makes its rest four times as long.
const FREE_TRIES: u32 = 3;
const MOST_STEPS: u32 = 8;
/// So many epochs at full speed forgive one try.
const FORGIVENESS: u32 = 16;

/// What all of a device's watched flows do together.
#[derive(Default)]
pub(super) struct Load {
    acked: Bytes,
    busy: u32,
}

impl Load {
    pub fn acked(&self) -> Bytes {
        self.acked
    }
}

#[derive(Default)]
struct Epoch {
    began_at: Time,
    /// The device's count at that time.
    acked_before: Bytes,
    idle: Span,
    rtts: Span,
    samples: u64,
}

#[derive(Default)]
pub(super) struct Watch {
    /// Zero until it is known.
    base_rtt: Span,
    acked: Bytes,
    is_busy: bool,
    reported_at: Time,
    /// When its job's latest pause ended, and the longest of its recent spells of sending.
    resumed_at: Time,
    last_burst: Span,
    /// The longest of its recent pauses. A much shorter silence is only a wait for other ranks.
    usual_pause: Span,
    /// For how long since that pause it has been judged, and found slowed.
    judged: Span,
    slowed: Span,
    epoch: Epoch,
    /// How much of its link the device used in the latest epoch that was judged.
    share: f64,
    rests_until: Time,
    tries: u32,
    good_epochs: u32,
}

impl Watch {
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn base_rtt(&self) -> Span {
        self.base_rtt
    }

    pub fn resumed_at(&self) -> Time {
        self.resumed_at
    }

    pub fn share(&self) -> f64 {
        self.share
    }

    /// True at the end of an epoch in which the fabric slowed the flow, unless that is resting.
    pub fn take(
        &mut self,
        progress: &Progress,
        base_rtt: impl FnOnce() -> Option<Span>,
        load: &mut Load,
        link_rate: Rate,
        now: Time,
    ) -> bool {
        load.acked += progress.acked - self.acked;
        self.acked = self.acked.max(progress.acked);
        let has_paused = now >= self.pause_is_sure_at();
        if has_paused {
            let burst = self.reported_at - std::mem::replace(&mut self.resumed_at, now);
            self.last_burst = burst.max(self.last_burst - self.last_burst / 8);
            let pause = if self.base_rtt.is_zero() { Span::ZERO } else { now - self.reported_at };
            self.usual_pause =
                pause.min(MOST_PATIENCE).max(self.usual_pause - self.usual_pause / 8);
            (self.judged, self.slowed) = Default::default();
        } else if !self.is_busy {
            self.epoch.idle += now - self.reported_at;
        }
        self.end(load);
        self.is_busy = progress.sent > progress.acked || !progress.backlog.is_zero();
        load.busy += u32::from(self.is_busy);
        self.reported_at = now;
        if let Some(sample) = progress.sample {
            self.epoch.rtts += sample.rtt;
            self.epoch.samples += 1;
        }
        if !has_paused && now < self.epoch.began_at + self.base_rtt * EPOCH {
            return false;
        }
        let is_slowed = !has_paused && self.judge(load, link_rate, now);
        if !has_paused {
            self.tally(now - self.epoch.began_at, is_slowed);
        }
        self.base_rtt = base_rtt().unwrap_or_default();
        self.epoch = Epoch { began_at: now, acked_before: load.acked, ..Epoch::default() };
        is_slowed && self.is_busy && now >= self.rests_until
    }

    /// It had work, met a queue, and its NIC had time to spare. A cap or a slow program leaves no queue.
    fn judge(&mut self, load: &Load, link_rate: Rate, now: Time) -> bool {
        let Epoch { began_at, acked_before, idle, rtts, samples } = self.epoch;
        let (length, base_rtt) = (now - began_at, self.base_rtt);
        if base_rtt.is_zero() || idle * 4 > length || load.busy > MOST_FLOWS {
            return false;
        }
        self.share = (load.acked - acked_before) / link_rate / length;
        if self.share < FULL_ENOUGH {
            return samples > 0 && rtts / samples > base_rtt + base_rtt / 8;
        }
        self.good_epochs = (self.good_epochs + 1) % FORGIVENESS;
        self.tries = self.tries.saturating_sub((self.good_epochs == 0).into());
        false
    }

    fn tally(&mut self, epoch: Span, is_slowed: bool) {
        self.judged += epoch;
        self.slowed += epoch * u64::from(is_slowed);
        // A flow that never pauses is judged by its recent past.
        if self.judged > self.patience() {
            (self.judged, self.slowed) = (self.judged / 2, self.slowed / 2);
        }
    }

    /// A brief overlap with another job is better borne.
    pub fn is_worth_a_move(&self) -> bool {
        self.slowed * 4 > self.judged
    }

    /// The flow no longer counts as busy.
    pub fn end(&mut self, load: &mut Load) {
        load.busy -= u32::from(std::mem::take(&mut self.is_busy));
    }

    /// When its silence will have been long enough to be its job's pause.
    pub fn pause_is_sure_at(&self) -> Time {
        let silence = (self.base_rtt * EPOCH).max(self.usual_pause / 4);
        if self.is_busy { Time::NEVER } else { self.reported_at + silence }
    }

    /// How long a pause is worth waiting for.
    pub fn patience(&self) -> Span {
        (self.last_burst * 2).min(MOST_PATIENCE).max(self.base_rtt * PATIENCE)
    }

    /// How long its job takes for an iteration, or a guess until that is known.
    pub fn period(&self) -> Span {
        let period = (self.last_burst + self.usual_pause).min(MOST_PATIENCE);
        if self.usual_pause.is_zero() { self.patience() / 2 } else { period }
    }

    pub fn back_off(&mut self, now: Time) {
        self.tries = (self.tries + 1).min(FREE_TRIES + MOST_STEPS);
        let steps = self.tries.saturating_sub(FREE_TRIES);
        let rest = EPOCH << (2 * steps);
        self.rests_until = now + self.base_rtt * rest;
    }

    /// A move may never come about, so the flow is left alone only for so long.
    pub fn begin_move(&mut self, now: Time) {
        self.rests_until = now + MOST_PATIENCE;
    }

    /// What the move itself cost must not count against the new path.
    pub fn on_moved(&mut self, load: &Load, now: Time) {
        self.back_off(now);
        self.epoch = Epoch { began_at: now, acked_before: load.acked, ..Epoch::default() };
    }
}

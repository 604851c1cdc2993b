//! How busy the device's own link is.
//!
//! QPs that fill one NIC wait for each other in it, and their completions show that wait as RTT.
//! It is no congestion: the NIC shares itself fairly, and what waits in it is in nobody's way.

use super::Settings;
use crate::units::{Bytes, Rate, Span, Time};

/// The rate is measured over so many chunks.
const CHUNKS: u64 = 128;
/// The payload of a full link, less a margin for error.
const FULL: f64 = 0.93;
/// A flow with this much of an even share is one of those that wait in the NIC.
const EVEN_ENOUGH: f64 = 0.8;

#[derive(Debug, Default)]
pub(super) struct Load {
    /// How many flows have work.
    busy: usize,
    acked: Bytes,
    /// The most that one report of this count acknowledged.
    largest: Bytes,
    since: Time,
    counted_at: Time,
    /// The link counts as full until then.
    full_until: Option<Time>,
    /// How far the counts have fallen behind a full link's, since it was found full.
    shortfall: Span,
    /// The longest recent time with work but no report.
    silence: Span,
}

impl Load {
    #[inline]
    pub fn busy(&self) -> usize {
        self.busy
    }

    /// Time with no work does not count, so a job's next phase starts with its last one's verdict.
    #[inline]
    pub fn change_flow(&mut self, was_busy: bool, is_busy: bool, now: Time) {
        let gap = now - std::mem::replace(&mut self.counted_at, now);
        if self.busy > 0 {
            self.silence = self.silence.max(gap);
        } else if is_busy {
            self.since += gap;
            self.full_until = self.full_until.map(|until| until + gap);
        }
        self.busy = self.busy + usize::from(is_busy) - usize::from(was_busy);
    }

    pub fn remove_flow(&mut self, was_busy: bool) {
        self.busy -= usize::from(was_busy);
    }

    #[inline]
    pub fn count(&mut self, acked: Bytes, settings: &Settings, now: Time) {
        self.acked += acked;
        self.largest = self.largest.max(acked);
        if self.acked >= settings.chunk * CHUNKS {
            let at_most = std::mem::take(&mut self.acked) / (settings.link_rate * FULL);
            let elapsed = now - std::mem::replace(&mut self.since, now);
            let shortfall = self.shortfall + elapsed - at_most;
            let excused = self.full_until.map_or(Span::ZERO, |_| self.unreported(settings));
            (self.full_until, self.shortfall) = match shortfall <= excused {
                true => (Some(now + at_most * 2), shortfall),
                false => (None, Span::ZERO),
            };
            // A silence excuses no more than it has cost.
            (self.largest, self.silence) = (acked, self.silence.min(self.shortfall));
        }
    }

    /// For how long a full link may have sent what is not reported yet. Flows that take turns
    /// complete together, and a program that comes back from a stall polls them one by one.
    #[inline]
    fn unreported(&self, settings: &Settings) -> Span {
        self.largest * self.busy as u64 / settings.link_rate + self.silence
    }

    /// The rate from which a flow is held back only by the device's other flows, if any is.
    #[inline]
    pub fn link_bound(&self, settings: &Settings, now: Time) -> Option<Rate> {
        let until = self.full_until.filter(|_| self.busy > 1)?;
        (now <= until || now - until <= self.unreported(settings))
            .then(|| settings.link_rate * (EVEN_ENOUGH / self.busy as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINK: Rate = Rate::gbps(400.0);

    /// The verdict after each report of `flows` that complete together, a `chunk` each. Each of
    /// `batches` gives the share of the link that they had, and how late the poll came.
    fn verdicts(
        flows: u64,
        chunk: Bytes,
        batches: impl IntoIterator<Item = (f64, Span)>,
    ) -> Vec<bool> {
        let (settings, mut load, mut now) = (Settings::new(LINK), Load::default(), Time::ZERO);
        (0..flows).for_each(|_| load.change_flow(false, true, now));
        let mut verdicts = Vec::new();
        for (share, lateness) in batches {
            now += chunk * flows / (LINK * share);
            for _ in 0..flows {
                load.change_flow(true, true, now + lateness);
                load.count(chunk, &settings, now + lateness);
                verdicts.push(load.link_bound(&settings, now + lateness).is_some());
            }
        }
        verdicts
    }

    #[test]
    fn a_full_link_stays_so_however_its_completions_are_batched() {
        for (flows, kib) in [(3, 256), (7, 256), (8, 96), (12, 128), (40, 256), (100, 32)] {
            let batches = (0..400).map(|batch| (0.98, Span::micros(batch % 4 * 3)));
            let verdicts = verdicts(flows, Bytes::kib(kib), batches);
            let first = verdicts.iter().position(|&is_full| is_full).unwrap();
            assert!(first < verdicts.len() / 10, "{flows} flows");
            assert!(verdicts[first..].iter().all(|&is_full| is_full), "{flows} flows");
        }
    }

    #[test]
    fn a_stall_of_the_host_leaves_it_full() {
        for stalled_at in 100..110 {
            // The first batch after it is polled late, and the next ones with it.
            let period = Bytes::kib(7 * 256) / (LINK * 0.98);
            let lateness = |batch: u64| match batch.checked_sub(stalled_at) {
                Some(since) => Span::micros(150) - period * since,
                None => Span::ZERO,
            };
            let verdicts = verdicts(7, Bytes::kib(256), (0..200).map(|it| (0.98, lateness(it))));
            assert!(!verdicts[50 * 7..].contains(&false), "{stalled_at}");
        }
    }

    #[test]
    fn a_link_that_slows_down_is_soon_no_longer_full() {
        // The link may fall two batches behind: one not yet reported, and the silence before it.
        for (share, most_batches) in [(0.5, 6), (0.8, 16), (0.9, 64)] {
            let shares = [(0.98, Span::ZERO); 100].into_iter().chain([(share, Span::ZERO); 100]);
            let verdicts = verdicts(8, Bytes::kib(256), shares);
            assert!(verdicts[100 * 8 - 1]);
            assert!(!verdicts[(100 + most_batches) * 8..].contains(&true), "{share}");
        }
    }
}

//! Totals by job name, under a bounded number of labels.

use std::time::Duration;

use rocecc_client::clock::monotonic;
use rocecc_core::control::Waits;
use rocecc_core::pacer::Progress;
use rocecc_core::units::{Bytes, Span};

/// The label of the jobs that found no other free.
const OVERFLOW: &str = "other";
/// A job's series outlive it by this much, so that a scrape sees its last counts.
const LINGER: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub label: String,
    pub sent: Bytes,
    pub acked: Bytes,
    pub throttled: Span,
    /// The controller keeps these two for each flow, so here they cover only flows that have ended.
    pub queued_seconds: f64,
    pub rtt_samples: u64,
    processes: usize,
    left_at: Duration,
}

impl Workload {
    pub fn add_waits(&mut self, waits: Waits) {
        self.queued_seconds += waits.queued;
        self.rtt_samples += waits.samples;
    }
}

/// A workload keeps its place for as long as it has a process.
#[derive(Default)]
pub struct Workloads(Vec<Workload>);

impl Workloads {
    pub fn enter(&mut self, job: &str, max_labels: usize) -> usize {
        let place = self.find(job).or_else(|| self.make_room(job, max_labels));
        let place = place.or_else(|| self.find(OVERFLOW)).unwrap_or_else(|| self.push(OVERFLOW));
        self.0[place].processes += 1;
        place
    }

    fn find(&self, label: &str) -> Option<usize> {
        self.0.iter().position(|workload| workload.label == label)
    }

    fn push(&mut self, label: &str) -> usize {
        self.0.push(Workload { label: label.into(), ..Workload::default() });
        self.0.len() - 1
    }

    /// A new place, or else that of the job that ended longest ago.
    fn make_room(&mut self, job: &str, max_labels: usize) -> Option<usize> {
        let named = || self.0.iter().enumerate().filter(|(_, workload)| workload.label != OVERFLOW);
        if named().count() < max_labels {
            return Some(self.push(job));
        }
        let ended = named().filter(|(_, workload)| workload.processes == 0);
        let (place, _) = ended.min_by_key(|(_, workload)| workload.left_at)?;
        self.0[place] = Workload { label: job.into(), ..Workload::default() };
        Some(place)
    }

    pub fn leave(&mut self, place: usize) {
        self.0[place].processes -= 1;
        self.0[place].left_at = monotonic();
    }

    #[inline]
    pub fn count(&mut self, place: usize, growth: &Progress) {
        let workload = &mut self.0[place];
        workload.sent += growth.sent;
        workload.acked += growth.acked;
        workload.throttled += growth.throttled;
    }

    pub fn retire_flow(&mut self, place: usize, waits: Waits) {
        self.0[place].add_waits(waits);
    }

    /// Those that are running or have just ended, each with its place.
    pub fn recent(&self) -> impl Iterator<Item = (usize, &Workload)> {
        let now = monotonic();
        let is_recent =
            move |workload: &Workload| workload.processes > 0 || now < workload.left_at + LINGER;
        self.0.iter().enumerate().filter(move |(_, workload)| is_recent(workload))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_bounded_and_an_ended_job_gives_way() {
        let mut workloads = Workloads::default();
        let places = ["a", "b", "a", "c", "d"].map(|job| workloads.enter(job, 2));
        assert_eq!(places, [0, 1, 0, 2, 2]);
        workloads.leave(1);
        assert_eq!(workloads.enter("e", 2), 1);
        let labels: Vec<_> = workloads.recent().map(|(_, workload)| &workload.label).collect();
        assert_eq!(labels, ["a", "e", OVERFLOW]);
    }
}

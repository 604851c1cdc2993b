//! Which ranks play each job.

use rocecc_model::scenario::Job;

/// For each job, the rank of each of its members.
pub struct Placement(Vec<Vec<usize>>);

impl Placement {
    /// Rank N is host N, in all of that host's jobs.
    pub fn by_host(jobs: &[Job]) -> Self {
        Self(jobs.iter().map(|job| job.hosts.clone()).collect())
    }

    /// Each member has a rank to itself, job after job, as when jobs are separate programs.
    pub fn by_member(jobs: &[Job]) -> Self {
        let mut ranks = 0..;
        Self(jobs.iter().map(|job| ranks.by_ref().take(job.hosts.len()).collect()).collect())
    }

    pub fn ranks_of(&self, job: usize) -> &[usize] {
        &self.0[job]
    }

    pub fn ranks_needed(&self) -> usize {
        self.0.iter().flatten().max().map_or(0, |last| last + 1)
    }
}

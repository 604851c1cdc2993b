//! Jobs that follow each other.

use std::collections::VecDeque;

use crate::scenario::Job;

/// Says when a job with `after` may begin another iteration: once every chained of the job that it
/// follows has ended that iteration. Where jobs follow each other in a circle, the first of them in
/// the file goes first, so together they make up one repeating iteration.
pub struct Chain {
    jobs: Vec<Chained>,
    first: Vec<usize>,
}

struct Chained {
    followers: Vec<usize>,
    /// How many iterations each chained has ended.
    ended: Vec<usize>,
    /// How many iterations all members have ended.
    complete: usize,
    /// How many members have ended each of the iterations after those.
    underway: VecDeque<usize>,
}

impl Chain {
    pub fn new(jobs: &[Job]) -> Self {
        let chained = |job: &Job| Chained {
            followers: Vec::new(),
            ended: vec![0; job.hosts.len()],
            complete: 0,
            underway: VecDeque::new(),
        };
        let mut all: Vec<_> = jobs.iter().map(chained).collect();
        for (follower, job) in jobs.iter().enumerate() {
            if let Some(leader) = job.after {
                all[leader].followers.push(follower);
            }
        }
        let first = (0..jobs.len()).filter(|&job| opens_circle(jobs, job)).collect();
        Self { jobs: all, first }
    }

    /// The jobs whose members get one [`Released`](super::Event::Released) right after the start.
    pub fn released_at_start(&self) -> &[usize] {
        &self.first
    }

    pub fn is_followed(&self, job: usize) -> bool {
        !self.jobs[job].followers.is_empty()
    }

    /// Returns the jobs whose members now get one [`Released`](super::Event::Released).
    pub fn iteration_ended(&mut self, job: usize, rank: usize) -> &[usize] {
        let chained = &mut self.jobs[job];
        let ahead = chained.ended[rank] - chained.complete;
        chained.ended[rank] += 1;
        if ahead == chained.underway.len() {
            chained.underway.push_back(0);
        }
        chained.underway[ahead] += 1;
        if chained.underway[0] < chained.ended.len() {
            return &[];
        }
        chained.underway.pop_front();
        chained.complete += 1;
        &chained.followers
    }
}

fn opens_circle(jobs: &[Job], job: usize) -> bool {
    let leaders = std::iter::successors(jobs[job].after, |&leader| jobs[leader].after);
    leaders.take(jobs.len()).find(|&leader| leader <= job) == Some(job)
}

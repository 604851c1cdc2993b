//! Iteration times, from rolling the jobs forward as fluids.
//!
//! The circle says whether jobs can fit. This says what happens when they do not quite, and before
//! the daemons have learnt their periods.

use super::contention::{Bottleneck, User};
use super::traffic::Traffic;
use rocecc_core::control::interleave::{PATIENCE, ROOM_TOLERANCE, SLOWED, Turns};
use rocecc_core::units::Span;

/// Longer runs are cut short in proportion: their means have long settled.
const MAX_ITERATIONS: usize = 1_000;
/// A daemon gates a job's phases only after it has watched this many.
const LEARNING: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// Every connection gets an equal part of a congested link.
    Fair,
    /// A periodic job whose links are taken waits for them, if that costs less than sharing.
    InTurns,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Computing {
        until: Span,
    },
    Waiting {
        since: Span,
    },
    /// `left` is what the rest of the phase would take alone.
    Sending {
        left: Span,
    },
    Done {
        at: Span,
    },
}

/// What a job's daemon would remember of its waits.
#[derive(Clone, Copy, Default)]
struct Waits {
    /// The job waited for its latest phase.
    waited: bool,
    /// So did a job that it now waits for.
    rivals_waited: bool,
    turns: Turns,
}

impl Waits {
    fn begin(&mut self, wait: Span, length: Span) {
        self.waited = Turns::is_a_wait(wait, length);
        let rivals_waited = std::mem::take(&mut self.rivals_waited);
        self.turns.count_phase(Turns::is_held(wait, length, rivals_waited));
    }
}

struct Roll<'a> {
    jobs: &'a [&'a Traffic],
    links: &'a [Bottleneck],
    sharing: Sharing,
    /// How much the whole run is shortened.
    cut: f64,
    states: Vec<State>,
    phases: Vec<usize>,
    waits: Vec<Waits>,
    now: Span,
}

/// Each job's mean iteration time.
pub fn mean_iterations(jobs: &[&Traffic], links: &[Bottleneck], sharing: Sharing) -> Vec<Span> {
    let most = jobs.iter().map(|job| job.iterations).max().unwrap_or(1);
    let cut = (MAX_ITERATIONS as f64 / most as f64).min(1.0);
    let first = |job: &&Traffic| State::Computing { until: job.start.scale(cut) + job.compute };
    let mut roll = Roll {
        jobs,
        links,
        sharing,
        cut,
        states: jobs.iter().map(first).collect(),
        phases: vec![0; jobs.len()],
        waits: vec![Waits::default(); jobs.len()],
        now: Span::ZERO,
    };
    while roll.advance() {
        roll.admit();
    }
    let mean = |job: usize| match roll.states[job] {
        State::Done { at } => (at - jobs[job].start.scale(cut)) / roll.phases[job] as u64,
        _ => unreachable!("a job waits only while another sends"),
    };
    (0..jobs.len()).map(mean).collect()
}

impl Roll<'_> {
    /// Moves on to the next end of a compute or a phase, if there is one.
    fn advance(&mut self) -> bool {
        let speeds = self.speeds();
        let due = |job: usize| match self.states[job] {
            State::Computing { until } => Some(until - self.now),
            State::Sending { left } => Some(left.scale(1.0 / speeds[job])),
            State::Waiting { .. } | State::Done { .. } => None,
        };
        let dues: Vec<_> = (0..self.jobs.len()).map(due).collect();
        let Some(&step) = dues.iter().flatten().min() else {
            return false;
        };
        self.now += step;
        for job in 0..self.jobs.len() {
            let is_due = dues[job] == Some(step);
            self.states[job] = match self.states[job] {
                State::Computing { .. } if is_due => State::Waiting { since: self.now },
                State::Sending { .. } if is_due => self.end_phase(job),
                State::Sending { left } => State::Sending { left: left - step.scale(speeds[job]) },
                unchanged => unchanged,
            };
        }
        true
    }

    fn end_phase(&mut self, job: usize) -> State {
        let (traffic, at) = (self.jobs[job], self.now + self.jobs[job].tail);
        self.phases[job] += 1;
        if self.phases[job] as f64 >= traffic.iterations as f64 * self.cut {
            return State::Done { at };
        }
        State::Computing { until: at + traffic.compute }
    }

    /// Lets waiting jobs begin, the one that has waited longest first.
    fn admit(&mut self) {
        let since = |(job, state): (usize, &State)| match *state {
            State::Waiting { since } => Some((since, self.jobs[job].length, job)),
            _ => None,
        };
        let mut waiting: Vec<_> = self.states.iter().enumerate().filter_map(since).collect();
        waiting.sort_unstable();
        for (since, length, job) in waiting {
            let rivals = self.rivals_to_wait_for(job);
            if rivals.is_empty() {
                self.waits[job].begin(self.now - since, length);
                self.states[job] = State::Sending { left: length };
            } else if rivals.iter().any(|&rival| self.waits[rival].waited) {
                self.waits[job].rivals_waited = true;
            }
        }
    }

    fn takes_turns(&self, job: usize) -> bool {
        self.sharing == Sharing::InTurns
            && self.jobs[job].aperiodic.is_none()
            && self.phases[job] as f64 >= LEARNING as f64 * self.cut
            && self.waits[job].turns.may_wait()
            && self.jobs[job].length < self.jobs[job].compute.scale(ROOM_TOLERANCE)
    }

    fn rivals_to_wait_for(&self, job: usize) -> Vec<usize> {
        // Sharing with a job costs as much as the shorter phase, so a long one is not waited for.
        let longest_wait = self.jobs[job].length.scale(PATIENCE);
        let is_worth_it = |rival: &&User| {
            matches!(self.states[rival.job], State::Sending { left } if left <= longest_wait)
                && self.jobs[rival.job].aperiodic.is_none()
        };
        let rivals_on = |link: &Bottleneck| {
            let own = link.users.iter().find(|user| user.job == job)?;
            let rivals = link.users.iter().filter(is_worth_it);
            let demand = own.demand + rivals.clone().map(|user| user.demand).sum::<f64>();
            (demand > SLOWED).then(|| rivals.map(|user| user.job).collect())
        };
        let rivals = || self.links.iter().find_map(rivals_on);
        (self.takes_turns(job).then(rivals).flatten()).unwrap_or_default()
    }

    /// How fast each sending job goes, as a share of its speed alone.
    fn speeds(&self) -> Vec<f64> {
        let mut speeds = vec![1f64; self.jobs.len()];
        for link in self.links {
            let is_sending = |job: usize| matches!(self.states[job], State::Sending { .. });
            let mut users: Vec<_> = (link.users.iter().filter(|user| is_sending(user.job)))
                .map(|user| (user.demand / user.connections as f64, user))
                .collect();
            users.sort_by(|a, b| a.0.total_cmp(&b.0));
            // Those that want least are served first, and leave the rest to the others.
            let mut connections: usize = users.iter().map(|(_, user)| user.connections).sum();
            let mut room = 1.0;
            for (wanted, user) in users {
                let each = wanted.min(room / connections as f64);
                speeds[user.job] = speeds[user.job].min(each / wanted);
                room -= each * user.connections as f64;
                connections -= user.connections;
            }
        }
        speeds
    }
}

//! An allreduce that runs for ever and checks every element, with a process for each rank.

use super::{HOSTS, Outcome, wait};
use crate::harness::{Background, Lab};

/// Seconds after which a rank gives up on a peer that makes no progress.
const TIMEOUT: u32 = 12;
/// The fields of a result that count wrong elements.
const WRONG: [usize; 2] = [8, 12];

pub struct Job {
    pub ranks: Vec<Background>,
}

impl Job {
    pub fn start(lab: &Lab) -> Outcome<Self> {
        let rank = |rank| {
            lab.spawn(&format!(
                "exec rocecc-allreduce -b 12K -e 12K -w 0 -n 1 -c 1 -N 0 -T {TIMEOUT} --wait sleep \
                 --rank {rank} --nranks {HOSTS} --master 127.0.0.1 --ib-dev rxe{rank}"
            ))
        };
        let mut job = Self { ranks: (0..HOSTS).map(rank).collect() };
        match job.carries_on()? {
            true => Ok(job),
            false => Err(format!("a new job ended:\n{}", job.errors())),
        }
    }

    /// Waits until it gives another result, or every rank has failed in an orderly way.
    pub fn carries_on(&mut self) -> Outcome<bool> {
        let (before, mut ended) = (self.results()?, false);
        wait("the job gives a result or ends", || {
            ended = self.ranks.iter_mut().all(|rank| !rank.is_running());
            // The first may have been complete before the fault.
            ended || !self.results().is_ok_and(|count| count <= before + 1)
        })
        .map_err(|hang| format!("{hang}\n{}", self.errors()))?;
        self.results()?;
        if ended {
            for (number, rank) in self.ranks.iter_mut().enumerate() {
                let output = rank.wait();
                let was_killed = output.status == 128 + libc::SIGKILL;
                if !was_killed && (output.status != 1 || output.stderr.is_empty()) {
                    return Err(format!(
                        "rank {number} ended badly: {}\n{}",
                        output.status, output.stderr
                    ));
                }
            }
        }
        Ok(!ended)
    }

    /// How many results it has given, provided that all are right.
    fn results(&self) -> Outcome<usize> {
        if self.errors().contains("panicked") {
            return Err(self.errors());
        }
        let (text, mut count) = (self.ranks[0].stdout(), 0);
        for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let fields: Vec<_> = line.split_whitespace().collect();
            if fields.first() == Some(&"12288") {
                if WRONG.iter().any(|&field| fields[field] != "0") {
                    return Err(format!("a wrong sum: {line}"));
                }
                count += 1;
            }
        }
        Ok(count)
    }

    pub fn errors(&self) -> String {
        self.ranks.iter().map(Background::stderr).collect()
    }
}

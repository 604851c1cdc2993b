//! Host 0's daemon is never ended, so whatever any fault leaks adds up there.

use std::{fmt, fs};

use rocecc::units::Bytes;

use super::{HOSTS, Outcome, status, wait};

/// Tables and the allocator's pools may grow this much beyond what the first job left.
const MEMORY_SLACK: Bytes = Bytes::mib(2);

#[derive(Clone, Copy, Debug)]
struct Holdings {
    descriptors: usize,
    shared_mappings: usize,
    threads: usize,
    memory: Bytes,
}

pub struct Witness {
    pid: u32,
    /// One for each time that no job ran.
    idle: Vec<Holdings>,
}

impl Witness {
    pub fn new() -> Self {
        Self { pid: status(0).unwrap().daemon_pid, idle: Vec::new() }
    }

    /// With no job running, no daemon has a flow, and this one holds what it did at the start.
    pub fn holds_nothing(&mut self) -> Outcome {
        wait("every daemon forgets the job", || {
            (0..HOSTS).all(|host| status(host).is_ok_and(|it| it.jobs.is_empty()))
        })?;
        let mut now = self.holdings()?;
        if let Some(first) = self.idle.first().copied() {
            let warm = self.idle.get(1).unwrap_or(&now).memory;
            let is_level = |now: &Holdings| {
                now.descriptors <= first.descriptors
                    && now.shared_mappings <= first.shared_mappings
                    // The pool that reads counters keeps a thread or two for a while.
                    && now.threads <= first.threads + 2
                    && now.memory <= warm + MEMORY_SLACK
            };
            wait("the daemon holds no more than at first", || {
                now = self.holdings().unwrap_or(now);
                is_level(&now)
            })
            .map_err(|leak| format!("{leak}: {first:?}, then {now:?}"))?;
        }
        self.idle.push(now);
        Ok(())
    }

    fn holdings(&self) -> Outcome<Holdings> {
        let read = || -> std::io::Result<Holdings> {
            let path = |name: &str| format!("/proc/{}/{name}", self.pid);
            let status = fs::read_to_string(path("status"))?;
            let memory = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
            let kib = memory.and_then(|it| it.trim_end_matches("kB").trim().parse().ok());
            Ok(Holdings {
                descriptors: fs::read_dir(path("fd"))?.count(),
                shared_mappings: fs::read_to_string(path("maps"))?.matches(" rw-s ").count(),
                threads: fs::read_dir(path("task"))?.count(),
                memory: Bytes::kib(kib.ok_or(std::io::ErrorKind::NotFound)?),
            })
        };
        read().map_err(|error| format!("the daemon of host 0 is gone: {error}"))
    }
}

impl fmt::Display for Witness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (jobs, after_first, last) = (self.idle.len(), self.idle.get(1), self.idle.last());
        write!(f, "idle {jobs} times; after the first job {after_first:?}, at the end {last:?}")
    }
}

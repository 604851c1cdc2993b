//! Host 0's daemon is never ended, so whatever any fault leaks adds up there.

use std::{fmt, fs};

use rocecc_core::units::Bytes;

use super::{HOSTS, Outcome, status, wait};

/// Tables and the allocator's pools may grow this much beyond what the daemon started with.
const MEMORY_SLACK: Bytes = Bytes::mib(1);

#[derive(Clone, Copy, Debug)]
struct Holdings {
    descriptors: usize,
    shared_mappings: usize,
    threads: usize,
    memory: Bytes,
}

impl Holdings {
    fn of(pid: u32) -> Outcome<Self> {
        let read = || -> std::io::Result<Self> {
            let path = |name: &str| format!("/proc/{pid}/{name}");
            let status = fs::read_to_string(path("status"))?;
            let memory = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
            let kib = memory.and_then(|it| it.trim_end_matches("kB").trim().parse().ok());
            Ok(Self {
                descriptors: fs::read_dir(path("fd"))?.count(),
                shared_mappings: fs::read_to_string(path("maps"))?.matches(" rw-s ").count(),
                threads: fs::read_dir(path("task"))?.count(),
                memory: Bytes::kib(kib.ok_or(std::io::ErrorKind::NotFound)?),
            })
        };
        read().map_err(|error| format!("the daemon of host 0 is gone: {error}"))
    }
}

pub struct Witness {
    pid: u32,
    memory_at_start: Bytes,
    /// One for each time that no job ran.
    idle: Vec<Holdings>,
}

impl Witness {
    pub fn new() -> Self {
        let pid = status(0).unwrap().daemon_pid;
        Self { pid, memory_at_start: Holdings::of(pid).unwrap().memory, idle: Vec::new() }
    }

    /// With no job running, no daemon has a flow, and this one holds what it did at the start.
    pub fn holds_nothing(&mut self) -> Outcome {
        wait("every daemon forgets the job", || {
            (0..HOSTS).all(|host| status(host).is_ok_and(|it| it.jobs.is_empty()))
        })?;
        let mut now = Holdings::of(self.pid)?;
        if let Some(first) = self.idle.first().copied() {
            let is_level = |now: &Holdings| {
                now.descriptors <= first.descriptors
                    && now.shared_mappings <= first.shared_mappings
                    // The pool that reads counters keeps a thread or two for a while.
                    && now.threads <= first.threads + 2
                    && now.memory <= self.memory_at_start + MEMORY_SLACK
            };
            wait("the daemon holds no more than at first", || {
                now = Holdings::of(self.pid).unwrap_or(now);
                is_level(&now)
            })
            .map_err(|leak| {
                format!("{leak}: {} at its start, {first:?}, then {now:?}", self.memory_at_start)
            })?;
        }
        self.idle.push(now);
        Ok(())
    }
}

impl fmt::Display for Witness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (jobs, after_first, last) = (self.idle.len(), self.idle.get(1), self.idle.last());
        write!(f, "idle {jobs} times; after the first job {after_first:?}, at the end {last:?}")
    }
}

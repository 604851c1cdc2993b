use crate::units::Time;
use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// One deadline for each of many flows, numbered densely from 0. Idle flows cost nothing.
#[derive(Debug, Default)]
pub struct Timers {
    heap: BinaryHeap<Reverse<(Time, usize)>>,
    entries: Vec<Entry>,
}

#[derive(Debug, Clone, Copy)]
struct Entry {
    deadline: Time,
    /// The time under which the flow stands in the heap. It is never after `deadline`, so putting
    /// a deadline off, the common case, leaves the heap alone.
    queued_at: Time,
}

impl Entry {
    #[inline]
    fn is_due_at(self, at: Time) -> bool {
        self.queued_at == at && self.deadline == at
    }
}

impl Timers {
    /// Replaces the flow's deadline. [`Time::NEVER`] cancels it.
    #[inline]
    pub fn set(&mut self, flow: usize, deadline: Time) {
        if flow >= self.entries.len() {
            let unset = Entry { deadline: Time::NEVER, queued_at: Time::NEVER };
            self.entries.resize(flow + 1, unset);
        }
        let entry = &mut self.entries[flow];
        entry.deadline = deadline;
        if deadline < entry.queued_at {
            entry.queued_at = deadline;
            self.heap.push(Reverse((deadline, flow)));
            if self.heap.len() > 2 * self.entries.len() + 16 {
                self.drop_superseded();
            }
        }
    }

    #[cold]
    fn drop_superseded(&mut self) {
        let live = self.entries.iter().enumerate().filter(|(_, e)| e.queued_at != Time::NEVER);
        self.heap.clear();
        self.heap.extend(live.map(|(flow, entry)| Reverse((entry.queued_at, flow))));
    }

    /// The earliest deadline, or [`Time::NEVER`].
    #[inline]
    pub fn earliest(&mut self) -> Time {
        match self.heap.peek() {
            None => Time::NEVER,
            Some(&Reverse((at, flow))) if self.entries[flow].is_due_at(at) => at,
            Some(_) => self.skip_superseded(),
        }
    }

    fn skip_superseded(&mut self) -> Time {
        while let Some(&Reverse((at, flow))) = self.heap.peek() {
            let entry = self.entries[flow];
            if entry.is_due_at(at) {
                return at;
            }
            self.heap.pop();
            if entry.queued_at == at {
                self.entries[flow].queued_at = Time::NEVER;
                self.set(flow, entry.deadline);
            }
        }
        Time::NEVER
    }

    /// Cancels and returns the flow with the earliest deadline, if that has come.
    pub fn pop_due(&mut self, now: Time) -> Option<usize> {
        if self.earliest() > now {
            return None;
        }
        let Reverse((_, flow)) = self.heap.pop()?;
        self.entries[flow] = Entry { deadline: Time::NEVER, queued_at: Time::NEVER };
        Some(flow)
    }
}

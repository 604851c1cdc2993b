//! One open context. A [`Device`] joins three parts: the scheduler, which decides when; the
//! [`Nic`], which has the queues and carries that out; and the thread.
//!
//! All of it lies behind one lock, which also stands in for the locks that a provider may have
//! been told to leave out. The program's own calls do the work when they come; the thread does it
//! when they do not.

mod attendance;
mod channels;
mod cq;
mod events;
mod evidence;
mod fail_open;
mod guarded;
mod lifecycle;
mod nic;
mod pairing;
mod polling;
mod posting;
mod qp;
mod receiving;
mod rescue;
mod sending;
mod table;
#[cfg(test)]
mod tests;
mod thread;

pub use channels::Channel;
pub use cq::SPARE_COMPLETIONS;
pub use events::Wait;
pub use guarded::Guarded;
pub use posting::{Acceptance, Call, Rejected};
pub use qp::{Asked, MIN_SLOTS, Qp, QpId};
pub use sending::MAX_TAGGED;
pub use table::MAX_HANDLE;
pub use thread::{Thread, serve};

use crate::provider::{CommandFile, RawChannel};
use crate::queue::Request;
use crate::ticker::Ticker;
use nic::Nic;
use rocecc_client::clock::Clock;
use rocecc_client::verbs::timestamp::NicClock;
use rocecc_core::pacer::scheduler::Scheduler;
use rocecc_core::units::Time;

/// What the library must know of a device.
#[derive(Debug, Clone)]
pub struct Traits {
    pub name: String,
    pub max_cq_size: u32,
    /// The kernel does the NIC's work. Each post is then a system call, and a QP's completions
    /// outlive its reset or end, where a hardware provider removes them.
    pub is_software: bool,
    pub commands: CommandFile,
}

pub struct Device {
    traits: Traits,
    ticker: Ticker,
    /// On a device that stamps completions.
    nic_clock: Option<NicClock>,
    scheduler: Scheduler<Request>,
    /// When a poll last ran the scheduler.
    ran_at: Time,
    nic: Nic,
    thread: Option<Thread>,
    /// Why nothing is paced any more.
    ended: Option<&'static str>,
    has_refused: bool,
    /// How many lanes its QPs have together.
    lanes: usize,
    pairings_due_at: Time,
    heartbeats: u32,
    cannot_move: bool,
}

impl Device {
    pub fn new(
        traits: Traits,
        clock: Clock,
        nic_clock: Option<NicClock>,
        own_channel: RawChannel,
    ) -> Self {
        Self {
            traits,
            ticker: Ticker::new(clock),
            nic_clock,
            scheduler: Scheduler::default(),
            ran_at: Time::ZERO,
            nic: Nic::new(own_channel),
            thread: None,
            ended: None,
            has_refused: false,
            lanes: 0,
            pairings_due_at: Time::ZERO,
            heartbeats: 0,
            cannot_move: false,
        }
    }

    pub fn traits(&self) -> &Traits {
        &self.traits
    }

    pub fn clock(&self) -> Clock {
        self.ticker.clock()
    }

    pub fn stamps_completions(&self) -> bool {
        self.nic_clock.is_some()
    }

    #[inline]
    fn now(&mut self) -> Time {
        self.nic.now = self.ticker.now();
        self.nic.now
    }

    /// Follows each call of the scheduler's that may have posted or reported.
    #[inline]
    fn settle(&mut self, now: Time) {
        if !self.nic.refusals.is_empty() {
            self.abandon_refused(now);
        }
        if let Some(daemon) = &mut self.nic.daemon {
            daemon.announce_reports();
        }
        if let Some(thread) = &mut self.thread {
            thread.wake_for(
                if self.nic.tasks.is_empty() { self.scheduler.deadline() } else { now },
                now,
            );
        }
    }

    /// Whether a QP that completes to this CQ holds work.
    fn has_holders(&mut self, cq: u32) -> bool {
        self.nic.cqs.find(cq).is_some_and(|cq| cq.held > 0)
    }
}

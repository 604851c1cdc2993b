//! One open context: its paced QPs, their CQs and channels, and its standing with the daemon.
//!
//! All of it lies behind one lock, which also stands in for the locks that a provider may have
//! been told to leave out. The program's own calls do the work when they come; a thread does it
//! when they do not.

mod channel;
mod events;
mod lifecycle;
mod polling;
mod posting;
mod table;
mod thread;

pub use channel::Channel;
pub use events::Wait;
pub use lifecycle::{MIN_SLOTS, SPARE_COMPLETIONS};
pub use posting::{Acceptance, Rejected};
pub use table::MAX_HANDLE;
pub use thread::{Service, serve};

use crate::abi::{Extras, Wc};
use crate::provider::{RawChannel, RawCq, RawQp};
use crate::queue::{Batch, Notifier, Promise, SendQueue};
use crate::ticker::Ticker;
use rocecc::client::FlowId;
use rocecc::clock::Clock;
use rocecc::pacer::{Cap, Timers};
use rocecc::units::{Bytes, Span, Time};
use std::collections::{BTreeSet, HashMap, VecDeque};
use table::Table;

/// What the library must know of a device.
#[derive(Debug, Clone)]
pub struct Traits {
    pub name: String,
    pub max_cq_size: u32,
    /// The completions of a QP outlive its reset or end. Hardware providers remove them.
    pub keeps_completions: bool,
}

/// Names a QP: its handle may be used again as soon as it is destroyed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QpId {
    pub handle: u32,
    pub number: u32,
}

/// An RC QP.
pub struct Qp {
    id: QpId,
    raw: RawQp,
    promise: Promise,
    /// How many posts the provider may hold at once.
    slots: u32,
    send_cq: u32,
    recv_cq: Option<u32>,
    /// The class that the program asked for.
    own_class: Option<u8>,
    /// From RTR on.
    flow: Option<(FlowId, Bytes)>,
    stage: Stage,
    /// The program is resetting or destroying it, so nothing may be posted.
    is_paused: bool,
    is_in_line: bool,
    reported_at: Time,
    /// Its parts of its CQ's counts.
    hidden: u32,
    awaited: u32,
}

#[expect(clippy::large_enum_variant, reason = "a post should not chase a pointer")]
enum Stage {
    /// Posts go straight to the provider.
    Unpaced,
    /// In RTS. Pacing begins with the first post, which a program that writes to the NIC's
    /// queues itself never makes.
    Ready,
    Paced(SendQueue),
}

pub struct Cq {
    raw: RawCq,
    /// The descriptor of the program's channel, if it gave one.
    channel: Option<i32>,
    /// The size that the program asked for, and the room that its paced QPs need beyond it.
    asked: u32,
    reserved: u32,
    /// The program's completions that were polled for it, oldest first.
    stash: VecDeque<(Wc, Extras)>,
    /// The completion at which the program's extended poll stands, while one is under way.
    current: Option<(Wc, Extras)>,
    notifier: Notifier,
    /// Its channel counts it as filtered.
    is_routed: bool,
    /// Completions to come that are hidden, and that the pacer will time.
    hidden: u32,
    awaited: u32,
    /// How many of its QPs hold work.
    holders: u32,
    /// No completion now in it came before this time, as far as is known.
    watched_at: Time,
    /// The program polled it since the thread last looked.
    is_attended: bool,
}

pub struct Device {
    traits: Traits,
    ticker: Ticker,
    /// How long the thread leaves held work to a program that polls.
    nap: Span,
    service: Option<Service>,
    /// In the child of a fork, where the flows and the thread are the parent's.
    is_inherited: bool,
    has_refused: bool,
    qps: Table<Qp>,
    cqs: Table<Cq>,
    /// The program's channels, by descriptor, and the one for CQs that it gave none.
    channels: HashMap<i32, Channel>,
    own_channel: RawChannel,
    cap: Cap,
    /// The QPs that hold work. Each waits for a timer, in line for the cap, or for a completion.
    holding: BTreeSet<u32>,
    timers: Timers,
    line: VecDeque<u32>,
    line_moves_at: Time,
    /// No timer or line is due before this.
    due_at: Time,
    /// QPs whose completions came in the poll under way.
    reopened: Vec<u32>,
    /// The QP of the latest of them that the daemon is to hear of. Those of one QP that come
    /// together share a report: the earlier ones have waited, and would tell a worse RTT.
    unreported: Option<u32>,
    batch: Batch,
    polled: Vec<(Wc, Extras)>,
}

impl Device {
    pub fn new(traits: Traits, clock: Clock, own_channel: RawChannel) -> Self {
        Self {
            traits,
            ticker: Ticker::new(clock),
            nap: clock.to_fabric(thread::NAP),
            service: None,
            is_inherited: false,
            has_refused: false,
            qps: Table::default(),
            cqs: Table::default(),
            channels: HashMap::new(),
            own_channel,
            cap: Cap::default(),
            holding: BTreeSet::new(),
            timers: Timers::default(),
            line: VecDeque::new(),
            line_moves_at: Time::NEVER,
            due_at: Time::NEVER,
            reopened: Vec::new(),
            unreported: None,
            batch: Batch::default(),
            polled: Vec::new(),
        }
    }

    pub fn traits(&self) -> &Traits {
        &self.traits
    }

    pub fn clock(&self) -> Clock {
        self.ticker.clock()
    }
}

impl Table<Qp> {
    #[inline]
    fn find(&mut self, id: QpId) -> Option<&mut Qp> {
        self.get(id.handle).filter(|qp| qp.id.number == id.number)
    }
}

impl Qp {
    #[inline]
    fn queue(&mut self) -> Option<&mut SendQueue> {
        match &mut self.stage {
            Stage::Paced(queue) => Some(queue),
            _ => None,
        }
    }

    /// Brings its CQ's counts of completions to come up to date.
    #[inline]
    fn count_pending(&mut self, cq: &mut Cq) {
        let (hidden, awaited) = (self.queue()).map_or((0, 0), |q| (q.hidden(), q.awaited()));
        cq.awaited = cq.awaited + awaited - std::mem::replace(&mut self.awaited, awaited);
        cq.hidden = cq.hidden + hidden - std::mem::replace(&mut self.hidden, hidden);
    }
}

//! Sets up a connection's lanes with the library at its other end, and moves those that stall.
//!
//! Each of these takes milliseconds, so the thread does it with the device unlocked. Meanwhile the
//! connection runs on the program's QP.

use super::qp::{Connection, Qp, Stage};
use super::receiving::Receiving;
use super::sending::Sending;
use super::{Device, MIN_SLOTS, QpId};
use crate::abi::{Posted, opcode};
use crate::provider::{Moved, RawMailbox, RawQp};
use crate::queue::Immediates;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg32;
use rocecc_client::{Client, HEARTBEAT_INTERVAL};
use rocecc_core::paths::{Handshake, LARGE, Label, MAX_POSTS, Mode, Move, Offer, Terms, lanes_for};
use rocecc_core::units::{Bytes, Span, Time};
use std::collections::HashMap;
use std::time::Duration;

/// A connection asks for lanes once its large requests have carried this much.
const WORTH_LANES: Bytes = Bytes::kib(256);
/// A small WRITE that follows a pause this long is [watched](Device::watches).
const WATCHED_AFTER: Span = Span::micros(100);
/// A peer that did not answer is asked again after this time, and then ever more rarely.
const RETRY: Duration = Duration::from_secs(30);
/// A mailbox has a place for each receive that can wait unpolled, up to this many.
const MAX_DESCRIPTORS: u32 = 1 << 16;
/// A CQ with less to spare could overflow with what the lanes add.
const LEAST_SPARE: u32 = 8 * MAX_POSTS as u32;

pub struct Multipath {
    handshake: Handshake,
    pub mailbox: RawMailbox,
    /// Empty once they are being destroyed. Their numbers stay, for their last completions.
    pub lanes: Vec<RawQp>,
    pub numbers: Vec<u32>,
    pub withholds: bool,
    /// The program's QP has failed, and so have the lanes.
    pub is_closed: bool,
    /// From when the handshake has ended and the program has posted.
    pub sending: Option<Sending>,
    pub receiving: Receiving,
}

impl Multipath {
    /// Whether a request may go straight to the provider.
    #[inline]
    pub fn is_bypassed(&self, posted: Posted) -> bool {
        posted.len() < LARGE.get() && self.sending.as_ref().is_none_or(|it| it.requests() == 0)
    }

    /// Nothing lands through the lanes from now on.
    #[cold]
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.lanes.iter().for_each(RawQp::move_to_error);
        }
    }

    /// Returns how many lanes it had.
    fn free(self) -> usize {
        self.lanes.into_iter().for_each(RawQp::destroy_lane);
        self.mailbox.free();
        self.numbers.len()
    }
}

#[derive(Clone, Copy)]
pub enum Task {
    Begin,
    Hear(Offer),
    /// It `is_asked` for by the peer, or else this end has found the stall.
    Move {
        order: Move,
        is_asked: bool,
    },
}

/// A task, with what it needs of the device. Nobody may change or destroy its QP until it has ended.
pub struct Job {
    id: QpId,
    task: Task,
    /// The QP that is to move, or else the program's.
    raw: RawQp,
    /// To be opened: how many lanes, the least depth of the mailbox, and whether it withholds.
    wanted: Option<(usize, Option<u32>, bool)>,
    lanes: Vec<RawQp>,
    is_software: bool,
    random: Pcg32,
    /// Those that it has given to the lanes, or to the QP that it has moved.
    labels: Vec<Label>,
}

pub enum Outcome {
    Failed,
    Ready(Option<Box<Multipath>>),
    Moved(Moved),
}

impl Job {
    pub(super) fn run(&mut self) -> Outcome {
        if let Task::Move { .. } = self.task {
            if self.labels.is_empty() {
                self.labels.push(Label::draw(&mut self.random));
            }
            return Outcome::Moved(self.raw.move_to(self.labels[0], self.is_software));
        }
        let opened = self.wanted.and_then(|wanted| self.open(wanted));
        if self.wanted.is_some() && opened.is_none() {
            return Outcome::Failed;
        }
        if let Task::Hear(offer) = self.task {
            // A lane that cannot be connected fails its first probe, and is never used.
            for (lane, number) in self.lanes.iter().zip(offer.terms().lanes) {
                let label = *self.labels.push_mut(Label::draw(&mut self.random));
                if !self.raw.connect_lane(lane, number, label) {
                    lane.move_to_error();
                }
            }
        }
        Outcome::Ready(opened)
    }

    fn open(
        &mut self,
        (lanes, depth, withholds): (usize, Option<u32>, bool),
    ) -> Option<Box<Multipath>> {
        let depth =
            depth.zip(self.raw.receive_depth()).map(|(cq, qp)| cq.max(qp).saturating_add(1));
        let descriptors =
            depth.filter(|&it| it <= MAX_DESCRIPTORS).map_or(0, u32::next_power_of_two);
        let mailbox = self.raw.open_mailbox(descriptors)?;
        self.lanes = (0..lanes).map_while(|_| self.raw.open_lane()).collect();
        let (numbers, (address, key)) =
            (Vec::from_iter(self.lanes.iter().map(RawQp::number)), mailbox.address_and_key());
        let terms = Terms { lanes: numbers.clone(), address, key, descriptors, withholds };
        Some(Box::new(Multipath {
            handshake: Handshake::new(&terms, self.random.random()),
            mailbox,
            lanes: self.lanes.clone(),
            numbers,
            withholds,
            is_closed: false,
            sending: None,
            receiving: Receiving::default(),
        }))
    }
}

impl Connection {
    pub(super) fn may_have_lanes(&self, daemon: Option<&Client>) -> bool {
        let paths = daemon.and_then(Client::paths).filter(|paths| paths.mode == Mode::Move);
        !self.is_local && paths.is_some_and(|it| it.replace_labels || self.asked.flow_label == 0)
    }
}

impl Device {
    /// Call it for each call that posts. True if its requests must go to the scheduler one by one,
    /// and so to the QP's sender.
    #[inline]
    pub(super) fn note_large(&mut self, handle: u32, list: Option<Posted>, now: Time) -> bool {
        let is_large =
            |it: &Posted| it.len() >= LARGE.get() && it.wr().opcode != opcode::IBV_WR_SEND;
        let large = list.into_iter().flat_map(Posted::iter).find(is_large);
        let qp = &mut self.nic.qps[handle];
        if qp.multipath.is_some() {
            let is_needed = self.prepare_sender(handle, large.is_some());
            return is_needed.is_some_and(|it| it || self.watches(handle, list, now) == Some(true));
        }
        if let (Some(posted), Some(connection), Stage::Paced(key, queue)) =
            (large, &mut qp.connection, &qp.stage)
        {
            connection.carried += Bytes::new(posted.len());
            let is_unsplittable = posted.wr().opcode == opcode::IBV_WR_RDMA_WRITE_WITH_IMM
                && queue.immediates == Immediates::Whole
                && self.scheduler.grant(*key).chunk < Bytes::MAX;
            let wants_lanes = connection.carried >= WORTH_LANES
                && connection.may_have_lanes(self.nic.daemon.as_ref());
            if now >= connection.next_attempt && (wants_lanes || is_unsplittable) {
                connection.next_attempt = Time::NEVER;
                self.nic.tasks.push_back((qp.id, Task::Begin));
            }
        }
        false
    }

    /// A receiver of large messages asks for more with small WRITEs, such as NCCL's clear-to-send.
    /// If the first after a pause is lost, neither end awaits a completion. So it goes through the
    /// sender, which times it and can move the QP. In a stream, the peer's posts show a silent path.
    fn watches(&mut self, handle: u32, list: Option<Posted>, now: Time) -> Option<bool> {
        let qp = &mut self.nic.qps[handle];
        let (connection, sending) =
            (qp.connection.as_ref()?, qp.multipath.as_mut()?.sending.as_mut()?);
        let pause = now - std::mem::replace(&mut sending.asked_at, now);
        sending.watches_next = pause >= WATCHED_AFTER
            && list?.wr().opcode == opcode::IBV_WR_RDMA_WRITE
            && connection.tails > 0
            && connection.may_have_lanes(self.nic.daemon.as_ref());
        Some(sending.watches_next)
    }

    fn prepare_sender(&mut self, handle: u32, has_large: bool) -> Option<bool> {
        let Qp {
            stage: Stage::Paced(key, queue),
            multipath: Some(multipath),
            connection: Some(connection),
            slots,
            ..
        } = &mut self.nic.qps[handle]
        else {
            return None;
        };
        if multipath.sending.is_none() {
            let peer = multipath.handshake.agreed().filter(|_| *slots >= MIN_SLOTS)?;
            if peer.descriptors > 0 {
                queue.immediates = Immediates::Restored;
                self.scheduler.allow_splitting(*key, |held| queue.may_split(held.wr(), held.len()));
            }
            let lanes = multipath.numbers.len().min(peer.lanes.len());
            multipath.sending =
                Some(Sending::new(lanes, peer, self.scheduler.grant(*key).link_rate));
            connection.traits.lanes = lanes as u8;
        }
        let sending = multipath.sending.as_mut()?;
        let uses_lanes =
            connection.traits.lanes > 0 && connection.may_have_lanes(self.nic.daemon.as_ref());
        sending.sender.use_lanes(uses_lanes && !multipath.is_closed);
        let is_busy = sending.requests() > 0;
        if has_large || !(is_busy || self.scheduler.is_holding(*key)) {
            self.scheduler.set_spread(*key, has_large && uses_lanes);
        }
        Some(has_large || is_busy)
    }

    /// For each pass of the thread: takes the daemon's offers, and now and then repeats its own.
    pub(super) fn tend_pairings(&mut self, now: Time) {
        let Some(daemon) = &mut self.nic.daemon else { return };
        let offers = Vec::from_iter(std::iter::from_fn(|| daemon.pop_offer()));
        if !offers.is_empty() {
            let by_flow: HashMap<_, _> =
                self.nic.qps.values().filter_map(|qp| Some((qp.connection?.flow, qp.id))).collect();
            let task = |(flow, offer)| Some((*by_flow.get(&flow)?, Task::Hear(offer)));
            self.nic.tasks.extend(offers.into_iter().filter_map(task));
        }
        if now < self.pairings_due_at {
            return;
        }
        let clock = self.ticker.clock();
        self.pairings_due_at = now + clock.to_fabric(HEARTBEAT_INTERVAL);
        for qp in self.nic.qps.values() {
            let (Some(multipath), Some(connection)) = (&mut qp.multipath, &mut qp.connection)
            else {
                continue;
            };
            if multipath.handshake.is_open() {
                daemon.send_offer(connection.flow, multipath.handshake.offer());
            } else if !multipath.handshake.is_connected()
                && let Some(unused) = qp.multipath.take()
            {
                self.lanes -= unused.free();
                connection.attempts = (connection.attempts + 1).min(8);
                connection.next_attempt =
                    now + clock.to_fabric(RETRY * connection.attempts.pow(2).into());
            } else if let Some(sending) = qp.multipath.as_ref().and_then(|it| it.sending.as_ref()) {
                connection.traits.avoided = sending.sender.avoided();
                daemon.describe(connection.flow, connection.traits);
            }
        }
        self.rescue_stalled();
        self.report_paths();
    }

    /// [`Device::end_job`] must follow.
    pub(super) fn begin_job(&mut self) -> Option<Job> {
        loop {
            let (id, task) = self.nic.tasks.pop_front()?;
            if let Some(job) = self.plan(id, task) {
                return Some(job);
            }
        }
    }

    fn plan(&mut self, id: QpId, task: Task) -> Option<Job> {
        let random = Pcg32::seed_from_u64(self.now().ticks() ^ u64::from(id.number) << 40);
        let qp = self.nic.qps.identify(id).filter(|qp| !qp.is_paused)?;
        let (connection, daemon) = (qp.connection?, self.nic.daemon.as_ref());
        let (raw, is_software) = (qp.raw.clone(), self.traits.is_software);
        let (lanes, labels) = Default::default();
        let job = Job { id, task, raw, wanted: None, lanes, is_software, random, labels };
        let offered = match (task, &qp.multipath) {
            (Task::Move { order: Move { lane, like }, .. }, Some(it))
                if !(self.cannot_move || it.is_closed) =>
            {
                let labels =
                    Vec::from_iter(like.and_then(|it| Label::of_port(connection.watch.ports[it])));
                return Some(Job { raw: qp.lane(lane)?.clone(), labels, ..job });
            }
            (Task::Hear(_), Some(it)) if it.handshake.is_connected() || it.is_closed => {
                return Some(job);
            }
            (Task::Hear(_), Some(it)) => return Some(Job { lanes: it.lanes.clone(), ..job }),
            (Task::Hear(offer), None) => Some(offer.terms().lanes.len()),
            (Task::Begin, None) => None,
            _ => return None,
        };
        let has_room = self.nic.cqs[qp.send_cq].room.spare >= LEAST_SPARE;
        let lanes = match connection.may_have_lanes(daemon) && has_room {
            true => lanes_for(self.lanes).min(offered.unwrap_or(usize::MAX)),
            // The peer asks again later, when they may be allowed.
            false if offered > Some(0) => return None,
            false => 0,
        };
        // A program that has never polled through the library may read its CQ by other means. And
        // one that sleeps on events would not be woken by a message's last chunk.
        let cq =
            qp.recv_cq.and_then(|cq| self.nic.cqs.find(cq)).filter(|cq| cq.attendance.has_polled());
        let wanted =
            (lanes, cq.as_ref().map(|cq| cq.raw.size()), cq.is_some_and(|cq| cq.channel.is_none()));
        daemon?.paths().map(|_| Job { wanted: Some(wanted), ..job })
    }

    pub(super) fn end_job(
        &mut self,
        Job { id, task, labels, .. }: &Job,
        outcome: Outcome,
    ) -> Option<()> {
        let now = self.now();
        self.note_labels(*id, *task, labels, &outcome);
        let qp = self.nic.qps.identify(*id)?;
        let (connection, daemon) = (qp.connection.as_mut()?, &mut self.nic.daemon);
        match outcome {
            Outcome::Failed => return None,
            Outcome::Ready(None) => {}
            Outcome::Ready(Some(opened)) => {
                self.lanes += opened.numbers.len();
                qp.multipath = Some(opened);
            }
            Outcome::Moved(moved) => {
                self.cannot_move |= moved == Moved::Unsupported;
                connection.traits.cannot_move = self.cannot_move;
                connection.traits.moves =
                    connection.traits.moves.wrapping_add((moved == Moved::Yes).into());
            }
        }
        let handshake = &mut qp.multipath.as_mut()?.handshake;
        let offers = match *task {
            Task::Begin => vec![handshake.offer()],
            Task::Move { is_asked: true, .. } => Vec::new(),
            Task::Move { order, .. } => handshake.ask_to_move(order),
            Task::Hear(offer) => {
                let (answer, moves) = handshake.receive(offer);
                let task = |order| (*id, Task::Move { order, is_asked: true });
                self.nic.tasks.extend(moves.into_iter().map(task));
                Vec::from_iter(answer)
            }
        };
        if let Some(daemon) = daemon {
            offers.into_iter().for_each(|offer| daemon.send_offer(connection.flow, offer));
        }
        if let (Task::Move { order, .. }, Some(sending)) = (*task, qp.sending()) {
            sending.sender.note_move(order.lane, now);
            return self.nic.carry_out(id.handle);
        }
        // What it holds already may use the lanes.
        let is_holding = qp.key().is_some_and(|key| self.scheduler.is_holding(key));
        self.prepare_sender(id.handle, is_holding).map(drop)
    }

    /// The program's QP has new access flags.
    pub fn share_access(&mut self, id: QpId, flags: u32) -> Option<()> {
        let lanes = &self.nic.qps.identify(id)?.multipath.as_ref()?.lanes;
        lanes.iter().filter(|lane| !lane.set_access(flags)).for_each(RawQp::move_to_error);
        Some(())
    }

    /// Pauses a QP that the program is about to reset or destroy, and returns its lanes. The caller
    /// destroys those first, with the device unlocked.
    pub fn begin_closing(&mut self, id: QpId) -> Vec<RawQp> {
        self.pause(id, true);
        let multipath = self.nic.qps.identify(id).and_then(|qp| qp.multipath.as_mut());
        multipath.map(|it| std::mem::take(&mut it.lanes)).unwrap_or_default()
    }

    /// The QP is disconnected, and its CQs have been drained.
    pub(super) fn end_multipath(&mut self, handle: u32) {
        let qp = &mut self.nic.qps[handle];
        self.nic.tasks.retain(|(id, _)| id.handle != handle);
        self.nic.busy.retain(|&other| other != handle);
        let Some(multipath) = qp.multipath.take() else { return };
        if let (Some(sending), cq) = (&multipath.sending, &mut self.nic.cqs[qp.send_cq]) {
            cq.held = cq.held.saturating_sub(sending.requests());
            cq.room.hidden -= sending.hidden;
            cq.timed -= sending.sender.awaited();
        }
        self.lanes -= multipath.free();
    }
}

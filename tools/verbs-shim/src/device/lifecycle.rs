//! QPs and CQs come, connect, fail and go.

use super::{Cq, Device, Qp, QpId, Stage};
use crate::notes;
use crate::provider::{RawCq, RawQp};
use crate::queue::{Notifier, Promise, SendQueue};
use rocecc::client::{Registration, State};
use rocecc::pacer;
use rocecc::units::Time;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::fmt::Display;
use std::time::Duration;

/// A shallower send queue is made this deep, to hold a window of chunks.
pub const MIN_SLOTS: u32 = 120;
/// Every slot may need a place in the CQ, so a deeper queue is used only this far.
const MAX_SLOTS: u32 = 512;
/// Added to every CQ, for the first QPs and for providers that cannot resize one.
pub const SPARE_COMPLETIONS: u32 = 1024;
/// Most programs spin, and then post on time. This much lead covers their loop.
const WAKE_SLACK: Duration = Duration::from_micros(2);

impl Device {
    pub fn add_cq(&mut self, handle: u32, raw: RawCq, asked: u32, channel: Option<i32>) {
        let cq = Cq {
            raw,
            channel,
            asked,
            reserved: 0,
            stash: VecDeque::new(),
            current: None,
            notifier: Notifier::default(),
            is_routed: false,
            hidden: 0,
            awaited: 0,
            holders: 0,
            watched_at: Time::ZERO,
            is_attended: false,
        };
        self.cqs.insert(handle, Box::new(cq));
    }

    /// `None` if the CQ is not the library's.
    pub fn resize_cq(&mut self, handle: u32, size: u32) -> Option<c_int> {
        let now = self.ticker.now();
        self.drain(handle, now);
        let (cq, most) = (self.cqs.get(handle)?, self.traits.max_cq_size);
        if (size as usize) < cq.stash.len() {
            return Some(libc::EINVAL);
        }
        let padded = size.saturating_add(cq.reserved);
        let is_valid = (1..=most).contains(&size);
        let errno = cq.raw.resize(if is_valid { padded.min(most) } else { size });
        if errno == 0 {
            cq.asked = size;
        }
        Some(errno)
    }

    /// Whether a new RC QP that completes to this CQ can be paced.
    pub fn can_pace(&mut self, send_cq: u32) -> Result<(), &'static str> {
        if self.is_inherited {
            return Err("the device was opened before a fork");
        }
        let cq = self.cqs.get(send_cq);
        cq.map(drop).ok_or("their CQ was not made through libibverbs")
    }

    /// Tells the user of a QP that is left to the provider.
    pub fn refuse(&mut self, why: impl Display) {
        self.has_refused = true;
        notes::unpaced(format_args!("some QPs on {}", self.traits.name), why);
    }

    pub fn has_refused(&self) -> bool {
        self.has_refused
    }

    /// `depth` is that of the provider's queue.
    pub fn add_qp(
        &mut self,
        id: QpId,
        raw: RawQp,
        promise: Promise,
        depth: u32,
        cqs: (u32, Option<u32>),
    ) {
        // The handle's last owner is gone, but the thread that destroyed it has yet to say so.
        if let Some(old) = self.qps.get(id.handle).map(|qp| qp.id) {
            self.remove_qp(old);
        }
        let qp = Qp {
            id,
            raw,
            promise,
            slots: depth.min(MAX_SLOTS),
            send_cq: cqs.0,
            recv_cq: cqs.1,
            own_class: None,
            flow: None,
            stage: Stage::Unpaced,
            is_paused: false,
            is_in_line: false,
            reported_at: Time::ZERO,
            hidden: 0,
            awaited: 0,
        };
        self.qps.insert(id.handle, Box::new(qp));
    }

    /// What the program was promised, and the class that it asked for.
    pub fn describe(&mut self, id: QpId) -> Option<(Promise, Option<u8>)> {
        self.qps.find(id).map(|qp| (qp.promise, qp.own_class))
    }

    /// The class to connect with, in place of the program's `own`.
    pub fn traffic_class(&self, own: u8) -> u8 {
        (self.service.as_ref()).map_or(own, |service| service.client.traffic_class(own))
    }

    /// The QP has reached RTR.
    pub fn connect(&mut self, id: QpId, registration: Registration, own_class: u8) {
        let (Some(qp), Some(service)) = (self.qps.find(id), &mut self.service) else {
            return;
        };
        if let State::Unpaced(reason) = service.client.state() {
            notes::unpaced(&self.traits.name, reason);
        }
        qp.flow = Some((service.client.register(registration), registration.mtu));
        qp.own_class = Some(own_class);
        service.wake_by(service.client.deadline());
    }

    /// The QP has reached RTS.
    pub fn make_ready(&mut self, id: QpId) {
        if let Some(qp) = self.qps.find(id)
            && let (Stage::Unpaced, Some(_)) = (&qp.stage, qp.flow)
        {
            qp.stage = Stage::Ready;
        }
    }

    /// The first post: the CQ must have room for the completions that the library adds.
    #[cold]
    pub(super) fn begin_pacing(&mut self, id: QpId) -> Option<()> {
        let wake_slack = self.clock().to_fabric(WAKE_SLACK);
        let qp = self.qps.find(id)?;
        qp.stage = Stage::Unpaced;
        let ((_, mtu), cq, slots) = (qp.flow?, self.cqs.get(qp.send_cq)?, qp.slots);
        let needed = cq.asked + cq.reserved + slots;
        let ample = (needed + cq.reserved).min(self.traits.max_cq_size);
        if needed > cq.raw.size() && (ample < needed || cq.raw.resize(ample) != 0) {
            self.refuse("their CQ cannot grow to hold the pacer's completions");
            return None;
        }
        cq.reserved += slots;
        let config = pacer::Config { mtu, slots, wake_slack };
        let queue = SendQueue::new(id.handle, qp.promise, config, notes::splits_immediate());
        qp.stage = Stage::Paced(queue);
        Some(())
    }

    /// The program has moved the QP to the error state.
    pub fn fail(&mut self, id: QpId) {
        let Some(qp) = self.qps.find(id) else { return };
        match qp.queue() {
            Some(queue) => queue.fail(),
            None => qp.stage = Stage::Unpaced,
        }
        let now = self.ticker.now();
        self.pump(id.handle, now);
    }

    /// Keeps the thread off a QP while the program resets or destroys it, which may take long.
    pub fn pause(&mut self, id: QpId, is_paused: bool) {
        if let Some(qp) = self.qps.find(id) {
            qp.is_paused = is_paused;
            let now = self.ticker.now();
            self.pump(id.handle, now);
        }
    }

    /// The provider has reset or destroyed the QP. Work that is pending goes without completions.
    pub fn disconnect(&mut self, id: QpId) -> Option<()> {
        let qp = self.qps.find(id)?;
        let (cqs, now) = ([Some(qp.send_cq), qp.recv_cq], self.ticker.now());
        if qp.queue().is_some() {
            // Tags mean nothing once the ledger is gone.
            self.drain(cqs[0]?, now);
        }
        self.set_holding(id.handle, false);
        let qp = self.qps.find(id)?;
        let was_paced = matches!(std::mem::replace(&mut qp.stage, Stage::Unpaced), Stage::Paced(_));
        qp.is_paused = false;
        if let (Some((flow, _)), Some(service)) = (qp.flow.take(), &mut self.service) {
            service.client.deregister(flow);
            service.wake_by(service.client.deadline());
        }
        if was_paced && let Some(cq) = self.cqs.get(qp.send_cq) {
            cq.reserved -= qp.slots;
            qp.count_pending(cq);
        }
        for handle in cqs.into_iter().flatten() {
            if let (Some(cq), false) = (self.cqs.get(handle), self.traits.keeps_completions) {
                cq.stash.retain(|(wc, _)| wc.qpn != id.number);
            }
        }
        Some(())
    }

    pub fn remove_qp(&mut self, id: QpId) {
        if self.disconnect(id).is_some() {
            self.qps.remove(id.handle);
        }
    }

    /// In the child of a fork: the parent goes on with the flows and with all that is held.
    pub fn inherit(&mut self) {
        self.is_inherited = true;
        if let Some(service) = self.service.take() {
            service.leave_to_parent();
        }
        for handle in self.holding.clone() {
            self.set_holding(handle, false);
        }
        for qp in self.qps.values() {
            qp.flow = None;
            if let Some(queue) = qp.queue() {
                queue.discard_held();
                queue.fail();
            }
        }
    }
}

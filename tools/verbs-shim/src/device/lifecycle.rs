//! QPs and CQs come, connect, fail and go.

use super::cq::Cq;
use super::qp::{Asked, Connection, Stage};
use super::{Device, Qp, QpId};
use crate::notes;
use crate::provider::RawCq;
use crate::queue::{Immediates, Promise, Request, SendQueue};
use rocecc_client::{Client, Registration, State, Traits};
use rocecc_core::pacer::{self, scheduler::FlowKey};
use rocecc_core::units::Time;
use std::ffi::c_int;
use std::fmt::Display;
use std::time::Duration;

/// Most programs spin, and then post on time. This much lead covers their loop.
const WAKE_SLACK: Duration = Duration::from_micros(2);

impl Device {
    pub fn add_cq(
        &mut self,
        handle: u32,
        raw: RawCq,
        asked: u32,
        channel: Option<i32>,
        immediates: Immediates,
    ) {
        self.nic.cqs.insert(handle, Box::new(Cq::new(raw, asked, channel, immediates)));
    }

    /// `None` if the CQ is not the library's.
    pub fn resize_cq(&mut self, handle: u32, size: u32) -> Option<c_int> {
        self.nic.cqs.find(handle)?;
        self.drain(handle);
        let (cq, most) = (&mut self.nic.cqs[handle], self.traits.max_cq_size);
        if (size as usize) < cq.stash.len() {
            return Some(libc::EINVAL);
        }
        // The program sees the size. A CQ that can be resized gets more when a QP needs it.
        let padded = size.saturating_add(cq.room.reserved);
        Some(cq.resize(size, if (1..=most).contains(&size) { padded.min(most) } else { size }))
    }

    /// Whether a new RC QP that completes to this CQ can be paced.
    pub fn can_pace(&mut self, send_cq: u32) -> Result<(), &'static str> {
        self.ended.map_or(Ok(()), Err)?;
        self.nic.cqs.find(send_cq).map(drop).ok_or("their CQ was not made through libibverbs")
    }

    /// Tells the user of a QP that is left to the provider.
    pub fn refuse(&mut self, why: impl Display) {
        self.has_refused = true;
        notes::unpaced(format_args!("some QPs on {}", self.traits.name), why);
    }

    pub fn has_refused(&self) -> bool {
        self.has_refused
    }

    /// Its send CQ is the library's.
    pub fn add_qp(&mut self, qp: Qp) {
        // The handle's last owner is gone, but the thread that destroyed it has yet to say so.
        if let Some(old) = self.nic.qps.find(qp.id.handle).map(|old| old.id) {
            self.remove_qp(old);
        }
        self.nic.cqs[qp.send_cq].senders += 1;
        self.nic.qps.insert(qp.id.handle, Box::new(qp));
    }

    /// What the program was promised, and the route that it asked for.
    pub fn describe(&mut self, id: QpId) -> Option<(Promise, Option<Asked>)> {
        let qp = self.nic.qps.identify(id)?;
        Some((qp.promise, qp.connection.map(|connection| connection.asked)))
    }

    /// The class to connect with, in place of the program's `own`.
    pub fn traffic_class(&self, own: u8) -> u8 {
        self.nic.daemon.as_ref().map_or(own, |daemon| daemon.traffic_class(own))
    }

    /// The QP is about to reach RTR.
    pub fn connect(&mut self, id: QpId, registration: Registration, asked: Asked) {
        // Completions left from an earlier QP of this number must not count as its tails.
        let recv_cq = self.nic.qps.identify(id).and_then(|qp| qp.recv_cq);
        if let Some(cq) = recv_cq.filter(|&cq| {
            self.traits.is_software
                && self.nic.cqs.find(cq).is_some_and(|cq| cq.attendance.has_polled())
        }) {
            self.drain(cq);
        }
        let (Some(qp), Some(daemon)) = (self.nic.qps.identify(id), &mut self.nic.daemon) else {
            return;
        };
        if let State::Unpaced(reason) = daemon.state() {
            notes::unpaced(&self.traits.name, reason);
        }
        let flow = daemon.register_with(registration, Traits::new(asked.service_level, false));
        let is_local = registration.gid == registration.peer_gid;
        qp.connection = Some(Connection::new(flow, registration.mtu, asked, is_local));
        self.nic.by_number.insert(id.number, id.handle);
        self.wake_for_daemon();
    }

    fn wake_for_daemon(&mut self) {
        if let (Some(thread), Some(at)) =
            (&mut self.thread, self.nic.daemon.as_ref().map(Client::deadline))
        {
            thread.wake_by(at);
        }
    }

    /// The QP has reached RTS.
    pub fn make_ready(&mut self, id: QpId, max_rd_atomic: u8) {
        if let Some(qp) = self.nic.qps.identify(id)
            && let (Stage::Unpaced, Some(_)) = (&qp.stage, qp.connection)
        {
            qp.stage = Stage::Ready { max_rd_atomic };
        }
    }

    /// At the first post. `None` if the QP is left to the provider after all.
    #[cold]
    pub(super) fn begin_pacing(&mut self, handle: u32, max_rd_atomic: u8) -> Option<FlowKey> {
        let qp = &mut self.nic.qps[handle];
        qp.stage = Stage::Unpaced;
        let cq = &mut self.nic.cqs[qp.send_cq];
        if self.ended.is_some() {
            return None;
        }
        if !cq.reserve(qp.slots, self.traits.max_cq_size) {
            self.refuse(
                "their CQ is as large as any can be, with no room for the pacer's completions",
            );
            return None;
        }
        let mut queue = SendQueue::new(handle, qp.promise, cq.immediates, max_rd_atomic);
        if qp.connection.is_some_and(|it| it.may_have_lanes(self.nic.daemon.as_ref())) {
            queue.signal_next();
        }
        let key = self.add_flow(handle);
        self.nic.qps[handle].stage = Stage::Paced(key, queue);
        Some(key)
    }

    fn add_flow(&mut self, handle: u32) -> FlowKey {
        let qp = &self.nic.qps[handle];
        let mtu = qp.connection.expect("a QP is paced only while it is connected").mtu;
        let wake_slack = self.clock().to_fabric(WAKE_SLACK);
        self.scheduler.add(handle as usize, pacer::Config { mtu, slots: qp.slots, wake_slack })
    }

    /// Takes what a paced QP holds, and leaves the QP exempt.
    pub(super) fn take_held(&mut self, handle: u32, now: Time) -> Vec<Request> {
        let exempt = self.add_flow(handle);
        let Stage::Paced(key, _) = &mut self.nic.qps[handle].stage else {
            unreachable!("only a paced QP holds work");
        };
        let held = self.scheduler.remove(std::mem::replace(key, exempt));
        let cq = &mut self.nic.cqs[self.nic.qps[handle].send_cq];
        cq.held = cq.held.saturating_sub(held.len());
        self.scheduler.exempt(exempt, now, &mut self.nic);
        held
    }

    /// The program has moved the QP to the error state. What is held goes to the provider, which
    /// flushes it in order.
    pub fn fail(&mut self, id: QpId) {
        let now = self.now();
        let Some(qp) = self.nic.qps.identify(id) else { return };
        qp.multipath.iter_mut().for_each(|multipath| multipath.close());
        match qp.key() {
            Some(key) => self.scheduler.exempt(key, now, &mut self.nic),
            None => qp.stage = Stage::Unpaced,
        }
        self.settle(now);
    }

    /// Keeps the thread off a QP while the program resets or destroys it, which may take long.
    pub fn pause(&mut self, id: QpId, is_paused: bool) {
        let now = self.now();
        let Some(qp) = self.nic.qps.identify(id) else { return };
        qp.is_paused = is_paused;
        if let (Some(key), false) = (qp.key(), is_paused) {
            self.scheduler.reconsider(key, now, &mut self.nic);
            self.settle(now);
        }
    }

    /// The provider has reset or destroyed the QP. Work that is pending goes without completions.
    pub fn disconnect(&mut self, id: QpId) {
        let Some(qp) = self.nic.qps.identify(id) else { return };
        let (send_cq, recv_cq) = (qp.send_cq, qp.recv_cq);
        qp.is_paused = true;
        if let (Some(multipath), Some(recv_cq)) = (&mut qp.multipath, recv_cq) {
            multipath.is_closed = true;
            // Lengths cannot be restored once the mailbox is gone.
            if self.nic.cqs.find(recv_cq).is_some() {
                self.drain(recv_cq);
            }
        }
        if self.nic.qps[id.handle].key().is_some() {
            // Tags mean nothing once the ledger is gone.
            self.drain(send_cq);
        }
        self.end_multipath(id.handle);
        self.nic.by_number.remove(&id.number);
        let (qp, cq) = (&mut self.nic.qps[id.handle], &mut self.nic.cqs[send_cq]);
        if let Stage::Paced(key, queue) = std::mem::replace(&mut qp.stage, Stage::Unpaced) {
            cq.held = cq.held.saturating_sub(self.scheduler.remove(key).len());
            cq.room.reserved -= qp.slots;
            cq.forget(queue.pending());
        }
        qp.is_paused = false;
        if let (Some(connection), Some(daemon)) = (qp.connection.take(), &mut self.nic.daemon) {
            daemon.deregister(connection.flow);
        }
        if std::mem::take(&mut cq.room.is_awaited) {
            let now = self.now();
            self.offer_room(now);
            self.settle(now);
        }
        self.wake_for_daemon();
        for handle in [Some(send_cq), recv_cq].into_iter().flatten() {
            let Some(cq) = self.nic.cqs.find(handle) else { continue };
            if !self.traits.is_software {
                cq.stash.retain(|(wc, _)| wc.qpn != id.number);
            }
        }
    }

    pub fn remove_qp(&mut self, id: QpId) {
        self.disconnect(id);
        if let Some(send_cq) = self.nic.qps.identify(id).map(|qp| qp.send_cq) {
            self.nic.qps.remove(id.handle);
            self.nic.cqs[send_cq].senders -= 1;
        }
    }
}

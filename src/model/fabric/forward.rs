//! A packet's way through a port: admission, queueing, marking and transmission.

use super::buffer::Admission;
use super::packet::{Header, Kind, NONE, PRIORITIES, Packet, PacketId, Slot, Telemetry};
use super::routes::{PortId, reverse};
use super::{Event, Fabric, Hop, Notice, PAUSE_FRAME, Step, nanos_up};
use rand::Rng;
use rocecc_core::cc::Marking;
use rocecc_core::units::{Bytes, Span, Time};

/// RED: no marks up to `kmin`, a chance rising to `pmax` at `kmax`, and all above.
#[inline]
pub(super) fn marking_chance(ecn: &Marking, queue: Bytes) -> f64 {
    if queue <= ecn.kmin {
        0.0
    } else if queue > ecn.kmax {
        1.0
    } else {
        ecn.pmax * ((queue - ecn.kmin) / (ecn.kmax - ecn.kmin))
    }
}

impl<P: Packet> Fabric<P> {
    /// A packet's last bit reaches a switch.
    #[inline(always)]
    pub(super) fn reach_switch(&mut self, id: PacketId) {
        let Slot { header, ingress, .. } = self.store.slots[id as usize];
        let switch = self.routes.peer(ingress);
        let Some(mut egress) = self.routes.next_hop(switch, &header.tuple) else {
            return self.discard(id);
        };
        if self.adaptive.is_some() && header.kind == Kind::Data {
            egress = self.adapt(switch, &header, self.now()).unwrap_or(egress);
        }
        let (class, size) = (header.class(), header.size);
        let pool = &mut self.pools[switch as usize];
        let admission = if self.lossless >> class & 1 != 0 {
            let port = &mut self.ports[ingress as usize];
            pool.admit(&mut port.lanes[class].account, port.allowance, size)
        } else {
            pool.admit_lossy(self.ports[egress as usize].lanes[class].queued, size)
        };
        match admission {
            Admission::Accept => {}
            Admission::AcceptAndPause => self.send_pause(ingress, class, true),
            Admission::Drop
                if header.kind == Kind::Ack
                    && self.spares_acks
                    && self.lossless >> class & 1 != 0 =>
            {
                self.ports[ingress as usize].lanes[class].account.overdraw(size);
            }
            Admission::Drop => {
                self.ports[egress as usize].stats.drops += 1;
                return self.discard(id);
            }
        }
        if header.kind == Kind::Data && self.ports[egress as usize].detector.is_some() {
            self.detect(egress, &header);
        }
        self.enqueue(egress, id, &header);
    }

    #[inline(never)]
    fn detect(&mut self, egress: PortId, header: &Header) {
        let now = self.now();
        let port = &mut self.ports[egress as usize];
        let queue = port.lanes[header.class()].queued;
        let Some(detector) = &mut port.detector else {
            return;
        };
        if let Some(flows) = detector.arrive(now, header.flow(), header.size, queue) {
            port.stats.notices += 1;
            let (switch, rate) = (port.stats.node, port.stats.rate);
            self.outbox.push_back(Event::Notice(Notice { switch, about: *header, flows, rate }));
        }
    }

    #[inline(always)]
    pub(super) fn enqueue(&mut self, egress: PortId, id: PacketId, header: &Header) {
        let now = self.now();
        let port = &mut self.ports[egress as usize];
        let class = header.class();
        if !port.armed && port.free_at <= now && !port.is_paused(class) {
            return self.transmit(egress, id, now);
        }
        let mut queue = class;
        if port.stats.on_switch {
            port.lanes[class].queued += u64::from(header.size);
            port.stats.queue.set(now, port.stats.queue.bytes + u64::from(header.size));
        } else if header.kind == Kind::Ack {
            queue += PRIORITIES;
        }
        port.push(&mut self.store.slots, queue, id);
        self.arm(egress);
    }

    /// A port is visited only while packets wait for it, which saves an event on an idle link.
    #[inline(always)]
    pub(super) fn arm(&mut self, egress: PortId) {
        let port = &mut self.ports[egress as usize];
        if !port.armed && port.has_work() {
            port.armed = true;
            self.agenda.push(nanos_up(port.free_at), Step::Serve.of(egress));
        }
    }

    /// A port has become free.
    #[inline(always)]
    pub(super) fn serve(&mut self, egress: PortId) {
        let now = self.now();
        let port = &mut self.ports[egress as usize];
        port.armed = false;
        let Some(id) = port.pop(&self.store.slots) else {
            return;
        };
        if port.stats.on_switch {
            let header = &self.store.slots[id as usize].header;
            port.lanes[header.class()].queued -= u64::from(header.size);
            port.stats.queue.set(now, port.stats.queue.bytes - u64::from(header.size));
        }
        self.store.warm(self.store.slots[id as usize].next);
        // Events fall on whole nanoseconds; starting where the last packet ended keeps rates exact.
        let start = if now - port.free_at < Span::nanos(1) { port.free_at } else { now };
        self.transmit(egress, id, start);
        self.arm(egress);
    }

    #[inline(always)]
    fn transmit(&mut self, egress: PortId, id: PacketId, start: Time) {
        let slot = &mut self.store.slots[id as usize];
        let (header, ingress) = (slot.header, std::mem::replace(&mut slot.ingress, egress));
        if self.ports[egress as usize].stats.on_switch {
            self.leave_switch(egress, id, &header, start);
        } else {
            self.leave_host(egress, id, &header, start);
        }
        let port = &mut self.ports[egress as usize];
        let mut duration = port.transmit_time(header.size);
        if self.whole_nanoseconds {
            duration = Span::nanos(duration.as_nanos());
        }
        port.free_at = start + duration;
        let stats = &mut port.stats;
        let before = stats.sent_bytes;
        stats.sent_bytes += Bytes::new(header.size.into());
        stats.sent_packets += 1;
        if header.kind == Kind::Data {
            stats.first_data.get_or_insert((start, before));
            stats.last_data = (port.free_at, stats.sent_bytes);
        }
        if port.loss > 0.0 && header.kind != Kind::Other && self.rng.random::<f64>() < port.loss {
            stats.lost += 1;
            self.discard(id);
        } else {
            let step = if port.to_switch { Step::ReachSwitch } else { Step::ReachHost }.of(id);
            self.agenda.push(nanos_up(port.free_at + port.delay), step);
        }
        if ingress != NONE {
            self.release(ingress, &header);
        }
    }

    #[inline(always)]
    fn leave_host(&mut self, egress: PortId, id: PacketId, header: &Header, start: Time) {
        self.store.body(id).leave_host(start);
        if header.kind != Kind::Data {
            return;
        }
        if self.backlogs.is_empty() {
            self.departures.push_back((header.qp, start));
        } else {
            self.draw_from_backlog(egress, header.flow());
        }
    }

    #[inline(never)]
    fn draw_from_backlog(&mut self, egress: PortId, flow: u64) {
        let backlog = self.backlogs.get_mut(&flow);
        if let Some(next) = backlog.and_then(|backlog| backlog.pop(&self.store.slots)) {
            let class = self.store.slots[next as usize].header.class();
            self.ports[egress as usize].push(&mut self.store.slots, class, next);
        } else {
            self.backlogs.remove(&flow);
        }
    }

    #[inline(always)]
    fn leave_switch(&mut self, egress: PortId, id: PacketId, header: &Header, start: Time) {
        let port = &mut self.ports[egress as usize];
        let behind = Bytes::new(port.lanes[header.class()].queued);
        if behind > port.ecn.kmin
            && header.ecn_capable
            && self.rng.random::<f64>() < marking_chance(&port.ecn, behind)
        {
            port.stats.marks += 1;
            self.store.body(id).mark();
        }
        let queue = port.stats.queue.bytes;
        if header.telemetry == Telemetry::Int {
            let (rate, sent) = (port.stats.rate, port.stats.sent_bytes);
            self.store.body(id).stamp(Hop { rate, at: start, sent, queue: Bytes::new(queue) });
        }
        if let Some(encoder) = &self.pint {
            let load = port.load.update(start, header.size, queue);
            if header.telemetry == Telemetry::Pint {
                self.store.body(id).digest(encoder.encode(load, self.rng.random()));
            }
        }
        if let Some(detector) = &mut port.detector
            && header.kind == Kind::Data
        {
            detector.depart(header.flow(), header.size);
        }
        if self.tap {
            let packet = self.store.body(id).clone();
            self.outbox.push_back(Event::Forwarded { port: egress, packet });
        }
    }

    /// Returns a departed packet's bytes to the buffer.
    #[inline(always)]
    fn release(&mut self, ingress: PortId, header: &Header) {
        let port = &mut self.ports[ingress as usize];
        let pool = &mut self.pools[port.stats.peer as usize];
        let class = header.class();
        if self.lossless >> class & 1 == 0 {
            pool.release_lossy(header.size);
        } else if pool.release(&mut port.lanes[class].account, port.allowance, header.size) {
            self.send_pause(ingress, class, false);
        }
    }

    /// A pause frame goes before everything queued, but waits for the packet being sent.
    #[cold]
    fn send_pause(&mut self, target: PortId, class: usize, pause: bool) {
        let (port, priority) = (reverse(target), class as u8);
        let now = self.now();
        let back = &mut self.ports[port as usize];
        back.stats.pauses_sent = back.stats.pauses_sent.saturating_add(pause.into());
        let arrival = back.free_at.max(now) + back.transmit_time(PAUSE_FRAME) + back.delay;
        let step = if pause { Step::Pause } else { Step::Resume };
        self.agenda
            .push(nanos_up(arrival), step.of(target * PRIORITIES as u32 + u32::from(priority)));
        if self.tap {
            self.outbox.push_back(Event::Pause { port, priority, pause });
        }
    }

    /// A pause or a resume has arrived. `queue` counts the priorities of all ports.
    #[cold]
    pub(super) fn set_paused(&mut self, queue: u32, paused: bool) {
        let (now, port) = (self.now(), queue / PRIORITIES as u32);
        self.ports[port as usize].set_paused(now, queue as usize % PRIORITIES, paused);
        self.arm(port);
    }

    #[cold]
    pub(super) fn discard(&mut self, id: PacketId) {
        self.discarded += Bytes::new(self.store.slots[id as usize].header.size.into());
        self.store.remove(id);
    }
}

//! CE marks on incoming data, which only Soft-RoCE shows.

use rocecc_core::cc::Feedback;
use rocecc_core::control::{FlowId, Notification, Probe, Receiver};
use rocecc_core::units::Bytes;
use rocecc_core::wire::{Bth, Frame};

use super::Sources;

#[derive(Debug, Default)]
pub(super) struct Marks {
    /// For what the peer writes or sends, which the peer must slow.
    pushed: Receiver,
    /// For what this end reads, which this end must slow.
    pulled: Receiver,
}

impl Marks {
    pub fn subscribe_peer(&mut self, probe: Probe) {
        self.pushed.subscribe(probe);
    }

    pub fn subscribe_self(&mut self, probe: Probe) {
        self.pulled.subscribe(probe);
    }
}

impl Sources<'_> {
    pub(super) fn on_mark(&mut self, frame: &Frame<&[u8]>, bth: Bth) {
        self.stats.marked_packets += 1;
        // Marks on traffic that nobody registered are no fault.
        let Ok(id) = self.flow_with(frame.source(), bth.destination_qpn) else {
            return;
        };
        let payload = Bytes::new(frame.roce_payload_len().unwrap_or(0) as u64);
        let (now, state) = (self.clock.now(), &mut self.flows[id].sources);
        state.marks_received += 1;
        let due = match bth.opcode.is_read_response() {
            true => (None, state.marks.pulled.on_mark(payload, now)),
            false => (state.marks.pushed.on_mark(payload, now), None),
        };
        self.notify(id, due);
    }

    /// Sends what had to wait for the gap after the flow's last notification.
    pub fn release_held(&mut self, id: FlowId) {
        let (now, marks) = (self.clock.now(), &mut self.flows[id].sources.marks);
        let due = (marks.pushed.on_timer(now), marks.pulled.on_timer(now));
        self.notify(id, due);
    }

    fn notify(&mut self, id: FlowId, (peer, own): (Option<Notification>, Option<Notification>)) {
        match peer {
            Some(Notification::Cnp) => self.send_cnp(id),
            Some(Notification::Echo(marked)) => self.send_echo(id, marked),
            None => {}
        }
        match own {
            Some(Notification::Cnp) => self.signal(id, Feedback::Cnp),
            Some(Notification::Echo(marked)) => drop(self.take_echo(id, marked)),
            None => {}
        }
        let marks = &self.flows[id].sources.marks;
        self.held.set(id, marks.pushed.deadline().min(marks.pulled.deadline()));
    }
}

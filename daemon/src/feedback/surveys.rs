//! The packets by which steering learns about paths that no flow is on.

use rocecc_core::cc::Signal;
use rocecc_core::control::FlowId;
use rocecc_core::paths::Label;
use rocecc_core::units::Span;
use rocecc_core::wire::{FlowKey, Message, Probe, Telemetry, Trailer};

use super::Sources;
use crate::engine::stats::Kind;
use crate::net::Path;

/// No NIC has so many QPs, so the peer's drops what is sent there and its daemon is spared.
const NOBODY: u32 = 0xff_fffe;

/// A survey's probe is a baseline one, whose gap has no other use and comes back in the reply.
pub(super) fn surveyed(probe: &Probe) -> Option<Label> {
    Label::new(probe.gap.as_nanos().try_into().ok()?).filter(|_| probe.baseline)
}

impl Sources<'_> {
    fn along(&self, id: FlowId, label: Label) -> Path {
        Path { source_port: label.source_port(), ..self.flows[id].data_path() }
    }

    /// False if it could not be sent.
    pub fn send_trace(&mut self, id: FlowId, label: Label) -> bool {
        self.endpoint.send_trace(self.along(id, label), NOBODY).is_ok()
    }

    pub fn send_train(&mut self, id: FlowId, label: Label, packets: u32) {
        (0..packets).for_each(|_| self.send_full_probe(id, label, NOBODY, Kind::Train));
    }

    pub fn send_survey(&mut self, id: FlowId, label: Label) {
        if let Some(qpn) = self.peers.qpn_of(self.flows[id].ends().1) {
            self.send_full_probe(id, label, qpn, Kind::Probe);
        }
    }

    fn send_full_probe(&mut self, id: FlowId, label: Label, qpn: u32, kind: Kind) {
        let qp = &self.flows[id].registration;
        let message = Message::Probe(Probe {
            flow: FlowKey { sender_qpn: qp.qpn, receiver_qpn: qp.peer_qpn },
            wants: Signal::Rtt,
            gap: Span::nanos(label.get().into()),
            sent_at: self.clock.now(),
            baseline: true,
            marked: false,
            telemetry: Telemetry::default(),
        });
        let (path, len) = (self.along(id, label), qp.mtu.get() as usize);
        let sent = self.endpoint.send_datagram(path, qpn, (message, Trailer::default()), len);
        self.count_sent(kind, sent);
    }
}

//! What a switch does for rocecc: it stamps probes, and sends notices.

use std::net::IpAddr;

use super::{
    CONTROL_PORT, Envelope, Frame, Mac, Message, Notice, Opcode, Probe, Telemetry, TrafficClass,
    ethernet,
};
use crate::cc::Hop;
use crate::units::Rate;

impl<B: AsRef<[u8]>> Frame<B> {
    /// The probe that this frame carries. Its `wants` says which stamp it asks for.
    pub fn probe(&self) -> Option<Probe> {
        self.bth().filter(|bth| bth.opcode == Opcode::UD_SEND)?;
        match Message::parse(self.roce_payload()?) {
            Ok(Message::Probe(probe)) => Some(probe),
            _ => None,
        }
    }
}

/// Each of these leaves a frame that is not a probe alone, and keeps a probe's ICRC valid.
impl<B: AsRef<[u8]> + AsMut<[u8]>> Frame<B> {
    /// Adds an egress port's INT record.
    pub fn stamp_hop(&mut self, hop: Hop) {
        self.stamp(|telemetry| telemetry.push(hop));
    }

    /// Keeps the larger of `code` and the probe's own.
    pub fn stamp_pint(&mut self, code: u8) {
        self.stamp(|telemetry| telemetry.pint = telemetry.pint.max(Some(code)));
    }

    /// Says that this switch sends FACC notices, so that their absence means no congestion.
    pub fn stamp_notifies(&mut self) {
        self.stamp(|telemetry| telemetry.notifies = true);
    }

    fn stamp(&mut self, edit: impl FnOnce(&mut Telemetry)) {
        let Some(mut probe) = self.probe() else {
            return;
        };
        edit(&mut probe.telemetry);
        let stamped = Message::Probe(probe).to_bytes();
        self.edit_roce_payload(|payload| payload[..stamped.len()].copy_from_slice(&stamped));
    }
}

/// The Ethernet frame that tells the sender of `data` that it is one of `flows` on a congested
/// port. `None` unless `data` is a RoCEv2 Ethernet frame of the switch's address family.
pub fn notice_frame(
    data: &Frame<impl AsRef<[u8]>>,
    (switch_mac, switch_address): (Mac, IpAddr),
    flows: u32,
    port_rate: Rate,
) -> Option<Vec<u8>> {
    let receiver_qpn = data.bth()?.destination_qpn;
    let notice = Notice { receiver: data.destination(), receiver_qpn, flows, port_rate };
    let envelope = Envelope {
        source: switch_address,
        destination: data.source(),
        traffic_class: TrafficClass::CONTROL,
        source_port: CONTROL_PORT,
        id: 0,
    };
    let sender_mac = *data.as_bytes().get(6..)?.first_chunk()?;
    let packet = envelope.udp(CONTROL_PORT, &Message::Notice(notice).to_bytes());
    (switch_address.is_ipv4() == data.source().is_ipv4())
        .then(|| ethernet(switch_mac, sender_mac, &packet))
}

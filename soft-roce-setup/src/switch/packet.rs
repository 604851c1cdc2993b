//! Real frames as the fabric model's packets.

use super::Faults;
use crate::lab::network::{SWITCH_ADDRESS, SWITCH_MAC};
use etherparse::{Ethernet2Header, IpDscp, IpEcn, Ipv4Header};
use rocecc_core::cc::{Hop, Signal};
use rocecc_core::units::Time;
use rocecc_core::wire::{self, CONTROL_PORT, Frame, Opcode};
use rocecc_model::fabric::{self, FRAMING, Header, Kind, NodeId, Notice, Telemetry, Tuple};
use std::collections::HashMap;

/// Enough of a frame to hold every header.
const HEADERS: usize = 128;
const MAX_FLOWS: usize = 1 << 16;

#[derive(Clone)]
pub struct Packet {
    pub frame: Frame<Vec<u8>>,
    pub left_host: Time,
    pub is_marked: bool,
    pub shows_marks: bool,
}

impl Packet {
    pub fn payload(&self) -> u64 {
        self.frame.roce_payload_len().unwrap_or(0) as u64
    }
}

impl fabric::Packet for Packet {
    fn mark(&mut self) {
        self.is_marked = true;
        if self.shows_marks {
            self.frame.mark_ce();
        }
    }

    fn stamp(&mut self, hop: Hop) {
        self.frame.stamp_hop(hop);
    }

    fn digest(&mut self, code: u16) {
        self.frame.stamp_pint(code.try_into().unwrap_or(u8::MAX));
    }

    fn leave_host(&mut self, now: Time) {
        self.left_host = now;
    }
}

/// What the switches will do with a frame from `src` to `dst`.
pub fn classify(
    frame: Frame<Vec<u8>>,
    src: NodeId,
    dst: NodeId,
    faults: &Faults,
) -> (Header, Packet) {
    let frame = if faults.clear_dscp || faults.clear_ecn {
        bleach(&frame, faults).unwrap_or(frame)
    } else {
        frame
    };
    let (src_port, dst_port) =
        frame.ports().map_or((0, 0), |ports| (ports.source, ports.destination));
    let bth = frame.bth();
    let header = Header {
        tuple: Tuple { src, dst, src_port, dst_port },
        qp: bth.map_or(0, |bth| bth.destination_qpn),
        size: frame.as_bytes().len() as u32 + FRAMING,
        priority: frame.traffic_class().priority(),
        kind: kind(bth.map(|bth| bth.opcode), dst_port),
        ecn_capable: frame.traffic_class().is_ecn_capable(),
        telemetry: match frame.probe().filter(|_| !faults.no_stamps).map(|probe| probe.wants) {
            Some(Signal::Int) => Telemetry::Int,
            Some(Signal::Pint) => Telemetry::Pint,
            _ => Telemetry::None,
        },
    };
    (header, Packet { frame, left_host: Time::ZERO, is_marked: false, shows_marks: true })
}

fn kind(opcode: Option<Opcode>, port: u16) -> Kind {
    match opcode {
        Some(opcode) if opcode.is_rc_ack() => Kind::Ack,
        Some(Opcode::CNP | Opcode::UD_SEND) => Kind::Control,
        // READ and atomic requests too, since they must keep their place among a QP's packets.
        Some(_) => Kind::Data,
        None if port == CONTROL_PORT => Kind::Control,
        None => Kind::Other,
    }
}

/// An untagged IPv4 frame as a misconfigured network would rewrite it.
fn bleach(frame: &Frame<Vec<u8>>, faults: &Faults) -> Option<Frame<Vec<u8>>> {
    let (ethernet, packet) = frame.as_bytes().split_at_checked(Ethernet2Header::LEN)?;
    let (mut header, rest) = Ipv4Header::from_slice(packet).ok()?;
    if faults.clear_dscp {
        header.dscp = IpDscp::ZERO;
    }
    if faults.clear_ecn {
        header.ecn = IpEcn::ZERO;
    }
    header.header_checksum = header.calc_header_checksum();
    Frame::from_ethernet([ethernet, &header.to_bytes(), rest].concat()).ok()
}

/// The part of FACC's switches that deals in real packets.
#[derive(Default)]
pub struct Notifier {
    /// The headers of a packet of each flow, from which its notices are addressed.
    flows: HashMap<(NodeId, NodeId, u32), Frame<Vec<u8>>>,
}

impl Notifier {
    pub fn see(&mut self, header: &Header, frame: &mut Frame<Vec<u8>>) {
        if header.kind != Kind::Data {
            return frame.stamp_notifies();
        }
        if self.flows.len() >= MAX_FLOWS {
            self.flows.clear();
        }
        let headers = &frame.as_bytes()[..HEADERS.min(frame.as_bytes().len())];
        if !self.flows.contains_key(&flow(header))
            && let Ok(headers) = Frame::from_ethernet(headers.to_vec())
        {
            self.flows.insert(flow(header), headers);
        }
    }

    pub fn packet_for(&self, notice: &Notice) -> Option<(Header, Packet)> {
        let data = self.flows.get(&flow(&notice.about))?;
        let bytes = wire::notice_frame(
            data,
            (SWITCH_MAC, SWITCH_ADDRESS.into()),
            notice.flows,
            notice.rate,
        )?;
        Some(classify(
            Frame::from_ethernet(bytes).ok()?,
            notice.switch,
            notice.about.tuple.src,
            &Faults::default(),
        ))
    }
}

fn flow(header: &Header) -> (NodeId, NodeId, u32) {
    (header.tuple.src, header.tuple.dst, header.qp)
}

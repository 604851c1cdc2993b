//! What the daemons' packets take on an IPv4 wire, measured from the formats that they really send.

use rocecc_core::cc::Signal;
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_core::wire::{self, Datagram, Echo, Envelope, FlowKey, Message, Probe, TrafficClass};
use rocecc_model::fabric::FRAMING;
use std::net::Ipv4Addr;
use std::sync::LazyLock;

pub struct Sizes {
    /// With no room for telemetry.
    pub probe: u32,
    /// One switch's telemetry.
    pub record: u32,
    pub cnp: u32,
    pub echo: u32,
    /// With nothing to say.
    pub announcement: u32,
}

pub static SIZES: LazyLock<Sizes> = LazyLock::new(|| {
    let (source, flow) = (Ipv4Addr::UNSPECIFIED.into(), FlowKey::default());
    let traffic_class = TrafficClass::CONTROL;
    let envelope = Envelope { source, destination: source, traffic_class, source_port: 0, id: 0 };
    let framed = |ip: Vec<u8>| wire::ethernet([0; 6], [0; 6], &ip).len() as u32 + FRAMING;
    let udp = |message: Message| framed(envelope.udp(wire::CONTROL_PORT, &message.to_bytes()));
    let probe = Message::Probe(Probe {
        flow,
        wants: Signal::Rtt,
        gap: Span::ZERO,
        sent_at: Time::ZERO,
        baseline: false,
        marked: false,
        telemetry: wire::Telemetry::default(),
    });
    let datagram = Datagram { source_qpn: 0, destination_qpn: 0, qkey: wire::QKEY };
    Sizes {
        probe: framed(envelope.ud_send(datagram, &probe.to_bytes())),
        record: size_of::<wire::Record>() as u32,
        cnp: framed(envelope.cnp(0)),
        echo: udp(Message::Echo(Echo { flow, marked: Bytes::ZERO })),
        announcement: udp(Message::Announcement(&[])),
    }
});

#[test]
fn they_are_those_that_the_documented_figures_assume() {
    let Sizes { probe, record, cnp, echo, announcement } = *SIZES;
    assert_eq!([probe, record, cnp, echo, announcement], [118, 12, 98, 86, 70]);
}

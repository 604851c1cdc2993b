//! Traces: packets that expire at the second switch, which then names itself in an ICMP error.

use super::ROCE_PORT;
use etherparse::{
    Ipv4HeaderSlice, Ipv6HeaderSlice, LaxSlicedPacket, PacketBuilder, TransportSlice,
};
use std::net::{IpAddr, Ipv4Addr};

pub const TRACE_HOPS: u8 = 2;
/// ICMP's and ICMPv6's types for "time exceeded".
pub const TIME_EXCEEDED: [u8; 2] = [11, 3];
const ICMP_HEADER_LEN: usize = 8;
/// An IPv4 header and the ports after it: the least that a router must quote.
const QUOTED_LEN: usize = 28;

/// Makes a trace of an IP packet. Neither the invariant CRC nor UDP's checksum covers the hop limit,
/// and the kernel renews the header's checksum.
pub fn limit_hops(packet: &mut [u8]) {
    let is_v4 = packet.first().is_some_and(|byte| byte >> 4 == 4);
    if let Some(limit) = packet.get_mut(if is_v4 { 8 } else { 7 }) {
        *limit = TRACE_HOPS;
    }
}

/// The destination and the source port of the RoCE packet that an error quotes. A raw socket gives
/// `error` with its IP header under IPv4, and without under IPv6.
pub fn expired(error: &[u8], is_v4: bool) -> Option<(IpAddr, u16)> {
    let start = if is_v4 { Ipv4HeaderSlice::from_slice(error).ok()?.slice().len() } else { 0 };
    let (header, quoted) = error.get(start..)?.split_at_checked(ICMP_HEADER_LEN)?;
    let destination: IpAddr = match is_v4 {
        true => Ipv4HeaderSlice::from_slice(quoted).ok()?.destination_addr().into(),
        false => Ipv6HeaderSlice::from_slice(quoted).ok()?.destination_addr().into(),
    };
    let TransportSlice::Udp(udp) = LaxSlicedPacket::from_ip(quoted).ok()?.transport? else {
        return None;
    };
    (header[0] == TIME_EXCEEDED[usize::from(!is_v4)] && udp.destination_port() == ROCE_PORT)
        .then(|| (destination, udp.source_port()))
}

/// What the switch at `from` answers to an IPv4 `packet` that has expired there.
pub fn time_exceeded(from: Ipv4Addr, packet: &[u8]) -> Option<Vec<u8>> {
    let (to, mut error) = (Ipv4HeaderSlice::from_slice(packet).ok()?.source(), Vec::new());
    let builder =
        PacketBuilder::ipv4(from.octets(), to, 64).icmpv4_raw(TIME_EXCEEDED[0], 0, [0; 4]);
    builder.write(&mut error, packet.get(..QUOTED_LEN)?).ok()?;
    Some(error)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Envelope, TrafficClass};

    fn trace(source: &str, destination: IpAddr) -> Vec<u8> {
        let (source, traffic_class) = (source.parse().unwrap(), TrafficClass::DATA);
        let mut packet =
            Envelope { source, destination, traffic_class, source_port: 0xc123, id: 1 }.cnp(1);
        limit_hops(&mut packet);
        packet
    }

    #[test]
    fn an_error_names_the_trace_that_it_answers() {
        let [v4, v6]: [IpAddr; 2] = ["10.0.1.2", "fd00::2"].map(|text| text.parse().unwrap());
        let packet = trace("10.0.0.1", v4);
        assert_eq!(Ipv4HeaderSlice::from_slice(&packet).unwrap().ttl(), 2);
        let error = time_exceeded(Ipv4Addr::new(10, 9, 9, 9), &packet).unwrap();
        assert_eq!(expired(&error, true), Some((v4, 0xc123)));
        assert!((0..error.len()).all(|len| expired(&error[..len], true).is_none()));

        let packet = trace("fd00::1", v6);
        assert_eq!(Ipv6HeaderSlice::from_slice(&packet).unwrap().hop_limit(), 2);
        let of_type = |kind| [&[kind, 0, 0, 0, 0, 0, 0, 0], &packet[..]].concat();
        assert_eq!([3, 1].map(|kind| expired(&of_type(kind), false)), [Some((v6, 0xc123)), None]);
    }
}

//! Building packets: CNPs, UD sends and plain UDP datagrams.

use std::net::{IpAddr, Ipv6Addr};

use etherparse::{EtherType, Ethernet2Header, IpNumber, Ipv4Header, Ipv6Header, UdpHeader};

use super::bth::{BTH_LEN, Bth, CNP_RESERVED_LEN, DETH_LEN, Opcode, ROCE_PORT};
use super::frame::UDP_LEN;
use super::icrc::{ICRC_LEN, icrc};
use super::{Mac, TrafficClass};

const HOP_LIMIT: u8 = 64;

/// The headers of a packet to be built. The methods return it from its IP header on.
///
/// Payloads are ours and small: none comes near the 64 KiB that IP allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub traffic_class: TrafficClass,
    pub source_port: u16,
    /// IPv4's identification. The invariant CRC covers it, and a raw socket replaces a zero.
    pub id: u16,
}

/// The queue pairs and key of a UD send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub source_qpn: u32,
    pub destination_qpn: u32,
    pub qkey: u32,
}

impl Envelope {
    /// A congestion notification for the QP that sent the marked data.
    pub fn cnp(&self, sender_qpn: u32) -> Vec<u8> {
        self.roce(Opcode::CNP, sender_qpn, &[0; CNP_RESERVED_LEN], &[])
    }

    /// A UD SEND, as a NIC would put it on the wire.
    pub fn ud_send(&self, datagram: Datagram, payload: &[u8]) -> Vec<u8> {
        let deth = u64::from(datagram.qkey) << 32 | u64::from(datagram.source_qpn & 0xff_ffff);
        let deth: [u8; DETH_LEN] = deth.to_be_bytes();
        self.roce(Opcode::UD_SEND, datagram.destination_qpn, &deth, payload)
    }

    /// An ordinary UDP datagram, with its checksum.
    pub fn udp(&self, destination_port: u16, payload: &[u8]) -> Vec<u8> {
        let mut udp = self.udp_header(destination_port, payload.len());
        udp.checksum = match (self.source, self.destination) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                udp.calc_checksum_ipv4_raw(from.octets(), to.octets(), payload)
            }
            (from, to) => udp.calc_checksum_ipv6_raw(v6(from).octets(), v6(to).octets(), payload),
        }
        .unwrap_or_default();
        let mut packet = self.ip_header(udp.length);
        packet.extend(udp.to_bytes());
        packet.extend(payload);
        packet
    }

    fn roce(&self, opcode: Opcode, qpn: u32, extension: &[u8], payload: &[u8]) -> Vec<u8> {
        let pad = payload.len().next_multiple_of(4) - payload.len();
        let bth = Bth { opcode, pad: pad as u8, destination_qpn: qpn, ack_request: false, psn: 0 };
        let len = BTH_LEN + extension.len() + payload.len() + pad + ICRC_LEN;
        let udp = self.udp_header(ROCE_PORT, len);
        let mut packet = self.ip_header(udp.length);
        let ip_header_len = packet.len();
        for part in [&udp.to_bytes(), &bth.emit()[..], extension, payload, &[0; 3][..pad]] {
            packet.extend_from_slice(part);
        }
        packet.extend(icrc(&packet, ip_header_len));
        packet
    }

    fn udp_header(&self, destination_port: u16, payload_len: usize) -> UdpHeader {
        UdpHeader {
            source_port: self.source_port,
            destination_port,
            length: (UDP_LEN + payload_len) as u16,
            checksum: 0,
        }
    }

    fn ip_header(&self, payload_len: u16) -> Vec<u8> {
        let mut packet = Vec::with_capacity(Ipv6Header::LEN + usize::from(payload_len));
        if let (IpAddr::V4(source), IpAddr::V4(destination)) = (self.source, self.destination) {
            let mut header = Ipv4Header {
                dscp: self.traffic_class.dscp().try_into().unwrap_or_default(),
                ecn: self.traffic_class.ecn().try_into().unwrap_or_default(),
                total_len: Ipv4Header::MIN_LEN_U16 + payload_len,
                identification: self.id,
                dont_fragment: true,
                time_to_live: HOP_LIMIT,
                protocol: IpNumber::UDP,
                source: source.octets(),
                destination: destination.octets(),
                ..Ipv4Header::default()
            };
            header.header_checksum = header.calc_header_checksum();
            packet.extend(header.to_bytes());
        } else {
            let header = Ipv6Header {
                traffic_class: self.traffic_class.0,
                payload_length: payload_len,
                next_header: IpNumber::UDP,
                hop_limit: HOP_LIMIT,
                source: v6(self.source).octets(),
                destination: v6(self.destination).octets(),
                ..Ipv6Header::default()
            };
            packet.extend(header.to_bytes());
        }
        packet
    }
}

pub(super) fn v6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

/// Puts an untagged Ethernet header in front of an IP packet.
pub fn ethernet(source: Mac, destination: Mac, ip_packet: &[u8]) -> Vec<u8> {
    let is_v6 = ip_packet.first().is_some_and(|byte| byte >> 4 == 6);
    let header = Ethernet2Header {
        source,
        destination,
        ether_type: if is_v6 { EtherType::IPV6 } else { EtherType::IPV4 },
    };
    [&header.to_bytes(), ip_packet].concat()
}

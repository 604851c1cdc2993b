//! A view of one IP packet, with or without its Ethernet header.

use std::net::IpAddr;

use etherparse::{EtherType, IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice, UdpHeaderSlice};

use super::bth::{BTH_LEN, Bth, ROCE_PORT};
use super::icrc::{ICRC_LEN, icrc};
use super::{Malformed, TrafficClass};

const ETHER_TYPE_AT: usize = 12;
const VLAN_TAG_LEN: usize = 4;
pub(super) const UDP_LEN: usize = 8;
const IPV4_CHECKSUM_AT: usize = 10;

/// An IPv4 or IPv6 packet whose headers were checked once. A capture may cut its tail off.
#[derive(Clone, Debug)]
pub struct Frame<B> {
    bytes: B,
    ip_at: usize,
    transport_at: usize,
    /// Where the IP header says that the packet ends.
    end: usize,
    source: IpAddr,
    destination: IpAddr,
    ports: Option<Ports>,
}

/// The ports of a UDP packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ports {
    pub source: u16,
    pub destination: u16,
}

impl<B: AsRef<[u8]>> Frame<B> {
    /// Reads an Ethernet frame, past any VLAN tags.
    pub fn from_ethernet(bytes: B) -> Result<Self, Malformed> {
        let mut at = ETHER_TYPE_AT;
        loop {
            let field = bytes.as_ref().get(at..at + 2).ok_or(Malformed::Truncated)?;
            match EtherType(u16::from_be_bytes([field[0], field[1]])) {
                EtherType::VLAN_TAGGED_FRAME | EtherType::PROVIDER_BRIDGING => at += VLAN_TAG_LEN,
                EtherType::IPV4 | EtherType::IPV6 => return Self::read(bytes, at + 2),
                _ => return Err(Malformed::NotIp),
            }
        }
    }

    /// Reads a packet that starts at its IP header.
    pub fn from_ip(bytes: B) -> Result<Self, Malformed> {
        Self::read(bytes, 0)
    }

    fn read(bytes: B, ip_at: usize) -> Result<Self, Malformed> {
        let packet = &bytes.as_ref()[ip_at..];
        let (source, destination, header_len, total_len, is_udp) =
            match packet.first().ok_or(Malformed::Truncated)? >> 4 {
                4 => {
                    let ip = Ipv4HeaderSlice::from_slice(packet).or(Err(Malformed::Truncated))?;
                    (
                        ip.source_addr().into(),
                        ip.destination_addr().into(),
                        ip.slice().len(),
                        usize::from(ip.total_len()),
                        ip.protocol() == IpNumber::UDP && !ip.is_fragmenting_payload(),
                    )
                }
                6 => {
                    let ip = Ipv6HeaderSlice::from_slice(packet).or(Err(Malformed::Truncated))?;
                    (
                        ip.source_addr().into(),
                        ip.destination_addr().into(),
                        ip.slice().len(),
                        ip.slice().len() + usize::from(ip.payload_length()),
                        ip.next_header() == IpNumber::UDP,
                    )
                }
                _ => return Err(Malformed::NotIp),
            };
        let transport = packet.get(header_len..total_len.min(packet.len()));
        let transport = transport.ok_or(Malformed::Truncated)?;
        let udp = is_udp.then(|| UdpHeaderSlice::from_slice(transport));
        let udp = udp.transpose().or(Err(Malformed::Truncated))?;
        Ok(Self {
            ip_at,
            transport_at: ip_at + header_len,
            end: ip_at + total_len,
            source,
            destination,
            ports: udp.map(|udp| Ports {
                source: udp.source_port(),
                destination: udp.destination_port(),
            }),
            bytes,
        })
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.as_ref()
    }

    pub fn into_inner(self) -> B {
        self.bytes
    }

    pub fn source(&self) -> IpAddr {
        self.source
    }

    pub fn destination(&self) -> IpAddr {
        self.destination
    }

    /// `None` unless the packet is UDP.
    pub fn ports(&self) -> Option<Ports> {
        self.ports
    }

    pub fn traffic_class(&self) -> TrafficClass {
        let ip = &self.as_bytes()[self.ip_at..];
        TrafficClass(match self.source {
            IpAddr::V4(_) => ip[1],
            IpAddr::V6(_) => ip[0] << 4 | ip[1] >> 4,
        })
    }

    /// What follows the UDP header, as far as it was captured.
    pub fn udp_payload(&self) -> Option<&[u8]> {
        self.ports?;
        let bytes = self.as_bytes();
        bytes.get(self.transport_at + UDP_LEN..self.end.min(bytes.len()))
    }

    /// The base transport header. `None` unless the packet is RoCEv2.
    pub fn bth(&self) -> Option<Bth> {
        self.ports.filter(|ports| ports.destination == ROCE_PORT)?;
        Some(Bth::parse(self.udp_payload()?.first_chunk()?))
    }

    /// The bytes of a RoCEv2 packet that belong to the application.
    pub fn roce_payload_len(&self) -> Option<usize> {
        let (start, end) = self.roce_payload_range()?;
        Some(end - start)
    }

    /// The payload itself, if all of it was captured.
    pub fn roce_payload(&self) -> Option<&[u8]> {
        let (start, end) = self.roce_payload_range()?;
        self.as_bytes().get(start..end)
    }

    fn roce_payload_range(&self) -> Option<(usize, usize)> {
        let bth = self.bth()?;
        let start = self.transport_at + UDP_LEN + BTH_LEN + bth.opcode.extension_len();
        let end = self.end.checked_sub(ICRC_LEN + usize::from(bth.pad))?;
        (start <= end).then_some((start, end))
    }

    /// Whether this is a whole RoCEv2 packet with the right invariant CRC.
    pub fn icrc_is_valid(&self) -> bool {
        self.expected_icrc()
            .is_some_and(|crc| self.as_bytes()[self.end - ICRC_LEN..self.end] == crc)
    }

    fn expected_icrc(&self) -> Option<[u8; ICRC_LEN]> {
        self.roce_payload_range()?;
        let packet = self.as_bytes().get(self.ip_at..self.end)?;
        let covered = &packet[..packet.len() - ICRC_LEN];
        Some(icrc(covered, self.transport_at - self.ip_at))
    }
}

impl<B: AsRef<[u8]> + AsMut<[u8]>> Frame<B> {
    /// Marks an ECN-capable packet as having met congestion, and says whether it is marked now.
    /// The invariant CRC does not cover the mark.
    pub fn mark_ce(&mut self) -> bool {
        if !self.traffic_class().is_ecn_capable() {
            return false;
        }
        let header = &mut self.bytes.as_mut()[self.ip_at..self.transport_at];
        if self.source.is_ipv6() {
            header[1] |= TrafficClass::CE << 4;
            return true;
        }
        header[1] |= TrafficClass::CE;
        header[IPV4_CHECKSUM_AT..][..2].fill(0);
        let sum = etherparse::checksum::Sum16BitWords::new().add_slice(header);
        header[IPV4_CHECKSUM_AT..][..2].copy_from_slice(&sum.ones_complement().to_ne_bytes());
        true
    }

    /// Lets `edit` change the payload of a whole RoCEv2 packet, then repairs its invariant CRC.
    pub(super) fn edit_roce_payload<T>(&mut self, edit: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        let (start, end) = self.roce_payload_range()?;
        let packet = self.bytes.as_mut().get_mut(..self.end)?;
        let outcome = edit(&mut packet[start..end]);
        let crc = self.expected_icrc()?;
        self.bytes.as_mut()[self.end - ICRC_LEN..self.end].copy_from_slice(&crc);
        Some(outcome)
    }
}

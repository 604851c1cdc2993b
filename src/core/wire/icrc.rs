//! The invariant CRC: CRC-32 over a packet, less the fields that a switch may change.

use super::frame::UDP_LEN;

pub(super) const ICRC_LEN: usize = 4;

/// The bits taken as ones: traffic class, TTL and header checksum.
const IPV4_VARIANT: [u8; 12] = [0, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0, 0xff, 0xff];
/// Traffic class, flow label and hop limit.
const IPV6_VARIANT: [u8; 12] = [0x0f, 0xff, 0xff, 0xff, 0, 0, 0, 0xff, 0, 0, 0, 0];
/// From the UDP header on: its checksum, and the BTH's byte of congestion bits.
const TRANSPORT_VARIANT: [u8; UDP_LEN + 5] = [0, 0, 0, 0, 0, 0, 0xff, 0xff, 0, 0, 0, 0, 0xff];

/// The wire bytes of the CRC of `packet`, which runs from the IP header to the end of the pad
/// and holds at least a BTH.
pub(super) fn icrc(packet: &[u8], ip_header_len: usize) -> [u8; ICRC_LEN] {
    let (ip, transport) = packet.split_at(ip_header_len);
    let mut crc = crc32fast::Hasher::new();
    // These stand for InfiniBand's local route header, which RoCE lacks.
    crc.update(&[0xff; 8]);
    let ip_variant = if ip[0] >> 4 == 4 { IPV4_VARIANT } else { IPV6_VARIANT };
    update_masked(&mut crc, ip, ip_variant);
    update_masked(&mut crc, transport, TRANSPORT_VARIANT);
    crc.finalize().to_le_bytes()
}

fn update_masked<const N: usize>(crc: &mut crc32fast::Hasher, bytes: &[u8], mask: [u8; N]) {
    crc.update(&std::array::from_fn::<_, N, _>(|i| bytes[i] | mask[i]));
    crc.update(&bytes[N..]);
}

//! The probes that examine a path, and a switch's answer to one whose hop limit has ended.

use std::net::Ipv4Addr;

use etherparse::{Ipv4HeaderSlice, PacketBuilder};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Malformed;

const TIME_EXCEEDED: u8 = 11;
/// An IPv4 header and the ports after it: the least that a router must quote.
const QUOTED_LEN: usize = 28;

/// An answer repeats its probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathProbe {
    pub exam: u32,
    /// From 1, or zero in a trace.
    pub number: u16,
    /// In an answer: how often a number has been skipped so far.
    pub gaps: u16,
    /// The hop limit of a trace, or zero.
    pub hop: u8,
    pub wants_answer: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    exam: U32,
    number: U16,
    gaps: U16,
    hop: u8,
    wants_answer: u8,
}

impl PathProbe {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let (Body { exam, number, gaps, hop, wants_answer }, _) =
            Body::read_from_prefix(bytes).or(Err(Malformed::Truncated))?;
        Ok(Self {
            exam: exam.get(),
            number: number.get(),
            gaps: gaps.get(),
            hop,
            wants_answer: wants_answer != 0,
        })
    }

    pub(super) fn body(&self) -> Vec<u8> {
        let Self { exam, number, gaps, hop, wants_answer } = *self;
        Body {
            exam: exam.into(),
            number: number.into(),
            gaps: gaps.into(),
            hop,
            wants_answer: wants_answer.into(),
        }
        .as_bytes()
        .to_vec()
    }
}

/// Sets an IP packet's hop limit. The invariant CRC does not cover it, and a raw socket renews the
/// header's checksum.
pub fn limit_hops(packet: &mut [u8], hops: u8) {
    let is_v4 = packet.first().is_some_and(|byte| byte >> 4 == 4);
    if let Some(limit) = packet.get_mut(if is_v4 { 8 } else { 7 }) {
        *limit = hops;
    }
}

/// What the switch at `from` answers to an IPv4 `packet` that has expired there.
pub fn time_exceeded(from: Ipv4Addr, packet: &[u8]) -> Option<Vec<u8>> {
    let (to, mut error) = (Ipv4HeaderSlice::from_slice(packet).ok()?.source(), Vec::new());
    let builder = PacketBuilder::ipv4(from.octets(), to, 64).icmpv4_raw(TIME_EXCEEDED, 0, [0; 4]);
    builder.write(&mut error, packet.get(..QUOTED_LEN)?).ok()?;
    Some(error)
}

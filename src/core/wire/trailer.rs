//! Fields that follow a message's last, where an older daemon sees only padding.

use super::{Malformed, Message, Record};
use crate::units::{Rate, Span};

const HELLO_LEN: usize = 12;
const PROBE_LEN: usize = 28;
const LONGEST_TURNAROUND_NANOS: u64 = (1 << 24) - 1;

/// Zeros, or no bytes at all, read as the default.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Trailer {
    /// After a hello: the rate at which flows to its sender may start.
    pub budget: Option<Rate>,
    /// After a probe.
    pub leg: Leg,
    /// After a reply: the time from the probe's arrival until the reply was sent.
    pub turnaround: Span,
}

/// A flow that reads needs to know the way from its peer, not the way there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Leg {
    #[default]
    OneWay,
    /// In place of a reply, it asks for a probe that comes back along the data's way.
    Outward,
    Return,
}

impl<'a> Message<'a> {
    pub fn parse_with_trailer(bytes: &'a [u8]) -> Result<(Self, Trailer), Malformed> {
        let (message, mut trailer) = (Self::parse(bytes)?, Trailer::default());
        match message {
            Self::Hello(_) => {
                let bits_per_second = u64::from_be_bytes(field(bytes, HELLO_LEN));
                trailer.budget = (bits_per_second != 0).then(|| Rate::bps(bits_per_second as f64));
            }
            Self::Probe(probe) | Self::Reply(probe) => {
                let records = usize::from(probe.telemetry.room) * size_of::<Record>();
                let word = u32::from_be_bytes(field(bytes, PROBE_LEN + records));
                trailer.turnaround = Span::nanos(u64::from(word) & LONGEST_TURNAROUND_NANOS);
                trailer.leg = match word >> 24 {
                    1 => Leg::Outward,
                    2 => Leg::Return,
                    _ => Leg::OneWay,
                };
            }
            _ => {}
        }
        Ok((message, trailer))
    }

    /// Adds no bytes for a trailer that says nothing.
    pub fn to_bytes_with(&self, trailer: Trailer) -> Vec<u8> {
        let mut bytes = self.to_bytes();
        match (self, trailer.budget) {
            (Self::Hello(_), Some(budget)) => bytes.extend((budget.as_bps() as u64).to_be_bytes()),
            (Self::Probe(_) | Self::Reply(_), _) if trailer != Trailer::default() => {
                let nanos = trailer.turnaround.as_nanos().min(LONGEST_TURNAROUND_NANOS) as u32;
                bytes.extend(((trailer.leg as u32) << 24 | nanos).to_be_bytes());
            }
            _ => {}
        }
        bytes
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cc::Signal;
    use crate::units::Time;
    use crate::wire::{FlowKey, Hello, MAX_HOPS, Probe, Telemetry};

    #[test]
    fn a_trailer_survives_the_wire_and_is_padding_to_a_reader_that_knows_none() {
        let none = Trailer::default();
        let hello = Message::Hello(Hello { qpn: 17, wants_answer: false });
        let mut cases = vec![(hello, Trailer { budget: Some(Rate::gbps(12.5)), ..none })];
        for room in 0..=MAX_HOPS {
            let probe = Probe {
                flow: FlowKey { sender_qpn: 1, receiver_qpn: 2 },
                wants: Signal::Int,
                gap: Span::ZERO,
                sent_at: Time::from_ticks(99),
                baseline: false,
                marked: false,
                telemetry: Telemetry::with_room(room),
            };
            cases.push((Message::Reply(probe), Trailer { turnaround: Span::micros(40), ..none }));
            for leg in [Leg::Outward, Leg::Return] {
                cases.push((Message::Probe(probe), Trailer { leg, ..none }));
            }
        }
        for (message, trailer) in cases {
            let (bytes, plain) = (message.to_bytes_with(trailer), message.to_bytes());
            assert_eq!(Message::parse_with_trailer(&bytes), Ok((message, trailer)));
            assert_eq!(Message::parse(&bytes), Ok(message));
            assert_eq!(message.to_bytes_with(none), plain);
            let padded = [&plain[..], &[0; 64]].concat();
            for unmarked in [&plain[..], &padded, &bytes[..bytes.len() - 1]] {
                assert_eq!(Message::parse_with_trailer(unmarked), Ok((message, none)));
            }
        }
    }
}

//! Each message's bytes.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::shares::SharesMessage;
use super::{
    Check, Echo, FlowKey, Hello, Leg, MAX_ANNOUNCEMENT, MAX_HOPS, MAX_OFFER, Malformed, Message,
    Notice, Pairing, PathProbe, Probe, Record, Telemetry, TrafficClass, TrialNews, VERSION,
};
use crate::cc::Signal;
use crate::units::{Bytes, Rate, Span, Time};

const MAGIC: [u8; 2] = *b"RC";

const HELLO: u8 = 1;
const PROBE: u8 = 2;
const REPLY: u8 = 3;
const ECHO: u8 = 4;
const NOTICE: u8 = 5;
const ANNOUNCEMENT: u8 = 6;
const CHECK: u8 = 7;
const CHECKED: u8 = 8;
pub(super) const CLAIMS: u8 = 9;
pub(super) const ALLOTMENTS: u8 = 10;
const PAIRING: u8 = 11;
const TRIAL: u8 = 12;
const PATH_PROBE: u8 = 13;
const PATH_ANSWER: u8 = 14;

const LONGEST_TURNAROUND_NANOS: u64 = (1 << 24) - 1;

const FLAG_MARKED: u8 = 1;
const FLAG_PINT: u8 = 2;
const FLAG_NOTIFIES: u8 = 4;
const FLAG_BASELINE: u8 = 8;

/// A probe names the signal that it wants by its place here.
const WANTS: [Signal; 6] =
    [Signal::Rtt, Signal::Cnp, Signal::Echo, Signal::Int, Signal::Pint, Signal::Notice];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct HelloBytes {
    qpn: U32,
    wants_answer: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct ProbeBytes {
    sender_qpn: U32,
    receiver_qpn: U32,
    sent_at: U64,
    gap_nanos: U32,
    wants: u8,
    flags: u8,
    pint: u8,
    /// The room in the high four bits, and the hops in the low four.
    records: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct EchoBytes {
    sender_qpn: U32,
    receiver_qpn: U32,
    marked: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct NoticeBytes {
    receiver: [u8; 16],
    receiver_qpn: U32,
    flows: U32,
    bits_per_second: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct CheckBytes {
    number: U32,
    mtu: U16,
    class: u8,
    reserved: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct PairingBytes {
    sender_qpn: U32,
    receiver_qpn: U32,
    uid: U32,
    len: U32,
}

impl Message {
    /// Bytes after the message are padding.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let ([magic @ .., version, kind], body) =
            bytes.split_first_chunk::<4>().ok_or(Malformed::Truncated)?;
        if *magic != MAGIC {
            return Err(Malformed::Foreign);
        }
        if *version != VERSION {
            return Err(Malformed::Version(*version));
        }
        match *kind {
            HELLO => {
                let (HelloBytes { qpn: number, wants_answer }, rest) = read(body)?;
                let budget = u64::from_be_bytes(optional(rest));
                let budget = (budget != 0).then(|| Rate::bps(budget as f64));
                Ok(Self::Hello(Hello {
                    qpn: qpn(number)?,
                    wants_answer: wants_answer != 0,
                    budget,
                }))
            }
            PROBE => Probe::parse(body).map(Self::Probe),
            REPLY => Probe::parse(body).map(Self::Reply),
            ECHO => {
                let (EchoBytes { sender_qpn, receiver_qpn, marked }, _) = read(body)?;
                let flow = FlowKey::parse(sender_qpn, receiver_qpn)?;
                Ok(Self::Echo(Echo { flow, marked: Bytes::new(marked.get()) }))
            }
            NOTICE => Notice::parse(body).map(Self::Notice),
            CHECK => Check::parse(body).map(Self::Check),
            CHECKED => Check::parse(body).map(Self::Checked),
            PAIRING => {
                let (PairingBytes { sender_qpn, receiver_qpn, uid, len }, rest) = read(body)?;
                let offer = rest.get(..len.get() as usize).ok_or(Malformed::Truncated)?.to_vec();
                if offer.len() > MAX_OFFER {
                    return Err(Malformed::Field("length"));
                }
                let flow = FlowKey::parse(sender_qpn, receiver_qpn)?;
                Ok(Self::Pairing(Pairing { flow, uid: uid.get(), offer }))
            }
            ANNOUNCEMENT if body.len() <= MAX_ANNOUNCEMENT => Ok(Self::Announcement(body.into())),
            CLAIMS | ALLOTMENTS => SharesMessage::parse(*kind, body).map(Self::Shares),
            PATH_PROBE => PathProbe::parse(body).map(Self::PathProbe),
            PATH_ANSWER => PathProbe::parse(body).map(Self::PathAnswer),
            TRIAL => TrialNews::parse(body).map(Self::Trial),
            ANNOUNCEMENT => Err(Malformed::Field("length")),
            _ => Err(Malformed::Field("kind")),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let framed = |kind, body: &[u8]| [&MAGIC, &[VERSION, kind][..], body].concat();
        match *self {
            Self::Hello(Hello { qpn, wants_answer, budget }) => {
                let wants_answer = u32::from(wants_answer).into();
                let mut bytes =
                    framed(HELLO, HelloBytes { qpn: qpn.into(), wants_answer }.as_bytes());
                bytes.extend(budget.iter().flat_map(|it| (it.as_bps() as u64).to_be_bytes()));
                bytes
            }
            Self::Probe(probe) => framed(PROBE, &probe.body()),
            Self::Reply(probe) => framed(REPLY, &probe.body()),
            Self::Echo(Echo { flow, marked }) => {
                let body = EchoBytes {
                    sender_qpn: flow.sender_qpn.into(),
                    receiver_qpn: flow.receiver_qpn.into(),
                    marked: marked.get().into(),
                };
                framed(ECHO, body.as_bytes())
            }
            Self::Notice(notice) => framed(NOTICE, notice.body().as_bytes()),
            Self::Check(check) => framed(CHECK, check.body().as_bytes()),
            Self::Checked(check) => framed(CHECKED, check.body().as_bytes()),
            Self::Pairing(Pairing { flow, uid, ref offer }) => {
                let body = PairingBytes {
                    sender_qpn: flow.sender_qpn.into(),
                    receiver_qpn: flow.receiver_qpn.into(),
                    uid: uid.into(),
                    len: (offer.len() as u32).into(),
                };
                framed(PAIRING, &[body.as_bytes(), offer].concat())
            }
            Self::Announcement(ref body) => framed(ANNOUNCEMENT, body),
            Self::Shares(ref shares) => framed(shares.kind(), &shares.body()),
            Self::PathProbe(probe) => framed(PATH_PROBE, &probe.body()),
            Self::PathAnswer(answer) => framed(PATH_ANSWER, &answer.body()),
            Self::Trial(news) => framed(TRIAL, &news.body()),
        }
    }
}

fn read<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8]), Malformed> {
    T::read_from_prefix(bytes).or(Err(Malformed::Truncated))
}

/// A last field, which is left out when it is zero.
fn optional<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.first_chunk().copied().unwrap_or([0; N])
}

fn qpn(field: U32) -> Result<u32, Malformed> {
    Some(field.get()).filter(|number| number >> 24 == 0).ok_or(Malformed::Field("QP number"))
}

impl FlowKey {
    fn parse(sender: U32, receiver: U32) -> Result<Self, Malformed> {
        Ok(Self { sender_qpn: qpn(sender)?, receiver_qpn: qpn(receiver)? })
    }
}

impl Probe {
    fn parse(body: &[u8]) -> Result<Self, Malformed> {
        let (fixed, rest) = read::<ProbeBytes>(body)?;
        let mut telemetry = Telemetry {
            room: fixed.records >> 4,
            hops: fixed.records & 0xf,
            records: [Record::default(); MAX_HOPS],
            pint: (fixed.flags & FLAG_PINT != 0).then_some(fixed.pint),
            notifies: fixed.flags & FLAG_NOTIFIES != 0,
        };
        let room = telemetry.records.get_mut(..telemetry.room.into());
        let room = room.ok_or(Malformed::Field("room"))?.as_mut_bytes();
        room.copy_from_slice(rest.get(..room.len()).ok_or(Malformed::Truncated)?);
        let last = u32::from_be_bytes(optional(&rest[room.len()..]));
        if !telemetry.records().iter().all(|record| record.is_valid()) {
            return Err(Malformed::Field("record"));
        }
        Ok(Self {
            flow: FlowKey::parse(fixed.sender_qpn, fixed.receiver_qpn)?,
            wants: *WANTS.get(usize::from(fixed.wants)).ok_or(Malformed::Field("signal"))?,
            gap: Span::nanos(fixed.gap_nanos.get().into()),
            sent_at: Time::from_ticks(fixed.sent_at.get()),
            baseline: fixed.flags & FLAG_BASELINE != 0,
            marked: fixed.flags & FLAG_MARKED != 0,
            telemetry,
            leg: match last >> 24 {
                1 => Leg::Outward,
                2 => Leg::Return,
                _ => Leg::OneWay,
            },
            turnaround: Span::nanos(u64::from(last) & LONGEST_TURNAROUND_NANOS),
        })
    }

    fn body(&self) -> Vec<u8> {
        let Telemetry { room, hops, records, pint, notifies } = self.telemetry;
        let room = room.min(MAX_HOPS as u8);
        let flag = |set: bool, flag: u8| if set { flag } else { 0 };
        let fixed = ProbeBytes {
            sender_qpn: self.flow.sender_qpn.into(),
            receiver_qpn: self.flow.receiver_qpn.into(),
            sent_at: self.sent_at.ticks().into(),
            gap_nanos: u32::try_from(self.gap.as_nanos()).unwrap_or(u32::MAX).into(),
            wants: WANTS.iter().position(|&signal| signal == self.wants).unwrap_or(0) as u8,
            flags: flag(self.marked, FLAG_MARKED)
                | flag(pint.is_some(), FLAG_PINT)
                | flag(notifies, FLAG_NOTIFIES)
                | flag(self.baseline, FLAG_BASELINE),
            pint: pint.unwrap_or(0),
            records: room << 4 | hops.min(0xf),
        };
        let nanos = self.turnaround.as_nanos().min(LONGEST_TURNAROUND_NANOS) as u32;
        let last = (self.leg as u32) << 24 | nanos;
        let mut body = [fixed.as_bytes(), records[..room.into()].as_bytes()].concat();
        body.extend(last.to_be_bytes().iter().filter(|_| last != 0));
        body
    }
}

impl Check {
    fn parse(body: &[u8]) -> Result<Self, Malformed> {
        let (CheckBytes { number, mtu, class, .. }, _) = read(body)?;
        Ok(Self { number: number.get(), class: TrafficClass(class), mtu: mtu.get() })
    }

    fn body(&self) -> CheckBytes {
        CheckBytes {
            number: self.number.into(),
            mtu: self.mtu.into(),
            class: self.class.0,
            reserved: 0,
        }
    }
}

impl Notice {
    fn parse(body: &[u8]) -> Result<Self, Malformed> {
        let (fields, _) = read::<NoticeBytes>(body)?;
        if fields.flows == 0 || fields.bits_per_second == 0 {
            return Err(Malformed::Field("share"));
        }
        Ok(Self {
            receiver: std::net::Ipv6Addr::from(fields.receiver).to_canonical(),
            receiver_qpn: qpn(fields.receiver_qpn)?,
            flows: fields.flows.get(),
            port_rate: Rate::bps(fields.bits_per_second.get() as f64),
        })
    }

    fn body(&self) -> NoticeBytes {
        NoticeBytes {
            receiver: super::envelope::v6(self.receiver).octets(),
            receiver_qpn: self.receiver_qpn.into(),
            flows: self.flows.into(),
            bits_per_second: (self.port_rate.as_bps() as u64).into(),
        }
    }
}

//! What daemons tell each other about their jobs. Times are relative, so clocks need not agree.

use super::slots::Slot;
use crate::units::{Span, Time};
use zerocopy::big_endian::{I64, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const VERSION: u8 = 1;
const UNCLASSED: u8 = 1;
const CLASSED: u8 = 2;
const RESERVED: u8 = 3;
const BEGUN: u8 = 4;

/// No phase is planned further ahead, or lasts longer.
const HORIZON: Span = Span::secs(3600);

/// A hash of a job's name: the same on every host, and it reveals no tenant's names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobKey(u64);

impl JobKey {
    pub fn get(self) -> u64 {
        self.0
    }

    pub fn of(name: &str) -> Self {
        // FNV-1a, which no release can change.
        Self(name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        }))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum News {
    /// The job has this traffic class, or is about to choose one.
    Class(Option<u8>),
    Slot(Slot),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Announcement {
    pub job: JobKey,
    pub news: News,
}

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Layout {
    version: u8,
    kind: u8,
    class: u8,
    reserved: u8,
    job: U64,
    /// In nanoseconds from when this was sent.
    ready: I64,
    start: I64,
    length: U64,
}

impl Announcement {
    pub fn to_bytes(self, now: Time) -> Vec<u8> {
        let relative =
            |at: Time| I64::new((at - now).as_nanos() as i64 - (now - at).as_nanos() as i64);
        let head = Layout { version: VERSION, job: self.job.0.into(), ..Layout::default() };
        let layout = match self.news {
            News::Class(None) => Layout { kind: UNCLASSED, ..head },
            News::Class(Some(class)) => Layout { kind: CLASSED, class, ..head },
            News::Slot(slot) => Layout {
                kind: if slot.begun { BEGUN } else { RESERVED },
                ready: relative(slot.ready),
                start: relative(slot.start),
                length: slot.length.as_nanos().into(),
                ..head
            },
        };
        layout.as_bytes().to_vec()
    }

    pub fn parse(bytes: &[u8], now: Time) -> Option<Self> {
        let (layout, _) = Layout::read_from_prefix(bytes).ok()?;
        let span = |nanos: u64| Some(Span::nanos(nanos)).filter(|span| *span <= HORIZON);
        let instant = |nanos: I64| {
            let distance = span(nanos.get().unsigned_abs())?;
            Some(if nanos.get() < 0 { now - distance } else { now + distance })
        };
        let news = match (layout.version, layout.kind) {
            (VERSION, UNCLASSED) => News::Class(None),
            (VERSION, CLASSED) => News::Class(Some(layout.class)),
            (VERSION, RESERVED | BEGUN) => News::Slot(Slot {
                ready: instant(layout.ready)?,
                start: instant(layout.start)?,
                length: span(layout.length.get())?,
                begun: layout.kind == BEGUN,
            }),
            _ => return None,
        };
        Some(Self { job: JobKey(layout.job.get()), news })
    }
}

//! The two messages by which a receiver divides its port among jobs.

use zerocopy::big_endian::{F32, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Malformed;
use super::encoding::{ALLOTMENTS, CLAIMS};
use crate::keyword_enum;
use crate::units::Rate;
use std::time::Duration;

/// The most jobs in one message, which then fits any link's MTU.
pub const MAX_JOBS: usize = 48;
const LONGEST_LIFETIME: Duration = Duration::from_secs(600);

keyword_enum! {
    /// What a job needs of a port that it shares.
    #[derive(Default)]
    pub enum Priority {
        #[default]
        Normal = "normal",
        /// It takes what others leave.
        Background = "background",
        /// Others keep the queue short for it.
        Latency = "latency",
    }
}

/// One job's traffic from the sender of the message to its receiver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Claim {
    /// A hash of its user and name.
    pub job: u64,
    pub flows: u16,
    pub share: Option<f64>,
    pub priority: Priority,
    /// The mean of its flows' own weights.
    pub weight: f64,
    /// Its payload since the last claim.
    pub rate: Rate,
    /// It had work throughout that time.
    pub is_backlogged: bool,
}

impl Claim {
    /// For one flow of which nothing has been measured.
    pub fn new(job: u64, share: Option<f64>, priority: Priority) -> Self {
        Self { job, flows: 1, share, priority, weight: 1.0, rate: Rate::ZERO, is_backlogged: false }
    }
}

/// What each of those flows should run with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allotment {
    pub job: u64,
    pub weight: f64,
    /// `weight` is a factor on the flow's own, and does not replace it.
    pub is_factor: bool,
    /// On payload.
    pub ceiling: Rate,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Entries {
    Claims(Vec<Claim>),
    /// They also ask for claims, and so may be none.
    Allotments(Vec<Allotment>),
}

/// It replaces its sender's last of the same kind.
#[derive(Clone, Debug, PartialEq)]
pub struct SharesMessage {
    /// On the wall clock.
    pub lifetime: Duration,
    pub entries: Entries,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct ClaimBytes {
    job: U64,
    /// Zero is none.
    share: F32,
    flows: U16,
    priority: u8,
    is_backlogged: u8,
    rate_bps: F32,
    weight: F32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct AllotmentBytes {
    job: U64,
    weight: F32,
    ceiling_bps: F32,
    is_factor: u8,
}

impl SharesMessage {
    pub(super) fn parse(kind: u8, body: &[u8]) -> Result<Self, Malformed> {
        let (millis, body) = U32::read_from_prefix(body).or(Err(Malformed::Truncated))?;
        let entries = match kind {
            CLAIMS => Entries::Claims(entries(body, Claim::parse)?),
            _ => Entries::Allotments(entries(body, Allotment::parse)?),
        };
        let lifetime = Duration::from_millis(millis.get().into()).min(LONGEST_LIFETIME);
        Ok(Self { lifetime, entries })
    }

    pub(super) fn kind(&self) -> u8 {
        if matches!(self.entries, Entries::Claims(_)) { CLAIMS } else { ALLOTMENTS }
    }

    /// Entries beyond [`MAX_JOBS`] are left out.
    pub(super) fn body(&self) -> Vec<u8> {
        let millis = self.lifetime.min(LONGEST_LIFETIME).as_millis() as u32;
        let mut bytes = millis.to_be_bytes().to_vec();
        match &self.entries {
            Entries::Claims(claims) => {
                claims.iter().take(MAX_JOBS).for_each(|it| bytes.extend(it.layout().as_bytes()));
            }
            Entries::Allotments(allotments) => {
                allotments
                    .iter()
                    .take(MAX_JOBS)
                    .for_each(|it| bytes.extend(it.layout().as_bytes()));
            }
        }
        bytes
    }
}

fn entries<B: FromBytes + Immutable + KnownLayout, T>(
    body: &[u8],
    parse: fn(&B) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    let entries = <[B]>::ref_from_bytes(body).ok().filter(|entries| entries.len() <= MAX_JOBS);
    entries.ok_or(Malformed::Field("length"))?.iter().map(parse).collect()
}

/// Refuses NaN too.
fn within(value: F32, least: f32, most: f32, name: &'static str) -> Result<f64, Malformed> {
    (least..=most).contains(&value.get()).then(|| value.get().into()).ok_or(Malformed::Field(name))
}

impl Claim {
    fn parse(bytes: &ClaimBytes) -> Result<Self, Malformed> {
        let priorities = [Priority::Normal, Priority::Background, Priority::Latency];
        let share = (bytes.share.get() != 0.0).then(|| within(bytes.share, 0.01, 100.0, "share"));
        Ok(Self {
            job: bytes.job.get(),
            flows: Some(bytes.flows.get())
                .filter(|&flows| flows > 0)
                .ok_or(Malformed::Field("flows"))?,
            share: share.transpose()?,
            weight: within(bytes.weight, 1e-4, 100.0, "weight")?,
            rate: Rate::bps(within(bytes.rate_bps, 0.0, f32::MAX, "rate")?),
            is_backlogged: bytes.is_backlogged != 0,
            priority: *priorities
                .get(usize::from(bytes.priority))
                .ok_or(Malformed::Field("priority"))?,
        })
    }

    fn layout(&self) -> ClaimBytes {
        ClaimBytes {
            job: self.job.into(),
            share: (self.share.unwrap_or(0.0) as f32).into(),
            flows: self.flows.into(),
            priority: self.priority as u8,
            is_backlogged: self.is_backlogged.into(),
            rate_bps: (self.rate.as_bps() as f32).into(),
            weight: (self.weight as f32).into(),
        }
    }
}

impl Allotment {
    fn parse(bytes: &AllotmentBytes) -> Result<Self, Malformed> {
        Ok(Self {
            job: bytes.job.get(),
            weight: within(bytes.weight, 0.0, f32::MAX, "weight")?,
            is_factor: bytes.is_factor != 0,
            ceiling: Rate::bps(within(bytes.ceiling_bps, 0.0, f32::INFINITY, "ceiling")?),
        })
    }

    fn layout(&self) -> AllotmentBytes {
        AllotmentBytes {
            job: self.job.into(),
            weight: (self.weight as f32).into(),
            ceiling_bps: (self.ceiling.as_bps() as f32).into(),
            is_factor: self.is_factor.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::damaged;
    use crate::wire::Message;

    #[test]
    fn both_kinds_survive_the_wire_and_damage_causes_no_panic() {
        let claim = |share, priority| Claim {
            job: u64::MAX - 1,
            flows: 8,
            share,
            priority,
            weight: 0.5,
            rate: Rate::mbps(4.0),
            is_backlogged: true,
        };
        let allotment = |ceiling| Allotment { job: 7, weight: 0.25, is_factor: true, ceiling };
        let messages = [
            Entries::Claims(vec![
                claim(None, Priority::Latency),
                claim(Some(2.5), Priority::Background),
            ]),
            Entries::Allotments(vec![allotment(Rate::UNLIMITED), allotment(Rate::mbps(8.0))]),
            Entries::Allotments(Vec::new()),
        ]
        .map(|entries| {
            Message::Shares(SharesMessage { lifetime: Duration::from_millis(1_300), entries })
        });
        for message in &messages {
            assert_eq!(Message::parse(&message.to_bytes()), Ok(message.clone()));
        }
        let seeds = messages.iter().map(Message::to_bytes).collect();
        let accepted = damaged(seeds, 5_000).filter_map(|bytes| Message::parse(&bytes).ok());
        assert!((1..5_000).contains(&accepted.count()));
    }
}

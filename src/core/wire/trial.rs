//! What the daemons of a job tell each other of its trial.

use std::time::Duration;

use zerocopy::big_endian::{F32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Malformed;
use crate::trial::{Arms, Verdict};

/// A message names its verdict by the place here, from 1. Zero is a trial that still runs.
const VERDICTS: [Verdict; 4] = [Verdict::Unknown, Verdict::NoEffect, Verdict::Gain, Verdict::Harm];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TrialNews {
    /// The hash of the job's name.
    pub job: u64,
    /// The sender's time of day, only so that a wrong clock can be reported.
    pub calendar: Duration,
    /// With how long ago it was reached.
    pub verdict: Option<(Verdict, Duration)>,
    /// The mean goodput of the sender, and of the sender and its peers together.
    pub own: Arms,
    pub nearby: Arms,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    job: U64,
    calendar_micros: U64,
    age_micros: U64,
    goodputs: [[F32; 2]; 2],
    verdict: u8,
}

impl TrialNews {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let (body, _) = Body::read_from_prefix(bytes).or(Err(Malformed::Truncated))?;
        if !body.goodputs.as_flattened().iter().all(|it| (0.0..f32::MAX).contains(&it.get())) {
            return Err(Malformed::Field("goodput"));
        }
        let [own, nearby] = (body.goodputs)
            .map(|[on, off]| Arms { enforced: on.get().into(), observed: off.get().into() });
        let verdict = usize::from(body.verdict).checked_sub(1).map(|place| {
            let verdict = VERDICTS.get(place).ok_or(Malformed::Field("verdict"))?;
            Ok((*verdict, Duration::from_micros(body.age_micros.get())))
        });
        let calendar = Duration::from_micros(body.calendar_micros.get());
        Ok(Self { job: body.job.get(), calendar, verdict: verdict.transpose()?, own, nearby })
    }

    pub(super) fn body(&self) -> Vec<u8> {
        let (verdict, age) = self.verdict.unzip();
        let place = VERDICTS.iter().position(|&it| Some(it) == verdict);
        let body = Body {
            job: self.job.into(),
            calendar_micros: (self.calendar.as_micros() as u64).into(),
            age_micros: (age.unwrap_or_default().as_micros() as u64).into(),
            goodputs: [self.own, self.nearby]
                .map(|it| [it.enforced, it.observed].map(|rate| (rate as f32).into())),
            verdict: place.map_or(0, |place| place as u8 + 1),
        };
        body.as_bytes().to_vec()
    }
}

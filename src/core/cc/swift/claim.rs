//! The least that a competing flow is allowed, whatever the queue.
//!
//! The flow *pushes* until it gains no more, *measures* what it gets, and then *holds* a little less
//! than that for much longer. A rival takes up what is left, so the queue stays, and the flow pushes
//! again. A crowd of its own kind all hold less than they got, so the queue drains.

use super::gauge::Reading;
use crate::cc::{Context, Round};
use crate::units::{Bytes, Rate, Span};

/// A push ends when a round trip gains less than this, or the RTT has grown by this factor. Taking
/// half a link from a fixed window doubles it.
const LEAST_GAIN: f64 = 1.1;
const MOST_RTT_GROWTH: f64 = 2.5;
/// A new window shows in the smoothed rate after so many round trips.
const RESPONSE_ROUNDS: u8 = 3;
const MEASURED_ROUNDS: u8 = 8;
/// The share of what it got that is held.
const HELD: f64 = 0.94;
/// How many round trips a hold lasts, besides those in which the RTT falls by this share.
const HOLD_ROUNDS: u8 = 24;
const DRAINING: f64 = 0.1;
/// Each push aims at so many times what was held.
const AMBITION: f64 = 3.0;
/// The most that it keeps in flight: this, or so many full windows. That is past a switch's pause
/// threshold, beyond which more gains nothing.
const MOST_IN_FLIGHT: (Bytes, u64) = (Bytes::mib(4), 8);

#[derive(Debug, Clone, Copy)]
pub(super) struct Claim {
    /// Of payload.
    pub rate: Rate,
    pub window: f64,
    phase: Phase,
    round: Round,
    rounds: u8,
}

#[derive(Debug, Clone, Copy)]
enum Phase {
    Pushing { first_rtt: Span, last_rate: Rate },
    Measuring { sum: Rate },
    Holding { least_rtt: Span, most_window: f64 },
}

impl Claim {
    pub fn push(flow: &Context, reading: &Reading, goal: Rate) -> Self {
        let first_rtt = flow.path.base_rtt + reading.queue;
        let opening = (goal * first_rtt).min(flow.path.full_window());
        Self {
            rate: goal,
            window: opening.max(reading.in_flight).as_f64(),
            phase: Phase::Pushing { first_rtt, last_rate: reading.rate },
            round: Round::begin(flow),
            rounds: 0,
        }
    }

    pub fn is_held(&self) -> bool {
        matches!(self.phase, Phase::Holding { .. })
    }

    /// It pushes again only while there is a `ceiling`, and never for more than that.
    #[inline]
    pub fn update(&mut self, flow: &Context, reading: &Reading, ceiling: Option<Rate>) {
        if self.round.advance(flow) {
            self.rounds = self.rounds.saturating_add(1);
            self.end_round(flow, reading, ceiling);
            let most = MOST_IN_FLIGHT.0.max(flow.path.full_window() * MOST_IN_FLIGHT.1);
            self.window = self.window.min(most.as_f64());
        }
    }

    fn end_round(&mut self, flow: &Context, reading: &Reading, ceiling: Option<Rate>) {
        let rtt = flow.path.base_rtt + reading.queue;
        // The rate paces it, and the window leaves room for a queue that varies.
        let ample = (self.rate * rtt * 2).as_f64();
        match &mut self.phase {
            Phase::Pushing { first_rtt, last_rate } => {
                let gain = reading.rate / std::mem::replace(last_rate, reading.rate);
                if rtt > first_rtt.scale(MOST_RTT_GROWTH)
                    || (self.rounds > RESPONSE_ROUNDS && gain < LEAST_GAIN)
                {
                    (self.phase, self.rounds) = (Phase::Measuring { sum: Rate::ZERO }, 0);
                } else {
                    self.window = self.window.max(ample.min(self.window * 2.0));
                }
            }
            Phase::Measuring { sum } => {
                *sum = *sum + reading.rate;
                if self.rounds >= MEASURED_ROUNDS {
                    self.rate = self.rate.min(*sum / f64::from(self.rounds)) * HELD;
                    self.phase = Phase::Holding { least_rtt: rtt, most_window: self.window };
                    self.rounds = 0;
                }
            }
            Phase::Holding { least_rtt, most_window } => {
                self.window = ample.min(*most_window);
                if rtt < least_rtt.scale(1.0 - DRAINING) {
                    (*least_rtt, self.rounds) = (rtt, 0);
                } else if let Some(ceiling) = ceiling.filter(|_| self.rounds >= HOLD_ROUNDS) {
                    let pushed = Self::push(flow, reading, ceiling.min(self.rate * AMBITION));
                    *self = Self { window: pushed.window.max(self.window), ..pushed };
                }
            }
        }
    }
}

//! When a flow competes: from when a queue stays long although the flow has given way, until the
//! queue is as short as flows of its own kind would keep it.

use super::claim::Claim;
use super::gauge::Reading;
use super::target::{COMMON_RTT, Target};
use crate::cc::{Context, Surroundings};
use crate::units::{Rate, Span};

/// A flow expects at least so many at a bottleneck, since it cannot know of those in the core.
const LEAST_CROWD: f64 = 4.0;
/// A queue is long at the first multiple of what the expected crowd would keep, and under a claim
/// it is short below the second.
const LONG: f64 = 1.5;
const SHORT: f64 = 1.1;
/// The queue is judged by its mean over about so many round trips, and is draining while it is
/// under this share of that mean.
const JUDGED_OVER: f64 = 3.0;
const DRAINING: f64 = 0.7;
/// A flow with this much of what it is due has no cause to compete.
const ENOUGH: f64 = 0.7;
/// A long queue is borne for so many round trips of an empty path, and so many times its length.
const PATIENCE: (u64, u64) = (8, 3);
/// It takes more than so many samples to use that up.
const LEAST_SAMPLES: u64 = 3;
/// A rival's own control empties the queue now and then. That takes back so many times its length
/// of the time borne, and not all of it.
const RELIEF: u64 = 4;
/// A claim outlasts its queue by so many times the patience.
const KEPT_FOR: u64 = 4;
/// The crowd that a contest found is forgotten over so many round trips with half its queue.
const CROWD_MEMORY: f64 = 64.0;

#[derive(Debug, Default)]
pub(super) struct Contest {
    claim: Option<Box<Claim>>,
    standing_queue: Span,
    /// How long the queue has been long or, under a claim, short.
    lasted: Span,
    /// How many flows the last contest left it sharing with.
    found_crowd: f32,
    has_rival: bool,
}

/// What each of so many flows gets if together they share a link with one rival.
#[inline]
fn fair_rate(flow: &Context, flows: u32) -> Rate {
    flow.path.link_rate * (flow.weight / (flow.weight + 1.0) / f64::from(flows.max(1)))
}

impl Contest {
    #[inline]
    pub fn claim(&self) -> Option<&Claim> {
        self.claim.as_deref()
    }

    pub fn has_rival(&self) -> bool {
        self.has_rival
    }

    /// Whether a contest will begin unless the queue shortens.
    #[inline]
    pub fn is_near(&self) -> bool {
        !self.lasted.is_zero()
    }

    #[inline]
    pub fn update(
        &mut self,
        flow: &Context,
        reading: &Reading,
        target: Target,
        ends: &Surroundings,
    ) {
        let fresh = reading.weight / JUDGED_OVER;
        self.standing_queue = self.standing_queue.scale(1.0 - fresh) + reading.queue.scale(fresh);
        // The common case, since the least crowd keeps two units.
        let is_calm = self.claim.is_none() && self.lasted.is_zero() && self.found_crowd == 0.0;
        if !is_calm || self.standing_queue > target.unit * 2 {
            self.judge(flow, reading, target, ends);
        }
    }

    fn judge(&mut self, flow: &Context, reading: &Reading, target: Target, ends: &Surroundings) {
        let standing = self.standing_queue;
        let round = flow.path.base_rtt.max(COMMON_RTT) + ends.loop_delay;
        let patience = round * PATIENCE.0 + standing * PATIENCE.1;
        // A flow in a wide crowd samples less often than its patience lasts. One sample must not decide.
        let witnessed = reading.elapsed.min(patience / LEAST_SAMPLES);
        let extend = |so_far: &mut Span, goes_on: bool| {
            *so_far =
                if goes_on { *so_far + witnessed } else { *so_far - reading.elapsed * RELIEF };
        };
        let queue_of = |crowd: f64| target.among(crowd * flow.weight.max(1.0));
        let least_crowd = LEAST_CROWD.max(ends.own_flows.into());
        let ceiling = fair_rate(flow, ends.own_flows);

        if let Some(claim) = &mut self.claim {
            let found = if claim.is_held() { flow.path.link_rate / claim.rate } else { 0.0 };
            extend(&mut self.lasted, standing < queue_of(least_crowd.max(found)).scale(SHORT));
            self.has_rival = self.lasted <= patience;
            claim.update(flow, reading, self.has_rival.then_some(ceiling));
            if self.lasted > patience * KEPT_FOR {
                *self =
                    Self { standing_queue: standing, found_crowd: found as f32, ..Self::default() };
            }
            return;
        }

        let known = f64::from(ends.own_flows) + f64::from(ends.receiver_flows);
        let usual = queue_of(least_crowd.max(known).max(self.found_crowd.into()));
        if standing * 2 < usual {
            self.found_crowd *= (1.0 - reading.weight / CROWD_MEMORY) as f32;
        }
        // A crowd's first windows make a long queue too, but one in which each has its part.
        let due = ceiling.min(flow.path.link_rate / known.max(1.0));
        let is_long = standing > usual.scale(LONG)
            && reading.queue > standing.scale(DRAINING)
            && reading.rate < due * ENOUGH;
        extend(&mut self.lasted, is_long);
        if self.lasted > patience {
            let goal = fair_rate(flow, ends.receiver_flows).max(reading.rate * 2.0).min(ceiling);
            let claim = Some(Box::new(Claim::push(flow, reading, goal)));
            *self = Self { claim, standing_queue: standing, has_rival: true, ..Self::default() };
        }
    }
}

//! What a flow's time goes to, so that an operator can be told where a job waits.

use super::interleave::Traffic;
use super::{Controller, FlowId, Policy};
use crate::pacer::Sample;
use crate::paths::Tally;
use crate::units::{Bytes, Rate, Span, Time};

const BULK: Bytes = Bytes::kib(1);
/// The cube of a longer gap would leave the sum too few digits for short ones.
const LONGEST_CUBED_S: f64 = 60.0;

/// Running totals. The sums are floating, since they can grow far faster than time passes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Waits {
    /// The time for which it had data waiting or in flight.
    pub busy: Span,
    /// Each idle gap's length in seconds, squared. Over the idle time, that is the length of the gap
    /// in which a typical idle moment falls.
    pub idle_squares: f64,
    /// And cubed. Over the squares, that is the length of its long gaps, whatever short ones it has.
    pub idle_cubes: f64,
    /// What its RTT samples took beyond the base RTT, in seconds.
    pub queued: f64,
    pub samples: u64,
    /// The idle time, in seconds.
    pub idle: f64,
    /// How often it has begun to send after a pause.
    pub bursts: u64,
    /// It has completed a post of [`BULK`] or more. A QP for clear-to-sends never does.
    pub is_bulk: bool,
    reported_at: Option<Time>,
    tally: Tally,
}

impl Waits {
    #[inline]
    pub(super) fn count(
        &mut self,
        traffic: &Traffic,
        (sample, base_rtt): (Option<Sample>, Span),
        link_rate: Rate,
        now: Time,
    ) {
        let gap = now - self.reported_at.replace(now).unwrap_or(now);
        if let Some((rtt, Sample { size, .. })) = traffic.rtt.zip(sample) {
            self.tally.count(size, rtt + size / link_rate);
            self.is_bulk |= size >= BULK;
            self.queued += (rtt - base_rtt).as_secs_f64();
            self.samples += 1;
        }
        if traffic.outstanding_before.is_zero() {
            // What it has just completed was posted without a report.
            let under_way = gap.min(traffic.rtt.unwrap_or_default() + traffic.acked / link_rate);
            self.busy += under_way;
            self.bursts += 1;
            let idle = (gap - under_way).as_secs_f64();
            self.idle += idle;
            self.idle_squares += idle.powi(2);
            self.idle_cubes += idle.min(LONGEST_CUBED_S).powi(3);
        } else {
            self.busy += gap;
        }
    }
}

/// The cap that holds a flow below what its algorithm allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindingCap {
    Device,
    PortLoop,
    /// That of its own [`Policy::ceiling`].
    Ceiling,
    /// By the number in the flow's [`Policy`].
    Group(usize),
}

impl Controller {
    pub fn waits(&self, id: FlowId, now: Time) -> Option<Waits> {
        let flow = self.flows.get(id)?.as_ref()?;
        let mut waits = flow.waits;
        if let Some(reported_at) = waits.reported_at.filter(|_| flow.is_busy()) {
            waits.busy += now - reported_at;
        }
        Some(waits)
    }

    /// What its samples have shown since the last call, and whether work waits for posts in flight.
    pub fn take_tally(&mut self, id: FlowId) -> (Tally, bool) {
        let Some(Some(flow)) = self.flows.get_mut(id) else { return Default::default() };
        let progress = *flow.progress();
        (
            std::mem::take(&mut flow.waits.tally),
            !progress.backlog.is_zero() && progress.sent > progress.acked,
        )
    }

    pub fn binding_cap(&self, id: FlowId) -> Option<BindingCap> {
        let flow = self.flows.get(id)?.as_ref()?;
        let (policy, device_cap) = (flow.spec.policy, self.port_loop.limit(&self.settings));
        let allowed = self.caps.share(&policy, device_cap).min(policy.ceiling);
        if allowed * flow.header_factor() >= flow.desired_rate().min(self.settings.link_rate) {
            return None;
        }
        let by_device = self.caps.share(&Policy { cap: None, ..policy }, device_cap);
        Some(match policy.cap {
            _ if allowed == policy.ceiling => BindingCap::Ceiling,
            Some((group, _)) if allowed < by_device => BindingCap::Group(group),
            _ if device_cap < self.settings.max_rate => BindingCap::PortLoop,
            _ => BindingCap::Device,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::Settings;
    use super::super::tests::Rig;
    use super::*;
    use crate::cc::Name;
    use crate::units::Bytes;

    /// It takes 1 us on the link.
    const POST: Bytes = Bytes::new(12_500);

    fn rig(max_rate: Rate) -> Rig {
        Rig::new(Settings { cc: Name::None, max_rate, ..Settings::new(Rate::gbps(100.0)) })
    }

    #[test]
    fn time_is_divided_into_work_gaps_and_queueing() {
        let mut rig = rig(Rate::UNLIMITED);
        let id = rig.add("job", Policy::default());
        // The time since the last report, the RTT, and whether more waits.
        for (gap, rtt, more) in [(0, 10, true), (30, 16, false), (1_000, 19, true)] {
            rig.wait(Span::micros(gap));
            rig.deliver(id, POST, Span::micros(rtt), POST * u64::from(more));
        }
        let waits = rig.controller.waits(id, rig.now + Span::micros(7)).unwrap();
        let [busy, gap, queued] =
            [waits.busy.as_secs_f64(), waits.idle_squares.sqrt(), waits.queued]
                .map(|seconds| (seconds * 1e6).round());
        assert_eq!((busy, gap, queued, waits.samples), (30.0 + 20.0 + 7.0, 980.0, 6.0 + 9.0, 3));
    }

    #[test]
    fn short_gaps_hardly_change_the_length_of_the_long_ones() {
        let mut rig = rig(Rate::UNLIMITED);
        let id = rig.add("job", Policy::default());
        for millis in [0, 400, 40, 40, 40, 40, 40] {
            rig.wait(Span::millis(millis));
            rig.deliver(id, POST, Span::micros(10), Bytes::ZERO);
        }
        let waits = rig.controller.waits(id, rig.now).unwrap();
        assert!((0.38..0.4).contains(&(waits.idle_cubes / waits.idle_squares)), "{waits:?}");
    }

    #[test]
    fn the_tighter_cap_binds_and_none_above_the_link_does() {
        let binding = |device: f64, rule: f64| {
            let mut rig = rig(Rate::gbps(device));
            let id =
                rig.add("job", Policy { cap: Some((7, Rate::gbps(rule))), ..Policy::default() });
            rig.controller.binding_cap(id)
        };
        assert_eq!(binding(10.0, 20.0), Some(BindingCap::Device));
        assert_eq!(binding(20.0, 10.0), Some(BindingCap::Group(7)));
        assert_eq!(binding(200.0, 400.0), None);
    }
}

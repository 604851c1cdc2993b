use super::*;
use crate::pacer::Sample;
use crate::units::{Bytes, Rate};
use std::net::{IpAddr, Ipv4Addr};

const LINK: Rate = Rate::gbps(25.0);
const MTU: Bytes = Bytes::kib(4);
const RTT: Span = Span::micros(10);

/// A controller, and what its driver would have seen.
pub(super) struct Rig {
    pub controller: Controller,
    pub now: Time,
    pub seen: Vec<Output>,
    progress: Vec<Progress>,
}

impl Rig {
    pub fn new(settings: Settings) -> Self {
        Self {
            controller: Controller::new(settings),
            now: Time::ZERO,
            seen: Vec::new(),
            progress: Vec::new(),
        }
    }

    fn running(cc: Name) -> Self {
        Self::new(Settings { cc, ..Settings::new(LINK) })
    }

    pub fn add(&mut self, job: &str, policy: Policy) -> FlowId {
        let job = self.controller.join(job, self.now);
        let peer = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
        let id = self.controller.add(FlowSpec { job, peer, mtu: MTU, policy }, self.now);
        self.progress.resize(self.progress.len().max(id + 1), Progress::default());
        self.progress[id] = Progress::default();
        self.wait(Span::ZERO);
        id
    }

    pub fn wait(&mut self, span: Span) {
        let until = self.now + span;
        while self.controller.deadline() <= until {
            self.now = self.now.max(self.controller.deadline());
            self.controller.on_timer(self.now);
        }
        self.now = until;
        self.seen.extend(std::iter::from_fn(|| self.controller.pop_output()));
    }

    /// Reports that `size` more was sent and acknowledged.
    pub fn deliver(&mut self, id: FlowId, size: Bytes, rtt: Span, backlog: Bytes) {
        let before = self.progress[id];
        let (sent, sample) =
            (before.sent + size, (!size.is_zero()).then_some(Sample { rtt, size }));
        self.progress[id] = Progress { sent, acked: sent, backlog, sample, ..before };
        self.controller.on_progress(id, &self.progress[id], self.now);
        self.wait(Span::ZERO);
    }

    /// Each flow sends a packet per RTT, with more waiting.
    fn stream(&mut self, ids: &[FlowId], rounds: u32, rtt: Span) {
        for _ in 0..rounds {
            self.wait(RTT);
            ids.iter().for_each(|&id| self.deliver(id, MTU, rtt, Bytes::mib(1)));
        }
    }

    fn reply(&mut self, id: FlowId, served: Option<Signal>, marked: bool) {
        let reply = Reply { baseline: false, round_trip: RTT, served, marked, feedback: None };
        self.controller.on_reply(id, &reply, self.now);
        self.wait(Span::ZERO);
    }

    /// The grant that the pacer has.
    pub fn grant(&self, id: FlowId) -> Grant {
        let mut grants = self.seen.iter().filter_map(|output| match output {
            Output::Grant(flow, grant) if *flow == id => Some(*grant),
            _ => None,
        });
        grants.next_back().unwrap()
    }

    fn payload_gbps(&self, id: FlowId) -> f64 {
        (self.grant(id).rate.as_gbps() * 4096.0 / 4178.0 * 100.0).round() / 100.0
    }

    fn status(&self, id: FlowId) -> FlowStatus {
        self.controller.status(id).unwrap()
    }

    fn set(&mut self, change: impl FnOnce(&mut Settings)) {
        let mut settings = self.controller.settings().clone();
        change(&mut settings);
        self.controller.configure(settings, self.now);
        self.wait(Span::ZERO);
    }
}

#[test]
fn a_missing_signal_falls_back_and_its_return_recovers() {
    for &cc in Name::ALL {
        let mut rig = Rig::running(cc);
        let id = rig.add("job", Policy::default());
        rig.stream(&[id], 400, RTT);
        let Some(signal) = cc.signal().filter(|signal| *signal != Signal::Rtt) else {
            assert_eq!(rig.status(id).cc, cc);
            continue;
        };
        assert!(rig.seen.contains(&Output::FellBack(id, signal)), "{cc}");
        assert_eq!((rig.status(id).cc, rig.status(id).missing_signal), (Name::Swift, Some(signal)));
        rig.reply(id, Some(signal), false);
        assert!(rig.seen.contains(&Output::Recovered(id)));
        assert_eq!(rig.status(id).cc, cc);
    }
}

#[test]
fn marked_probes_stand_in_for_cnps_only_where_none_are_served() {
    for (served, gbps) in [(None, 12.5), (Some(Signal::Cnp), 25.0)] {
        let mut rig = Rig::running(Name::Dcqcn);
        let id = rig.add("job", Policy::default());
        rig.reply(id, served, true);
        assert_eq!(rig.grant(id).rate, Rate::gbps(gbps));
    }
}

#[test]
fn a_new_algorithm_takes_over_at_the_current_rate() {
    for &cc in Name::ALL.iter().filter(|cc| **cc != Name::None) {
        let mut rig = Rig::running(Name::Dcqcn);
        let id = rig.add("job", Policy::default());
        rig.stream(&[id], 1, RTT);
        (0..2).for_each(|_| rig.controller.on_feedback(id, Feedback::Cnp, rig.now));
        rig.set(|settings| settings.cc = cc);
        assert_eq!(rig.status(id).cc, cc);
        let allowed = rig.grant(id).rate.min(rig.grant(id).window / RTT);
        assert!((6.0..11.0).contains(&allowed.as_gbps()), "{cc}: {:?}", rig.grant(id));
    }
}

#[test]
fn the_base_rtt_outlives_its_flows_and_only_probes_raise_it() {
    let mut rig = Rig::running(Name::Swift);
    let first = rig.add("job", Policy::default());
    rig.stream(&[first], 1, RTT);
    rig.controller.remove(first);
    let id = rig.add("job", Policy::default());
    rig.wait(Span::secs(61));
    rig.stream(&[id], 100, RTT * 5);
    assert_eq!(rig.status(id).base_rtt, Some(RTT));

    let round_trip = RTT * 2 + MTU / LINK;
    let reply = Reply { baseline: true, round_trip, served: None, marked: false, feedback: None };
    (0..6).for_each(|_| rig.controller.on_reply(id, &reply, rig.now));
    assert_eq!(rig.status(id).base_rtt, Some(RTT * 2));
}

#[test]
fn a_cap_is_shared_by_weight_and_an_idle_flow_leaves_its_share() {
    let mut rig = Rig::running(Name::None);
    let [heavy, light] =
        [2.0, 1.0].map(|weight| rig.add("job", Policy { weight, cap: None, ..Policy::default() }));
    rig.set(|settings| settings.max_rate = Rate::gbps(9.0));
    rig.stream(&[heavy, light], 100, RTT);
    assert_eq!([rig.payload_gbps(heavy), rig.payload_gbps(light)], [6.0, 3.0]);
    rig.deliver(heavy, MTU, RTT, Bytes::ZERO);
    rig.stream(&[light], 100, RTT);
    assert_eq!(rig.payload_gbps(light), 9.0);
    rig.set(|settings| settings.max_rate = Rate::UNLIMITED);
    assert_eq!(rig.grant(light).rate, Rate::UNLIMITED);
}

#[test]
fn what_a_group_may_not_use_goes_to_the_others() {
    let mut rig =
        Rig::new(Settings { cc: Name::None, max_rate: Rate::gbps(12.0), ..Settings::new(LINK) });
    let capped = Policy { weight: 1.0, cap: Some((7, Rate::gbps(2.0))), ..Policy::default() };
    let ids = [capped, capped, Policy::default()].map(|policy| rig.add("job", policy));
    rig.stream(&ids, 200, RTT);
    assert_eq!(ids.map(|id| rig.payload_gbps(id)), [1.0, 1.0, 10.0]);
}

#[test]
fn observing_delays_nothing_and_shows_no_limit_but_a_cap() {
    for max_rate in [Rate::UNLIMITED, LINK / 4.0] {
        let mut rig = Rig::new(Settings { observe_only: true, max_rate, ..Settings::new(LINK) });
        let id = rig.add("job", Policy::default());
        rig.stream(&[id], 1, RTT);
        rig.stream(&[id], 30, RTT * 8);
        assert_eq!(rig.grant(id), Grant::unlimited(LINK));
        let shown = rig.status(id).decided;
        assert!(shown.rate >= max_rate && shown.rate <= max_rate * 1.1, "{shown:?}");
        assert_eq!(shown.window, Bytes::MAX);
    }
}

#[test]
fn a_flow_that_ran_unpaced_through_congestion_starts_afresh() {
    let size = Bytes::mib(4);
    // The others would fall back, as nothing answers their probes here.
    for cc in [Name::Swift, Name::Timely] {
        let enforcing = Settings { cc, ..Settings::new(LINK) };
        let observing = Settings { observe_only: true, ..enforcing.clone() };
        for unpaced in [observing, Settings { cc: Name::None, ..enforcing.clone() }] {
            let mut rig = Rig::new(unpaced);
            let id = rig.add("job", Policy::default());
            rig.stream(&[id], 1, RTT);
            for _ in 0..2000 {
                rig.wait(RTT * 100);
                rig.deliver(id, size, RTT * 100, size);
            }
            rig.controller.configure(enforcing.clone(), rig.now);
            // What was posted before the change completes after it.
            rig.deliver(id, size, RTT * 100, size);
            let fresh = rig.add("job", Policy::default());
            assert_eq!(rig.grant(id), rig.grant(fresh), "{cc}");
        }
    }
}

#[test]
fn posts_that_cannot_be_split_may_queue_behind_each_other() {
    let mut rig = Rig::running(Name::Swift);
    let (id, size) = (rig.add("job", Policy::default()), Bytes::mib(1));
    rig.deliver(id, size, RTT, size);
    for _ in 0..100 {
        rig.wait(size / LINK);
        rig.deliver(id, size, RTT + size / 2 / LINK, size);
    }
    assert!(rig.grant(id).rate >= LINK);
}

#[test]
fn the_port_loop_trims_a_port_that_stays_notified_and_then_lets_go() {
    let mut rig = Rig::new(Settings { cc: Name::None, port_loop: true, ..Settings::new(LINK) });
    let id = rig.add("job", Policy::default());
    let mut limit_after = |periods, cnps| {
        for _ in 0..periods {
            rig.wait(RTT);
            rig.deliver(id, Bytes::kib(16), RTT, Bytes::mib(1));
            rig.controller.on_port_cnps(cnps, rig.now);
        }
        rig.controller.port_limit()
    };
    assert_eq!(limit_after(2, 5), None);
    assert_eq!(limit_after(1, 5), Some(LINK * 0.9));
    assert_eq!(limit_after(6, 0), None);
    assert!(limit_after(20, 5) < Some(LINK / 2.0));
    rig.controller.on_port_cnps(5, rig.now + Span::secs(1));
    assert_eq!(rig.controller.port_limit(), None, "an idle time counts as quiet periods");
}

#[test]
fn the_cnp_counter_is_read_once_a_period_and_only_for_traffic_that_is_paced() {
    let readings = |observe_only, bytes| {
        let mut rig = Rig::new(Settings { observe_only, ..Settings::new(LINK) });
        let id = rig.add("job", Policy::default());
        for _ in 0..100 {
            rig.deliver(id, bytes, RTT, Bytes::ZERO);
            rig.wait(Span::millis(1));
        }
        rig.seen.iter().filter(|it| **it == Output::ReadCnps).count()
    };
    assert_eq!(
        [readings(false, MTU), readings(true, MTU), readings(false, Bytes::ZERO)],
        [5, 0, 0]
    );
}

#[test]
fn idle_flows_need_no_timer() {
    for &cc in Name::ALL {
        let mut rig = Rig::new(Settings { cc, max_rate: LINK, ..Settings::new(LINK) });
        let id = rig.add("job", Policy::default());
        rig.deliver(id, MTU, RTT, Bytes::ZERO);
        rig.controller.on_feedback(id, Feedback::Cnp, rig.now);
        rig.wait(Span::secs(1));
        assert_eq!(rig.controller.deadline(), Time::NEVER, "{cc}");
    }
}

#[test]
fn a_receiver_notifies_at_once_and_then_once_per_gap() {
    let (mut receiver, start) = (Receiver::default(), Time::ZERO + RTT);
    assert_eq!(receiver.on_mark(MTU, start), None);
    receiver.subscribe(Probe { wants: Signal::Echo, gap: RTT, baseline: false });
    assert_eq!(receiver.on_mark(MTU, start), Some(Notification::Echo(MTU)));
    assert_eq!(receiver.deadline(), Time::NEVER);
    assert_eq!([receiver.on_mark(MTU, start), receiver.on_mark(MTU, start)], [None, None]);
    assert_eq!(receiver.deadline(), start + RTT);
    assert_eq!(receiver.on_timer(start + RTT), Some(Notification::Echo(MTU * 3)));
}

proptest::proptest! {
    #![proptest_config(crate::testing::seeded(64))]

    #[test]
    fn reports_of_any_content_leave_a_usable_grant(
        cc in 0..Name::ALL.len(),
        interleave in 0..4usize,
        reports in proptest::collection::vec(proptest::array::uniform7((proptest::num::u64::ANY, 0..64u32)), 1..60),
    ) {
        use interleave::Interleave::*;
        let (cc, interleave) = (Name::ALL[cc], [Off, Unfair, Priority, Schedule][interleave]);
        let mut rig = Rig::new(Settings { cc, interleave, max_rate: LINK, ..Settings::new(LINK) });
        let id = rig.add("job", Policy::default());
        for report in reports {
            let [gap, sent, acked, backlog, throttled, rtt, size] = report.map(|(bits, shift)| bits >> shift);
            rig.wait(Span::from_ticks(gap % 10_000_000));
            let progress = Progress {
                sent: Bytes::new(sent),
                acked: Bytes::new(acked),
                backlog: Bytes::new(backlog),
                throttled: Span::from_ticks(throttled),
                nic_wait: Span::from_ticks(gap),
                late_samples: 0,
                sample: Some(Sample { rtt: Span::from_ticks(rtt), size: Bytes::new(size) }),
            };
            rig.controller.on_progress(id, &progress, rig.now);
            rig.wait(Span::ZERO);
            let Grant { rate, window, .. } = rig.grant(id);
            proptest::prop_assert!(rate > Rate::ZERO && window > Bytes::ZERO, "{} {}", rate, window);
        }
    }
}

#[test]
fn the_other_qps_of_an_incast_are_not_taken_for_traffic_that_does_not_yield() {
    // Four hosts send to the peer. Each QP of this one gets a sixteenth of the link, behind a long queue.
    let falls_back = |qps| {
        let mut rig = Rig::running(Name::Swift);
        let ids = Vec::from_iter((0..qps).map(|_| rig.add("job", Policy::default())));
        rig.controller.on_budget(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), LINK, rig.now);
        rig.stream(&ids, 1, RTT);
        (0..500).any(|_| {
            rig.wait(MTU / LINK * 16);
            ids.iter().for_each(|&id| rig.deliver(id, MTU, RTT * 20, Bytes::mib(1)));
            rig.grant(ids[0]).keeps_lane
        })
    };
    assert!(falls_back(1));
    assert!(!falls_back(4));
}

//! The ready scenarios show in the simulator what they were written to show.

use rocecc_core::cc::Name;
use rocecc_core::units::Rate;
use rocecc_model::fabric::{NodeId, Notice};
use rocecc_model::report::Run;
use rocecc_model::scenario::Scenario;
use rocecc_sim::{Observer, Sample, simulate};
use std::collections::BTreeSet;
use std::path::Path;

pub fn load(name: &str, settings: &[&str]) -> Scenario {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scenarios").join(name);
    let overrides: Vec<_> = settings.iter().map(|text| text.parse().unwrap()).collect();
    Scenario::load(&path, &overrides).unwrap()
}

fn run(name: &str, settings: &[&str], cc: Name) -> Run {
    simulate(&load(name, settings), cc, 1, &mut ()).unwrap()
}

#[test]
fn every_algorithm_shortens_an_incasts_queue_from_its_own_signal() {
    for setting in
        ["control.endpoint=userspace", "control.endpoint=nic", "control.signals=hardware"]
    {
        let uncontrolled = run("incast.toml", &[setting], Name::None);
        assert!(uncontrolled.pfc_pauses > Some(0));
        for &cc in Name::ALL.iter().filter(|&&cc| cc != Name::None) {
            let run = run("incast.toml", &[setting], cc);
            assert!(
                run.queue_p99_bytes.unwrap() * 4 < uncontrolled.queue_p99_bytes.unwrap(),
                "{cc}, {setting}"
            );
            assert!(run.utilisation > Some(0.85), "{cc}, {setting}: {:?}", run.utilisation);
            assert!(run.extra.get("fallbacks").is_none_or(|count| count == 0), "{cc}, {setting}");
        }
    }
}

#[test]
fn two_fast_senders_under_dcqcn_recover_from_their_first_cuts() {
    let settings = ["job.incast.from=[1,2]", "fabric.link_rate=100G", "control.transport=rxe"];
    for seed in 1..=12 {
        let run = simulate(&load("incast.toml", &settings), Name::Dcqcn, seed, &mut ()).unwrap();
        assert!(run.utilisation > Some(0.92), "seed {seed}: {:?}", run.utilisation);
    }
}

/// A fair share is a small part of a packet per round trip, so a flow that is cut too far sleeps long.
#[test]
fn a_crowd_under_dctcp_starves_none_of_its_senders() {
    for (senders, link) in [(32, "10G"), (128, "25G")] {
        let settings = [
            &format!("fabric.hosts={}", senders + 1),
            &format!("job.incast.from='1-{senders}'"),
            &format!("fabric.link_rate={link}"),
            "job.incast.size=256KiB",
        ];
        let run = run("incast.toml", &settings, Name::Dctcp);
        assert!(run.utilisation > Some(0.9), "{senders} senders: {:?}", run.utilisation);
    }
}

/// So short a run that its first round trips are the 99th percentile.
#[test]
fn a_wide_incast_under_hpcc_queues_little_even_before_its_first_reading() {
    let settings = [
        "fabric.hosts=13",
        "job.incast.from='1-12'",
        "job.incast.size=2MiB",
        "fabric.link_rate=100G",
        "control.transport=rxe",
    ];
    let queue = |cc| run("incast.toml", &settings, cc).queue_p99_bytes.unwrap();
    assert!(queue(Name::Hpcc) * 12 < queue(Name::None));
}

#[test]
fn facc_tells_the_incasts_senders_and_never_the_victim() {
    #[derive(Default)]
    struct Told(BTreeSet<NodeId>);
    impl Observer for Told {
        fn notice(&mut self, notice: &Notice) {
            self.0.insert(notice.about.tuple.src);
        }
    }
    for endpoint in ["control.endpoint=userspace", "control.endpoint=nic"] {
        let mut told = Told::default();
        simulate(&load("victim.toml", &[endpoint]), Name::Facc, 1, &mut told).unwrap();
        assert_eq!(told.0, BTreeSet::from([0, 1, 2, 3, 7, 8]), "{endpoint}");
    }
}

#[test]
fn bunched_acks_do_not_show_as_rates_far_above_the_links() {
    #[derive(Default)]
    struct Fastest(Rate);
    impl Observer for Fastest {
        fn wants_flows(&self) -> bool {
            true
        }
        fn flow(&mut self, sample: &Sample) {
            self.0 = self.0.max(sample.goodput());
        }
    }
    let text = "fabric = { hosts = 8, link_rate = '25G', link_delay = '2us' }\n\
                job = [{ name = 'f', kind = 'flows', distribution = 'FbHdp', load = 0.5, duration = '5ms' }]";
    let scenario = Scenario::from_text("flows.toml", text, &[]).unwrap();
    let mut fastest = Fastest::default();
    simulate(&scenario, Name::Swift, 1, &mut fastest).unwrap();
    assert!(fastest.0 < Rate::gbps(50.0), "{}", fastest.0);
}

#[test]
fn a_slower_loop_lets_more_queue_build() {
    let queue = |delay| run("incast.toml", &[delay], Name::Swift).queue_p99_bytes;
    assert!(queue("control.loop_delay=1us") < queue("control.loop_delay=1ms"));
}

#[test]
fn rxe_queues_no_more_than_its_own_window() {
    let queue = run("incast.toml", &["control.transport=rxe"], Name::None).queue_p99_bytes.unwrap();
    let windows = 4 * 128 * (4096 + 82);
    assert!((windows * 9 / 10..windows).contains(&queue), "{queue}");
}

#[test]
fn without_pfc_hosts_go_back_and_swift_drops_far_less() {
    let lossy = ["fabric.pfc=false", "fabric.buffer=512KiB"];
    let [none, swift] = [Name::None, Name::Swift].map(|cc| run("incast.toml", &lossy, cc));
    assert!(none.retransmits >= none.drops && none.pfc_pauses == Some(0));
    assert!(swift.drops.unwrap() * 10 < none.drops.unwrap());
}

#[test]
fn several_paths_cure_collisions_and_adapting_beats_an_even_split() {
    let text = "fabric = { topology = 'clos', hosts = 16, tors = 2, spines = 8, link_rate = '25G' }\n\
                job = [{ name = 'a', kind = 'allreduce', size = '8MiB', \
                hosts = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15] }]";
    let total = |settings: [&str; 2]| -> f64 {
        let overrides = settings.map(|text| text.parse().unwrap());
        let scenario = Scenario::from_text("collisions.toml", text, &overrides).unwrap();
        (1..=3)
            .map(|seed| simulate(&scenario, Name::Swift, seed, &mut ()).unwrap().jobs[0].total_us)
            .sum()
    };
    let adaptive = total(["job.a.qps=8", "job.a.spread=adaptive"]);
    assert!(adaptive * 1.5 < total(["job.a.qps=1", "job.a.spread=adaptive"]));
    assert!(adaptive < total(["job.a.qps=8", "job.a.spread=even"]));
}

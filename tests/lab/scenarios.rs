//! The figures of the shipped scenarios. They are in counted time, so a busy host cannot move them.

use crate::harness::Lab;
use rocecc::report::{JobResult, Run};

const OTHERS: &str = "dctcp,timely,hpcc,hpcc-pint,facc";

/// Gathers every missed bound, so that one failure shows them all.
#[derive(Default)]
struct Bounds(Vec<String>);

impl Bounds {
    fn at_least(&mut self, run: &Run, figure: &str, value: f64, least: f64) {
        self.note(value >= least, run, format!("{figure} is {value:.3}, under {least:.3}"));
    }

    fn at_most(&mut self, run: &Run, figure: &str, value: f64, most: f64) {
        self.note(value <= most, run, format!("{figure} is {value:.3}, over {most:.3}"));
    }

    fn note(&mut self, holds: bool, run: &Run, miss: String) {
        if !holds {
            self.0.push(format!("{} {}: {miss}", run.cc, run.settings.join(" ")));
        }
    }

    /// Runs with PFC on. A warning would mean a late switch, or an algorithm that fell back.
    fn run_lossless(&mut self, arguments: &str) -> Vec<Run> {
        let runs = Lab::run(arguments).runs;
        for run in &runs {
            self.note(run.warnings.is_empty(), run, run.warnings.join("; "));
            self.at_most(run, "drops", count(run.drops), 0.0);
            self.at_most(run, "retransmits", count(run.retransmits), 0.0);
            // The share includes CNPs, which are on top of the 2% for probes and echoes.
            let most = if count(run.extra["cnps"].as_u64()) > 0.0 { 0.03 } else { 0.02 };
            let share = run.extra["feedback_share"].as_f64().unwrap();
            self.at_most(run, "feedback's share of a link", share, most);
        }
        runs
    }

    fn check(self) {
        assert!(self.0.is_empty(), "missed:\n{}", self.0.join("\n"));
    }
}

fn count(figure: Option<u64>) -> f64 {
    figure.unwrap() as f64
}

fn job<'a>(run: &'a Run, name: &str) -> &'a JobResult {
    run.job(name).unwrap()
}

#[test]
#[ignore = "slow"]
fn training_outruns_a_checkpoint() {
    let mut bounds = Bounds::default();
    let runs = bounds.run_lossless("scenarios/checkpoint.toml --cc none,swift,dcqcn");
    let [none, swift, dcqcn] = &runs[..] else { panic!("three runs") };
    for (run, gain, cost) in [(swift, 7.0, 1.03), (dcqcn, 5.0, 1.08)] {
        bounds.at_least(
            run,
            "train's gain",
            job(none, "train").mean_us / job(run, "train").mean_us,
            gain,
        );
        let slowdown = job(run, "checkpoint").total_us / job(none, "checkpoint").total_us;
        bounds.at_most(run, "the checkpoint's slowdown", slowdown, cost);
    }
    bounds.check();
}

/// `limits` gives the least utilisation, the least fairness and the largest queue beside `none`'s.
fn check_incast(bounds: &mut Bounds, flags: &str, limits: impl Fn(&str) -> (f64, f64, f64)) {
    let runs = bounds.run_lossless(&format!("scenarios/incast.toml {flags}"));
    for run in &runs[1..] {
        let (utilisation, jain, queue) = limits(run.cc.as_str());
        bounds.at_least(
            run,
            &format!("utilisation with {flags}"),
            run.utilisation.unwrap(),
            utilisation,
        );
        bounds.at_least(run, &format!("Jain's index with {flags}"), job(run, "incast").jain, jain);
        let share = count(run.queue_p99_bytes) / count(runs[0].queue_p99_bytes);
        bounds.at_most(run, &format!("the p99 queue over none's with {flags}"), share, queue);
    }
}

#[test]
#[ignore = "slow"]
fn an_incast_stays_full_fair_and_shallow() {
    let mut bounds = Bounds::default();
    let limits = |cc: &str| {
        if cc == "swift" { (0.97, 0.98, 1.0 / 15.0) } else { (0.92, 0.97, 0.25) }
    };
    check_incast(&mut bounds, "--cc none,swift,dcqcn", limits);
    bounds.check();
}

fn check_every_algorithm(senders: u32, gbps: u32) {
    let from: Vec<_> = (1..=senders).map(|host| host.to_string()).collect();
    let flags = format!(
        "--cc none,swift,dcqcn,{OTHERS} --set fabric.hosts={} --set job.incast.from=[{}] --set fabric.link_rate={gbps}G",
        senders + 1,
        from.join(",")
    );
    let mut bounds = Bounds::default();
    check_incast(&mut bounds, &flags, |cc| match cc {
        "swift" | "facc" => (0.97, 0.98, if gbps == 100 { 1.0 / 6.0 } else { 1.0 / 15.0 }),
        "hpcc" | "hpcc-pint" => (0.87, 0.90, 0.1),
        _ => (0.90, 0.95, 2.0 / 3.0),
    });
    bounds.check();
}

#[test]
#[ignore = "slow"]
fn every_algorithm_holds_a_narrow_incast() {
    check_every_algorithm(2, 10);
    check_every_algorithm(2, 100);
    check_every_algorithm(4, 25);
}

#[test]
#[ignore = "slow"]
fn every_algorithm_holds_a_wide_incast() {
    check_every_algorithm(12, 10);
    check_every_algorithm(12, 100);
}

fn check_ring(algorithms: &str) {
    let mut bounds = Bounds::default();
    let runs = bounds.run_lossless(&format!("scenarios/ring.toml --cc none,{algorithms}"));
    let bandwidth = |run| job(run, "train").busbw_gbps.unwrap();
    bounds.at_least(&runs[0], "bus bandwidth over link rate", bandwidth(&runs[0]) / 25.0, 0.93);
    for run in &runs[1..] {
        // HPCC aims at 95% of a link.
        let allowed = if run.cc.as_str().starts_with("hpcc") { 0.08 } else { 0.02 };
        bounds.at_most(run, "the cost", 1.0 - bandwidth(run) / bandwidth(&runs[0]), allowed);
    }
    bounds.check();
}

#[test]
fn a_lone_ring_runs_at_link_rate() {
    check_ring("swift,dcqcn");
}

#[test]
#[ignore = "slow"]
fn the_other_algorithms_cost_a_lone_ring_as_little() {
    check_ring(OTHERS);
}

#[test]
#[ignore = "slow"]
fn control_spares_the_victim_of_spreading_pauses() {
    let mut bounds = Bounds::default();
    let runs = bounds.run_lossless("scenarios/victim.toml --cc none,swift,hpcc,facc");
    let none = &runs[0];
    bounds.at_least(none, "pauses", count(none.pfc_pauses), 1.0);
    for run in &runs[1..] {
        bounds.at_most(
            run,
            "pauses over none's",
            count(run.pfc_pauses) / count(none.pfc_pauses),
            0.02,
        );
        bounds.at_least(
            run,
            "the victim's gain",
            job(none, "victim").total_us / job(run, "victim").total_us,
            3.0,
        );
    }
    bounds.check();
}

#[test]
#[ignore = "slow"]
fn without_pfc_swift_avoids_most_drops() {
    let flags = "--cc none,swift --set fabric.pfc=false --set fabric.buffer=512KiB --set job.incast.size=2MiB";
    let runs = Lab::run(&format!("scenarios/incast.toml {flags}")).runs;
    let mut bounds = Bounds::default();
    bounds.at_least(&runs[0], "drops", count(runs[0].drops), 1.0);
    bounds.at_least(&runs[0], "retransmits", count(runs[0].retransmits), 1.0);
    bounds.at_most(&runs[1], "drops over none's", count(runs[1].drops) / count(runs[0].drops), 0.1);
    bounds.check();
}

#[test]
fn sums_survive_random_loss() {
    let report = Lab::run("scenarios/ring.toml --set fabric.loss=0.01 --set job.train.size=256KiB");
    assert!(report.runs[0].retransmits > Some(0));
    assert_eq!(report.wrong(), 0);
}

#[test]
#[ignore = "slow"]
fn many_paths_beat_ecmp_collisions() {
    let mean_bandwidth = |settings: &[&str]| {
        let flags: String =
            settings.iter().map(|setting| format!(" --set job.train.{setting}")).collect();
        let runs = Lab::run(&format!(
            "scenarios/collision.toml --cc swift --seed 1,2,3,4,5,6,7,8,9,10{flags}"
        ))
        .runs;
        let jobs: Vec<_> = runs.iter().flat_map(|run| &run.jobs).collect();
        jobs.iter().map(|job| job.busbw_gbps.unwrap()).sum::<f64>() / jobs.len() as f64
    };
    let [one, even, adaptive] =
        [&["qps=1"][..], &["qps=8", "spread=even"], &["qps=8"]].map(mean_bandwidth);
    println!(
        "mean bus bandwidth: {one:.2} Gb/s on one QP, {even:.2} split evenly over 8, {adaptive:.2} by room"
    );
    assert!(adaptive >= 1.5 * one && adaptive > even);
}

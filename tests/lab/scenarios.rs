//! The figures of the shipped scenarios. They are in counted time, so a busy host cannot move them.
//! A packet takes milliseconds to emulate, so each run is as short as its figure allows.

use crate::harness::Lab;
use rocecc_core::cc;
use rocecc_core::cc::Name::{Dcqcn, Facc, Hpcc, HpccPint, Swift};
use rocecc_core::units::Bytes;
use rocecc_model::report::{JobResult, Run};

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
            let share = |key: &str| run.extra[key].as_f64().unwrap();
            self.at_most(run, "probes' and echoes' share of a link", share("probe_share"), 0.02);
            self.at_most(run, "their share with CNPs", share("feedback_share"), 0.03);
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
    let short =
        "--set job.checkpoint.size=4MiB --set job.train.start=500us --set job.train.iterations=4";
    let runs =
        bounds.run_lossless(&format!("scenarios/checkpoint.toml --cc none,swift,dcqcn {short}"));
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

/// Senders to one host, on links of so many Gb/s.
#[derive(Clone, Copy)]
struct Incast {
    senders: u32,
    gbps: u32,
}

impl Incast {
    fn run(self, bounds: &mut Bounds, cc: cc::Name, size: Bytes) -> Run {
        let Self { senders, gbps } = self;
        let fabric = format!("--set fabric.hosts={} --set fabric.link_rate={gbps}G", senders + 1);
        let job = format!("--set job.incast.from=1-{senders} --set job.incast.size={}", size.get());
        // A sweep of one value names the run in what is reported of it.
        let flags = format!("{fabric} {job}").replace("--set", "--sweep");
        bounds.run_lossless(&format!("scenarios/incast.toml --cc {cc} {flags}")).remove(0)
    }

    /// Runs each algorithm with its size a sender. `limits` gives the least utilisation, the least
    /// fairness, and the largest queue beside `none`'s.
    fn check(self, runs: &[(cc::Name, Bytes)], limits: impl Fn(cc::Name) -> (f64, f64, f64)) {
        let mut bounds = Bounds::default();
        // Soft-RoCE's own window is 512 KiB, so more would queue no more.
        let unpaced = self.run(&mut bounds, cc::Name::None, Bytes::mib(1));
        for &(cc, size) in runs {
            let (run, (utilisation, jain, queue)) = (self.run(&mut bounds, cc, size), limits(cc));
            bounds.at_least(&run, "utilisation", run.utilisation.unwrap(), utilisation);
            bounds.at_least(&run, "Jain's index", job(&run, "incast").jain, jain);
            let share = count(run.queue_p99_bytes) / count(unpaced.queue_p99_bytes);
            bounds.at_most(&run, "the p99 queue over none's", share, queue);
        }
        bounds.check();
    }

    /// Each sends 1 MiB, but for those in `slow_starters`, whose first round trips would be most
    /// of so short a run's p99 queue or lost time.
    fn check_every_algorithm(self, slow_starters: &[(cc::Name, u64)]) {
        let mib = |cc| slow_starters.iter().find(|it| it.0 == cc).map_or(1, |it| it.1);
        let paced = cc::Name::ALL.iter().filter(|&&cc| cc != cc::Name::None);
        let runs: Vec<_> = paced.map(|&cc| (cc, Bytes::mib(mib(cc)))).collect();
        self.check(&runs, |cc| match cc {
            Swift | Facc => (0.97, 0.98, if self.gbps == 100 { 1.0 / 6.0 } else { 1.0 / 15.0 }),
            Hpcc | HpccPint => (0.87, 0.90, 0.1),
            _ => (0.90, 0.95, 2.0 / 3.0),
        });
    }
}

#[test]
#[ignore = "slow"]
fn an_incast_stays_full_fair_and_shallow() {
    let limits = |cc| if cc == Swift { (0.97, 0.98, 1.0 / 15.0) } else { (0.92, 0.97, 0.25) };
    let runs = [(Swift, Bytes::mib(12)), (Dcqcn, Bytes::mib(4))];
    Incast { senders: 4, gbps: 25 }.check(&runs, limits);
}

#[test]
#[ignore = "slow"]
fn every_algorithm_holds_two_senders_on_slow_links() {
    Incast { senders: 2, gbps: 10 }.check_every_algorithm(&[(Swift, 12)]);
}

#[test]
#[ignore = "slow"]
fn every_algorithm_holds_two_senders_on_fast_links() {
    let slow_starters = [(Swift, 12), (Dcqcn, 6), (Facc, 6), (Hpcc, 12)];
    Incast { senders: 2, gbps: 100 }.check_every_algorithm(&slow_starters);
}

#[test]
#[ignore = "slow"]
fn every_algorithm_holds_four_senders() {
    Incast { senders: 4, gbps: 25 }.check_every_algorithm(&[(Swift, 12), (Dcqcn, 2)]);
}

#[test]
#[ignore = "slow"]
fn every_algorithm_holds_twelve_senders_on_slow_links() {
    Incast { senders: 12, gbps: 10 }.check_every_algorithm(&[(Swift, 12), (HpccPint, 3)]);
}

#[test]
#[ignore = "slow"]
fn every_algorithm_holds_twelve_senders_on_fast_links() {
    let slow_starters = [(Swift, 12), (Dcqcn, 3), (Facc, 2), (Hpcc, 12), (HpccPint, 8)];
    Incast { senders: 12, gbps: 100 }.check_every_algorithm(&slow_starters);
}

fn check_ring(algorithms: &str, iterations: u32) {
    let mut bounds = Bounds::default();
    let runs = bounds.run_lossless(&format!(
        "scenarios/ring.toml --cc none,{algorithms} --set job.train.iterations={iterations}"
    ));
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
    check_ring("swift,dcqcn", 1);
}

#[test]
#[ignore = "slow"]
fn the_other_algorithms_cost_a_lone_ring_as_little() {
    check_ring(OTHERS, 3);
}

#[test]
#[ignore = "slow"]
fn control_spares_the_victim_of_spreading_pauses() {
    let mut bounds = Bounds::default();
    let short =
        "--set job.incast.size=2MiB --set job.victim.size=2MiB --set job.victim.start=500us";
    let runs =
        bounds.run_lossless(&format!("scenarios/victim.toml --cc none,swift,hpcc,facc {short}"));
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
    // Waiting out the usual timeout would be most of the run.
    let flags = "--set fabric.loss=0.01 --set job.train.size=256KiB --set host.qp_timeout=500us";
    let report = Lab::run(&format!("scenarios/ring.toml {flags}"));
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
            "scenarios/collision.toml --cc swift --seed 1,2,3,4,5 --set job.train.size=1MiB{flags}"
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

//! The shipped scenarios, shortened. They run in counted time, so a busy host cannot move a figure.

use crate::harness::Lab;
use rocecc_model::report::{Report, Run};

/// Runs with PFC on. A warning would mean a late switch, or an algorithm that fell back.
fn run_lossless(arguments: &str) -> Vec<Run> {
    let runs = Lab::run(arguments).runs;
    for run in &runs {
        assert_eq!(run.warnings, [""; 0], "{}", run.cc);
        assert_eq!((run.drops, run.retransmits), (Some(0), Some(0)), "{}", run.cc);
        let shares = ["probe_share", "feedback_share"].map(|key| run.extra[key].as_f64().unwrap());
        assert!(shares[0] <= 0.02 && shares[1] <= 0.03, "{}: {shares:?} of a link", run.cc);
    }
    runs
}

#[test]
fn a_lone_ring_runs_at_link_rate() {
    let runs =
        run_lossless("scenarios/ring.toml --cc none,swift,dcqcn --set job.train.iterations=1");
    let gbps = Vec::from_iter(runs.iter().map(|run| run.jobs[0].busbw_gbps.unwrap()));
    assert!(gbps[0] >= 0.93 * 25.0, "{gbps:?}");
    assert!(gbps[1..].iter().all(|paced| *paced >= 0.98 * gbps[0]), "{gbps:?}");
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
fn the_simulator_agrees_on_the_victim_of_spreading_pauses() {
    let arguments = "scenarios/victim.toml --cc none,swift --set job.incast.size=2MiB \
                     --set job.victim.size=2MiB --set job.victim.start=500us";
    let measured = run_lossless(arguments);
    let [none, swift] = &measured[..] else { panic!("two runs") };
    let victim_us = |run: &Run| run.job("victim").unwrap().total_us;
    assert!(none.pfc_pauses > Some(0) && victim_us(none) >= 3.0 * victim_us(swift));

    assert_the_simulator_agrees(arguments, &measured);
}

#[test]
#[ignore = "slow"]
fn the_simulator_agrees_on_a_training_step() {
    for program in ["rocecc", "unmodified"] {
        let arguments =
            format!("scenarios/small-llm.toml --cc none,swift --set host.program={program}");
        let measured = Lab::run(&arguments).runs;
        for job in measured.iter().map(|run| &run.jobs[0]) {
            println!("{program}: {:?}", job.counters);
            assert!(job.wrong == 0 && job.counters["exposed_us"] as f64 > 0.25 * job.mean_us);
        }
        assert_the_simulator_agrees(&arguments, &measured);
    }
}

fn assert_the_simulator_agrees(arguments: &str, measured: &[Run]) {
    let simulated = Lab::take().ok(&format!(
        "rocecc-sim run {arguments} --set control.transport=rxe --json $SCRATCH/sim.json >&2 \
         && cat $SCRATCH/sim.json"
    ));
    let simulated = Report::from_json(&simulated).unwrap().runs;
    assert_eq!(simulated.len(), measured.len());
    for (lab, sim) in measured.iter().zip(&simulated) {
        for job in &lab.jobs {
            let error = sim.job(&job.name).unwrap().total_us / job.total_us - 1.0;
            println!("{} {}: {:.0} us, simulated {error:+.3}", lab.cc, job.name, job.total_us);
            assert!(error.abs() <= 0.15);
        }
    }
}

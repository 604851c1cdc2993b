//! Scenario jobs on real verbs.

use crate::harness::Lab;
use rocecc_core::cc;
use rocecc_model::report::{JobResult, Report};

const FOUR: &str = "--devices rxe0,rxe1,rxe2,rxe3";

/// The first job of each run.
fn jobs(arguments: &str) -> Vec<JobResult> {
    let jobs: Vec<_> =
        Lab::run(arguments).runs.into_iter().map(|mut run| run.jobs.remove(0)).collect();
    assert!(jobs.iter().all(|job| job.wrong == 0));
    jobs
}

#[test]
#[ignore = "slow"]
fn one_command_compares_algorithms_on_every_kind_of_job() {
    let lab = Lab::up("");
    let scenario = r#"
        fabric = { hosts = 4, link_rate = "20Mbps" }
        job = [
            { name = "ring", kind = "allreduce", size = 1001, iterations = 34, hosts = [3, 1] },
            { name = "tree", kind = "allreduce", size = "9KB", iterations = 2, algorithm = "hierarchical", clusters = [[0, 2], [1, 3]], after = "all" },
            { name = "all", kind = "alltoall", size = "10KB", iterations = 2, hosts = "0-2", qps = 2, after = "tree" },
            { name = "in", kind = "incast", size = "9KB", iterations = 2, from = [1, 2], to = 3, paced = false },
            { name = "flows", kind = "flows", file = "flows.txt" },
        ]"#;
    std::fs::write(lab.file("s.toml"), scenario).unwrap();
    std::fs::write(
        lab.file("flows.txt"),
        "3\n0 2 3 100 50000 2\n0 2 3 100 1 2.001\n2 0 3 100 5000 2.1\n",
    )
    .unwrap();
    let table = lab.ok(&format!(
        "cd $SCRATCH; rocecc-allreduce --scenario s.toml {FOUR} --cc none,swift --json r.json"
    ));
    assert!(table.contains("swift against none"), "{table}");
    let report = Report::from_json(&std::fs::read_to_string(lab.file("r.json")).unwrap()).unwrap();
    assert_eq!(
        Vec::from_iter(report.runs.iter().map(|run| run.cc)),
        [cc::Name::None, cc::Name::Swift]
    );
    for run in report.runs {
        let seen: Vec<_> =
            run.jobs.iter().map(|job| (job.iterations_us.len(), job.wrong)).collect();
        assert_eq!(seen, [(34, 0), (2, 0), (2, 0), (2, 0), (1, 0)]);
        assert_eq!(run.flows.unwrap().count, 3);
        let (tree, all) = (&run.jobs[1], &run.jobs[2]);
        assert!(
            tree.total_us > 2.0 * tree.mean_us + 0.9 * all.iterations_us[0],
            "the two jobs take turns"
        );
    }

    lab.daemon(3, "stop");
    let refused = lab.sh(&format!("rocecc-allreduce --scenario $SCRATCH/s.toml {FOUR} --cc swift"));
    assert!(
        refused.status == 1 && refused.stderr.contains("should run under swift"),
        "{refused:?}"
    );
    let short = lab.sh("rocecc-allreduce --scenario $SCRATCH/s.toml --devices rxe0,rxe1");
    assert!(short.status == 2 && short.stderr.contains("start 4 ranks"), "{short:?}");
}

/// The same times on the wire as the scenario's, in far fewer packets.
const SCALED: &str = "--set fabric.link_rate=1Gbps --set job.train.size=5KiB";

#[test]
fn flexpara_moves_blocks_without_losing_an_update() {
    let settings = "--set job.train.iterations=12 --sweep job.train.partition=flexpara,hash";
    let runs = jobs(&format!("scenarios/skew.toml {SCALED} {settings}"));
    assert!(runs[0].counters["moved_blocks"] > 0 && runs[0].mean_us < 0.9 * runs[1].mean_us);
    assert_eq!(runs[0].counters["parameter_digest"], runs[1].counters["parameter_digest"]);
}

#[test]
#[ignore = "slow"]
fn the_conditional_solver_is_faster_and_stops_at_the_same_sweep() {
    let runs =
        jobs("scenarios/two-clusters.toml --sweep job.solver.algorithm=conditional,hierarchical");
    assert_eq!(runs[0].iterations_us.len(), runs[1].iterations_us.len());
    assert!(runs[0].counters["converged"] == 1 && runs[1].total_us > 2.4 * runs[0].total_us);
}

#[test]
#[ignore = "slow"]
fn the_conditional_call_skips_the_long_link() {
    let lab = Lab::up("--set fabric.topology=dumbbell --set fabric.trunk_delay=10ms");
    lab.ok(&format!("rocecc-allreduce {FOUR} --algorithm conditional --cluster-size 2 -n 30 --json $SCRATCH/r.json"));
    let rows: serde_json::Value =
        serde_json::from_slice(&std::fs::read(lab.file("r.json")).unwrap()).unwrap();
    let figure = |row: usize, key: &str| rows["results"][row][key].as_f64().unwrap();
    assert_eq!([figure(0, "local"), figure(2, "local"), figure(2, "wrong")], [0.0, 54.0, 0.0]);
    assert!(figure(2, "round_us") < 0.6 * figure(0, "round_us"));
}

//! Replays agree with the HPCC authors' ns-3 simulator.

use rocecc_core::cc::Name;
use rocecc_sim::Replay;
use std::path::{Path, PathBuf};

const ALGORITHMS: [Name; 6] =
    [Name::Dcqcn, Name::Dctcp, Name::Timely, Name::Hpcc, Name::HpccPint, Name::None];

fn file(case: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("reference").join(case).join(name)
}

fn load(case: &str) -> Replay {
    Replay::load(&file(case, "topology.txt"), &file(case, "flow.txt"), None).unwrap()
}

fn assert_agreement(case: &str, algorithms: &[Name]) {
    let replay = load(case);
    let expected: serde_json::Value =
        std::fs::read_to_string(file(case, "expected.json")).unwrap().parse().unwrap();
    for &cc in algorithms {
        let run = replay.run(cc, 1, &mut ()).unwrap().run;
        let (flows, theirs) = (run.flows.unwrap(), &expected[cc.as_str()]);
        assert_eq!(theirs["flows"], flows.count);
        assert_eq!((run.drops, run.retransmits), (Some(0), Some(0)));
        let mut figures = vec![
            ("fct_mean_us", flows.fct_mean_us, 0.10),
            ("slowdown_p50", flows.slowdown_p50, 0.15),
            ("slowdown_p99", flows.slowdown_p99, 0.40),
        ];
        figures.extend((cc == Name::None).then_some((
            "pfc_pauses",
            run.pfc_pauses.unwrap() as f64,
            0.10,
        )));
        for (key, ours, tolerance) in figures {
            let theirs = theirs[key].as_f64().unwrap();
            assert!(
                (ours - theirs).abs() <= theirs * tolerance,
                "{case}, {cc}: {key} is {ours}, not {theirs}"
            );
        }
    }
}

#[test]
fn an_incast_agrees() {
    assert_agreement("incast8", &ALGORITHMS);
}

#[test]
fn staggered_flows_agree() {
    assert_agreement("stagger4", &ALGORITHMS);
}

#[test]
fn websearch_agrees_on_marks_and_delay() {
    assert_agreement("websearch32", &ALGORITHMS[..3]);
}

#[test]
fn websearch_agrees_on_telemetry_and_pauses() {
    assert_agreement("websearch32", &ALGORITHMS[3..]);
}

#[test]
fn without_congestion_control_the_fct_file_is_the_same_to_the_nanosecond() {
    let (replay, mut ours) = (load("incast8"), Vec::new());
    replay.write_fct(&replay.run(Name::None, 1, &mut ()).unwrap(), &mut ours).unwrap();
    let theirs = std::fs::read_to_string(file("incast8", "fct_none.txt")).unwrap();
    assert_eq!(String::from_utf8(ours).unwrap(), theirs);
}

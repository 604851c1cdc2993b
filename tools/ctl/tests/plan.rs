//! `rocecc plan` as a user runs it, and its predictions beside the simulator's results.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use rocecc_core::cc::Name;
use rocecc_model::plan::Plan;
use rocecc_model::scenario::{Override, Scenario};

fn scenario(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../scenarios/{name}.toml"))
}

fn plan(arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rocecc"));
    command.arg("plan").arg(scenario("two-jobs"));
    command.args(arguments).output().unwrap()
}

#[test]
fn predictions_are_within_a_tenth_of_the_simulator() {
    const BOTH: &[Name] = &[Name::Swift, Name::Dcqcn];
    // The model has no algorithm, and so misses what swift loses when jobs must share,
    // as they do for their first few iterations.
    const DCQCN: &[Name] = &[Name::Dcqcn];
    for (name, changes, algorithms) in [
        ("two-jobs", "", BOTH),
        ("three-jobs", "", BOTH),
        ("two-jobs", "job.a.compute=90us job.b.compute=90us", DCQCN),
        ("unequal-jobs", "", BOTH),
        ("two-jobs", "job.a.iterations=10 job.b.iterations=10", DCQCN),
        ("two-jobs", "job.a.iterations=20 job.b.iterations=20", BOTH),
        ("two-jobs", "job.a.kind=alltoall job.b.kind=alltoall", BOTH),
        ("two-jobs", "job.b.compute=330us", BOTH),
        ("two-jobs", "job.b.size=2MiB job.b.compute=900us job.b.iterations=20", DCQCN),
        ("two-jobs", "fabric.link_rate=100G job.a.compute=55us job.b.compute=55us", BOTH),
        ("two-jobs", "fabric.topology=clos fabric.tors=2 fabric.spines=1", BOTH),
    ] {
        let changes = format!("control.interleave=schedule {changes}");
        let overrides = changes.split_whitespace().map(|it| it.parse().unwrap());
        let overrides: Vec<Override> = overrides.collect();
        let scenario = Scenario::load(&scenario(name), &overrides).unwrap();
        let plan = Plan::new(&scenario, 1).unwrap();
        assert_eq!(plan.jobs.len(), scenario.jobs.len());
        for &cc in algorithms {
            let run = rocecc_sim::simulate(&scenario, cc, 1, &mut ()).unwrap();
            for job in &plan.jobs {
                let simulated = run.job(&job.name).unwrap().mean_us;
                assert!(
                    (job.predicted_us / simulated - 1.0).abs() <= 0.1,
                    "{name} with {changes} under {cc}: {job:?}, but simulated {simulated}"
                );
            }
        }
    }
}

#[test]
fn it_gives_a_table_json_and_a_picture() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("plan.html");
    let table = String::from_utf8(plan(&["--html", page.to_str().unwrap()]).stdout).unwrap();
    assert!(table.contains("Group 1 is compatible"), "{table}");
    assert!(std::fs::read_to_string(page).unwrap().contains("<circle"));

    let json = plan(&["--json", "--set", "job.a.compute=90us"]).stdout;
    let json: serde_json::Value = serde_json::from_slice(&json).unwrap();
    assert_eq!(json["groups"][0]["compatible"], false);
    assert_eq!(json["groups"][0]["incompatible_pairs"][0][1], "b");
}

#[test]
fn bad_input_exits_with_2_and_names_the_key() {
    let output = plan(&["--set", "job.a.compute=fast"]);
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("job.a.compute"));
}

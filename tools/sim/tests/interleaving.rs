//! Jobs take turns on a trunk. Every simulated host's clock is offset and drifts.

#[path = "interleaving/claims.rs"]
mod claims;

use claims::{TWO_JOBS, misses_of_two_jobs, remedies_speed_up_two_jobs, times_against_off};
use rocecc_model::report::Report;
use std::process::Command;

const REMEDIES: [&str; 3] = ["unfair", "priority", "schedule"];

fn simulate(arguments: &str) -> Report {
    let json = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_rocecc-sim"))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
        .arg("run")
        .args(arguments.split_whitespace())
        .arg("--json")
        .arg(json.path())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Report::from_json(&std::fs::read_to_string(json.path()).unwrap()).unwrap()
}

#[track_caller]
fn assert_times_at_most(limit: f64, arguments: &str, remedies: &[&str]) {
    for remedy in remedies {
        // In about half of all seeds, jobs drift apart by themselves, which is worth a tenth.
        let times = times_against_off(&simulate, &format!("{arguments} --seed 1-16"), remedy);
        assert!(times.iter().all(|time| *time <= limit), "{arguments} {remedy}: {times:?}");
    }
}

#[test]
fn every_remedy_speeds_up_two_jobs() {
    remedies_speed_up_two_jobs(&simulate);
}

#[test]
fn that_claim_fails_with_interleaving_off() {
    for cc in ["swift", "dcqcn"] {
        let misses = misses_of_two_jobs(&simulate, cc, &[("off", 1.03)]);
        assert!(misses.iter().any(|miss| miss.starts_with(&format!("{cc} off"))), "{misses:?}");
    }
}

#[test]
fn three_jobs_and_unequal_periods_gain() {
    assert_times_at_most(0.82, "scenarios/three-jobs.toml --cc swift", &REMEDIES);
    assert_times_at_most(0.95, "scenarios/unequal-jobs.toml --cc dcqcn", &REMEDIES);
}

#[test]
fn jobs_that_cannot_gain_lose_at_most_three_percent() {
    let incompatible = "--set job.a.compute=60us --set job.b.compute=60us";
    let nearly_compatible = "--set job.a.compute=90us --set job.b.compute=90us";
    let no_period = "--set job.a.jitter=400us --set job.b.jitter=400us";
    let no_shared_link = "--set fabric.topology=star";
    for cc in ["swift", "dcqcn"] {
        for case in [incompatible, no_period, no_shared_link] {
            assert_times_at_most(1.03, &format!("{TWO_JOBS} --cc {cc} {case}"), &REMEDIES);
        }
        // Under `priority` the lower job loses more here, as docs/configure.md says.
        let arguments = format!("{TWO_JOBS} --cc {cc} {nearly_compatible}");
        assert_times_at_most(1.03, &arguments, &["unfair", "schedule"]);
    }
}

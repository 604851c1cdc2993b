//! Jobs take turns on a trunk, on real verbs.

use crate::harness::Lab;
use crate::interleaving_claims::{remedies_speed_up_two_jobs, times_against_off};

#[test]
fn daemons_agree_on_classes_and_on_slots() {
    let short =
        "scenarios/two-jobs.toml --cc dcqcn --set job.a.iterations=12 --set job.b.iterations=12";
    for remedy in ["priority", "schedule"] {
        let times = times_against_off(&Lab::run, short, remedy);
        assert!(times.iter().all(|time| *time < 0.9), "{remedy}: {times:?}");
    }
}

#[test]
#[ignore = "slow"]
fn every_remedy_speeds_up_two_jobs() {
    remedies_speed_up_two_jobs(&Lab::run, "swift", &["unfair", "priority", "schedule"]);
    remedies_speed_up_two_jobs(&Lab::run, "dcqcn", &["priority", "schedule"]);
}

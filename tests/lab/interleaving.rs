use crate::harness::Lab;
use crate::interleaving_claims::{TWO_JOBS, remedies_speed_up_two_jobs, times_against_off};
use rocecc_model::report::Report;

/// Runs `two-jobs.toml` with the same times on the wire, in a quarter of the packets.
fn run_scaled(arguments: &str) -> Report {
    let scaled = "--set fabric.link_rate=6.25G --set job.a.size=128KiB --set job.b.size=128KiB";
    Lab::run(&format!("{arguments} {scaled}"))
}

#[test]
fn daemons_agree_on_classes_and_on_slots() {
    let short =
        format!("{TWO_JOBS} --cc dcqcn --set job.a.iterations=12 --set job.b.iterations=12");
    let times =
        ["priority", "schedule"].map(|remedy| times_against_off(&run_scaled, &short, remedy));
    assert!(times.iter().flatten().all(|time| *time < 0.9), "{times:?}");
}

#[test]
#[ignore = "slow"]
fn every_remedy_speeds_up_two_jobs() {
    remedies_speed_up_two_jobs(&run_scaled);
}

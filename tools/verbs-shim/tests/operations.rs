//! Trials and diagnoses of a ring of real NCCL on Soft-RoCE, through the operator's commands.

mod in_lab;
mod support;

use in_lab::Lab;

fn run(script: &str, arguments: &str) {
    Lab::new(&[]).with_nccl().run(script, &Vec::from_iter(arguments.split(' ')));
}

#[test]
#[ignore = "slow"]
fn a_trial_finds_the_gain_across_colliding_spines() {
    run("trial.sh", "gain 240");
}

#[test]
#[ignore = "slow"]
fn a_trial_backs_out_of_a_cap_that_harms() {
    run("trial.sh", "harm 60");
}

macro_rules! faults {
    ($($name:ident: $arguments:literal,)*) => {$(
        #[test]
        #[ignore = "slow"]
        fn $name() {
            run("faults.sh", $arguments);
        }
    )*};
}

faults! {
    a_trunk_at_a_quarter_of_its_rate_is_named: "slow_trunk 1 2 3 4 5",
    a_trunk_that_loses_two_percent_is_named: "lossy_trunk 1 2 3 4 5",
    a_silent_trunk_is_named: "silent_trunk 1 2 3 4 5",
    a_slow_host_link_is_named: "slow_host 1 2 3 4 5",
    a_killed_peer_is_named: "killed_peer 1 2 3 4 5",
    a_rank_that_stops_posting_is_named: "hung_rank 6 7 8 9 10",
    a_late_rank_is_named: "late_rank 1 2 3 4 5",
    a_late_rank_is_named_beside_a_slow_trunk: "late_rank_beside_a_slow_trunk 1",
    a_healthy_job_has_no_finding_in_ten_more_runs: "healthy 11 12 13 14 15 16 17 18 19 20",
    our_own_all_to_all_finds_a_slow_trunk: "acceptance 1",
    a_past_cap_and_a_past_death_are_named: "history 1",
}

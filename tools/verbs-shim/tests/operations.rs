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
    run("trial.sh", "gain 150");
}

#[test]
#[ignore = "slow"]
fn a_trial_backs_out_of_a_cap_that_harms() {
    run("trial.sh", "harm 60");
}

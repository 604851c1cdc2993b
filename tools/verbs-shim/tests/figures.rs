//! What pacing does to Debian's perftest on Soft-RoCE: the figures of `guest/figures.sh`, a test each.

#[expect(dead_code, reason = "the rest is for the tests of real programs")]
mod in_lab;
mod support;

use in_lab::Lab;

fn figure(arguments: &[&str]) {
    Lab::new(&[]).run("figures.sh", arguments);
}

#[test]
fn perftest_obeys_a_cap() {
    figure(&["cap", "10"]);
}

#[test]
#[ignore = "slow"]
fn perftest_obeys_a_low_cap_and_a_high_one() {
    figure(&["cap", "4", "16"]);
}

#[test]
#[ignore = "slow"]
fn an_incast_keeps_its_throughput_with_a_short_queue() {
    figure(&["incast"]);
}

#[test]
fn a_qp_that_has_long_been_sending_can_be_moved() {
    figure(&["moved"]);
}

#[test]
#[ignore = "slow"]
fn weights_divide_a_link() {
    figure(&["weights", "swift", "dcqcn", "dctcp"]);
}

#[test]
#[ignore = "slow"]
fn a_paced_writer_gets_its_share_beside_an_unpaced_one() {
    figure(&["beside_unpaced"]);
}

#[test]
#[ignore = "slow"]
fn small_sends_get_their_share_beside_ones_8_times_as_large() {
    figure(&["sizes", "8192", "65536"]);
}

#[test]
#[ignore = "slow"]
fn small_sends_get_their_share_beside_ones_16_times_as_large() {
    figure(&["sizes", "16384", "262144"]);
}

#[test]
#[ignore = "slow"]
fn split_writes_with_immediate_leave_a_short_queue() {
    Lab::new(&[]).with_program("loader", &[]).run("figures.sh", &["immediate"]);
}

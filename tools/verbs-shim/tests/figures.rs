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
    figure(&["cap"]);
}

#[test]
#[ignore = "slow"]
fn hundreds_of_waiting_qps_do_not_fill_the_link_with_offers() {
    figure(&["many_qps"]);
}

#[test]
fn split_writes_with_immediate_leave_a_short_queue() {
    Lab::new(&[]).with_program("loader", &[]).run("figures.sh", &["immediate"]);
}

//! The programs that clusters run, unmodified, under `rocecc run` on Soft-RoCE.

mod in_lab;
mod support;

use in_lab::{Lab, wheel};

fn nccl(arguments: &[&str]) {
    Lab::new(&["--cc", "swift"]).with_nccl().run("nccl.sh", arguments);
}

fn is_paced_and_shown(program: &str) {
    Lab::new(&[]).run("programs.sh", &["capped", "--", program]);
}

#[test]
fn nccl_keeps_its_throughput_with_a_short_queue() {
    nccl(&["incast", "4"]);
}

#[test]
#[ignore = "slow"]
fn nccl_does_so_when_the_receiver_matches_by_id() {
    nccl(&["incast", "4", "NCCL_IB_RECEIVER_SIDE_MATCHING_SCHEME=1"]);
}

#[test]
#[ignore = "slow"]
fn nccl_does_so_with_four_qps_a_connection() {
    nccl(&["incast", "4", "NCCL_IB_QPS_PER_CONNECTION=4"]);
}

#[test]
#[ignore = "slow"]
fn nccl_obeys_its_jobs_cap_under_every_algorithm() {
    nccl(&[&["cap"], rocecc::cc::Name::NAMES].concat());
}

#[test]
#[ignore = "slow"]
fn mooncakes_transfer_engine_is_paced_and_shown() {
    wheel("mooncake-transfer-engine-non-cuda");
    is_paced_and_shown("mooncake");
}

#[test]
#[ignore = "slow"]
fn ucx_perftest_is_paced_and_shown() {
    is_paced_and_shown("ucx_perftest");
}

#[test]
#[ignore = "slow"]
fn fi_pingpong_is_paced_and_shown() {
    is_paced_and_shown("fi_pingpong");
}

#[test]
#[ignore = "slow"]
fn nccls_connections_between_two_racks_take_different_spines() {
    Lab::new(&[]).with_nccl().run("paths.sh", &["collisions", "12", "1", "2", "3", "4", "5"]);
}

#[test]
#[ignore = "slow"]
fn nccl_is_moved_off_a_slow_trunk() {
    Lab::new(&[]).with_nccl().run("paths.sh", &["fault", "40"]);
}

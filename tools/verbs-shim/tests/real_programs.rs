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

/// PyTorch 2.7 ships 2.26, and 2.11 ships 2.28. Their immediates differ from the newest's.
macro_rules! nccl_versions {
    ($($name:ident: $wheel:literal $version:literal,)*) => {$(
        mod $name {
            fn nccl(flags: &[&str], arguments: &[&str]) {
                super::Lab::new(flags).with_nccl_from($wheel).run("nccl.sh", arguments);
            }

            #[test]
            fn is_told_exact_sizes_wherever_the_library_is() {
                nccl(&super::FAST_LINKS, &["sizes", $version]);
            }

            #[test]
            fn keeps_its_throughput_with_a_short_queue() {
                nccl(&[], &["incast", "4", "10"]);
            }
        }
    )*};
}

nccl_versions! {
    nccl_2_26: "nvidia-nccl-cu12-2.26" "226",
    nccl_2_28: "nvidia-nccl-cu12-2.28" "228",
    newest_nccl: "nvidia-nccl-cu12" "232",
}

const FAST_LINKS: [&str; 2] = ["--set", "fabric.link_rate=100Mbps"];

#[test]
fn nccl_that_matches_by_id_is_told_exact_sizes_wherever_the_library_is() {
    let by_id = "NCCL_IB_RECEIVER_SIDE_MATCHING_SCHEME=1";
    Lab::new(&FAST_LINKS).with_nccl().run("nccl.sh", &["sizes", "232", by_id]);
}

#[test]
fn fifty_random_changes_of_mode_algorithm_and_cap_stop_no_flow() {
    nccl(&[&["switches", "50"], rocecc_core::cc::Name::NAMES].concat());
}

#[test]
#[ignore = "slow"]
fn a_job_gets_about_half_beside_an_unpaced_one_or_larger_messages() {
    nccl(&["shares"]);
}

#[test]
fn why_finds_no_fault_with_a_healthy_nccl_job() {
    nccl(&["healthy"]);
}

#[test]
#[ignore = "slow"]
fn nccl_keeps_a_short_queue_with_four_qps_a_connection() {
    // Each QP starts with its host's whole budget.
    nccl(&["incast", "4", "5", "NCCL_IB_QPS_PER_CONNECTION=4"]);
}

#[test]
#[ignore = "slow"]
fn nccl_obeys_its_jobs_cap_under_every_algorithm() {
    nccl(&[&["cap"], rocecc_core::cc::Name::NAMES].concat());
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

fn paths(arguments: &[&str]) {
    Lab::new(&[]).with_nccl().run("paths.sh", arguments);
}

#[test]
fn nccls_connections_between_two_racks_gain_from_four_spines() {
    paths(&["collisions", "12", "1", "1"]);
}

#[test]
#[ignore = "slow"]
fn they_do_so_in_five_seeds_beside_nccl_with_more_qps() {
    paths(&["collisions", "24", "1,4,8", "1", "2", "3", "4", "5"]);
}

#[test]
#[ignore = "slow"]
fn nccl_avoids_a_slow_trunk() {
    paths(&["slow", "24"]);
}

#[test]
#[ignore = "slow"]
fn nccl_outlives_a_trunk_that_is_silent_from_the_start() {
    paths(&["silent", "24", "0s", "1", "2", "3"]);
}

#[test]
#[ignore = "slow"]
fn nccl_outlives_a_trunk_that_falls_silent() {
    paths(&["silent", "24", "3s", "1", "2", "3"]);
}

#[test]
#[ignore = "slow"]
fn lanes_outlive_their_daemons_and_changes_of_settings() {
    paths(&["upsets"]);
}

#[test]
#[ignore = "slow"]
fn perftest_gains_from_lanes() {
    Lab::new(&[]).run("paths.sh", &["perftest", "1"]);
}

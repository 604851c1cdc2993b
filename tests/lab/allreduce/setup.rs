//! The set-up faults that users meet, each staged, and each with its message.

use super::{assert_fails, assert_right, assert_says, rank};
use crate::harness::Lab;

const PAIR: &str = "rocecc-allreduce -b 8K -e 8K -n 1 --devices rxe0,rxe1";

#[test]
fn faults_of_a_host_come_with_their_remedy() {
    let lab = Lab::up("--no-daemons");
    let fails = |script: &str, status, parts: &[&str]| assert_fails(lab.sh(script), status, parts);
    fails(
        &format!("{PAIR} -x 9"),
        2,
        &["rxe0:1: GID index 9 is empty", "1 (10.77.0.1, RoCE v2, h0)"],
    );
    fails(
        "rocecc-allreduce --ib-dev mlx5_0",
        2,
        &["rank 0 (rocecc-lab)", "matches mlx5_0", "rxe3:1"],
    );
    fails("rocecc-allreduce -d rxe0", 2, &["use --ib-dev"]);
    fails("rocecc-allreduce -g 8", 2, &["--ngpus", "only 1"]);
    fails(&format!("ROCECC_SYSFS=$SCRATCH {PAIR}"), 1, &["no RDMA device", "rocecc-lab"]);
    let hidden = |folder| format!("unshare -m sh -c 'mount -t tmpfs none {folder}; {PAIR}'");
    fails(&hidden("/etc/libibverbs.d"), 1, &["libibverbs cannot use it", "ibverbs-providers"]);
    let without = |capability| format!("setpriv --bounding-set -{capability}");
    fails(
        &format!("ulimit -l 1024; {} {PAIR} -b 4M -e 4M", without("ipc_lock")),
        1,
        &["cannot lock 4.0MiB", "may lock 1.0MiB", "ulimit -l", "LimitMEMLOCK", "Docker"],
    );
    fails(
        &format!(
            "node=/dev/infiniband/uverbs0; mode=$(stat -c %a $node); trap 'chmod $mode $node' EXIT; \
             chmod 0 $node; {} {PAIR}",
            without("dac_override")
        ),
        1,
        &["rxe0 cannot be opened: Permission denied", "/dev/infiniband/uverbs"],
    );

    lab.ok("ip link set h0 down");
    fails(PAIR, 1, &["port rxe0:1 is DOWN", "Active RoCE ports: rxe1:1, rxe2:1"]);
    assert_says(
        &lab.ok("rocecc-allreduce -b 8 -e 8"),
        &["device rxe1:1", "WARNING: there is one rank"],
    );
}

#[test]
#[ignore = "slow"]
fn what_works_but_is_probably_a_mistake_gets_a_warning() {
    let lab = Lab::up("--no-daemons");
    let stdout = lab.ok(&format!(
        "trap 'ip link set h1 mtu 4200' EXIT; ip link set h1 mtu 1500; taskset -c 0 {PAIR} --tclass 0 -x 0"
    ));
    assert_right(&stdout, 1);
    let warnings = [
        "rank 1: its MTU is 1024, but rank 0's is 4096",
        "ranks 0-1: its GID is link-local",
        "tclass 0 (DSCP 0, priority 0, not ECN-capable) is probably not in the lossless",
        "ranks 0-1 all run on CPU 0",
    ];
    assert_says(&stdout, &warnings);
}

#[test]
#[ignore = "slow"]
fn faults_of_the_path_name_both_ends() {
    let lab = Lab::up("--no-daemons");
    lab.ok("rocecc-lab faults --max-frame 1518");
    assert_fails(
        lab.sh(PAIR),
        1,
        &["GID 10.77.0.1", "GID 10.77.0.2", "1 byte passes, but one of 4096 does not"],
    );
    assert_right(&lab.ok(&format!("{PAIR} --mtu 1024")), 1);
    // Shorter than any RoCE write, and longer than ARP.
    lab.ok("rocecc-lab faults --max-frame 70");
    assert_fails(lab.sh(PAIR), 1, &["GID 10.77.0.1", "GID 10.77.0.2", "UDP port 4791"]);
    assert_fails(
        lab.sh(&format!("NCCL_IB_RETRY_CNT=2 {PAIR}")),
        1,
        &["retry counter exceeded (status 12)"],
    );
}

#[test]
#[ignore = "slow"]
fn faults_of_the_launch_reach_every_rank() {
    let lab = Lab::up("--no-daemons");
    let all_fail = |flags: [&str; 2], ranks, status, parts: &[&str]| {
        let started =
            [0, 1].map(|it| rank(&lab, it, ranks, &format!("-b 8 -e 8 -T 3 {}", flags[it])));
        started.into_iter().for_each(|mut rank| assert_fails(rank.wait(), status, parts));
    };
    all_fail(["", ""], 4, 1, &["missing ranks: 2, 3 (of 4)", "127.0.0.1 port"]);
    all_fail(["", "-n 5"], 2, 2, &["ranks differ in --iters", "has 5", "has 20"]);
    all_fail(["", "-x 9"], 2, 2, &["rank 1 (rocecc-lab)", "GID index 9 is empty"]);
    all_fail(["-x 0", ""], 2, 2, &["different address families"]);
    assert_fails(
        rank(&lab, 1, 2, "-T 1").wait(),
        1,
        &["could not reach rank 0 at 127.0.0.1 port", "refused"],
    );
}

//! Runs that must give the right sums, and the right account of themselves.

use super::{assert_right, assert_says, rows};
use crate::harness::Lab;

const ONCE: &str = "rocecc-allreduce -n 1 -w 0";

#[test]
fn any_ranks_sizes_types_and_algorithms_give_right_results() {
    let lab = Lab::up("--set fabric.hosts=3");
    for (flags, count) in [
        ("-b 0 -e 100K -f 97 --devices rxe0", 4),
        ("-b 200 -e 200 -d all -o avg --devices rxe0,rxe1", 10),
        ("-b 2 -e 140K -f 41 -d bf16 -o avg --algorithm ring --devices rxe0,rxe1,rxe2", 4),
        ("-b 50004 -e 50004 -q 3 --mtu 2048 --devices rxe0,rxe1", 1),
    ] {
        assert_right(&lab.ok(&format!("{ONCE} {flags}")), count);
    }
    assert_eq!(lab.counter("/retransmits"), 0.0);
}

#[test]
#[ignore = "slow"]
fn five_ranks_are_right_with_every_algorithm_type_and_operation() {
    let lab = Lab::up("--set fabric.hosts=5");
    for (flags, count) in [
        ("-b 200 -e 200 -d all -o all", 50),
        ("-b 1 -e 20K -f 131 -d int8 --algorithm doubling", 3),
        ("-b 50008 -e 50008 -d double --algorithm hierarchical --cluster-size 3", 1),
    ] {
        assert_right(&lab.ok(&format!("{ONCE} {flags} --devices rxe0,rxe1,rxe2,rxe3,rxe4")), count);
    }
}

#[test]
fn the_header_and_json_give_account_and_no_daemon_means_unpaced() {
    let lab = Lab::up("--no-daemons");
    let stdout = lab.ok(&format!(
        "NCCL_IB_TC=138 {ONCE} -b 64K -e 64K -g 1 --devices rxe0,rxe1,rxe2 --json $SCRATCH/out.json"
    ));
    assert_right(&stdout, 1);
    let class = "tclass 138 (DSCP 34, priority 4, ECT(0)) [NCCL_IB_TC]";
    assert_says(
        &stdout,
        &["rxe2:1 GID 1 (10.77.0.3, RoCE v2", "MTU 4096", class, "unpaced: no daemon"],
    );
    let json = std::fs::read_to_string(lab.file("out.json")).unwrap();
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    let figure = |name: &str| json["results"][0]["out_of_place"][name].as_f64().unwrap();
    let printed: f64 = rows(&stdout)[0][5].parse().unwrap();
    assert!((figure("time_us") - printed).abs() < 1.0);
    assert!((figure("busbw") * figure("time_us") * 1e3 - 65_536.0 * 4.0 / 3.0).abs() < 1e-3);

    let slow = lab.sh(&format!("NCCL_TESTS_MIN_BW=1 {ONCE} -b 8 -e 8 --devices rxe0,rxe1"));
    assert!(slow.status == 1 && slow.stdout.contains("FAILED"), "{slow:?}");
}

#[test]
fn a_sites_job_script_runs_and_its_split_makes_groups() {
    let lab = Lab::up("--no-daemons");
    let stdout = lab.ok(&format!(
        "NCCL_TESTS_SPLIT='MOD 2' NCCL_IB_RETRY_CNT=13 NCCL_IB_TIMEOUT=200 {ONCE} -b 16K -e 16K \
         -G 0 -R 1 -x 1 --devices rxe0,rxe1,rxe2,rxe3 --json $SCRATCH/out.json"
    ));
    assert_right(&stdout, 1);
    let said = ["Rank  3 Group  1", "on ranks 0,2", "on ranks 1,3", "-x 1 is taken as --gid-index"];
    assert_says(&stdout, &said);
    let json = std::fs::read_to_string(lab.file("out.json")).unwrap();
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    let (figures, link) = (&json["results"][0]["in_place"], &json["slowest_link"]);
    assert_eq!(figures["busbw"], figures["algbw"], "as it is between two ranks");
    assert_eq!(link["from"].as_u64().unwrap().abs_diff(link["to"].as_u64().unwrap()), 2);
}

#[test]
fn ranks_come_from_each_launchers_variables() {
    let lab = Lab::up("--no-daemons");
    for (launcher, variables) in [
        ("torchrun", "RANK=$r WORLD_SIZE=2 LOCAL_RANK=$r MASTER_ADDR=localhost SLURM_PROCID=0"),
        (
            "Open MPI",
            "OMPI_COMM_WORLD_RANK=$r OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=$r OMPI_COMM_WORLD_LOCAL_SIZE=2",
        ),
        (
            "Slurm",
            "SLURM_PROCID=$r SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=$r SLURM_STEP_NODELIST=127.0.0.[1-2]",
        ),
    ] {
        // Rank 0 starts last.
        let stdout = lab.ok(&format!(
            "run() {{ r=$1; {variables} NCCL_IB_HCA=^=rxe0 {ONCE} -b 8 -e 8; }}; \
             run 1 & sleep 0.2; run 0 && wait $!"
        ));
        assert_right(&stdout, 1);
        assert_says(
            &stdout,
            &[&format!("ranks: 2 [{launcher}]"), "rxe1:1", "rxe2:1", "[NCCL_IB_HCA]"],
        );
    }
}

#[test]
#[ignore = "slow"]
fn the_slowest_link_is_named() {
    let lab = Lab::up("");
    lab.ok("rocecc set --device rxe2 --max-rate 5Mbps");
    let stdout = lab.ok(&format!("{ONCE} -b 256K -e 256K -c 0 --devices rxe0,rxe1,rxe2,rxe3"));
    let line = stdout.lines().find(|line| line.starts_with("# Slowest link")).unwrap();
    assert_says(line, &[": rank 2 (rocecc-lab, rxe2:1) to rank 3"]);
}

#[test]
#[ignore = "slow"]
fn vectors_longer_than_the_scratch_are_right() {
    let lab = Lab::up("--no-daemons --set fabric.link_rate=200Mbps");
    assert_right(&lab.ok(&format!("{ONCE} -b 17000004 -e 17000004 --devices rxe0,rxe1")), 1);
}

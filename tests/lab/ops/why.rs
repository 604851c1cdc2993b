//! Each cause of a slow job is staged for real, and `rocecc why` must name its place and culprit.

use std::time::Duration;

use nix::sys::signal::Signal;
use rocecc_client::{admin, run_dir};
use serde_json::Value;

use crate::harness::{Background, Lab, eventually};

/// Slow, so that a second of traffic is cheap.
const FABRIC: &str = "--set fabric.link_rate=4Mbps";
const WHY: &str = "rocecc why train --hosts '10.77.0.[1-4]' --timeout 10";

/// Each finding as `PLACE AT: CULPRIT, ...`, with devices by their own names.
fn findings(lab: &Lab, flags: &str) -> Vec<String> {
    let report: Value = serde_json::from_str(&lab.ok(&format!("{WHY} --json {flags}"))).unwrap();
    println!("{report:#}");
    let list = |items: &Value, text: fn(&Value) -> String| {
        Vec::from_iter(items.as_array().unwrap().iter().map(text)).join(", ")
    };
    let describe = |finding: &Value| {
        let at = list(&finding["at"], Value::to_string);
        let culprits = list(&finding["culprits"], |it| format!("{} {}", it["job"], it["from"]));
        let text = format!("{} {at}: {culprits}", finding["place"]).replace('"', "");
        (1..=4).fold(text, |text, host| text.replace(&format!("10.77.0.{host}/"), ""))
    };
    report["findings"].as_array().unwrap().iter().map(describe).collect()
}

/// Runs these jobs, each of which sends from one host to another, until the test ends.
fn start(lab: &Lab, jobs: &[(&str, usize, usize)]) -> Background {
    let mut scenario = "[fabric]\nhosts = 4\nlink_rate = '4Mbps'\n".to_owned();
    for (name, from, to) in jobs {
        let is_paced = *name != "unpaced";
        scenario += &format!(
            "[[job]]\nname = '{name}'\nkind = 'incast'\nfrom = [{from}]\nto = {to}\n\
             size = '8MiB'\npaced = {is_paced}\n"
        );
    }
    std::fs::write(lab.file("jobs.toml"), scenario).unwrap();
    let sent = |host| lab.counter(&format!("/hosts/{host}/sent/payload_bytes"));
    let mut run = lab.spawn(
        "exec rocecc-allreduce --qp-timeout 20 --scenario $SCRATCH/jobs.toml --devices rxe0,rxe1,rxe2,rxe3",
    );
    eventually("every job sends", Duration::from_secs(60), || {
        assert!(run.is_running(), "{}", run.stderr());
        jobs.iter().all(|&(_, from, _)| sent(from) > 0.0)
    });
    std::thread::sleep(Duration::from_secs(2));
    run
}

/// One rank of an endless allreduce on hosts 0 to 2.
fn rank(lab: &Lab, rank: usize) -> Background {
    lab.spawn(&format!(
        "ROCECC_JOB=train RANK={rank} WORLD_SIZE=3 LOCAL_RANK={rank} MASTER_ADDR=127.0.0.1 \
         MASTER_PORT=29500 exec rocecc-allreduce -b 256K -e 256K -N 0 -T 600 --qp-timeout 19"
    ))
}

#[test]
fn it_names_nobody_for_a_healthy_ring_then_a_cap_then_a_stopped_member() {
    let lab = Lab::up(FABRIC);
    let ranks = [0, 1, 2].map(|index| rank(&lab, index));
    eventually("the ring runs", Duration::from_secs(60), || {
        let jobs = admin::status(&run_dir(), "rxe2").unwrap().jobs;
        jobs.iter().flat_map(|job| &job.flows).any(|flow| flow.acked_bytes > 100_000)
    });
    assert_eq!(findings(&lab, ""), [""; 0]);

    lab.ok("rocecc set --device rxe1 --job train --max-rate 1M");
    assert_eq!(findings(&lab, "-d 2"), ["cap rxe1: "]);
    assert!(lab.ok(WHY).contains("`rocecc set --job train --max-rate none`"));
    lab.ok("rocecc set --reset");

    ranks[2].signal(Signal::SIGSTOP);
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(findings(&lab, ""), ["member rxe2: "]);
    assert!(lab.ok(WHY).contains(&format!("process {} ", ranks[2].pid())));
}

#[test]
fn it_names_another_job_at_the_receiver() {
    let lab = Lab::up(FABRIC);
    let _jobs = start(&lab, &[("train", 1, 0), ("backup", 2, 0)]);
    assert_eq!(findings(&lab, ""), ["receiver-port rxe0: backup rxe2"]);
    let per_job = |name| lab.metric(1, name, &["workload=\"train\""]);
    let queue =
        per_job("rocecc_queueing_delay_seconds_total") / per_job("rocecc_rtt_samples_total");
    assert!((0.002..0.2).contains(&queue), "{queue} s");
}

#[test]
#[ignore = "slow"]
fn it_names_the_host_of_an_unpaced_sender() {
    let lab = Lab::up(FABRIC);
    let _jobs = start(&lab, &[("train", 1, 0), ("unpaced", 3, 0)]);
    assert_eq!(findings(&lab, "-d 3"), ["receiver-port rxe0: null rxe3"]);
    // The doctor's greeting passes the queue that this traffic fills.
    let doctor = lab.sh("rocecc doctor --device rxe2 --peer 10.77.0.1").stdout;
    assert!(doctor.contains("reach") && !doctor.contains("FAIL  reach"), "{doctor}");
}

#[test]
#[ignore = "slow"]
fn it_names_the_job_that_shares_a_trunk() {
    let lab = Lab::up(&format!("{FABRIC} --set fabric.topology=dumbbell"));
    let _jobs = start(&lab, &[("train", 0, 2), ("backup", 1, 3)]);
    assert_eq!(findings(&lab, ""), ["fabric rxe0 to rxe2: backup rxe1"]);
}

//! The lab's own network, seen through programs that know nothing of rocecc.

use crate::harness::{Lab, eventually};
use std::time::Duration;

/// Until something listens on `ibv_rc_pingpong`'s port, 18515.
const AWAIT_SERVER: &str = "until grep -q ':4853 0*:0000 0A' /proc/net/tcp*; do sleep 0.1; done";

/// Messages of 16 KiB each way between host 0 and `peer`. Returns the microseconds per round trip.
fn ping_pong(lab: &Lab, peer: usize, rounds: u32) -> f64 {
    let program = format!("ibv_rc_pingpong -e -g 1 -m 4096 -s 16384 -n {rounds} -c");
    let mut server = lab.spawn(&format!("{program} -d rxe0"));
    let output = lab.ok(&format!("{AWAIT_SERVER}; {program} -d rxe{peer} 10.77.0.1"));
    server.wait().ok();
    output.rsplit("= ").next().unwrap().split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn links_have_their_rate_and_delay() {
    let lab = Lab::up("--no-daemons --set fabric.link_rate=10Mbps --set fabric.link_delay=5ms");
    // Each way: 4 packets, one more for store and forward, and two links.
    let expected = 2.0 * (5.0 * 4_178.0 * 8.0 / 10.0 + 2.0 * 5_000.0);
    let measured = ping_pong(&lab, 1, 20);
    assert!((measured / expected - 1.0).abs() < 0.03, "{measured} us, not {expected}");
    assert_eq!(lab.counter("/hosts/0/received/payload_bytes"), 20.0 * 16_384.0);
    assert_eq!(lab.counter("/hosts/2/received/packets"), 0.0);
    assert_eq!(lab.counter("/retransmits"), 0.0);
}

#[test]
fn sixteen_hosts_come_up_and_a_dumbbell_sends_over_its_trunk() {
    let lab = Lab::up("--no-daemons --set fabric.hosts=16 --set fabric.topology=dumbbell");
    assert_eq!(lab.ok("rdma link | grep -c ACTIVE").trim(), "16");
    ping_pong(&lab, 15, 5);
    let counters = lab.counters();
    let is_busy = |port: &&serde_json::Value| port["sent_bytes"].as_u64() > Some(5 * 16_384);
    let mut busy: Vec<_> = counters["ports"]
        .as_array()
        .unwrap()
        .iter()
        .filter(is_busy)
        .map(|port| port["name"].as_str().unwrap())
        .collect();
    busy.sort_unstable();
    assert_eq!(busy, ["tor0 to host0", "tor0 to tor1", "tor1 to host15", "tor1 to tor0"]);
}

#[test]
fn lost_packets_are_sent_again() {
    let lab = Lab::up("--no-daemons");
    lab.ok("rocecc-lab faults --loss 0.05");
    ping_pong(&lab, 1, 20);
    assert!(lab.counter("/lost") > 0.0 && lab.counter("/retransmits") > 0.0);
}

#[test]
fn a_switch_that_cannot_keep_up_says_so() {
    let lab = Lab::up("--no-daemons --set fabric.link_rate=25Gbps --set fabric.link_delay=2us");
    ping_pong(&lab, 1, 5);
    assert!(lab.counters()["warnings"][0].as_str().unwrap().contains("--dilation"));
}

#[test]
fn down_leaves_nothing_behind_and_attach_works_on_any_interface() {
    const STATE: &str = "ip -o link; ip rule; ip route show table all; rdma link; ls /run/rocecc-lab /run/rocecc/*.sock
        cat /proc/sys/net/ipv4/conf/all/rp_filter; grep -lx roceccd /proc/*/comm | wc -l";
    let lab = Lab::up("--no-daemons");
    lab.ok("rocecc-lab down && echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter");
    let before = lab.ok(STATE);
    assert!(!before.contains("rxe") && !before.contains("10.77."), "{before}");

    lab.ok("rocecc-lab up --set fabric.hosts=2");
    ping_pong(&lab, 1, 2);
    let user = lab.spawn("exec ibv_rc_pingpong -e -g 1 -d rxe1");
    lab.ok(AWAIT_SERVER);
    let refusal = lab.sh("rocecc-lab down");
    assert!(
        refusal.status == 1 && refusal.stderr.contains(&format!("process {}", user.pid())),
        "{refusal:?}"
    );
    drop(user);
    lab.ok("rocecc-lab down");
    assert_eq!(lab.ok(STATE), before);

    // After a crash, `down` still undoes what the kernel has not.
    lab.ok("rocecc-lab up --set fabric.hosts=2 && kill -9 $(ps -o ppid= $(rocecc-lab daemon 0 pid)) && sleep 5");
    lab.ok("rocecc-lab down");
    assert_eq!(lab.ok(STATE), before);

    lab.ok("ip link add near up type veth peer name far && ip link set far up && ip address add 10.78.0.1/24 dev near");
    assert_eq!(
        lab.ok("rocecc-lab attach near && rocecc-lab attach near"),
        "rxe_near is on near\n".repeat(2)
    );
    assert!(lab.ok("ibv_devinfo -v -d rxe_near").contains("10.78.0.1"));
    lab.ok("rocecc-lab detach near && ip link del near");
    assert_eq!(lab.ok(STATE), before);
}

#[test]
fn a_job_in_its_own_namespaces_reaches_the_hosts_daemon() {
    let lab = Lab::up("--set fabric.hosts=2");
    let mut job = lab.spawn(
        "unshare --mount --pid --ipc --fork --mount-proc sh -ec '
            mount -t tmpfs private /dev/shm; mount --bind -o ro /run/rocecc /run/rocecc
            ROCECC_JOB=contained rocecc-allreduce -b 256K -e 256K -n 10 --devices rxe0,rxe1'",
    );
    eventually("the job registers", Duration::from_secs(60), || {
        lab.ok("rocecc status").contains("contained")
    });
    job.wait().ok();
}

//! The metrics page, and the loop that runs on a NIC's counters.

use std::io::Write;
use std::process::{Command, Stdio};

use rocecc_core::pacer::{Progress, Sample};
use rocecc_core::units::{Bytes, Rate, Span};

use crate::rig::{Rig, eventually, put, qp};

const CNP_COUNTER: &str = "sys/class/infiniband/nic0/ports/1/hw_counters/rp_cnp_handled";

fn completed(bytes: Bytes) -> Progress {
    let sample = Some(Sample { rtt: Span::micros(10), size: Bytes::kib(16) });
    Progress { sent: bytes, acked: bytes, sample, ..Progress::default() }
}

#[test]
fn promtool_accepts_the_page_and_the_manual_lists_all_of_it() {
    let rig = Rig::start("max_rate = '50G'\nmax_workload_labels = 2");
    put(&rig.path(CNP_COUNTER), "7");
    let mut clients = ["quote\" back\\slash\nline", "b", "c", "d"].map(|job| rig.client(job));
    let flow = clients[0].register(qp(1));
    rig.await_flows(&mut clients[0], 1);
    eventually("a window shows", || {
        clients[0].report(flow, completed(Bytes::mib(1)));
        rig.metric("rocecc_window_bytes").is_some()
    });
    let page = rig.metrics();
    assert_eq!(page.matches("\nrocecc_sent_bytes_total{").count(), 3, "two jobs and `other`");
    assert_eq!(rig.metric("rocecc_port_cnps_received_total"), Some(7.0));
    assert_eq!(rig.metric("rocecc_port_cnps_sent_total"), None);

    let mut promtool =
        Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    promtool.stdin.take().unwrap().write_all(page.as_bytes()).unwrap();
    assert!(promtool.wait().unwrap().success());

    let manual = include_str!("../../../docs/metrics.md");
    for name in
        page.lines().filter_map(|line| line.strip_prefix("# TYPE rocecc_")?.split(' ').next())
    {
        assert!(manual.contains(&format!("`{name}`")), "docs/metrics.md lacks {name}");
    }
}

#[test]
fn a_rising_cnp_counter_slows_the_port_until_it_stops_rising() {
    let rig = Rig::start("cc = 'none'\nport_loop = true");
    let mut client = rig.client("train");
    let flow = client.register(qp(1));
    let mut step = 0;
    eventually("the port is slowed", || {
        step += 1;
        put(&rig.path(CNP_COUNTER), &(step * 100).to_string());
        client.report(flow, completed(Bytes::mib(20 * step)));
        client.grant(flow).rate < Rate::gbps(70.0)
    });
    assert!(rig.metric("rocecc_port_limit_bytes_per_second").is_some());
    std::fs::remove_file(rig.path(CNP_COUNTER)).unwrap();
    eventually("the limit is lifted", || {
        step += 1;
        client.report(flow, completed(Bytes::mib(20 * step)));
        client.grant(flow).rate == Rate::UNLIMITED
    });
}

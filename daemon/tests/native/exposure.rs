//! The page `/status`, which other hosts read.

use std::time::Duration;

use nix::sys::signal::Signal;
use rocecc_client::admin;
use rocecc_client::clock::Clock;
use rocecc_client::settings::{Change, Rule};
use rocecc_client::status::{CapStatus, DeviceStatus, HIDDEN_UID, HostStatus};
use rocecc_client::topic::{THIS_JOB, Topic};
use rocecc_core::control::Condition;
use rocecc_core::pacer::Progress;
use rocecc_core::units::Bytes;

use crate::rig::{DEVICE, Rig, eventually, put, qp};

fn device(rig: &Rig) -> Option<DeviceStatus> {
    serde_json::from_str::<HostStatus>(&rig.get("/status")).ok()?.devices.pop()
}

#[test]
fn it_shows_no_more_than_the_config_exposes() {
    let uid = nix::unistd::Uid::current().as_raw();
    let config = format!("[[policy]]\nuser = '{uid}'\nmax_rate = '1G'");
    let rig = Rig::start(&config);
    let mut client = rig.client("train");
    client.register(qp(1));
    rig.await_flows(&mut client, 1);
    assert!(rig.get("/status").ends_with("set expose = \"flows\" in its config"));

    let expose = |level: &str, uid| {
        put(&rig.path("roceccd.toml"), &format!("expose = '{level}'\n{config}"));
        rig.signal(Signal::SIGHUP);
        eventually(level, || device(&rig).is_some_and(|status| status.jobs[0].uid == uid));
        let status = device(&rig).unwrap();
        let Some(CapStatus::Rule(rule)) = &status.health[&1].cap else {
            panic!("no cap in {status:?}");
        };
        assert_eq!([rule, rule], [&status.settings.policy[0], &status.configured.policy[0]]);
        (status.jobs[0].pid, rule.user.clone().unwrap())
    };
    assert_eq!(expose("flows", HIDDEN_UID), (None, "(hidden)".into()));
    assert_eq!(expose("all", uid), (Some(std::process::id() as i32), uid.to_string()));
}

#[test]
fn it_has_the_ports_totals_and_tells_a_silent_process_from_one_that_runs() {
    let rig = Rig::start("expose = 'flows'");
    for (file, count) in [
        ("counters/port_xmit_data", 10),
        ("hw_counters/packet_seq_err", 2),
        ("hw_counters/roce_adp_retrans", 3),
    ] {
        put(&rig.path(&format!("sys/class/infiniband/nic0/ports/1/{file}")), &count.to_string());
    }
    let mut client = rig.client("train");
    client.register(qp(1));
    rig.await_flows(&mut client, 1);
    let port = device(&rig).unwrap().port;
    assert_eq!((port.sent_bytes, port.received_bytes, port.retransmits), (Some(40), None, Some(5)));

    let silence = || device(&rig).unwrap().health[&1].silent_s.unwrap_or(f64::NAN);
    for _ in 0..2 {
        eventually("it is heard", || {
            client.service(Clock::REAL.now());
            silence() < 0.3
        });
        eventually("it is missed", || silence() >= 0.5);
    }
}

#[test]
fn a_trial_outlives_a_restart_and_shows_no_name_once_its_job_has_gone() {
    let mut rig = Rig::start("expose = 'all'");
    let set = |rig: &Rig, change: &Change| admin::set(&rig.path("run"), DEVICE, change);
    let trial = |job: &str, seconds| Change {
        trial: Some((job.into(), Duration::from_secs(seconds))),
        ..Change::default()
    };
    assert!(set(&rig, &trial("sec*", 600)).is_err() && set(&rig, &trial("secret", 1)).is_err());
    let client = rig.client("secret");
    set(&rig, &trial("secret", 600)).unwrap();
    eventually("the page lists it", || device(&rig).unwrap().trials.len() == 1);
    drop(client);
    rig.daemon.kill().and_then(|()| rig.daemon.wait()).unwrap();
    rig.daemon = rig.command().spawn().unwrap();
    rig.await_daemon();

    let page =
        |job| rig.get(&format!("/status?{}", Topic::Trial { job: Topic::key_of(job) }.to_query()));
    assert!(page("secret").contains("\"lasts\":{\"secs\":600") && !page("other").contains("lasts"));
    assert!(!page("secret").contains("secret") && !rig.metrics().contains("secret"));
    assert_eq!(rig.status().trials[0].job, "secret");
    let remove = Some(Rule { job: Some("secret".into()), ..Rule::default() });
    assert_eq!(set(&rig, &Change { remove, ..Change::default() }).unwrap().trials, []);
}

#[test]
fn the_history_outlives_its_job_and_a_restart_and_names_no_job() {
    let mut rig = Rig::start("expose = 'all'");
    let mut clients = ["secret", "neighbour"].map(|job| rig.client(job));
    clients.iter_mut().zip(1..).for_each(|(client, qpn)| _ = client.register(qp(qpn)));
    rig.await_flows(&mut clients[0], 2);
    let job = Topic::key_of("secret");
    let page = |rig: &Rig, topic: Topic| rig.get(&format!("/status?{}", topic.to_query()));
    let read = |page: &str| serde_json::from_str::<HostStatus>(page).unwrap().devices.remove(0);
    let timeline =
        |rig: &Rig| read(&page(rig, Topic::Timeline { job, since_s: 600 })).timeline.unwrap();
    eventually("two ticks have passed", || !timeline(&rig).periods.is_empty());
    drop(clients);
    rig.daemon.kill().and_then(|()| rig.daemon.wait()).unwrap();
    rig.daemon = rig.command().spawn().unwrap();
    rig.await_daemon();

    let period = timeline(&rig).periods[0];
    let moment = page(&rig, Topic::Moment { job, from: period.from, to: period.to });
    assert!(!moment.contains("secret") && !moment.contains("neighbour"), "{moment}");
    let past = read(&moment);
    assert_eq!(
        (past.jobs.len(), past.jobs[0].job.as_str(), past.jobs[0].flows[0].qpn),
        (2, THIS_JOB, 1)
    );
    assert!(past.earlier.unwrap().clock_us < past.clock_us);
}

#[test]
fn a_flow_that_is_never_acknowledged_has_its_state_its_log_line_and_its_metric() {
    let rig = Rig::start("");
    let mut client = rig.client("train");
    let flow = client.register(qp(1));
    rig.await_flows(&mut client, 1);
    let (sent, condition) = (Bytes::mib(1), || rig.status().health[&1].condition);
    client.report(flow, Progress { sent, backlog: sent, ..Progress::default() });
    eventually("it stalls", || condition() == Condition::Stalled);
    assert_eq!(rig.metric("rocecc_harmed_flows"), Some(1.0));
    assert!(rig.log().contains("QP 1 to 192.0.2.3 of job \"train\" is stalled"));
    client.report(flow, Progress { sent, acked: sent, ..Progress::default() });
    eventually("it recovers", || condition() == Condition::Normal);
}

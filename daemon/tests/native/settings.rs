//! What `rocecc set` asks of a running daemon.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::sys::signal::Signal;
use rocecc_client::admin;
use rocecc_client::protocol::{Greeting, Request, line, socket_path};
use rocecc_client::settings::{Change, Rule};
use rocecc_client::status::DeviceStatus;
use rocecc_core::cc::Name;
use rocecc_core::pacer::Grant;
use rocecc_core::units::{Bytes, Rate};

use crate::rig::{DEVICE, Rig, eventually, put, qp};

fn adjust(rig: &Rig, edit: impl FnOnce(&mut Change)) -> Result<DeviceStatus, String> {
    let mut adjustment = Change::default();
    edit(&mut adjustment);
    admin::set(&rig.path("run"), DEVICE, &adjustment).map_err(|error| error.to_string())
}

fn restart(rig: &mut Rig) {
    rig.daemon.kill().and_then(|()| rig.daemon.wait()).unwrap();
    rig.daemon = rig.command().spawn().unwrap();
    rig.await_daemon();
}

#[test]
fn the_default_class_goes_only_to_qps_that_chose_none() {
    let mut rig = Rig::start("default_traffic_class = 106");
    let classes = |rig: &Rig| {
        let client = rig.client("train");
        [0, 2, 162].map(|own| client.traffic_class(own))
    };
    assert_eq!(classes(&rig), [106, 2, 162]);
    adjust(&rig, |it| it.default_traffic_class = "138".parse().ok()).unwrap();
    restart(&mut rig);
    assert_eq!(classes(&rig), [138, 2, 162]);
    adjust(&rig, |it| it.observe_only = Some(true)).unwrap();
    assert_eq!(classes(&rig), [0, 2, 162]);
    adjust(&rig, |it| it.reset = true).unwrap();
    assert_eq!(classes(&rig), [106, 2, 162]);
    adjust(&rig, |it| it.default_traffic_class = "none".parse().ok()).unwrap();
    assert_eq!(classes(&rig), [0, 2, 162]);

    assert_eq!(classes(&Rig::start("traffic_class = 74\ndefault_traffic_class = 106")), [74; 3]);
}

#[test]
fn a_temporary_change_outlives_a_restart_and_ends_by_itself() {
    let mut rig = Rig::start("");
    let set_for = |rig: &Rig, cc, seconds| {
        adjust(rig, |it| (it.cc, it.lasts) = (Some(cc), Some(Duration::from_secs(seconds))))
    };
    let status = set_for(&rig, Name::Timely, 3_600).unwrap();
    assert!(status.overrides.is_empty() && status.reverts_in_s > Some(3_000));
    restart(&mut rig);
    assert_eq!(rig.status().settings.cc, Name::Timely);
    set_for(&rig, Name::None, 1).unwrap();
    eventually("it ends", || rig.log().contains("temporary change has ended; now timely"));
    assert_eq!(rig.status().settings.cc, Name::Timely);
    assert!(set_for(&rig, Name::None, u64::MAX).unwrap_err().contains("30 days"));
}

#[test]
fn one_rule_can_be_removed_and_what_overrides_the_config_shows() {
    let rig = Rig::start("[[policy]]\njob = 'own'\nweight = 3");
    let job = |name: &str| Rule { job: Some(name.into()), ..Rule::default() };
    let weighted = |name| Rule { weight: "2".parse().ok(), ..job(name) };
    adjust(&rig, |it| it.policy = vec![weighted("a"), weighted("b")]).unwrap();
    assert_eq!(rig.metric("rocecc_overridden_settings"), Some(2.0));
    let status = adjust(&rig, |it| it.remove = Some(job("a"))).unwrap();
    assert_eq!(status.settings.policy[1..], [weighted("b")]);
    assert_eq!(status.overrides, ["a rule for job b: weight 2"]);
    assert!(adjust(&rig, |it| it.remove = Some(job("own"))).unwrap_err().contains("config"));

    put(&rig.path("roceccd.toml.d/b.toml"), "[[policy]]\njob = 'b'\nweight = 2");
    rig.signal(Signal::SIGHUP);
    eventually("the config agrees", || rig.metric("rocecc_overridden_settings") == Some(0.0));
}

#[test]
fn a_rule_for_an_unknown_user_shows_in_the_status() {
    let rig = Rig::start("[[policy]]\nuser = 'nobody has this name'\nweight = 3");
    let status = admin::status(&rig.path("run"), DEVICE).unwrap();
    assert_eq!(status.warnings, ["a rule is ignored: there is no user \"nobody has this name\""]);
}

#[test]
fn a_change_whose_caller_gave_up_on_a_frozen_daemon_is_not_applied() {
    let rig = Rig::start("");
    rig.freeze();
    let request = Request::Set(Change { cc: Some(Name::None), ..Change::default() });
    let mut stream = UnixStream::connect(socket_path(&rig.path("run"), DEVICE)).unwrap();
    stream.write_all(&line(&Greeting::new(request))).unwrap();
    // Another test's child may hold a copy of the socket for a moment, so closing is not enough.
    stream.shutdown(std::net::Shutdown::Both).unwrap();
    rig.signal(Signal::SIGCONT);
    eventually("it is refused", || rig.metric("rocecc_refused_requests_total") == Some(1.0));
    assert_eq!(rig.status().settings.cc, Name::Swift);
}

#[test]
fn a_roll_out_goes_job_by_job_and_outlives_a_restart() {
    let pilot = "[[policy]]\njob = 'pilot*'\nobserve_only = false\ncc = 'timely'\nclass = 138";
    let mut rig = Rig::start(&format!("observe_only = true\n{pilot}"));
    let mut clients = ["pilot-1", "other"].map(|job| rig.client(job));
    let flows = [0, 1].map(|index| clients[index].register(qp(index as u32)));
    // For each job: its algorithm, whether it has a window, and the class of its next QP.
    let mut becomes = |rig: &Rig, expected: [(Name, bool, u8); 2]| {
        eventually("the jobs run as their rules say", || {
            let jobs = rig.status().jobs;
            (0..2).all(|index| {
                let client = &mut clients[index];
                client.service(client.options().clock.now());
                let flow = jobs.iter().flat_map(|job| &job.flows).find(|it| it.qpn == index as u32);
                let is_limited = client.grant(flows[index]).window < Bytes::MAX;
                flow.map(|flow| (flow.cc, is_limited, client.traffic_class(106)))
                    == Some(expected[index])
            })
        });
    };
    let piloting = (Name::Timely, true, 138);
    becomes(&rig, [piloting, (Name::Swift, false, 106)]);

    let mut rule = Rule::default();
    (rule.job, rule.observe_only) = (Some("other".into()), Some(false));
    let status = adjust(&rig, |it| it.policy = vec![rule.clone()]).unwrap();
    assert_eq!(status.overrides, ["a rule for job other: enforcing"]);
    restart(&mut rig);
    becomes(&rig, [piloting, (Name::Swift, true, 106)]);
    adjust(&rig, |it| it.remove = Some(rule.clone())).unwrap();
    becomes(&rig, [piloting, (Name::Swift, false, 106)]);

    (rule.cc, rule.share) = (Some(Name::None), "2".parse().ok());
    let status = adjust(&rig, |it| it.policy = vec![rule.clone()]).unwrap();
    assert!(status.warnings[0].starts_with("none does not keep to"), "{:?}", status.warnings);
    becomes(&rig, [piloting, (Name::None, false, 106)]);
}

#[test]
fn observing_lifts_every_limit_even_if_it_cannot_be_saved() {
    let enforced =
        "max_rate = '1G'\nobserve_only = true\n[[policy]]\njob = 'a'\nobserve_only = false";
    let mut rig = Rig::start(enforced);
    // A folder in the place of the draft fails the write, as a full disk does.
    std::fs::create_dir(rig.path("run").join(format!("{DEVICE}.json.new"))).unwrap();
    let mut client = rig.client("a");
    let flow = client.register(qp(1));
    assert_eq!(client.cap(), Rate::gbps(1.0));
    let tighter = adjust(&rig, |it| it.max_rate = "1M".parse().ok());
    assert!(tighter.unwrap_err().contains("cannot save"));

    let status = adjust(&rig, |it| it.observe_only = Some(true)).unwrap();
    assert!(status.warnings.concat().contains("a reboot loses it"), "{:?}", status.warnings);
    let unlimited = Grant::unlimited(Rate::gbps(100.0));
    eventually("it is let go", || {
        (client.grant(flow), client.cap()) == (unlimited, Rate::UNLIMITED)
    });
    restart(&mut rig);
    assert_eq!(rig.client("a").cap(), Rate::UNLIMITED);
}

#[test]
fn a_renamed_device_keeps_what_was_set() {
    let rig = Rig::start("");
    adjust(&rig, |it| it.observe_only = Some(true)).unwrap();
    rig.freeze();
    let folder = rig.path("sys/class/infiniband");
    std::fs::rename(folder.join(DEVICE), folder.join("rocep1s0")).unwrap();
    put(&rig.path(&format!("sys/class/infiniband_verbs/uverbs-{DEVICE}/ibdev")), "rocep1s0");
    rig.signal(Signal::SIGCONT);
    let status = || admin::status(&rig.path("run"), "rocep1s0");
    eventually("it is served under its new name", || status().is_ok());
    assert!(status().unwrap().settings.observe_only);
}

//! Starting, reloading and stopping.

use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use nix::sys::signal::Signal;
use rocecc_client::admin;
use rocecc_client::settings::Change;
use rocecc_core::cc::Name;

use crate::rig::{DEVICE, Rig, add_device, eventually, put};

#[test]
fn a_reload_takes_a_good_config_and_keeps_the_old_one_over_a_bad_one() {
    let mut rig = Rig::start("cc = 'none'");
    put(&rig.path("roceccd.toml"), "cc = 'timely'");
    rig.signal(Signal::SIGHUP);
    eventually("the new algorithm runs", || rig.status().settings.cc == Name::Timely);

    put(&rig.path("roceccd.toml"), "cc = 'swift'\nmax_rate = 'fast'");
    rig.signal(Signal::SIGHUP);
    eventually("the line is named", || rig.log().contains("line 2: max_rate"));
    assert_eq!(rig.status().settings.cc, Name::Timely);

    rig.signal(Signal::SIGTERM);
    assert!(rig.daemon.wait().unwrap().success());
    assert!(admin::devices(&rig.path("run")).is_empty());
    assert_eq!(rig.command().status().unwrap().code(), Some(2));
}

#[test]
fn what_was_set_survives_a_kill_and_a_refused_change_leaves_no_trace() {
    let mut rig = Rig::start("observe_only = true");
    let set = |change| admin::set(&rig.path("run"), DEVICE, &change);
    set(Change { observe_only: Some(false), ..Change::default() }).unwrap();
    let refused =
        set(Change { cc: Some(Name::Dcqcn), observe_only: Some(true), ..Change::default() });
    assert!(refused.unwrap_err().to_string().contains("dcqcn needs the signal `cnp`"));

    rig.daemon.kill().and_then(|()| rig.daemon.wait()).unwrap();
    rig.daemon = rig.command().spawn().unwrap();
    rig.await_daemon();
    let status = rig.status();
    assert_eq!((status.settings.observe_only, status.configured.observe_only), (false, true));
    assert_eq!(status.algorithms, [Name::None, Name::Timely, Name::Swift]);
}

#[test]
fn a_second_daemon_leaves_the_first_ones_socket_alone() {
    let rig = Rig::start("");
    assert_eq!(rig.command().status().unwrap().code(), Some(1));
    assert!(rig.log().contains("another roceccd holds"));
    assert_eq!(rig.status().daemon_pid, rig.daemon.id());
}

#[test]
fn devices_come_and_go_with_their_threads() {
    let rig = Rig::start("");
    let served = || admin::devices(&rig.path("run"));
    add_device(&rig.path(""), "nic1");
    std::fs::remove_dir_all(rig.path("sys/class/infiniband_verbs/uverbs-nic0")).unwrap();
    eventually("only the new device is served", || served() == ["nic1"]);
    eventually("the old control loop ends", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", rig.daemon.id())).unwrap();
        let name =
            |thread: std::fs::DirEntry| std::fs::read_to_string(thread.path().join("comm")).ok();
        threads.flatten().filter_map(name).filter(|name| name.starts_with("cc ")).eq(["cc nic1\n"])
    });
}

#[test]
fn systemd_hears_that_it_is_ready_and_then_that_it_is_alive() {
    let mut rig = Rig::start("");
    rig.daemon.kill().and_then(|()| rig.daemon.wait()).unwrap();
    let systemd = UnixDatagram::bind(rig.path("notify")).unwrap();
    systemd.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let roceccd = rig.command();
    // systemd names the watched process, which a shell knows before it becomes it.
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", "WATCHDOG_PID=$$ exec \"$@\" 2>/dev/null", "sh"]);
    shell.arg(roceccd.get_program()).args(roceccd.get_args());
    shell.envs(roceccd.get_envs().filter_map(|(name, value)| Some((name, value?))));
    rig.daemon = shell
        .env("NOTIFY_SOCKET", rig.path("notify"))
        .env("WATCHDOG_USEC", "30000")
        .spawn()
        .unwrap();
    for expected in ["READY=1\n", "WATCHDOG=1\n", "WATCHDOG=1\n"] {
        let mut message = [0; 64];
        let len = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..len], expected.as_bytes());
    }
}

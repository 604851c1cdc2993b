//! When the daemon spins and when it sleeps, and when it wakes a client.

use rocecc_client::admin;
use rocecc_client::clock::Clock;
use rocecc_client::settings::Change;
use rocecc_client::{Client, FlowId, Options};
use rocecc_core::cc::Name;
use rocecc_core::pacer::{Progress, Sample};
use rocecc_core::units::{Bytes, Span};

use crate::rig::{DEVICE, Rig, eventually, qp};

const CHUNK: Bytes = Bytes::kib(16);

struct Sender {
    client: Client,
    flow: FlowId,
    acked: Bytes,
}

impl Sender {
    fn new(rig: &Rig, options: Options) -> Self {
        let before = rig.metric("rocecc_flows{").unwrap() as usize;
        let mut client = rig.connect(options);
        let flow = client.register(qp(1));
        rig.await_flows(&mut client, before + 1);
        Self { client, flow, acked: Bytes::ZERO }
    }

    fn complete(&mut self, rtt: Span, in_flight: Bytes) {
        self.acked += CHUNK;
        let (acked, sample) = (self.acked, Some(Sample { rtt, size: CHUNK }));
        let sent = acked + in_flight;
        let progress = Progress { sent, acked, backlog: CHUNK, sample, ..Progress::default() };
        self.client.report(self.flow, progress);
    }

    fn burst(&mut self) {
        (0..500).for_each(|_| self.complete(Span::micros(10), CHUNK));
        self.client.service(self.client.options().clock.now());
    }

    fn await_daemon(&mut self, rig: &Rig) {
        eventually("the reports are read", || {
            self.client.service(self.client.options().clock.now());
            rig.metric("rocecc_acked_bytes_total") == Some(self.acked.as_f64())
        });
    }
}

/// The state of each control loop's thread: `R` if it runs or wants to.
fn loop_states(rig: &Rig) -> String {
    let threads = std::fs::read_dir(format!("/proc/{}/task", rig.daemon.id())).unwrap().flatten();
    let stats = threads.filter_map(|task| std::fs::read_to_string(task.path().join("stat")).ok());
    stats.filter_map(|stat| stat.split_once("(cc ")?.1.split_once(") ")?.1.chars().next()).collect()
}

#[test]
fn by_default_it_spins_while_reports_come_fast_and_then_sleeps() {
    let rig = Rig::with_devices("", 2);
    let mut senders = ["nic0", "nic1"].map(|it| Sender::new(&rig, Options::new(it, Clock::REAL)));
    assert_eq!(rig.metric("rocecc_spin_seconds_total"), Some(0.0));
    let has_spun = |device| {
        rig.metric(&format!("rocecc_spin_seconds_total{{device=\"{device}\"}}")) > Some(0.0)
    };
    eventually("it spins for both devices, given two CPUs", || {
        senders.iter_mut().for_each(Sender::burst);
        has_spun("nic0") && has_spun("nic1")
    });
    eventually("both loops sleep", || loop_states(&rig) == "SS");
    assert!(rig.metric("rocecc_typical_loop_delay_seconds") > Some(0.0));
}

#[test]
fn it_does_not_spin_where_promptness_gains_nothing_or_is_not_wanted() {
    let slowed = Clock::dilated(1000.0).unwrap();
    for (config, clock) in [
        ("poll = 'event'", Clock::REAL),
        ("observe_only = true", Clock::REAL),
        ("cc = 'none'", Clock::REAL),
        ("dilation = 1000", slowed),
    ] {
        let rig = Rig::start(config);
        let mut sender = Sender::new(&rig, Options::new(DEVICE, clock));
        for _ in 0..10 {
            sender.burst();
            sender.await_daemon(&rig);
        }
        assert_eq!(rig.metric("rocecc_spin_seconds_total"), Some(0.0), "{config}");
    }
}

#[test]
fn a_busy_loop_spins_for_an_idle_client_and_still_takes_commands() {
    let rig = Rig::start("poll = 'busy'");
    let client = rig.client("idle");
    eventually("it spins", || rig.metric("rocecc_spin_seconds_total") > Some(0.01));
    let change = Change { cc: Some(Name::Timely), ..Change::default() };
    assert_eq!(admin::set(&rig.path("run"), DEVICE, &change).unwrap().settings.cc, Name::Timely);
    drop(client);
    eventually("it sleeps", || loop_states(&rig) == "S");
}

#[test]
fn a_client_is_woken_only_for_a_grant_that_lets_something_go() {
    let rig = Rig::start("cc = 'timely'");
    let mut sender = Sender::new(&rig, Options::new(DEVICE, Clock::REAL));
    // Returns how much a run of reports raised the flow's limit, and the wake-ups that it caused.
    let mut run = |rtt, in_flight, count| {
        let wakeups = || rig.metric("rocecc_client_wakeups_total").unwrap();
        let (before, rate) = (wakeups(), sender.client.grant(sender.flow).rate);
        for _ in 0..count {
            while !sender.client.sleep(true) {}
            // Each report is of a new round trip.
            sender.acked += Bytes::mib(64);
            sender.complete(Span::micros(rtt), in_flight);
            sender.await_daemon(&rig);
        }
        (sender.client.grant(sender.flow).rate / rate, wakeups() - before)
    };
    run(10, CHUNK, 1);
    let (gain, wakeups) = run(2_000, CHUNK, 4);
    assert!(gain < 0.5 && wakeups == 0.0, "cuts: {gain} {wakeups}");
    let (gain, wakeups) = run(10, Bytes::mib(32), 4);
    assert!(gain > 1.1 && wakeups == 0.0, "a shut window: {gain} {wakeups}");
    let (gain, wakeups) = run(10, CHUNK, 4);
    assert!(gain > 1.1 && wakeups > 0.0, "an open window: {gain} {wakeups}");
}

//! The default daemon's delay while it serves eight NICs that each send 400 Gb/s.

use std::time::{Duration, Instant};

use rocecc_client::clock::Clock;
use rocecc_client::{Client, FlowId, Options};
use rocecc_core::bench::quantile;
use rocecc_core::cc::Name;
use rocecc_core::pacer::{Grant, Progress, Sample};
use rocecc_core::units::{Bytes, Rate, Span};

use crate::rig::{Rig, qp};
use crate::{pin, print};

const NICS: usize = 8;
const FLOWS_PER_NIC: usize = 8;
const LINK_RATE: Rate = Rate::gbps(400.0);
/// A pacer asks for a completion every quarter of its window, and at least every 256 KiB. The first
/// size is that of flows which meet no queue, and the second that of a window of one BDP at 5 us.
const REPORTED: [Bytes; 2] = [Bytes::kib(256), Bytes::kib(64)];
const REPEATS: usize = 15;
const WARM_UP: Duration = Duration::from_millis(20);
const RUN: Duration = Duration::from_millis(200);
const SAMPLE_GAP: Duration = Duration::from_micros(10);
/// If this program itself stalls for so long, the sample under way says nothing of the daemon.
const OWN_STALL: Duration = Duration::from_micros(3);

struct Process {
    client: Client,
    flows: Vec<FlowId>,
    reports: u64,
    reported: Bytes,
}

impl Process {
    fn new(
        rig: &Rig,
        nic: usize,
        cc: Option<Name>,
        qpns: std::ops::Range<u32>,
        reported: Bytes,
    ) -> Self {
        let before = rig.metric("rocecc_flows{").unwrap() as usize;
        let options = Options { cc, ..Options::new(format!("nic{nic}"), Clock::REAL) };
        let mut client = rig.connect(options);
        let flows: Vec<_> = qpns.map(|qpn| client.register(qp(qpn))).collect();
        rig.await_flows(&mut client, before + flows.len());
        Self { client, flows, reports: 0, reported }
    }

    /// A completion of the next flow, with the RTT in microseconds that `rtt` gives for its round.
    fn complete(&mut self, in_flight: Bytes, rtt: impl Fn(u64) -> u64) {
        self.reports += 1;
        let count = self.flows.len() as u64;
        let (flow, round) = (self.flows[(self.reports % count) as usize], self.reports / count + 1);
        let sample = Some(Sample { rtt: Span::micros(rtt(round)), size: Bytes::kib(32) });
        let (acked, backlog) = (self.reported * round, self.reported);
        let sent = acked + in_flight;
        self.client.report(flow, Progress { sent, acked, backlog, sample, ..Progress::default() });
        // A pacer reads its grant before it posts, which takes the cache line from the daemon's cache.
        std::hint::black_box(self.client.grant(flow));
    }

    fn grant(&mut self) -> Grant {
        self.client.grant(self.flows[0])
    }
}

struct Host {
    loads: Vec<Process>,
    /// One flow on each NIC whose reports are timed. It runs TIMELY, which answers every report
    /// with a new rate, so that a slow answer cannot be mistaken for none.
    timed: Vec<Process>,
}

impl Host {
    /// The delays in microseconds, and the load that was offered, in Gb/s for each NIC.
    fn run(&mut self, length: Duration) -> (Vec<f64>, f64) {
        let reported = self.loads[0].reported;
        let gap = (reported / LINK_RATE).as_secs_f64() / NICS as f64;
        let (start, mut delays) = (Instant::now(), Vec::with_capacity(1 << 16));
        let (mut now, mut reports, mut samples) = (Duration::ZERO, 0, 0);
        let (mut awaited, mut next_sample, mut stalled_at) = (None, now, now);
        while now < length || awaited.is_some() {
            if (reports as f64) * gap < now.as_secs_f64() {
                // Every eighth round meets a queue, so the windows keep moving.
                let rtt = |round: u64| if round.is_multiple_of(8) { 30 } else { 5 };
                self.loads[reports % NICS].complete(reported, rtt);
                reports += 1;
            }
            let timed = &mut self.timed[samples % NICS];
            let has_answer = awaited.is_some_and(|(_, before)| timed.grant() != before);
            let last = std::mem::replace(&mut now, start.elapsed());
            if now - last > OWN_STALL {
                stalled_at = now;
            }
            match awaited {
                Some((sent_at, _)) if has_answer => {
                    // A long delay also stands for the samples that it kept from being taken.
                    let mut delay = Some(now - sent_at).filter(|_| stalled_at <= sent_at);
                    while let Some(left) = delay {
                        delays.push(left.as_secs_f64() * 1e6);
                        delay = left.checked_sub(SAMPLE_GAP);
                    }
                    (awaited, samples) = (None, samples + 1);
                }
                Some((sent_at, _)) => assert!((now - sent_at).as_secs() < 2, "no new rate came"),
                None if now >= next_sample => {
                    let before = timed.grant();
                    let rtt = if before.rate > LINK_RATE / 2.0 { 2_000 } else { 5 };
                    timed.complete(Bytes::ZERO, |_| rtt);
                    (awaited, next_sample) = (Some((now, before)), now + SAMPLE_GAP);
                }
                None => {}
            }
        }
        let each = reported * (reports / NICS) as u64 / Span::from(now);
        (delays, each.as_gbps())
    }
}

pub fn rows(cpus: [usize; 2]) {
    REPORTED.into_iter().for_each(|reported| rows_at(cpus, reported));
}

fn rows_at([ours, theirs]: [usize; 2], reported: Bytes) {
    pin(theirs);
    let rig = Rig::with_devices(&format!("link_rate = '{LINK_RATE}'"), NICS);
    pin(ours);
    let processes = |cc, qpns: std::ops::Range<u32>| {
        (0..NICS).map(|nic| Process::new(&rig, nic, cc, qpns.clone(), reported)).collect()
    };
    let mut host = Host {
        loads: processes(None, 0..FLOWS_PER_NIC as u32),
        timed: processes(Some(Name::Timely), 99..100),
    };
    // The first sample sets the base RTT.
    host.timed.iter_mut().for_each(|timed| timed.complete(Bytes::ZERO, |_| 5));
    std::thread::sleep(WARM_UP);
    let repeats = [(); REPEATS].map(|()| {
        let now = Clock::REAL.now();
        host.loads.iter_mut().chain(&mut host.timed).for_each(|each| each.client.service(now));
        host.run(WARM_UP);
        let (delays, load) = host.run(RUN);
        [quantile(&delays, 0.5), quantile(&delays, 0.99), load]
    });
    let [p50, p99, load] = [0, 1, 2].map(|index| repeats.map(|repeat| repeat[index]));
    let name = |figure| {
        format!("default daemon under 8 x 400 Gb/s, a report per {reported}: {figure} (native)")
    };
    let median = name("completion to new rate, p50");
    print(&median, "us", (&p50, &[]), "at most 2", |ours, _| ours <= 2.0);
    let tail = name("completion to new rate, p99");
    print(&tail, "us", (&p99, &[]), "at most 10", |ours, _| ours <= 10.0);
    let offered = name("the load of each NIC");
    print(&offered, "Gb/s", (&load, &[]), "at least 396", |ours, _| ours >= 396.0);
}

//! What the daemon costs, natively: its reaction time, its capacity, and its price when idle.
//!
//! A real `roceccd` runs on one core and this program on another. No RDMA device takes part.

#[path = "control_loop/loaded.rs"]
mod loaded;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/native/rig.rs"]
mod rig;

use std::hint::spin_loop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::Signal;
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;
use rig::{Rig, qp};
use rocecc_client::clock::Clock;
use rocecc_client::{Client, FlowId};
use rocecc_core::bench::{Row, quantile};
use rocecc_core::pacer::{Progress, Sample};
use rocecc_core::units::{Bytes, Span};

const REPEATS: usize = 15;
const ROUND_TRIPS: u64 = 20_000;
const FLOOD: Duration = Duration::from_millis(80);
const IDLE: Duration = Duration::from_secs(4);
/// A report that changes no limit gets no answer, and is not timed.
const NO_ANSWER: Duration = Duration::from_micros(50);
const CHUNK: Bytes = Bytes::kib(32);

fn pin(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &only)).unwrap();
}

/// A spinning daemon on one core, with a client's flows, the first `active` of which report.
struct Pair {
    rig: Rig,
    client: Client,
    flows: Vec<FlowId>,
    round: u64,
}

impl Pair {
    fn new([ours, theirs]: [usize; 2], active: usize, idle: usize) -> Self {
        pin(theirs);
        let rig = Rig::start("poll = 'busy'\ncc = 'swift'");
        pin(ours);
        let mut client = rig.client("bench");
        let mut flows: Vec<_> =
            (0..active + idle).map(|qpn| client.register(qp(qpn as u32))).collect();
        rig.await_flows(&mut client, flows.len());
        flows.truncate(active);
        rig.signal(Signal::SIGSTOP);
        Self { rig, client, flows, round: 0 }
    }

    /// The daemon has its core only for this, so that measurements can alternate and meet the
    /// same noise.
    fn measure(&mut self, figure: fn(&mut Self) -> f64) -> f64 {
        self.rig.signal(Signal::SIGCONT);
        let figure = figure(self);
        self.rig.signal(Signal::SIGSTOP);
        figure
    }

    /// One more chunk for each flow. Every eighth takes `queued`, so the windows keep moving.
    fn next_progress(&mut self, queued: Span) -> Progress {
        self.round += 1;
        let rtt = if self.round.is_multiple_of(8) { queued } else { Span::micros(10) };
        let (acked, sample) = (CHUNK * self.round, Some(Sample { rtt, size: CHUNK }));
        Progress { sent: acked + CHUNK, acked, backlog: CHUNK, sample, ..Progress::default() }
    }

    /// The median nanoseconds from a report to its new grant.
    fn reaction(&mut self) -> f64 {
        let flow = self.flows[0];
        let times = (0..ROUND_TRIPS).filter_map(|_| {
            // The pause after an unanswered report passes for a stall, which would hide a short queue.
            let (progress, before) =
                (self.next_progress(Span::from(NO_ANSWER) * 4), self.client.grant(flow));
            let start = Instant::now();
            self.client.report(flow, progress);
            loop {
                for _ in 0..256 {
                    if self.client.grant(flow) != before {
                        return Some(start.elapsed().as_nanos() as f64);
                    }
                    spin_loop();
                }
                if start.elapsed() > NO_ANSWER {
                    return None;
                }
            }
        });
        let times: Vec<_> = times.collect();
        assert!(times.len() as u64 * 2 > ROUND_TRIPS, "only {} reports were answered", times.len());
        quantile(&times, 0.5)
    }

    /// Nanoseconds of the daemon's core per report, by its own count, with its ring kept full.
    fn cost(&mut self) -> f64 {
        let read = |rig: &Rig| rig.metric("rocecc_reports_total").unwrap();
        let (before, start) = (read(&self.rig), Instant::now());
        while start.elapsed() < FLOOD {
            for _ in 0..10_000 / self.flows.len() {
                let progress = self.next_progress(Span::micros(60));
                self.flows.iter().for_each(|&flow| self.client.report(flow, progress));
            }
        }
        let elapsed = start.elapsed();
        elapsed.as_nanos() as f64 / (read(&self.rig) - before)
    }
}

/// The median nanoseconds for one core to write a line and see the other's answer in another.
fn cache_line_round_trip([ours, theirs]: [usize; 2]) -> f64 {
    #[derive(Default)]
    #[repr(align(128))]
    struct CacheLine(AtomicU64);
    let (ping, pong) = (&CacheLine::default().0, &CacheLine::default().0);
    let wait = |line: &AtomicU64, round| {
        while line.load(Acquire) != round {
            spin_loop();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pin(theirs);
            for round in 1..=ROUND_TRIPS {
                wait(ping, round);
                pong.store(round, Release);
            }
        });
        pin(ours);
        let times = (1..=ROUND_TRIPS).map(|round| {
            let start = Instant::now();
            ping.store(round, Release);
            wait(pong, round);
            start.elapsed().as_nanos() as f64
        });
        quantile(&times.collect::<Vec<_>>(), 0.5)
    })
}

fn print(
    name: &str,
    unit: &str,
    samples: (&[f64], &[f64]),
    target: &str,
    holds: fn(f64, f64) -> bool,
) {
    println!("{}", Row::from_samples(name, unit, samples, target, holds).line());
}

fn busy_rows(cpus: [usize; 2]) {
    let mut pair = Pair::new(cpus, 1, 0);
    let alternate = |_| {
        let (before, ours) = (cache_line_round_trip(cpus), pair.measure(Pair::reaction));
        (ours, [before, cache_line_round_trip(cpus)])
    };
    // A hypervisor moves cores nearer and further apart, which changes a round trip severalfold.
    // Only the repeats with the usual distance on both sides can be compared.
    let repeats: Vec<_> = (0..3 * REPEATS).map(alternate).collect();
    let usual = quantile(&Vec::from_iter(repeats.iter().flat_map(|(_, bare)| *bare)), 0.5);
    let is_usual = |bare: &f64| (0.7..1.4).contains(&(bare / usual));
    let steady = repeats.iter().filter(|(_, bare)| bare.iter().all(is_usual));
    let (reactions, bare): (Vec<_>, Vec<_>) = steady.map(|(ours, bare)| (*ours, bare[0])).unzip();
    let name = "control loop: completion to new rate, beside a cache-line round trip (native)";
    print(name, "ns", (&reactions, &bare), "at most 3 times", |ours, peer| ours <= 3.0 * peer);

    let mut pairs =
        [(10, 0), (10_000, 0), (10, 10_000)].map(|(active, idle)| Pair::new(cpus, active, idle));
    let costs = [(); REPEATS].map(|()| pairs.each_mut().map(|pair| pair.measure(Pair::cost)));
    let [few, many, beside_idle] = [0, 1, 2].map(|index| costs.map(|round| round[index]));
    let name = "control loop: events on one core (native)";
    print(name, "M/s", (&few.map(|cost| 1e3 / cost), &[]), "at least 10", |ours, _| ours >= 10.0);
    let name = "control loop: an event among 10,000 active flows, beside 10 (native)";
    print(name, "ns", (&many, &few), "at most 2 times", |ours, peer| ours <= 2.0 * peer);
    let name = "control loop: an event with 10,000 idle flows, beside none (native)";
    print(name, "ns", (&beside_idle, &few), "the same, within 10%", |ours, peer| {
        ours <= 1.1 * peer
    });
}

fn idle_rows() {
    let rigs = [(); 2].map(|()| Rig::with_devices("", 8));
    let mut client = rigs[1].client("idle");
    let flows: Vec<_> = (0..10_000).map(|qpn| client.register(qp(qpn))).collect();
    rigs[1].await_flows(&mut client, flows.len());
    flows.iter().for_each(|&flow| _ = client.grant(flow));
    let used = |rig: &Rig| {
        let clock = clock_getcpuclockid(Pid::from_raw(rig.daemon.id() as i32)).unwrap();
        Duration::from(clock_gettime(clock).unwrap())
    };
    let percents = [(); 3].map(|()| {
        let before = rigs.each_ref().map(used);
        std::thread::sleep(IDLE);
        client.service(Clock::REAL.now());
        [0, 1].map(|index| 100.0 * (used(&rigs[index]) - before[index]).div_duration_f64(IDLE))
    });
    let [alone, with_flows] = [0, 1].map(|index| percents.map(|both| both[index]));
    let [alone_mib, with_flows_mib] = rigs.each_ref().map(|rig| [rig.resident_mib()]);
    let is_quiet = |percent, _| percent <= 0.1;
    print("idle daemon: CPU (native)", "% of a core", (&alone, &[]), "at most 0.1", is_quiet);
    print(
        "idle daemon with 10,000 flows: CPU (native)",
        "% of a core",
        (&with_flows, &[]),
        "at most 0.1",
        is_quiet,
    );
    print("idle daemon: memory (native)", "MiB", (&alone_mib, &[]), "at most 20", |mib, _| {
        mib <= 20.0
    });
    let name = "idle daemon with 10,000 flows: memory (native)";
    print(name, "MiB", (&with_flows_mib, &[]), "at most 100", |mib, _| mib <= 100.0);
}

fn main() {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
    let cpus = [(); 2].map(|()| cpus.next().expect("this benchmark needs two cores"));
    let wanted =
        |part: &str| std::env::args().skip(1).all(|arg| arg.starts_with('-') || arg == part);
    if wanted("idle") {
        idle_rows();
    }
    if wanted("busy") {
        busy_rows(cpus);
    }
    if wanted("loaded") {
        loaded::rows(cpus);
    }
}

//! Every kind of job on a toy engine, whose messages take random times and overtake each other.

use std::collections::{BTreeMap, HashMap};

use proptest::prelude::*;
use rand::Rng as _;

use super::*;
use crate::report::{JobResult, Run};
use crate::scenario::Override;
use rocecc_core::cc;
use rocecc_core::units::Span;

const LATENCY: Span = Span::micros(1);
const ALLREDUCE: Span = Span::micros(100);

struct Toy<'a> {
    scenario: &'a Scenario,
    workloads: Vec<Workload>,
    chain: Chain,
    /// By time and serial number: the job, the rank and its event.
    queue: BTreeMap<(Time, u64), (usize, usize, Event)>,
    serial: u64,
    random: Pcg64,
    /// By job, sender and receiver: each message's size and arrival.
    sent: HashMap<(usize, usize, usize), Vec<(Bytes, Time)>>,
}

impl Toy<'_> {
    fn deliver(&mut self, at: Time, job: usize, rank: usize, event: Event) {
        self.serial += 1;
        self.queue.insert((at, self.serial), (job, rank, event));
    }

    fn tell_job(&mut self, now: Time, job: usize, event: &Event) {
        (0..self.workloads[job].hosts().len())
            .for_each(|rank| self.deliver(now, job, rank, event.clone()));
    }

    fn perform(&mut self, now: Time, job: usize, rank: usize, action: Action) {
        match action {
            Action::Wake { at } => self.deliver(at, job, rank, Event::Timer),
            Action::Allreduce => self.deliver(now + ALLREDUCE, job, rank, Event::Reduced),
            Action::IterationEnded => {
                for follower in self.chain.iteration_ended(job, rank).to_vec() {
                    self.tell_job(now, follower, &Event::Released);
                }
            }
            Action::Send { to, id, message, .. } => {
                let (fabric, hosts) = (&self.scenario.fabric, self.workloads[job].hosts());
                let far = fabric.edge_switch(hosts[rank]) != fabric.edge_switch(hosts[to]);
                let delay = fabric.trunk_delay * far.into()
                    + LATENCY.scale(1.0 + self.random.random::<f64>());
                let arrival = now + delay + message.size / fabric.link_rate;
                self.check_channel(now, (job, rank, to), message.size, arrival);
                self.deliver(arrival, job, to, Event::Received { from: rank, message });
                self.deliver(arrival + delay, job, rank, Event::Sent { id });
            }
            Action::Join { .. } | Action::Done => {}
        }
    }

    fn check_channel(
        &mut self,
        now: Time,
        pair: (usize, usize, usize),
        size: Bytes,
        arrival: Time,
    ) {
        let channel = self.workloads[pair.0].channels(pair.1)[&pair.2];
        let sent = self.sent.entry(pair).or_default();
        sent.push((size, arrival));
        let unread = sent.iter().position(|(_, arrival)| *arrival > now).unwrap();
        for (messages, bound) in [(&sent[..], channel.total), (&sent[unread..], channel.window)] {
            assert!(messages.len() as u64 <= bound.messages);
            assert!(messages.iter().map(|(size, _)| *size).sum::<Bytes>() <= bound.bytes);
        }
    }
}

fn run(text: &str, settings: &[&str], seed: u64) -> Run {
    let settings: Vec<Override> = settings.iter().map(|text| text.parse().unwrap()).collect();
    let scenario = Scenario::from_text("test", text, &settings).unwrap();
    let workloads = Workload::all(&scenario, seed);
    let members =
        |workload: &Workload| (0..workload.hosts().len()).map(|rank| workload.rank(rank)).collect();
    let mut ranks: Vec<Vec<Rank>> = workloads.iter().map(members).collect();
    let mut toy = Toy {
        scenario: &scenario,
        workloads,
        chain: Chain::new(&scenario.jobs),
        queue: BTreeMap::new(),
        serial: 0,
        random: Pcg64::seed_from_u64(seed),
        sent: HashMap::new(),
    };
    (0..ranks.len()).for_each(|job| toy.tell_job(Time::ZERO, job, &Event::Start));
    for job in toy.chain.released_at_start().to_vec() {
        toy.tell_job(Time::ZERO, job, &Event::Released);
    }
    while let Some(((now, _), (job, rank, event))) = toy.queue.pop_first() {
        assert!(
            !ranks[job][rank].is_done() || event == Event::Released,
            "{event:?} came after Done"
        );
        let mut actions = Vec::new();
        ranks[job][rank].handle(now, event, &mut actions);
        actions.into_iter().for_each(|action| toy.perform(now, job, rank, action));
    }
    assert!(ranks.iter().flatten().all(Rank::is_done));
    let records: Vec<_> =
        ranks.into_iter().map(|job| job.into_iter().map(Rank::into_record).collect()).collect();
    Run::new(cc::Name::None, seed).with_jobs(&toy.workloads, &records)
}

fn job(text: &str, settings: &[&str], seed: u64) -> JobResult {
    let job = run(text, settings, seed).jobs.remove(0);
    assert_eq!(job.wrong, 0);
    job
}

const PAIR: &str = r#"
    fabric = { hosts = 5, link_rate = "8Gbps" }
    job = [
        { name = "a", kind = "allreduce", size = "1MB", iterations = 4, compute = "50us", start = "1ms" },
        { name = "b", kind = "allreduce", size = "1MB", iterations = 4, compute = "10us", hosts = [3, 4] },
    ]"#;
const SKEW: &str = include_str!("../../../scenarios/skew.toml");
const CLUSTERS: &str = include_str!("../../../scenarios/two-clusters.toml");

#[test]
fn iterations_include_compute_but_not_the_start() {
    let job = job(PAIR, &[], 1);
    assert_eq!((job.mean_us, job.p99_us, job.total_us), (150.0, 150.0, 600.0));
    assert_eq!(job.busbw_gbps, Some(128.0));
}

#[test]
fn jitter_is_bounded_and_follows_the_seed() {
    let times = |seed| job(PAIR, &["job.a.jitter=5us"], seed).iterations_us;
    assert_eq!(times(1), times(1));
    assert_ne!(times(1), times(2));
    assert!(times(1).iter().all(|time| (150.0..155.0).contains(time)));
}

#[test]
fn a_follower_waits_for_each_iteration() {
    let totals = |settings| {
        run(PAIR, settings, 1)
            .jobs
            .iter()
            .map(|job| (job.mean_us, job.total_us))
            .collect::<Vec<_>>()
    };
    assert_eq!(totals(&["job.b.after=a"]), [(150.0, 600.0), (110.0, 560.0)]);
    assert_eq!(totals(&["job.b.after=a", "job.a.after=b"]), [(150.0, 930.0), (110.0, 890.0)]);
}

#[test]
fn incast_and_alltoall_repeat_in_step() {
    let text = r#"
        fabric = { hosts = 5, link_rate = "8Gbps" }
        job = [
            { name = "in", kind = "incast", from = "1-4", to = 0, size = "1MB", iterations = 3, jitter = "9us" },
            { name = "all", kind = "alltoall", size = 400_001, iterations = 9, jitter = "300us" },
        ]"#;
    let jobs = run(text, &[], 1).jobs;
    assert!((1000.0..1020.0).contains(&jobs[0].mean_us) && jobs[0].jain > 0.999);
    assert_eq!((jobs[0].iterations_us.len(), jobs[1].iterations_us.len()), (3, 9));
}

/// The toy engine checks every message against its channel's bounds, which size real buffers.
#[test]
fn a_step_keeps_within_its_channels_in_any_order_of_messages() {
    let text = r#"
        fabric = { topology = "rail", hosts = 4, gpus = 4, link_rate = "8Gbps" }
        job = [{ name = "m", kind = "llm", layers = 3, hidden = 256, vocab = 99, sequence = 64, microbatches = 3, experts = 4, zipf = 1, tflops = 1, iterations = 2, jitter = "1ms" }]"#;
    for (seed, [tp, pp, ep]) in (1..).zip([[1, 1, 4], [2, 2, 2], [8, 2, 1], [1, 2, 2]]) {
        let degrees =
            [format!("job.m.tp={tp}"), format!("job.m.pp={pp}"), format!("job.m.ep={ep}")];
        for shard in ["job.m.shard=none", "job.m.shard=full"] {
            let job = job(text, &[&degrees[0], &degrees[1], &degrees[2], shard], seed);
            assert!(job.iterations_us.len() == 2 && job.counters["exposed_us"] > 0);
        }
    }
}

#[test]
fn random_flows_offer_the_load() {
    let text = r#"
        fabric = { hosts = 8, link_rate = "100G" }
        job = [{ name = "f", kind = "flows", distribution = "websearch", load = 0.3, duration = "1s" }]"#;
    let scenario = Scenario::from_text("test", text, &[]).unwrap();
    let offered = Workload::new(&scenario, 0, 1).total_bytes() / Span::secs(1);
    assert!((offered.as_gbps() / 240.0 - 1.0).abs() < 0.05, "{offered}");
    let flows = run(text, &["job.f.duration=20ms"], 1).flows.unwrap();
    assert_eq!(flows.by_size.iter().map(|bin| bin.count).sum::<usize>(), flows.count);
    assert!((280..420).contains(&flows.count) && flows.by_size.len() == 20);
}

#[test]
fn flexpara_recovers_when_a_server_slows() {
    let change = "job.train.change=[{ iteration = 20, server = 4, speed = 0.25 }]";
    let times = job(SKEW, &["job.train.size=16KiB", change], 1).iterations_us;
    let settled = [
        "job.train.size=16KiB",
        "job.train.speeds=[0.25, 1, 1, 0.5]",
        "job.train.partition=oracle",
    ];
    let best = job(SKEW, &settled, 1).mean_us;
    assert!(times[20] > 2.0 * best);
    assert!(times[30..].iter().all(|time| *time < 1.1 * best), "{times:?} against {best}");
}

proptest! {
    #![proptest_config(rocecc_core::testing::seeded(48))]

    #[test]
    fn every_partition_trains_the_same_parameters(
        seed in 0u64..1000,
        blocks in 4usize..40,
        zipf in 0.0..2.0,
        exponent in 0.5..3.0,
        slowed in 0.01..4.0,
    ) {
        let skew = [
            format!("job.train.blocks={blocks}"),
            format!("job.train.zipf={zipf:?}"),
            format!("job.train.exponent={exponent:?}"),
            format!("job.train.change=[{{ iteration = 6, server = 5, speed = {slowed:?} }}]"),
        ];
        let digest = |partition| {
            let mut settings = vec!["job.train.size=1001", "job.train.iterations=14", "job.train.jitter=90us", partition];
            settings.extend(skew.iter().map(String::as_str));
            job(SKEW, &settings, seed).counters["parameter_digest"]
        };
        prop_assert_eq!(digest("job.train.partition=flexpara"), digest("job.train.partition=hash"));
    }

    #[test]
    fn the_solver_stops_at_the_same_sweep_either_way(
        seed in 0u64..1000,
        digits in 0i32..9,
        clusters in prop::sample::select(vec!["[[0,1,2,3],[4,5,6,7]]", "[[7],[0,1],[5,4,2]]", "[[1,2]]"]),
        bounded: bool,
    ) {
        let shared = [
            format!("job.solver.tolerance=1e-{digits}"),
            format!("job.solver.clusters={clusters}"),
            format!("job.solver.bounded={bounded}"),
        ];
        let sweeps = |algorithm| {
            let mut settings = vec!["job.solver.size=256", algorithm];
            settings.extend(shared.iter().map(String::as_str));
            job(CLUSTERS, &settings, seed).iterations_us.len()
        };
        prop_assert_eq!(sweeps("job.solver.algorithm=conditional"), sweeps("job.solver.algorithm=hierarchical"));
    }
}

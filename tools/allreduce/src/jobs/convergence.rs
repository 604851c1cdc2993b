//! `--algorithm conditional`: what a test for convergence costs between distant clusters, as a full
//! hierarchical allreduce, as one that compute noise may hide, and as a conditional one.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use rocecc::communicator::{Communicator, ConditionalAllreduce, Error, Options};
use rocecc_core::collective::conditional::{Condition, Fold};
use rocecc_core::units::Span;
use rocecc_model::report::check_outputs;
use serde::Serialize;

use super::write_output;
use crate::host::Host;

const THRESHOLD: f64 = 1.0;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "conditional-flags")]
#[command(next_help_heading = "With --algorithm conditional")]
pub struct Args {
    /// How long each rank computes before each round
    #[arg(long, value_name = "TIME", default_value = "1ms")]
    compute: Span,
    /// In the noisy row, each rank computes up to this much longer
    #[arg(long, value_name = "TIME", default_value = "1ms")]
    jitter: Span,
    /// In how many rounds of 100 a cluster's own values decide; those come first, as in a solver
    #[arg(long, value_name = "PERCENT", default_value_t = 90, value_parser = clap::value_parser!(u8).range(..=100))]
    decisive: u8,
}

#[derive(Serialize)]
struct Row {
    mode: &'static str,
    /// On the slowest rank, compute and the closing exchange included.
    round_us: f64,
    /// These three count each cluster's rounds.
    local: u64,
    hidden: u64,
    waited: u64,
    distant_messages: u64,
    /// Decisions that differ from those of a sum in one process.
    wrong: u64,
}

struct Benchmark<'a> {
    args: &'a Args,
    clusters: Vec<Vec<usize>>,
    ranks: usize,
    rounds: u32,
    seed: u64,
}

pub fn run(args: &crate::Args, host: Host) -> Result<(), Error> {
    let Host { group, device, options, .. } = host;
    let (rank, ranks) = (group.rank(), group.ranks());
    let json = args.json.as_deref().filter(|_| rank == 0);
    check_outputs(&[("--json", json)], &[])
        .map_err(|error| group.abort(&Error::Usage(error.to_string())))?;
    let cluster_size = args.cluster_size.map_or(ranks, usize::from);
    let clusters: Vec<_> = Vec::from_iter(0..ranks).chunks(cluster_size).map(Vec::from).collect();
    let peers = ConditionalAllreduce::peers(&clusters, rank, &condition(true))?;
    let mut communicator =
        Communicator::connect(group, &device, Options { schedules: Vec::new(), peers, ..options })?;
    let benchmark =
        Benchmark { args: &args.convergence, clusters, ranks, rounds: args.iters, seed: args.seed };
    let Args { compute, jitter, decisive } = args.convergence;
    if rank == 0 {
        println!("# {ranks} ranks in clusters of {cluster_size}, {}", communicator.pacing());
        println!(
            "# {} rounds, compute {compute}, jitter {jitter}, {decisive}% decisive",
            args.iters
        );
        println!(
            "# {:<12} {:>12} {:>8} {:>8} {:>8} {:>8} {:>7}",
            "mode", "round (us)", "local", "hidden", "waited", "distant", "#wrong"
        );
    }
    let mut rows = Vec::new();
    for (mode, is_conditional, jitter) in [
        ("hierarchical", false, Span::ZERO),
        ("noisy", false, jitter),
        ("conditional", true, Span::ZERO),
    ] {
        let row = benchmark.measure(&mut communicator, mode, &condition(is_conditional), jitter)?;
        let Row { round_us, local, hidden, waited, distant_messages, wrong, .. } = row;
        if rank == 0 {
            println!(
                "  {mode:<12} {round_us:>12.2} {local:>8} {hidden:>8} {waited:>8} {distant_messages:>8} {wrong:>7}"
            );
        }
        rows.push(row);
    }
    conclude(&rows, json).map_err(|error| communicator.group().abort(&error))?;
    communicator.close()
}

fn conclude(rows: &[Row], json: Option<&Path>) -> Result<(), Error> {
    let text = serde_json::json!({ "version": 1, "results": rows });
    json.map_or(Ok(()), |path| write_output(path, &format!("{text:#}\n")))?;
    match rows.iter().map(|row| row.wrong).sum() {
        0u64 => Ok(()),
        wrong => Err(Error::Failed(format!("{wrong} decisions were wrong"))),
    }
}

fn condition(is_conditional: bool) -> Condition {
    Condition {
        fold: Fold::Sum,
        threshold: THRESHOLD,
        bounds: is_conditional.then_some(0.0..=f64::INFINITY),
    }
}

impl Benchmark<'_> {
    /// The row is complete only on rank 0.
    fn measure(
        &self,
        communicator: &mut Communicator,
        mode: &'static str,
        condition: &Condition,
        jitter: Span,
    ) -> Result<Row, Error> {
        let (rank, clock) = (communicator.rank(), communicator.clock());
        let mut test = ConditionalAllreduce::new(communicator, &self.clusters, condition.clone())?;
        communicator.group().barrier()?;
        let began = clock.now();
        let mut decisions = Vec::new();
        for round in 0..self.rounds {
            std::thread::sleep(
                clock.to_wall(self.args.compute + jitter.scale(self.draw("jitter", round, rank))),
            );
            decisions.push(test.exceeds(communicator, self.value(round, rank))?);
        }
        let tally = test.finish(communicator)?;
        let round_us = (clock.now() - began).as_micros_f64() / f64::from(self.rounds);
        let wrong = (0..)
            .zip(decisions)
            .filter(|&(round, decision)| decision != self.expected(round))
            .count();
        let counts = [tally.local, tally.hidden, tally.waited, tally.distant_notes, wrong as u64];
        let all = communicator.group().gather(&(round_us, counts))?;
        let [local, hidden, waited, distant_messages, wrong] =
            std::array::from_fn(|at| all.iter().map(|rank| rank.1[at]).sum());
        let round_us = all.iter().map(|rank| rank.0).fold(0.0, f64::max);
        Ok(Row { mode, round_us, local, hidden, waited, distant_messages, wrong })
    }

    /// After the decisive rounds no cluster's sum passes the threshold alone, and that of all falls on
    /// either side of it.
    fn value(&self, round: u32, rank: usize) -> f64 {
        let is_decisive =
            u64::from(round) * 100 < u64::from(self.rounds) * u64::from(self.args.decisive);
        let spread = 0.5 + self.draw("value", round, rank);
        THRESHOLD * spread * if is_decisive { 4.0 } else { 1.0 / self.ranks as f64 }
    }

    fn expected(&self, round: u32) -> bool {
        let partial = |cluster: &Vec<usize>| {
            Fold::Sum.over(cluster.iter().map(|&rank| self.value(round, rank)))
        };
        Fold::Sum.over(self.clusters.iter().map(partial)) > THRESHOLD
    }

    /// From 0 to 1, and the same on every rank.
    fn draw(&self, purpose: &str, round: u32, rank: usize) -> f64 {
        let mut hasher = DefaultHasher::new();
        (self.seed, purpose, round, rank).hash(&mut hasher);
        hasher.finish() as f64 / u64::MAX as f64
    }
}

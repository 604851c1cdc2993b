//! The sizes, types and operations to go through.

use super::split::Split;
use crate::args::{Algorithm, Args};
use rocecc::communicator::{Error, Variables};
use rocecc_core::collective::Schedule;
use rocecc_core::units::Bytes;

const USUAL_SIZE: Bytes = Bytes::mib(32);
const MAX_SIZE: Bytes = Bytes::mib(1 << 20);

pub struct Sweep<'a> {
    pub args: &'a Args,
    pub first: Bytes,
    pub last: Bytes,
    /// The mean bus bandwidth, in GB/s, below 0.9 of which the run fails.
    pub min_bandwidth: Option<f64>,
    pub split: Option<Split>,
}

impl<'a> Sweep<'a> {
    pub fn new(args: &'a Args, variables: &Variables) -> Result<Self, Error> {
        let first = args.minbytes.unwrap_or(USUAL_SIZE.min(args.maxbytes.unwrap_or(USUAL_SIZE)));
        let last = args.maxbytes.unwrap_or(USUAL_SIZE.max(first));
        let min_bandwidth = variables.get("NCCL_TESTS_MIN_BW").map(str::parse::<f64>).transpose();
        let problem = if first > last {
            format!("--minbytes {first} is above --maxbytes {last}")
        } else if last > MAX_SIZE {
            format!("--maxbytes {last} is above the limit of {MAX_SIZE}")
        } else if first < last && args.stepfactor.unwrap_or(1) == 1 && args.stepbytes.is_zero() {
            "--stepbytes must be above 0, or --stepfactor above 1".into()
        } else if args.per_iter_timing && args.per_iter_skip >= args.iters {
            "--per_iter_skip must be below --iters".into()
        } else if args.cc.len() > 1 && args.jobs.scenario.is_none() {
            "--cc takes one name, except with --scenario".into()
        } else if args.cluster_size.is_some()
            && !matches!(args.algorithm, Algorithm::Hierarchical | Algorithm::Conditional)
        {
            "--cluster-size needs --algorithm hierarchical or conditional".into()
        } else if let Ok(min_bandwidth) = min_bandwidth {
            return Ok(Self { args, first, last, min_bandwidth, split: Split::read(variables)? });
        } else {
            "NCCL_TESTS_MIN_BW must be a number of GB/s".into()
        };
        Err(Error::Usage(problem))
    }

    /// The ranks, of so many, that reduce together with `rank`.
    pub fn group_with(&self, rank: usize, ranks: usize) -> Vec<usize> {
        let group_of = |rank| self.split.map(|split| split.group_of(rank));
        (0..ranks).filter(|&other| group_of(other) == group_of(rank)).collect()
    }

    fn factor(&self) -> Option<u64> {
        self.args.stepfactor.filter(|&factor| factor > 1).map(u64::from)
    }

    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        let next = |&size: &Bytes| {
            let next = self.factor().map_or(size + self.args.stepbytes, |factor| size * factor);
            Some(next.max(size + Bytes::new(1))).filter(|&next| next <= self.last)
        };
        std::iter::successors(Some(self.first), next).map(|size| size.get() as usize)
    }

    /// As nccl-tests prints it.
    pub fn step(&self) -> String {
        match self.factor() {
            Some(factor) => format!("{factor}(factor)"),
            None => format!("{}(bytes)", self.args.stepbytes.get()),
        }
    }

    pub fn schedules(&self, ranks: usize) -> Vec<Schedule> {
        match self.args.algorithm {
            Algorithm::Auto => vec![Schedule::Ring, Schedule::Doubling],
            Algorithm::Ring => vec![Schedule::Ring],
            Algorithm::Doubling => vec![Schedule::Doubling],
            Algorithm::Hierarchical | Algorithm::Conditional => {
                let ranks: Vec<usize> = (0..ranks).collect();
                let clusters = ranks.chunks(self.args.cluster_size.map_or(1, usize::from));
                Schedule::hierarchical(clusters.map(<[_]>::to_vec).collect()).into_iter().collect()
            }
        }
    }

    /// What must be the same on every rank.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        let args = self.args;
        let listed = |names: Vec<&str>| names.join(",");
        let clusters = args.cluster_size.map(|size| format!(" in {size}s")).unwrap_or_default();
        vec![
            ("--minbytes", self.first.to_string()),
            ("--maxbytes", self.last.to_string()),
            ("step", self.step()),
            ("--iters", args.iters.to_string()),
            ("--warmup_iters", args.warmup_iters.to_string()),
            ("--agg_iters", args.agg_iters.to_string()),
            ("--check", args.check.to_string()),
            ("--run_cycles", args.run_cycles.to_string()),
            ("--datatype", listed(args.datatype.iter().map(|it| it.name()).collect())),
            ("--op", listed(args.op.iter().map(|it| it.name()).collect())),
            ("--algorithm", format!("{:?}{clusters}", args.algorithm).to_lowercase()),
            ("NCCL_TESTS_SPLIT", self.split.map_or("none".into(), |split| split.to_string())),
        ]
    }
}

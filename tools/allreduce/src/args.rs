//! The command line. Short flags are those of nccl-tests; device flags are perftest's long ones.

use crate::{gpu_flags::GpuFlags, jobs, local};
use clap::builder::TypedValueParser;
use clap::{Parser, ValueEnum, value_parser};
use rocecc::communicator::{Error, Launch, MAX_QPS, Variables, Wait};
use rocecc_client::verbs::Mtu;
use rocecc_core::cc;
use rocecc_core::collective::{DataType, Operation, Spread};
use rocecc_core::units::Bytes;
use std::path::PathBuf;

/// Measures and checks an allreduce over RoCE, paced by roceccd where that runs.
///
/// Start one rank per process with mpirun, srun or torchrun, or several on this host with
/// --devices. Buffers are host memory.
#[derive(Debug, Parser)]
#[command(name = "rocecc-allreduce", version, rename_all = "snake_case", args_override_self = true)]
#[command(disable_version_flag = true)]
#[command(after_help = "Examples:
  rocecc-allreduce -b 8 -e 64M -f 2 -n 20 --devices rxe0,rxe1,rxe2,rxe3
  srun -N 8 rocecc-allreduce -b 8 -e 128M -f 2 -g 1

A device flag that is not given comes from ROCECC_IB_*, then NCCL_IB_*, then nccl.conf.
Exit status: 0 if every element was right, 1 if the run failed, 2 for bad input.")]
pub struct Args {
    /// The first size; K, M and G are powers of 1024 [default: 32M, or the last if that is less]
    #[arg(short = 'b', long, value_name = "SIZE")]
    pub minbytes: Option<Bytes>,
    /// The last size [default: 32M, or the first if that is more]
    #[arg(short = 'e', long, value_name = "SIZE")]
    pub maxbytes: Option<Bytes>,
    /// What to add to get the next size
    #[arg(short = 'i', long, value_name = "SIZE", default_value = "1M")]
    pub stepbytes: Bytes,
    /// What to multiply by instead
    #[arg(short = 'f', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub stepfactor: Option<u32>,
    /// Timed iterations for each size
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = value_parser!(u32).range(1..=100_000_000))]
    pub iters: u32,
    /// Untimed iterations before those
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    pub warmup_iters: u32,
    /// Allreduces in each iteration
    #[arg(short = 'm', long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub agg_iters: u32,
    /// Further iterations in which every element is checked
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    pub check: u32,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16 or all
    #[arg(short, long, value_name = "TYPE", default_value = "float", value_parser = data_types)]
    pub datatype: &'static [DataType],
    /// sum, prod, min, max, avg or all
    #[arg(short, long, default_value = "sum", value_parser = operations)]
    pub op: &'static [Operation],
    /// Whose time to report: 0 rank 0's, 1 the mean, 2 the least, 3 the most
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(..=3))]
    pub average: u8,
    /// How often to go through all sizes; 0 is for ever
    #[arg(short = 'N', long, value_name = "N", default_value_t = 1)]
    pub run_cycles: u64,
    /// How long to wait for a rank that has not arrived or makes no progress; 0 is for ever
    #[arg(short = 'T', long, value_name = "SECONDS", default_value_t = 120)]
    pub timeout: u32,
    /// Also write the results as JSON, in full precision
    #[arg(short = 'J', long, visible_alias = "output_file", value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// With 1, add the least, most and 99th percentile of an iteration's time, and its variation
    #[arg(short = 'I', long, value_name = "0|1", default_value = "0", value_parser = switch())]
    #[arg(action = clap::ArgAction::Set)]
    pub per_iter_timing: bool,
    /// How many of the first iterations -I leaves out
    #[arg(short = 'K', long, value_name = "N", default_value_t = 0)]
    pub per_iter_skip: u32,
    /// With 1, add the Unix time to each result
    #[arg(short = 'S', long, value_name = "0|1", default_value = "0", value_parser = switch())]
    #[arg(action = clap::ArgAction::Set)]
    pub report_timestamps: bool,
    /// Only 1: each process is one rank
    #[arg(short = 'g', long, value_name = "1", value_parser = one)]
    ngpus: Option<u8>,
    /// Only 1: each process is one rank
    #[arg(short = 't', long, value_name = "1", value_parser = one)]
    nthreads: Option<u8>,
    /// Every call blocks anyway.
    #[arg(short = 'z', long, hide = true)]
    blocking: Option<u8>,
    /// Print version
    #[arg(long, action = clap::ArgAction::Version)]
    version: Option<bool>,

    /// Start a rank on each of these devices; under a launcher, each local rank takes one
    #[arg(long, value_name = "DEVICE,...", value_delimiter = ',', help_heading = "Ranks")]
    pub devices: Vec<String>,
    /// This process's rank, without a launcher
    #[arg(long, value_name = "N", requires = "nranks", help_heading = "Ranks")]
    rank: Option<usize>,
    /// The number of ranks, without a launcher
    #[arg(long, value_name = "N", requires = "rank", help_heading = "Ranks")]
    nranks: Option<usize>,
    /// Rank 0's host [default: ROCECC_MASTER, MASTER_ADDR, or the first of Slurm's nodes]
    #[arg(long, value_name = "HOST", help_heading = "Ranks")]
    master: Option<String>,
    /// Rank 0's TCP port [default: one that follows from the job's id]
    #[arg(long, env = "ROCECC_PORT", value_parser = value_parser!(u16).range(1..), help_heading = "Ranks")]
    pub port: Option<u16>,

    /// The device [default: the local ranks take the active RoCE ports in turn]
    #[arg(
        long = "ib-dev",
        value_name = "DEVICE",
        conflicts_with = "devices",
        help_heading = "Device"
    )]
    pub ib_dev: Option<String>,
    /// The device's port
    #[arg(long = "ib-port", value_name = "N", help_heading = "Device")]
    pub ib_port: Option<u8>,
    /// The GID [default: a routable RoCE v2 one]
    #[arg(long = "gid-index", value_name = "N", help_heading = "Device")]
    pub gid_index: Option<u8>,
    /// --gid-index, as in perftest; not nccl-tests' --cta_policy
    #[arg(short = 'x', value_name = "N", overrides_with = "gid_index", help_heading = "Device")]
    pub short_gid_index: Option<u8>,
    /// 256, 512, 1024, 2048 or 4096 [default: the port's, lowered to the peer's]
    #[arg(long, help_heading = "Device")]
    pub mtu: Option<Mtu>,
    /// The whole TOS byte, DSCP x 4 + ECN [default: 106]
    #[arg(long, value_name = "N", help_heading = "Device")]
    pub tclass: Option<u8>,
    /// The service level [default: 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(..=15), help_heading = "Device")]
    pub sl: Option<u8>,
    /// The first QP's flow label; the others count up from it [default: drawn from --seed]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=0xfff00), help_heading = "Device")]
    pub flow_label: Option<u32>,
    /// QPs to each peer, each with its own path and congestion state [default: 1]
    #[arg(short, long, value_name = "N", help_heading = "Device")]
    #[arg(value_parser = value_parser!(u8).range(1..=MAX_QPS as i64))]
    pub qp: Option<u8>,
    /// An acknowledgement may take 4.096 us x 2^N [default: 14]
    #[arg(long = "qp-timeout", value_name = "N", help_heading = "Device")]
    #[arg(value_parser = value_parser!(u8).range(..=31))]
    pub qp_timeout: Option<u8>,

    /// The allreduce algorithm
    #[arg(long, default_value = "auto", ignore_case = true, help_heading = "Tuning")]
    pub algorithm: Algorithm,
    /// For hierarchical and conditional: how many consecutive ranks form a cluster
    #[arg(long = "cluster-size", value_name = "N", help_heading = "Tuning")]
    #[arg(required_if_eq_any([("algorithm", "hierarchical"), ("algorithm", "conditional")]), value_parser = value_parser!(u16).range(1..))]
    pub cluster_size: Option<u16>,
    /// How a peer's QPs share the data: adaptive (whichever has room) or even
    #[arg(long, default_value_t, help_heading = "Tuning")]
    pub spread: Spread,
    /// The congestion control to ask the daemon for; with --scenario, one run for each [default: the device's]
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = "Tuning")]
    pub cc: Vec<cc::Name>,
    /// Bypass the daemon
    #[arg(long, conflicts_with = "cc", help_heading = "Tuning")]
    pub unpaced: bool,
    /// When idle: sleep, spin, or adaptive (spin briefly, if this rank has a core of its own)
    #[arg(long, value_name = "HOW", default_value_t, help_heading = "Tuning")]
    pub wait: Wait,
    /// Decides the flow labels, and so the ECMP paths
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Tuning")]
    pub seed: u64,

    #[command(flatten)]
    pub jobs: jobs::Args,
    #[command(flatten)]
    pub convergence: jobs::convergence::Args,
    #[command(flatten)]
    pub gpu: GpuFlags,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Algorithm {
    /// Doubling for small sizes, else ring
    Auto,
    Ring,
    /// Recursive doubling
    Doubling,
    /// Within clusters, then between them
    Hierarchical,
    /// Times -n tests for convergence, which cross between clusters only when they must
    Conditional,
}

impl Args {
    /// This process's place; `None` if it is to start the ranks itself.
    pub fn launch(&self, variables: &Variables) -> Result<Option<Launch>, Error> {
        if let Some(launch) = local::launch(self, variables) {
            return Ok(Some(launch));
        }
        let mut launch = match self.rank.zip(self.nranks) {
            Some((rank, ranks)) => Launch::given(rank, ranks, "--rank", variables),
            None => Launch::detect(variables)?,
        };
        launch.master = self.master.clone().or(launch.master);
        Ok((launch.ranks != 1 || self.devices.len() <= 1).then_some(launch))
    }
}

fn switch() -> impl TypedValueParser<Value = bool> {
    value_parser!(u8).range(..=1).map(|value| value == 1)
}

fn one(text: &str) -> Result<u8, &'static str> {
    let only = "only 1 is supported: buffers are host memory, and each process is one rank. Start \
                more processes, or list several --devices";
    text.parse().ok().filter(|&count| count == 1).ok_or(only)
}

fn data_types(text: &str) -> Result<&'static [DataType], String> {
    let is_named = |it: &DataType, name: &str| it.name() == name || it.short_name() == name;
    one_or_all(DataType::ALL, text, is_named)
        .map_err(|choices| format!("{choices}. To choose a device, use --ib-dev"))
}

fn operations(text: &str) -> Result<&'static [Operation], String> {
    one_or_all(Operation::ALL, text, |it, name| it.name() == name)
}

fn one_or_all<T: ToString>(
    all: &'static [T],
    text: &str,
    is_named: impl Fn(&T, &str) -> bool,
) -> Result<&'static [T], String> {
    let name = text.trim().to_lowercase();
    let one = all.iter().find(|it| is_named(it, &name)).map(std::slice::from_ref);
    one.or((name == "all").then_some(all)).ok_or_else(|| {
        format!("choose {} or all", all.iter().map(T::to_string).collect::<Vec<_>>().join(", "))
    })
}

//! The flags of nccl-tests that mean nothing for an allreduce in host memory. Job scripts carry
//! them, so they are accepted, and the header says that they had no effect.

#[derive(Debug, clap::Args)]
#[command(rename_all = "snake_case", next_help_heading = "nccl-tests' flags without effect")]
pub struct GpuFlags {
    /// No CUDA graph is captured
    #[arg(short = 'G', long, value_name = "N")]
    cudagraph: Option<String>,
    /// Buffers are always registered
    #[arg(short = 'R', long, value_name = "N")]
    local_register: Option<String>,
    /// Each process is one rank
    #[arg(short = 'p', long, value_name = "N")]
    parallel_init: Option<String>,
    /// An allreduce has no root
    #[arg(short = 'r', long, value_name = "N")]
    root: Option<String>,
    /// Every call blocks, so its time on the CPU is its latency
    #[arg(short = 'C', long, value_name = "N")]
    report_cputime: Option<String>,
    /// There is no CUDA stream
    #[arg(short = 'y', long, value_name = "N")]
    stream_null: Option<String>,
    /// Buffers are always aligned
    #[arg(short = 'u', long, value_name = "N")]
    unalign: Option<String>,
    /// There is no GPU memory to report
    #[arg(short = 'M', long, visible_alias = "memory_report", value_name = "N")]
    memory: Option<String>,
    /// There is no GPU kernel
    #[arg(short = 'D', long, value_name = "N")]
    device_implementation: Option<String>,
    /// There is no GPU kernel; -V alone prints the version
    #[arg(short = 'V', long, value_name = "N")]
    device_cta_count: Option<Option<String>>,
    /// There is no GPU kernel
    #[arg(long, value_name = "N")]
    cta_policy: Option<String>,
}

impl GpuFlags {
    pub fn asks_for_version(&self) -> bool {
        self.device_cta_count == Some(None)
    }

    /// One for each flag that asks for something. 0 asks for nothing.
    pub fn warnings(&self) -> Vec<String> {
        const NO_GPU: &str = "no GPU is used";
        let flags = [
            ("-G", &self.cudagraph, NO_GPU),
            ("-R", &self.local_register, "buffers are always registered"),
            ("-p", &self.parallel_init, "each process is one rank. Rank 0's TCP port is --port"),
            ("-r", &self.root, "an allreduce has no root"),
            ("-C", &self.report_cputime, "every call blocks, so the time is its latency"),
            ("-y", &self.stream_null, NO_GPU),
            ("-u", &self.unalign, "buffers are always aligned. perftest's -u is --qp-timeout"),
            ("-M", &self.memory, NO_GPU),
            ("-D", &self.device_implementation, NO_GPU),
            ("-V", &self.device_cta_count.clone().flatten(), NO_GPU),
            ("--cta_policy", &self.cta_policy, NO_GPU),
        ];
        let warning = |(flag, value, reason): (&str, &Option<String>, &str)| {
            let value = value.as_deref().filter(|value| *value != "0")?;
            Some(format!("{flag} {value} has no effect here: {reason}"))
        };
        flags.into_iter().filter_map(warning).collect()
    }
}

//! Faults of the network that a test can stage under live traffic.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, clap::Args, Serialize, Deserialize)]
pub struct Faults {
    /// Switches set no CE marks
    #[arg(long)]
    pub no_marks: bool,
    /// Switches leave probes unstamped
    #[arg(long)]
    pub no_stamps: bool,
    /// Switches send no FACC notices
    #[arg(long)]
    pub no_notices: bool,
    /// Switches do not answer traces
    #[arg(long)]
    pub no_traces: bool,
    /// Everything that daemons send each other is lost: CNPs, echoes and probes
    #[arg(long)]
    pub no_feedback: bool,
    /// The network clears the ECN bits of every packet
    #[arg(long)]
    pub clear_ecn: bool,
    /// The network clears the DSCP of every packet
    #[arg(long)]
    pub clear_dscp: bool,
    /// Frames longer than this are lost
    #[arg(long, value_name = "BYTES")]
    pub max_frame: Option<usize>,
    /// The share of RoCE packets and feedback that is lost, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = share)]
    pub loss: f64,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("give a number from 0 to 1")
}

//! The `[host]` table: what stands between a job and its NIC's port.

use serde::Deserialize;

use super::Invalid;
use super::document::within;
use rocecc_core::keyword_enum;
use rocecc_core::units::Span;

keyword_enum! {
    /// The NIC's own congestion control, which acts beneath every QP, paced or not.
    #[derive(Default)]
    pub enum Firmware {
        #[default]
        None = "none",
        /// Per packet, with `dcqcn`'s default parameters and ECN thresholds.
        Dcqcn = "dcqcn",
    }
}

keyword_enum! {
    /// What posts a job's messages.
    #[derive(Default)]
    pub enum Program {
        /// `rocecc-allreduce`, which links the pacer.
        #[default]
        Rocecc = "rocecc",
        /// A program that posts as NCCL does, under `rocecc run`. Under `none` it runs bare.
        Unmodified = "unmodified",
    }
}

/// Every host of a scenario. The default is an ideal one.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Host {
    pub firmware: Firmware,
    pub program: Program,
    /// The program polls each CQ once in this time.
    pub poll_interval: Span,
    /// The thread's time for each doorbell.
    pub post_cost: Span,
    /// The program's thread loses its CPU for this long, at random times.
    pub stall: Span,
    /// The mean time from the end of one stall to the next.
    pub stall_every: Span,
    /// Whether the NIC stamps completions.
    pub timestamps: bool,
    /// What moving a connected QP to another path takes. An assumption: no NIC has been measured.
    pub move_delay: Span,
    /// How long a QP waits for an acknowledgement before it sends again.
    pub qp_timeout: Option<Span>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            firmware: Firmware::None,
            program: Program::Rocecc,
            poll_interval: Span::ZERO,
            post_cost: Span::ZERO,
            stall: Span::ZERO,
            stall_every: Span::ZERO,
            timestamps: false,
            move_delay: Span::micros(500),
            qp_timeout: None,
        }
    }
}

impl Host {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        within("poll_interval", self.poll_interval, Span::ZERO..=Span::secs(1))?;
        within("post_cost", self.post_cost, Span::ZERO..=Span::millis(1))?;
        within("stall", self.stall, Span::ZERO..=Span::secs(10))?;
        within("move_delay", self.move_delay, Span::ZERO..=Span::secs(10))?;
        match (self.stall.is_zero(), self.stall_every.is_zero()) {
            (false, true) => {
                return Err(Invalid::new("stall", "also give `stall_every`, the mean gap"));
            }
            (false, false) => {
                within("stall_every", self.stall_every, Span::micros(1)..=Span::secs(3_600))?;
            }
            (true, _) => {}
        }
        if let Some(timeout) = self.qp_timeout {
            within("qp_timeout", timeout, Span::micros(8)..=Span::secs(3_600))?;
        }
        Ok(())
    }
}

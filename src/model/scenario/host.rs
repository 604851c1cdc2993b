//! The `[host]` table: what stands between a job and its NIC's port.

use serde::Deserialize;
use toml::Table;

use super::document::within;
use super::{Document, Invalid, Job};
use rocecc_core::cc::dcqcn;
use rocecc_core::keyword_enum;
use rocecc_core::units::Span;

keyword_enum! {
    /// The NIC's own congestion control, which acts beneath every QP, paced or not.
    #[derive(Default)]
    pub enum Firmware {
        #[default]
        None = "none",
        /// Well tuned: `dcqcn` with its default parameters, which follow the path.
        Dcqcn = "dcqcn",
        /// DCQCN with ConnectX's documented defaults.
        Connectx = "connectx",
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

impl Program {
    pub fn posts_as_nccl(self, job: &Job) -> bool {
        self == Self::Unmodified && job.is_collective()
    }
}

/// Every host of a scenario. The default is an ideal one.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Host {
    pub firmware: Firmware,
    /// The firmware's parameters: its own defaults, and over them the `[host.dcqcn]` table.
    pub dcqcn: dcqcn::Params,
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
    /// Whether the NIC sends again well before `qp_timeout`. Default: only under `connectx`.
    pub adaptive_retransmission: Option<bool>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            firmware: Firmware::None,
            dcqcn: dcqcn::Params::default(),
            program: Program::Rocecc,
            poll_interval: Span::ZERO,
            post_cost: Span::ZERO,
            stall: Span::ZERO,
            stall_every: Span::ZERO,
            timestamps: false,
            move_delay: Span::micros(500),
            qp_timeout: None,
            adaptive_retransmission: None,
        }
    }
}

impl Host {
    pub fn retransmits_adaptively(&self) -> bool {
        self.adaptive_retransmission.unwrap_or(self.firmware == Firmware::Connectx)
    }

    /// Gives the keys that the scenario's `[host.dcqcn]` leaves out the firmware's defaults.
    pub(super) fn with_defaults(self, document: &Document) -> Result<Self, Invalid> {
        if self.firmware != Firmware::Connectx {
            return Ok(self);
        }
        let invalid = |error: &dyn std::fmt::Display| Invalid::new("dcqcn", error);
        let keys: Table = document.parse().map_err(|error| invalid(&error))?;
        let given = keys.get("host").and_then(|host| host.get("dcqcn")?.as_table());
        let mut all =
            Table::try_from(dcqcn::Params::connectx()).map_err(|error| invalid(&error))?;
        all.extend(given.cloned().unwrap_or_default());
        Ok(Self { dcqcn: all.try_into().map_err(|error| invalid(&error))?, ..self })
    }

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

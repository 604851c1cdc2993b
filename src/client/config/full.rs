//! Every key of the config. [`Config`] has public fields only, so new keys cannot go there.

use std::ops::{Deref, DerefMut};
use std::path::Path;

use super::policy::PolicyTable;
use super::{Config, drop_ins};
use crate::job_rule::JobRule;
use crate::settings::{DefaultClass, MAX_RULES};
use rocecc_core::document::{Document, Error, Invalid, within};
use rocecc_core::keyword_enum;
use rocecc_core::paths::Paths;

keyword_enum! {
    /// How a control loop waits for reports.
    #[derive(Default)]
    pub enum Polling {
        /// It spins while reports come thick and fast, and else sleeps.
        #[default]
        Auto = "auto",
        /// It always sleeps.
        Event = "event",
        /// It spins on a core of its own while it has a client.
        Busy = "busy",
    }
}

keyword_enum! {
    /// What the page `/status` shows to whoever can reach the metrics.
    #[derive(Default)]
    pub enum Exposure {
        #[default]
        None = "none",
        /// Settings, jobs and their flows, but no user and no process.
        Flows = "flows",
        /// All that root sees on the host.
        All = "all",
    }
}

/// A [`Config`], to which it dereferences, and the keys that came after it.
#[derive(Clone, Debug, PartialEq)]
pub struct FullConfig {
    pub base: Config,
    /// The key `poll`.
    pub polling: Polling,
    pub default_traffic_class: DefaultClass,
    /// The share of one core that sending and answering probes may take.
    pub probe_cpu: f64,
    pub expose: Exposure,
    pub paths: Paths,
    /// The parts of `[[policy]]` that [`Config::policy`] cannot hold.
    pub job_rules: Vec<JobRule>,
    /// As written, so that an error can name its table.
    pub(super) tables: Vec<PolicyTable>,
}

impl Default for FullConfig {
    fn default() -> Self {
        Self {
            base: Config::default(),
            polling: Polling::default(),
            default_traffic_class: DefaultClass::default(),
            probe_cpu: 0.01,
            expose: Exposure::default(),
            paths: Paths::default(),
            job_rules: Vec::new(),
            tables: Vec::new(),
        }
    }
}

impl FullConfig {
    /// Reads the file, and then its drop-ins: each `.toml` in the folder of its name plus `.d`.
    pub fn load(path: &Path) -> Result<Self, Error> {
        drop_ins::merge(Document::read(path)?, &drop_ins::read(path)?)
    }

    /// As [`load`](Self::load), but a file that does not exist counts as empty.
    pub fn load_optional(path: &Path) -> Result<Self, Error> {
        if path.exists() {
            return Self::load(path);
        }
        drop_ins::merge(Document::new(path.display(), ""), &drop_ins::read(path)?)
    }

    pub fn from_document(document: &Document) -> Result<Self, Error> {
        let config = Self::from_part(document)?;
        let explain = |reason| document.explain(Invalid::new("cc", reason));
        config.check_cc(config.cc).map_err(explain)?;
        for (index, (_, JobRule { cc, .. })) in
            config.tables.iter().map(PolicyTable::split).enumerate()
        {
            let explain =
                |reason| document.explain(Invalid::new(format!("policy.{index}.cc"), reason));
            cc.map_or(Ok(()), |cc| config.check_cc(cc)).map_err(explain)?;
        }
        Ok(config)
    }

    /// Makes the checks that no other file could satisfy.
    pub(super) fn from_part(document: &Document) -> Result<Self, Error> {
        let config: Self = document.parse()?;
        (config.check_ranges())
            .and_then(|()| within("probe_cpu", config.probe_cpu, 0.001..=1.0))
            .and_then(|_| config.paths.check().map_err(|invalid| invalid.under("paths")))
            .and_then(|()| config.check_policy())
            .map_err(|invalid| document.explain(invalid))?;
        Ok(config)
    }

    fn check_policy(&self) -> Result<(), Invalid> {
        let len = self.tables.len();
        if len > MAX_RULES {
            return Err(Invalid::new(
                "policy",
                format!("has {len} entries; allowed: up to {MAX_RULES}"),
            ));
        }
        self.tables.iter().map(PolicyTable::split).enumerate().try_for_each(
            |(index, (for_flows, for_jobs))| {
                for_jobs
                    .check_beside(&for_flows)
                    .map_err(|problem| Invalid::new(format!("policy.{index}"), problem))
            },
        )
    }
}

impl Deref for FullConfig {
    type Target = Config;

    fn deref(&self) -> &Config {
        &self.base
    }
}

impl DerefMut for FullConfig {
    fn deref_mut(&mut self) -> &mut Config {
        &mut self.base
    }
}

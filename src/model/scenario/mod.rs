//! Scenarios: a fabric, its congestion control and its jobs, in one file that both the lab and the
//! simulator run. `docs/scenarios.md` lists the keys.

mod control;
pub mod distribution;
mod fabric;
mod fault;
pub mod flows;
mod host;
mod hosts;
mod job;
mod listed;
mod options;
mod policy;
mod rows;
#[cfg(test)]
mod tests;
pub mod topology_file;
mod warnings;

use std::path::Path;

use serde::Deserialize;

use crate::fabric::{Fault, Routing};
pub use control::{Control, Endpoint, Mode, Transport};
pub use fabric::{Clos, Ecn, Fabric, Pause, Topology};
pub use host::{Firmware, Host, Program};
pub use job::{Allreduce, Arrivals, Job, Kind, ParameterServer, Partition, Solver, SpeedChange};
pub use listed::Listed;
pub use options::{Options, Sweep, Variant};
pub use rocecc_core::control::rule::Rule;
pub use rocecc_core::control::{Interleave, Signals};
pub use rocecc_core::document::{self, Document, Error, Invalid, Override};
use rocecc_core::paths::Paths;

pub const MAX_HOSTS: usize = 16_384;
pub const MAX_JOBS: usize = 4_096;

/// A scenario that has passed every check.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub fabric: Fabric,
    /// The `[fabric.pause]` table.
    pub pause: Pause,
    /// The key `fabric.routing`.
    pub routing: Routing,
    pub faults: Vec<Fault>,
    pub host: Host,
    pub paths: Paths,
    pub control: Control,
    pub policy: Vec<Rule>,
    /// May be empty: `rocecc-lab exec` needs only a fabric. See [`Scenario::require_jobs`].
    pub jobs: Vec<Job>,
    document: Document,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tables {
    fabric: fabric::Keys,
    #[serde(default)]
    host: Host,
    #[serde(default)]
    control: Control,
    #[serde(default)]
    paths: Paths,
    #[serde(default)]
    fault: Vec<fault::Keys>,
    #[serde(default)]
    policy: Vec<Rule>,
    #[serde(default)]
    job: Vec<job::Keys>,
}

impl Scenario {
    pub fn load(path: &Path, overrides: &[Override]) -> Result<Self, Error> {
        Self::from_document(Document::read(path)?.with(overrides))
    }

    /// Errors cite `name`, and files that the scenario names are looked for beside it.
    pub fn from_text(name: &str, text: &str, overrides: &[Override]) -> Result<Self, Error> {
        Self::from_document(Document::new(name, text).with(overrides))
    }

    pub fn from_document(document: Document) -> Result<Self, Error> {
        let tables: Tables = document.parse()?;
        let explain = |invalid| document.explain(invalid);
        let folder = Path::new(document.name()).parent().unwrap_or(Path::new(""));
        let (pause, host) = (tables.fabric.pause, tables.host);
        pause.check().map_err(|invalid| explain(invalid.under("fabric.pause")))?;
        let host = host.check().and_then(|()| host.with_defaults(&document));
        let host = host.map_err(|invalid| explain(invalid.under("host")))?;
        let (routing, paths) = (tables.fabric.routing, tables.paths);
        let fabric =
            tables.fabric.check(folder).map_err(|invalid| explain(invalid.under("fabric")))?;
        let faults = fault::check_all(tables.fault, &fabric).map_err(explain)?;
        let control = tables.control;
        control.check().map_err(|invalid| explain(invalid.under("control")))?;
        let jobs = job::check_all(tables.job, &fabric, folder).map_err(explain)?;
        let policy = tables.policy;
        policy::check_all(&policy).map_err(explain)?;
        Ok(Self { fabric, pause, routing, faults, host, paths, control, policy, jobs, document })
    }

    /// The file and overrides that this came from.
    pub fn document(&self) -> &Document {
        &self.document
    }

    /// Places an engine's own objection, such as too many hosts for the lab, at its line.
    pub fn explain(&self, invalid: Invalid) -> Error {
        self.document.explain(invalid)
    }

    pub fn require_jobs(&self) -> Result<(), Error> {
        if self.jobs.is_empty() {
            return Err(self.explain(Invalid::new("job", "nothing to run; add a [[job]] table")));
        }
        Ok(())
    }
}

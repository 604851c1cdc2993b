//! Scenarios: a fabric, its congestion control and its jobs, in one file that both the lab and the
//! simulator run. `docs/scenarios.md` lists the keys.

mod control;
pub mod distribution;
pub mod document;
mod fabric;
pub mod flows;
mod hosts;
mod job;
mod keyword;
mod options;
#[cfg(test)]
mod tests;

use std::path::Path;

use serde::Deserialize;

pub use control::{Control, Endpoint, Interleave, Signals, Transport};
pub use document::{Document, Error, Invalid, Override};
pub use fabric::{Ecn, Fabric, Topology};
pub use job::{Allreduce, Arrivals, Job, Kind, ParameterServer, Partition, Solver, SpeedChange};
pub use options::{Options, Sweep, Variant};

pub const MAX_HOSTS: usize = 16_384;
pub const MAX_JOBS: usize = 4_096;

/// A scenario that has passed every check.
#[derive(Clone, Debug)]
pub struct Scenario {
    pub fabric: Fabric,
    pub control: Control,
    /// May be empty: `rocecc-lab exec` needs only a fabric. See [`Scenario::require_jobs`].
    pub jobs: Vec<Job>,
    document: Document,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tables {
    fabric: fabric::Keys,
    #[serde(default)]
    control: Control,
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
        let fabric = tables.fabric.check().map_err(|invalid| explain(invalid.under("fabric")))?;
        let control = tables.control;
        control.check().map_err(|invalid| explain(invalid.under("control")))?;
        let jobs = job::check_all(tables.job, &fabric, folder).map_err(explain)?;
        Ok(Self { fabric, control, jobs, document })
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

//! What a reader needs to repeat a report's runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::scenario::{Scenario, Topology};
use crate::{fabric, scenario};
use rocecc_core::cc;
use rocecc_core::units::Bytes;

/// A longer file is known by its length and checksum alone.
const MAX_QUOTED_BYTES: usize = 16 << 10;
/// Flags, each with a value, that change no result.
const INCIDENTAL: [&str; 9] = [
    "--json",
    "-J",
    "--output_file",
    "--html",
    "--trace",
    "--fct",
    "--pcap",
    "--threads",
    "--guests",
];

/// The program, its command line and its inputs.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Provenance {
    pub rocecc_version: String,
    /// Quoted for a shell, without the flags that only say where results go.
    pub command: String,
    /// One for each scenario and point of a sweep.
    pub setups: Vec<Setup>,
    pub files: Vec<InputFile>,
    /// About the inputs. Those about a run are the run's own.
    pub warnings: Vec<String>,
}

/// One fabric on which runs took place.
#[derive(Clone, Debug, Serialize)]
pub struct Setup {
    pub scenario: String,
    /// Each `--set` and swept value, as `KEY=VALUE`.
    pub overrides: Vec<String>,
    /// With the defaults filled in.
    pub fabric: Map<String, Value>,
}

#[derive(Clone, Debug, Serialize)]
pub struct InputFile {
    pub name: String,
    pub bytes: usize,
    pub crc32: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
}

impl Provenance {
    /// With this version and this process's arguments, and no inputs yet.
    pub fn of_this_command() -> Self {
        let arguments = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
        let rocecc_version = env!("CARGO_PKG_VERSION").into();
        Self { rocecc_version, command: command_line(arguments), ..Self::default() }
    }

    /// Adds its fabric, its overrides, its warnings, and the files that it consists of.
    pub fn add_scenario(&mut self, scenario: &Scenario) {
        let document = scenario.document();
        self.setups.push(Setup {
            scenario: document.name().into(),
            overrides: document.overrides().iter().map(ToString::to_string).collect(),
            fabric: described(&scenario.fabric),
        });
        if !self.has_file(document.name()) {
            self.files.push(InputFile::new(document.name().into(), document.text().as_bytes()));
        }
        scenario.files().iter().for_each(|path| self.add_file(path));
        self.warn(scenario.warnings());
    }

    /// Warns of the keys that have no effect when `scenario` runs under these algorithms.
    pub fn add_algorithms(&mut self, scenario: &Scenario, algorithms: &[cc::Name]) {
        self.warn(scenario.warnings_under(algorithms));
    }

    fn warn(&mut self, warnings: Vec<String>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    /// A pipe is left out, as it cannot be read a second time.
    pub fn add_file(&mut self, path: &Path) {
        let name = path.display().to_string();
        if !self.has_file(&name)
            && path.is_file()
            && let Ok(content) = std::fs::read(path)
        {
            self.files.push(InputFile::new(name, &content));
        }
    }

    fn has_file(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.name == name)
    }

    /// The files that no output may replace.
    pub fn inputs(&self) -> Vec<PathBuf> {
        self.files.iter().map(|file| PathBuf::from(&file.name)).collect()
    }
}

impl Setup {
    /// For a fabric of any shape, whose links are counted by kind.
    pub fn of_graph(
        name: &str,
        topology: &fabric::Topology,
        mtu: u32,
        buffer: Bytes,
        pfc: bool,
    ) -> Self {
        let mut kinds = BTreeMap::<String, usize>::new();
        for fabric::Link { cable, .. } in &topology.links {
            let loss =
                if cable.loss > 0.0 { format!(", loss {}", cable.loss) } else { String::new() };
            *kinds.entry(format!("{}, {}{loss}", cable.rate, cable.delay)).or_default() += 1;
        }
        let links: Vec<_> =
            kinds.iter().map(|(kind, count)| format!("{count} of {kind}")).collect();
        let hosts = topology.hosts().count();
        let fabric = object([
            ("hosts", json!(hosts)),
            ("switches", json!(topology.nodes() - hosts)),
            ("links", json!(links.join("; "))),
            ("mtu", json!(mtu)),
            ("buffer", json!(buffer)),
            ("pfc", json!(pfc)),
        ]);
        Self { scenario: name.into(), overrides: Vec::new(), fabric }
    }
}

impl InputFile {
    fn new(name: String, content: &[u8]) -> Self {
        let text =
            (content.len() <= MAX_QUOTED_BYTES).then(|| String::from_utf8_lossy(content).into());
        Self {
            name,
            bytes: content.len(),
            crc32: format!("{:08x}", crc32fast::hash(content)),
            text,
        }
    }
}

/// Under the keys of `[fabric]`.
fn described(fabric: &scenario::Fabric) -> Map<String, Value> {
    let (shape, clos) = match &fabric.topology {
        Topology::Star => ("star", None),
        Topology::Dumbbell => ("dumbbell", None),
        Topology::Clos(clos) => (if clos.rails > 1 { "rail" } else { "clos" }, Some(clos)),
        Topology::Listed(listed) => {
            return Setup::of_graph("", &listed.wiring, fabric.mtu, fabric.buffer, fabric.pfc)
                .fabric;
        }
    };
    let (has_trunks, has_nvlink) = (fabric.topology != Topology::Star, fabric.gpus > 1);
    let three_tiers = clos.filter(|clos| clos.pods > 1);
    object([
        ("topology", json!(shape)),
        ("hosts", json!(fabric.servers())),
        ("gpus", json!(has_nvlink.then_some(fabric.gpus))),
        ("nvlink_rate", json!(has_nvlink.then_some(fabric.nvlink_rate))),
        ("tors", json!(clos.map(|clos| clos.tors))),
        ("spines", json!(clos.map(|clos| clos.spines))),
        ("pods", json!(three_tiers.map(|clos| clos.pods))),
        ("cores", json!(three_tiers.map(|clos| clos.cores))),
        ("link_rate", json!(fabric.link_rate)),
        ("link_delay", json!(fabric.link_delay)),
        ("trunk_rate", json!(has_trunks.then_some(fabric.trunk_rate))),
        ("trunk_delay", json!(has_trunks.then_some(fabric.trunk_delay))),
        ("mtu", json!(fabric.mtu)),
        ("buffer", json!(fabric.buffer)),
        ("pfc", json!(fabric.pfc)),
        ("loss", json!(fabric.loss)),
        ("ecn.kmin", json!(fabric.ecn.kmin)),
        ("ecn.kmax", json!(fabric.ecn.kmax)),
        ("ecn.pmax", json!(fabric.ecn.pmax)),
    ])
}

fn object<const N: usize>(entries: [(&str, Value); N]) -> Map<String, Value> {
    let given = entries.into_iter().filter(|(_, value)| !value.is_null());
    given.map(|(key, value)| (key.to_owned(), value)).collect()
}

fn command_line(mut arguments: impl Iterator<Item = String>) -> String {
    let program = arguments.next().unwrap_or_default();
    let mut words = vec![program.rsplit('/').next().unwrap_or_default().to_owned()];
    while let Some(word) = arguments.next() {
        if INCIDENTAL.contains(&word.as_str()) {
            arguments.next();
        } else if !word.split_once('=').is_some_and(|(flag, _)| INCIDENTAL.contains(&flag)) {
            words.push(word);
        }
    }
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./=,:+@%".contains(c);
    let quoted = |word: String| {
        let needs_quotes = word.is_empty() || !word.chars().all(is_plain);
        if needs_quotes { format!("'{}'", word.replace('\'', r"'\''")) } else { word }
    };
    words.into_iter().map(quoted).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_can_be_pasted_and_names_no_output() {
        let words = "/bin/rocecc-sim|run|Bo's $1.toml|--json|a|--set|job.0.hosts=[0, 1]|--html=b";
        assert_eq!(
            command_line(words.split('|').map(String::from)),
            r"rocecc-sim run 'Bo'\''s $1.toml' --set 'job.0.hosts=[0, 1]'"
        );
    }
}

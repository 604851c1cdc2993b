//! The command-line flags that every runner of scenarios shares, and sweeps.

use std::path::PathBuf;
use std::str::FromStr;

use super::{Document, Error, Override, Scenario};
use rocecc_core::cc;

const MAX_VARIANTS: usize = 10_000;

/// Which scenario to run, and how.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "scenario-options")]
pub struct Options {
    /// The scenario, a TOML file
    #[arg(value_name = "SCENARIO")]
    pub scenario: PathBuf,
    /// Algorithms to compare, one run each [default: the scenario's control.cc]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub cc: Vec<cc::Name>,
    /// Overrides a key of the scenario, such as fabric.pfc=false or job.train.size=8MiB
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<Override>,
}

impl Options {
    pub fn load(&self) -> Result<Scenario, Error> {
        Scenario::load(&self.scenario, &self.set)
    }

    /// The algorithms to run `scenario` under.
    pub fn algorithms(&self, scenario: &Scenario) -> Vec<cc::Name> {
        if self.cc.is_empty() { vec![scenario.control.cc] } else { self.cc.clone() }
    }

    /// The scenario under every combination of the swept values, the last sweep varying fastest.
    /// All are checked before any runs. With no sweep there is one variant.
    pub fn sweep(&self, sweeps: &[Sweep]) -> Result<Vec<Variant>, Error> {
        Variant::all(Document::read(&self.scenario)?.with(&self.set), sweeps)
    }
}

/// One point of a sweep.
#[derive(Clone, Debug)]
pub struct Variant {
    pub settings: Vec<Override>,
    pub scenario: Scenario,
}

impl Variant {
    /// See [`Options::sweep`].
    pub fn all(document: Document, sweeps: &[Sweep]) -> Result<Vec<Self>, Error> {
        let variant = |settings: Vec<Override>| {
            let scenario = Scenario::from_document(document.clone().with(&settings))?;
            Ok(Self { settings, scenario })
        };
        combinations(sweeps)?.into_iter().map(variant).collect()
    }
}

/// `KEY=a,b,c`. A comma inside brackets or quotes belongs to its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sweep(Vec<Override>);

impl FromStr for Sweep {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected KEY=a,b,..., such as control.chunk=4KiB,16KiB";
        let Override { key, value } = text.parse().map_err(|_| EXPECTED)?;
        let (mut depth, mut quoted) = (0, false);
        let separates = |c: char| {
            match c {
                '"' => quoted = !quoted,
                '[' | '{' if !quoted => depth += 1,
                ']' | '}' if !quoted => depth -= 1,
                _ => {}
            }
            c == ',' && depth == 0 && !quoted
        };
        let settings = value.split(separates).map(|value| format!("{key}={value}").parse());
        Ok(Self(settings.collect::<Result<_, _>>().map_err(|_| EXPECTED)?))
    }
}

fn combinations(sweeps: &[Sweep]) -> Result<Vec<Vec<Override>>, Error> {
    let mut points = vec![Vec::new()];
    for Sweep(values) in sweeps {
        if points.len() * values.len() > MAX_VARIANTS {
            return Err(Error::new(
                "--sweep",
                format!("at most {MAX_VARIANTS} combinations are allowed"),
            ));
        }
        points = points
            .iter()
            .flat_map(|point| {
                values
                    .iter()
                    .map(move |value| [point.as_slice(), std::slice::from_ref(value)].concat())
            })
            .collect();
    }
    Ok(points)
}

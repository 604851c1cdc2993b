//! The release's files, opened by today's code. `make compat` runs this, and names the folders.

use rocecc_model::report::Report;
use rocecc_model::scenario::Scenario;
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;

fn folder(variable: &str) -> PathBuf {
    std::env::var_os(variable).expect("this test needs the release: run make compat").into()
}

/// The scenarios in one of the release's folders.
fn scenarios(folder_name: &str) -> Vec<PathBuf> {
    let entries = folder("RELEASE").join("source").join(folder_name).read_dir().unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let found: Vec<_> = paths.filter(|path| path.extension() == Some("toml".as_ref())).collect();
    assert!(!found.is_empty(), "no scenario in {folder_name}");
    found
}

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn simulate(programs: &Path, scenario: &Path) -> String {
    let json = tempfile::NamedTempFile::new().unwrap();
    let mut simulator = Command::new(programs.join("rocecc-sim"));
    succeed(simulator.arg("run").arg(scenario).arg("--json").arg(json.path()));
    std::fs::read_to_string(json.path()).unwrap()
}

/// Where `new` lacks something of `old`, or has a leaf that is not `alike`.
fn losses(at: &str, old: &Value, new: &Value, alike: fn(&Value, &Value) -> bool) -> Vec<String> {
    let within = |key: &str, old, new| losses(&format!("{at}/{key}"), old, new, alike);
    match (old, new) {
        (Value::Object(old), _) => {
            old.iter().flat_map(|(key, old)| within(key, old, &new[key])).collect()
        }
        (Value::Array(old), Value::Array(new)) => {
            old.iter().zip(new).flat_map(|(old, new)| within("N", old, new)).collect()
        }
        _ if alike(old, new) => Vec::new(),
        _ => vec![format!("{at}: {old} became {new}")],
    }
}

fn is_same_type(old: &Value, new: &Value) -> bool {
    old.is_null() || std::mem::discriminant(old) == std::mem::discriminant(new)
}

/// Reading a decimal may move its last bit.
fn is_same_value(old: &Value, new: &Value) -> bool {
    let numbers = old.as_f64().zip(new.as_f64());
    numbers.map_or(old == new, |(old, new)| (old - new).abs() <= old.abs() * 1e-12)
}

#[test]
fn every_scenario_loads() {
    for path in ["scenarios", "scenarios/study", "tools/sim/scenarios"].map(scenarios).concat() {
        Scenario::load(&path, &[]).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn old_results_open_whole_and_new_ones_keep_their_keys() {
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let mut lost = Vec::new();
    for path in scenarios("scenarios") {
        let name = path.file_name().unwrap().to_string_lossy();
        let old = simulate(&folder("RELEASE").join("bin"), &path);
        let reopened = Report::from_json(&old).unwrap().to_json();
        lost.extend(losses(&name, &parse(&old), &parse(&reopened), is_same_value));
        let new = simulate(&folder("TODAY"), &path);
        lost.extend(losses(&name, &parse(&old), &parse(&new), is_same_type));
    }
    assert!(lost.is_empty(), "{}", lost.join("\n"));
}

#[test]
fn the_packaged_config_is_valid() {
    let config = folder("RELEASE").join("source/daemon/roceccd.toml");
    succeed(Command::new(folder("TODAY").join("rocecc")).arg("check-config").arg(config));
}

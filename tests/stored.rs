//! Scenarios and results of earlier releases, opened by today's code.

use rocecc_core::cc::Name;
use rocecc_model::report::{Provenance, Report};
use rocecc_model::scenario::Scenario;
use serde_json::Value;
use std::path::{Path, PathBuf};

const RELEASES: [&str; 2] = ["1cb6b48", "af1150e"];

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)
}

fn results(release: &str) -> String {
    std::fs::read_to_string(stored(release).join("results.json")).unwrap()
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// Where `new` lacks something of `old`, or has a leaf that is not `alike`.
fn losses(at: &str, old: &Value, new: &Value, alike: fn(&Value, &Value) -> bool) -> Vec<String> {
    let within = |key: &str, old, new| losses(&format!("{at}/{key}"), old, new, alike);
    match old {
        Value::Object(old) => {
            old.iter().flat_map(|(key, old)| within(key, old, &new[key])).collect()
        }
        Value::Array(old) if new.is_array() => {
            let items = old.iter().enumerate();
            items.flat_map(|(index, old)| within(&index.to_string(), old, &new[index])).collect()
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
fn scenarios_load_and_the_simulator_accepts_them() {
    for release in RELEASES {
        let entries = Vec::from_iter(stored(release).join("scenarios").read_dir().unwrap());
        assert!(!entries.is_empty(), "{release} has no scenario");
        for entry in entries {
            let scenario = Scenario::load(&entry.unwrap().path(), &[]);
            let checked = scenario.and_then(|scenario| rocecc_sim::check(&scenario));
            checked.unwrap_or_else(|error| panic!("{error}"));
        }
    }
}

/// A `Report` does not hold the file's account of its command and inputs, which is only written.
#[test]
fn results_lose_only_their_provenance_on_reopening() {
    let provenance = serde_json::to_value(Provenance::default()).unwrap();
    for release in RELEASES {
        let text = results(release);
        let (mut old, reopened) = (parse(&text), Report::from_json(&text).unwrap().to_json());
        old.as_object_mut().unwrap().retain(|key, _| provenance.get(key).is_none());
        assert_eq!(losses(release, &old, &parse(&reopened), is_same_value), [""; 0]);
    }
}

#[test]
fn a_new_run_has_every_key_of_an_old_one() {
    let scenario = Scenario::load(&stored("results.toml"), &[]).unwrap();
    let run = rocecc_sim::simulate(&scenario, Name::Swift, 1, &mut ()).unwrap();
    let new = serde_json::to_value(run.with_ideal_times(&scenario)).unwrap();
    for release in RELEASES {
        let old = parse(&results(release));
        assert_eq!(losses(release, &old["runs"][0], &new, is_same_type), [""; 0]);
    }
}

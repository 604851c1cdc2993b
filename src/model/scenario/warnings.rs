//! What a scenario may say, but its author probably did not mean.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::{Invalid, Scenario, Topology, flows};
use rocecc_core::units::Bytes;

/// Where a bare TOML number is a size. Elsewhere only a quoted one can be.
const SIZE_KEYS: [&str; 5] = ["size", "buffer", "chunk", "kmin", "kmax"];

impl Scenario {
    /// Each names its file and line. The flow files are read again for this.
    pub fn warnings(&self) -> Vec<String> {
        let keys = self.keys();
        let mut doubts = self.unused_keys(&keys);
        doubts.extend(self.unmatched_rules());
        keys.iter().for_each(|(key, value)| fractions_of_bytes(key, value, &mut doubts));
        let surplus = self
            .files_under("file")
            .filter_map(|path| flows::read_with_warning(&path, self.fabric.hosts).ok()?.1);
        doubts.into_iter().map(|doubt| self.explain(doubt).to_string()).chain(surplus).collect()
    }

    /// The flow and distribution files that its jobs read.
    pub fn files(&self) -> Vec<PathBuf> {
        let named = self.files_under("file").chain(self.files_under("distribution"));
        named.filter(|path| path.is_file()).collect()
    }

    fn files_under(&self, key: &str) -> impl Iterator<Item = PathBuf> + use<> {
        let folder = Path::new(self.document.name()).parent().unwrap_or(Path::new(""));
        let keys = self.keys();
        let jobs = keys.get("job").and_then(Value::as_array).into_iter().flatten();
        let paths = jobs.filter_map(|job| Some(folder.join(job.get(key)?.as_str()?)));
        paths.collect::<Vec<_>>().into_iter()
    }

    /// As written, with the overrides applied.
    fn keys(&self) -> Table {
        self.document.parse().unwrap_or_default()
    }

    fn unused_keys(&self, keys: &Table) -> Vec<Invalid> {
        let (shape, unused): (_, &[&str]) = match self.fabric.topology {
            Topology::Star => ("star", &["tors", "spines", "trunk_rate", "trunk_delay"]),
            Topology::Dumbbell => ("dumbbell", &["tors", "spines"]),
            Topology::Clos { .. } => ("clos", &[]),
        };
        let is_given = |key: &&&str| keys.get("fabric").and_then(|it| it.get(**key)).is_some();
        let message = format!("has no effect, as fabric.topology is {shape}");
        let doubt = |key| Invalid::new(key, &message).under("fabric");
        unused.iter().filter(is_given).map(doubt).collect()
    }
}

/// Finds sizes such as `"1.5"`, whose unit was forgotten.
fn fractions_of_bytes(key: &str, value: &Value, found: &mut Vec<Invalid>) {
    let last = key.rsplit('.').next().unwrap_or(key);
    let number = match value {
        Value::Table(table) => {
            let inner = table.iter().map(|(name, value)| (format!("{key}.{name}"), value));
            return inner.for_each(|(key, value)| fractions_of_bytes(&key, value, found));
        }
        Value::Array(items) => {
            let inner = items.iter().enumerate().filter(|(_, item)| item.is_table());
            return inner.for_each(|(at, item)| {
                let name = item.get("name").and_then(Value::as_str);
                let name = name.map_or_else(|| at.to_string(), String::from);
                fractions_of_bytes(&format!("{key}.{name}"), item, found);
            });
        }
        Value::String(text)
            if !["name", "job", "after", "file", "distribution"].contains(&last) =>
        {
            text.trim().parse().ok()
        }
        Value::Float(number) if SIZE_KEYS.contains(&last) => Some(*number),
        _ => None,
    };
    if let Some(number) = number.filter(|number: &f64| number.fract() != 0.0) {
        let taken = Bytes::from_f64(number).get();
        let message = format!(
            "{number} has no unit, so it is taken as {taken} bytes; write \"{number}MiB\" or the like"
        );
        found.push(Invalid::new(key, message));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warnings(settings: &[&str]) -> Vec<String> {
        let text = "[fabric]\nhosts = 4\nlink_rate = '25G'\n\
                    [[job]]\nname = '1.5'\nkind = 'alltoall'\nsize = '1.5MiB'\n";
        let settings: Vec<_> = settings.iter().map(|text| text.parse().unwrap()).collect();
        Scenario::from_text("s.toml", text, &settings).unwrap().warnings()
    }

    #[test]
    fn a_forgotten_unit_and_a_key_of_another_topology_are_named() {
        assert_eq!(warnings(&["fabric.loss=0.01", "fabric.buffer='4e6'"]), [""; 0]);
        for (setting, hint) in [
            ("job.0.size='1.5'", "size: 1.5 has no unit, so it is taken as 2 bytes"),
            ("fabric.ecn.kmin=0.25", "fabric.ecn.kmin: 0.25 has no unit"),
            ("fabric.spines=2", "fabric.spines: has no effect, as fabric.topology is star"),
            ("policy=[{job='2.5', share=2}]", "policy.0.job: matches no paced job"),
        ] {
            let found = warnings(&[setting]);
            assert!(found.len() == 1 && found[0].contains(hint), "{found:?}");
        }
    }
}

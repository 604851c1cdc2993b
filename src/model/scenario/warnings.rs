//! What a scenario may say, but its author probably did not mean.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::{Endpoint, Firmware, Invalid, Job, Kind, Scenario, Topology, flows};
use crate::trace;
use rocecc_core::cc::{Name, dcqcn::Form};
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
        let mut warnings: Vec<_> =
            doubts.into_iter().map(|doubt| self.explain(doubt).to_string()).collect();
        for (job, path) in self.files_under("file") {
            match &job.graph {
                Some(graph) => warnings.extend(graph.warnings.iter().cloned()),
                None => warnings.extend(
                    flows::read_with_warning(&path, self.fabric.hosts).ok().and_then(|it| it.1),
                ),
            }
        }
        if let Topology::Listed(listed) = &self.fabric.topology {
            warnings.extend(listed.warning.clone());
        }
        warnings
    }

    /// The topology, trace, flow and distribution files that it reads.
    pub fn files(&self) -> Vec<PathBuf> {
        let of_fabric = self.keys().get("fabric").and_then(|keys| self.path_under(keys, "file"));
        let of_jobs = self.files_under("file").into_iter().chain(self.files_under("distribution"));
        let named = of_fabric.into_iter().chain(of_jobs.map(|(_, path)| path));
        named
            .flat_map(|path| trace::files(&path).unwrap_or_default())
            .filter(|it| it.is_file())
            .collect()
    }

    fn files_under(&self, key: &str) -> Vec<(&Job, PathBuf)> {
        let keys = self.keys();
        let tables = keys.get("job").and_then(Value::as_array).into_iter().flatten();
        let jobs = self.jobs.iter().zip(tables);
        jobs.filter_map(|(job, table)| Some((job, self.path_under(table, key)?))).collect()
    }

    fn path_under(&self, table: &Value, key: &str) -> Option<PathBuf> {
        let folder = Path::new(self.document.name()).parent().unwrap_or(Path::new(""));
        Some(folder.join(table.get(key)?.as_str()?))
    }

    /// As written, with the overrides applied.
    fn keys(&self) -> Table {
        self.document.parse().unwrap_or_default()
    }

    /// About the keys that have no effect when it runs under each of `algorithms` and no other.
    pub fn warnings_under(&self, algorithms: &[Name]) -> Vec<String> {
        let mut used = algorithms.to_vec();
        used.extend(self.jobs.iter().filter(|job| job.paced).filter_map(|job| job.cc));
        let is_bare = used.iter().all(|&name| name == Name::None);
        // An algorithm whose signal fails falls back on `swift`.
        let may_fall_back = !is_bare && self.control.endpoint == Endpoint::Userspace;
        used.extend(may_fall_back.then_some(Name::Swift));
        let has_firmware = self.host.firmware != Firmware::None;
        let (keys, mut doubts) = (self.keys(), Vec::new());
        for name in Name::ALL.iter().filter(|name| !used.contains(name)) {
            let reason = match name {
                Name::Dcqcn if has_firmware => {
                    "only the firmware runs DCQCN; tune it in [host.dcqcn]".into()
                }
                _ => format!("no run uses {name}; add it to --cc"),
            };
            doubts.extend(ineffective(&keys, &format!("control.{name}"), &reason));
        }
        if is_bare && !has_firmware {
            doubts.extend(ineffective(&keys, "fabric.ecn", "nothing reacts to marks"));
        }
        doubts.into_iter().map(|doubt| self.explain(doubt).to_string()).collect()
    }

    fn unused_keys(&self, keys: &Table) -> Vec<Invalid> {
        let Self { fabric, host, control, .. } = self;
        let mut doubts = Vec::new();
        let mut check = |applies: bool, table: &str, names: &str, reason: &str| {
            let names = names.split(' ').filter(|_| applies);
            doubts
                .extend(names.filter_map(|it| ineffective(keys, &format!("{table}{it}"), reason)));
        };
        let star = "tors spines pods cores trunk_rate trunk_delay routing";
        check(fabric.topology == Topology::Star, "fabric.", star, "fabric.topology is star");
        let is_dumbbell = fabric.topology == Topology::Dumbbell;
        check(
            is_dumbbell,
            "fabric.",
            "tors spines pods cores routing",
            "fabric.topology is dumbbell",
        );
        let is_listed = matches!(fabric.topology, Topology::Listed(_));
        let of_links = "tors spines pods cores link_delay trunk_rate trunk_delay";
        check(is_listed, "fabric.", of_links, "the topology file lists the links");
        let has_one_pod = matches!(fabric.topology, Topology::Clos(clos) if clos.pods == 1);
        check(has_one_pod, "fabric.", "cores", "fabric.pods is 1");
        check(fabric.gpus == 1, "fabric.", "nvlink_rate", "fabric.gpus is 1");
        check(!fabric.pfc, "fabric.", "pause", "fabric.pfc is false");
        check(host.stall.is_zero(), "host.", "stall_every", "host.stall is zero");
        check(host.firmware == Firmware::None, "host.", "dcqcn", "host.firmware is none");
        check(true, "host.dcqcn.", "window max_in_flight", "the firmware limits only the rate");
        check(host.dcqcn.form == Form::Paper, "host.dcqcn.", "decrease_timer", "the form is paper");
        let of_daemons =
            "control.chunk control.loop_delay control.signals control.interleave paths";
        check(control.endpoint == Endpoint::Nic, "", of_daemons, "control.endpoint is nic");
        for (index, job) in self.jobs.iter().enumerate() {
            let table = &format!("job.{index}.");
            let is_flows = matches!(job.kind, Kind::Flows(_));
            check(is_flows, table, "qps spread", "each flow has a QP of its own");
            check(!job.paced, table, "cc", "the job is not paced");
            let is_nccl = host.program.posts_as_nccl(job);
            check(is_nccl, table, "spread", "NCCL divides its traffic evenly");
        }
        doubts
    }
}

/// A warning about `key`, if the scenario gives it.
fn ineffective(keys: &Table, key: &str, reason: &str) -> Option<Invalid> {
    let mut parts = key.split('.');
    let table = keys.get(parts.next()?)?;
    parts.try_fold(table, |value, part| match value {
        Value::Array(items) => items.get(part.parse::<usize>().ok()?),
        _ => value.get(part),
    })?;
    Some(Invalid::new(key, format!("has no effect, as {reason}")))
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
    fn the_table_of_an_algorithm_that_does_not_run_is_named() {
        let text = "[fabric]\nhosts = 2\nlink_rate = '25G'\n[host]\nfirmware = 'connectx'\n\
                    [control.dcqcn]\ng = 0.5\n";
        let scenario = Scenario::from_text("s.toml", text, &[]).unwrap();
        let found = scenario.warnings_under(&[Name::None, Name::Swift]);
        assert!(found.len() == 1 && found[0].contains("tune it in [host.dcqcn]"), "{found:?}");
        assert_eq!(scenario.warnings_under(&[Name::Dcqcn]), [""; 0]);
    }

    #[test]
    fn a_forgotten_unit_and_a_key_of_another_topology_are_named() {
        assert_eq!(warnings(&["fabric.loss=0.01", "fabric.buffer='4e6'"]), [""; 0]);
        for (setting, hint) in [
            ("job.0.size='1.5'", "size: 1.5 has no unit, so it is taken as 2 bytes"),
            ("fabric.ecn.kmin=0.25", "fabric.ecn.kmin: 0.25 has no unit"),
            ("fabric.spines=2", "fabric.spines: has no effect, as fabric.topology is star"),
            ("host.dcqcn.g=0.5", "host.dcqcn: has no effect, as host.firmware is none"),
            ("host.stall_every=1ms", "host.stall_every: has no effect"),
            ("policy=[{job='2.5', share=2}]", "policy.0.job: matches no paced job"),
        ] {
            let found = warnings(&[setting]);
            assert!(found.len() == 1 && found[0].contains(hint), "{found:?}");
        }
    }
}

//! What `rocecc set` has laid over the config, and the file that keeps it across restarts.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use rocecc::client::config::FullConfig;
use rocecc::client::job_rule::JobRule;
use rocecc::client::settings::{Adjustment, Change, DefaultClass, MAX_RULES, Rule};
use rocecc::paths;
use serde::{Deserialize, Serialize};
use tracing::warn;

const MAX_TEMPORARY: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub change: Change,
    pub default_traffic_class: Option<DefaultClass>,
    pub paths: Option<paths::Mode>,
    #[serde(default)]
    pub job_rules: Vec<JobRule>,
    /// By the calendar, so that it outlives a reboot.
    until: Option<SystemTime>,
}

impl Layer {
    fn followed_by(&self, later: &Self) -> Self {
        let kept = if later.change.reset { &Self::default() } else { self };
        Self {
            change: self.change.followed_by(&later.change),
            default_traffic_class: later.default_traffic_class.or(kept.default_traffic_class),
            paths: later.paths.or(kept.paths),
            job_rules: JobRule::merge(&kept.job_rules, &later.job_rules),
            until: None,
        }
    }
}

/// Changes in the order in which they were made. A temporary one keeps a layer to itself, so that
/// its end uncovers what was set before it and leaves what was set after.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overrides {
    layers: Vec<Layer>,
}

impl Overrides {
    pub fn after(&self, request: &Adjustment, now: SystemTime) -> Result<Self, String> {
        if request.lasts.is_some_and(|lasts| !Adjustment::DURATIONS.contains(&lasts)) {
            return Err("a temporary change lasts from 1 second to 30 days".into());
        }
        let mut next = self.clone();
        if let Some(selector) = &request.remove {
            if request.lasts.is_some() {
                return Err("a rule cannot be removed for a time".into());
            }
            next.remove_rule(selector)?;
        }
        if request.change.reset && request.lasts.is_none() {
            next.layers.clear();
        }
        next.layers.push(Layer {
            change: request.change.clone(),
            default_traffic_class: request.default_traffic_class,
            paths: request.paths,
            job_rules: request.job_rules.clone(),
            until: request.lasts.map(|lasts| now + lasts),
        });
        next.expire(now);
        if next.layers.iter().filter(|layer| layer.until.is_some()).count() > MAX_TEMPORARY {
            return Err(format!("a device may have {MAX_TEMPORARY} temporary changes at once"));
        }
        let rules = |layer: Layer| layer.change.policy.len().max(layer.job_rules.len());
        if rules(next.in_force()).max(rules(next.lasting())) > MAX_RULES {
            return Err(format!("a device may have {MAX_RULES} rules; --remove drops one"));
        }
        Ok(next)
    }

    fn remove_rule(&mut self, selector: &Rule) -> Result<(), String> {
        let before = self.clone();
        for layer in &mut self.layers {
            layer.change.policy.retain(|rule| !rule.selects_the_same_as(selector));
            layer.job_rules.retain(|rule| !rule.selector().selects_the_same_as(selector));
        }
        if *self == before {
            return Err("`rocecc set` has made no rule for exactly these flows; `rocecc status` \
                        lists the rules, and one in the config is removed there"
                .into());
        }
        Ok(())
    }

    /// Drops the layers whose time is up, and joins lasting neighbours.
    pub fn expire(&mut self, now: SystemTime) {
        self.layers.retain(|layer| layer.until.is_none_or(|until| until > now));
        self.layers.dedup_by(|later, earlier| {
            let both_last = earlier.until.or(later.until).is_none();
            if both_last {
                *earlier = earlier.followed_by(later);
            }
            both_last
        });
    }

    pub fn next_expiry(&self) -> Option<SystemTime> {
        self.layers.iter().filter_map(|layer| layer.until).min()
    }

    pub fn in_force(&self) -> Layer {
        self.layers.iter().fold(Layer::default(), |sum, layer| sum.followed_by(layer))
    }

    fn lasting(&self) -> Layer {
        let lasting = self.layers.iter().filter(|layer| layer.until.is_none());
        lasting.fold(Layer::default(), |sum, layer| sum.followed_by(layer))
    }

    /// Each lasting setting that keeps the config's from applying, in words.
    pub fn against(&self, config: &FullConfig) -> Vec<String> {
        fn differs<T: PartialEq + ToString>(key: &str, set: Option<T>, own: T) -> Option<String> {
            let (set, own) = (set.filter(|set| *set != own)?.to_string(), own.to_string());
            Some(format!("{key} is {set}, not {own}"))
        }
        let Layer { change, default_traffic_class, paths, job_rules, .. } = self.lasting();
        let values = [
            differs("cc", change.cc, config.cc),
            differs("observe_only", change.observe_only, config.observe_only),
            differs("max_rate", change.max_rate, config.max_rate),
            differs("default_traffic_class", default_traffic_class, config.default_traffic_class),
            differs("paths.mode", paths, config.paths.mode),
        ];
        let rules = change.policy.iter().filter(|rule| !config.policy.contains(rule));
        let job_rules = job_rules.iter().filter(|rule| !config.job_rules.contains(rule));
        let rules = rules.map(Rule::to_string).chain(job_rules.map(JobRule::to_string));
        values.into_iter().flatten().chain(rules.map(|rule| format!("a rule for {rule}"))).collect()
    }

    /// A damaged file must not keep the daemon down, so it counts as no change.
    pub fn load(file: &Path) -> Self {
        let read = fs::read(file).and_then(|text| {
            let plain = |change| Self { layers: vec![Layer { change, ..Layer::default() }] };
            Ok(serde_json::from_slice(&text)
                .or_else(|_| serde_json::from_slice(&text).map(plain))?)
        });
        let mut loaded = read.unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                warn!("ignoring the saved settings in {}: {error}", file.display());
            }
            Self::default()
        });
        loaded.expire(SystemTime::now());
        loaded
    }

    /// A crash leaves either the old file or the new one.
    pub fn store(&self, file: &Path) -> io::Result<()> {
        // Where a plain change says it all, that is saved, since an older daemon can read it.
        let text = match (self.in_force(), self.next_expiry()) {
            (Layer { change, default_traffic_class: None, paths: None, job_rules, .. }, None)
                if job_rules.is_empty() =>
            {
                serde_json::to_vec_pretty(&change)
            }
            _ => serde_json::to_vec_pretty(self),
        };
        let draft_name = file.with_extension("json.new");
        file.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut draft = fs::File::create(&draft_name)?;
        draft.write_all(&text?)?;
        draft.sync_all()?;
        fs::rename(draft_name, file)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    /// Each is a change as JSON, and the seconds that it lasts.
    fn set(requests: &[(&str, Option<u64>)]) -> Overrides {
        requests.iter().fold(Overrides::default(), |overrides, (change, lasts)| {
            let mut request = Adjustment::from(serde_json::from_str::<Change>(change).unwrap());
            request.lasts = lasts.map(Duration::from_secs);
            overrides.after(&request, at(0)).unwrap()
        })
    }

    fn settings_at(overrides: &mut Overrides, seconds: u64) -> String {
        overrides.expire(at(seconds));
        overrides.in_force().change.applied_to(&FullConfig::default().settings()).to_string()
    }

    #[test]
    fn the_end_of_a_temporary_change_uncovers_earlier_ones_and_leaves_later_ones() {
        let mut overrides = set(&[
            (r#"{"max_rate": "10G"}"#, None),
            (r#"{"max_rate": "1G", "cc": "none"}"#, Some(60)),
            (r#"{"cc": "timely"}"#, None),
            (r#"{"reset": true}"#, Some(5)),
        ]);
        let lasting = ["cc is timely, not swift", "max_rate is 10Gbps, not none"];
        assert_eq!(overrides.against(&FullConfig::default()), lasting);
        assert_eq!(settings_at(&mut overrides, 4), "swift, enforcing, max rate none");
        assert_eq!(settings_at(&mut overrides, 5), "timely, enforcing, max rate 1Gbps");
        assert_eq!(settings_at(&mut overrides, 60), "timely, enforcing, max rate 10Gbps");
        assert_eq!((overrides.layers.len(), overrides.next_expiry()), (1, None));
    }

    #[test]
    fn plain_changes_are_saved_in_the_released_form() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("nic0.json");
        let overrides = set(&[(r#"{"cc": "none"}"#, None), (r#"{"max_rate": "1G"}"#, None)]);
        overrides.store(&file).unwrap();
        let saved: Change = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        assert_eq!(saved, overrides.in_force().change);
        assert_eq!(Overrides::load(&file), overrides);
    }
}

//! What `rocecc set` has laid over the config.

use std::time::SystemTime;

use rocecc_client::config::Config;
use rocecc_client::settings::{Change, DefaultClass, MAX_RULES, Rule};
use rocecc_core::paths;
use serde::{Deserialize, Serialize};

const MAX_TEMPORARY: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredLayer")]
struct Layer {
    change: Change,
    /// By the calendar, so that it outlives a reboot.
    until: Option<SystemTime>,
}

/// The second release saved three parts of a change beside it.
#[derive(Deserialize)]
struct StoredLayer {
    change: Change,
    until: Option<SystemTime>,
    default_traffic_class: Option<DefaultClass>,
    paths: Option<paths::Mode>,
    #[serde(default)]
    job_rules: Vec<Rule>,
}

impl From<StoredLayer> for Layer {
    fn from(
        StoredLayer { mut change, until, default_traffic_class, paths, job_rules }: StoredLayer,
    ) -> Self {
        change.default_traffic_class = change.default_traffic_class.or(default_traffic_class);
        change.paths = change.paths.or(paths);
        change.policy = Rule::merge(&change.policy, &job_rules);
        Self { change, until }
    }
}

/// Changes in the order in which they were made. A temporary one keeps a layer to itself, so that
/// its end uncovers what was set before it and leaves what was set after.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overrides {
    layers: Vec<Layer>,
}

impl Overrides {
    pub fn after(&self, request: &Change, now: SystemTime) -> Result<Self, String> {
        if request.lasts.is_some_and(|lasts| !Change::DURATIONS.contains(&lasts)) {
            return Err("a temporary change lasts from 1 second to 30 days".into());
        }
        let mut next = self.clone();
        if let Some(selector) = &request.remove {
            if request.lasts.is_some() {
                return Err("a rule cannot be removed for a time".into());
            }
            next.remove_rule(selector)?;
        }
        if request.reset && request.lasts.is_none() {
            next.layers.clear();
        }
        let change = Change { remove: None, lasts: None, trial: None, ..request.clone() };
        next.layers.push(Layer { change, until: request.lasts.map(|lasts| now + lasts) });
        next.expire(now);
        if next.layers.iter().filter(|layer| layer.until.is_some()).count() > MAX_TEMPORARY {
            return Err(format!("a device may have {MAX_TEMPORARY} temporary changes at once"));
        }
        if next.in_force().policy.len().max(next.lasting().policy.len()) > MAX_RULES {
            return Err(format!("a device may have {MAX_RULES} rules; --remove drops one"));
        }
        Ok(next)
    }

    fn remove_rule(&mut self, selector: &Rule) -> Result<(), String> {
        let before = self.clone();
        for layer in &mut self.layers {
            layer.change.policy.retain(|rule| !rule.selects_the_same_as(selector));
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
                earlier.change = earlier.change.followed_by(&later.change);
            }
            both_last
        });
    }

    pub fn next_expiry(&self) -> Option<SystemTime> {
        self.layers.iter().filter_map(|layer| layer.until).min()
    }

    pub fn in_force(&self) -> Change {
        self.layers.iter().fold(Change::default(), |sum, layer| sum.followed_by(&layer.change))
    }

    fn lasting(&self) -> Change {
        let lasting = self.layers.iter().filter(|layer| layer.until.is_none());
        lasting.fold(Change::default(), |sum, layer| sum.followed_by(&layer.change))
    }

    /// Each lasting setting that keeps the config's from applying, in words.
    pub fn against(&self, config: &Config) -> Vec<String> {
        fn differs<T: PartialEq + ToString>(key: &str, set: Option<T>, own: T) -> Option<String> {
            let (set, own) = (set.filter(|set| *set != own)?.to_string(), own.to_string());
            Some(format!("{key} is {set}, not {own}"))
        }
        let change = self.lasting();
        let lifts_rules = change.observe_only == Some(true)
            && config.policy.iter().any(|rule| rule.observe_only == Some(false));
        let values = [
            lifts_rules.then(|| "the jobs that the config enforces are only observed".into()),
            differs("cc", change.cc, config.cc),
            differs("observe_only", change.observe_only, config.observe_only),
            differs("max_rate", change.max_rate, config.max_rate),
            differs(
                "default_traffic_class",
                change.default_traffic_class,
                config.default_traffic_class,
            ),
            differs("paths.mode", change.paths, config.paths.mode),
        ];
        let rules = change.policy.iter().filter(|rule| !config.policy.contains(rule));
        values.into_iter().flatten().chain(rules.map(|rule| format!("a rule for {rule}"))).collect()
    }
}

impl From<Change> for Overrides {
    fn from(change: Change) -> Self {
        Self { layers: vec![Layer { change, until: None }] }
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
            let mut request: Change = serde_json::from_str(change).unwrap();
            request.lasts = lasts.map(Duration::from_secs);
            overrides.after(&request, at(0)).unwrap()
        })
    }

    fn settings_at(overrides: &mut Overrides, seconds: u64) -> String {
        overrides.expire(at(seconds));
        overrides.in_force().applied_to(&Config::default().settings()).to_string()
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
        assert_eq!(overrides.against(&Config::default()), lasting);
        assert_eq!(settings_at(&mut overrides, 4), "swift, enforcing, max rate none");
        assert_eq!(settings_at(&mut overrides, 5), "timely, enforcing, max rate 1Gbps");
        assert_eq!(settings_at(&mut overrides, 60), "timely, enforcing, max rate 10Gbps");
        assert_eq!((overrides.layers.len(), overrides.next_expiry()), (1, None));
    }

    #[test]
    fn observing_ends_the_exceptions_made_before_it_for_as_long_as_it_lasts() {
        let enforced = |job: &str| -> Rule {
            serde_json::from_value(serde_json::json!({"job": job, "observe_only": false})).unwrap()
        };
        let enforce = |overrides: Overrides, job| {
            let mut request = Change::default();
            request.policy.push(enforced(job));
            overrides.after(&request, at(0)).unwrap()
        };
        let mut observe = Change::default();
        (observe.observe_only, observe.lasts) = (Some(true), Some(Duration::from_secs(9)));
        let mut overrides = enforce(Overrides::default(), "before").after(&observe, at(0)).unwrap();
        let rules = |overrides: &Overrides| {
            overrides
                .in_force()
                .applied_to(
                    &Config { policy: vec![enforced("config")], ..Config::default() }.settings(),
                )
                .policy
        };
        assert_eq!(rules(&overrides), []);
        overrides = enforce(overrides, "after");
        assert_eq!(rules(&overrides), [enforced("after")]);
        overrides.expire(at(9));
        assert_eq!(rules(&overrides), ["config", "before", "after"].map(enforced));
    }
}

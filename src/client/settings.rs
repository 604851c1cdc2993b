//! The settings that an operator can change while the daemon runs.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::clean_job_name;
use super::job_rule::JobRule;
pub use rocecc_core::control::rule::{Cap, Weight};
use rocecc_core::wire::TrafficClass;
use rocecc_core::{cc, paths};

/// The most rules of one device.
pub const MAX_RULES: usize = 1024;

/// The traffic class for QPs that chose none, and so would connect with 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub struct DefaultClass(u8);

impl DefaultClass {
    pub fn get(self) -> Option<u8> {
        (self.0 != 0).then_some(self.0)
    }
}

impl FromStr for DefaultClass {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_lowercase();
        let class = match text.strip_prefix("0x") {
            _ if ["none", "off"].contains(&text.as_str()) => Ok(0),
            Some(digits) => u8::from_str_radix(digits, 16),
            None => text.parse(),
        };
        match class.map(TrafficClass) {
            Ok(class) if class.is_marked() => Err(format!(
                "the low bits of {text} say \"congested\"; use {}",
                class.without_mark().0
            )),
            Ok(class) => Ok(Self(class.0)),
            Err(_) => {
                Err(format!("{text} is no TOS byte; allowed: 0 to 254, such as 106, or none"))
            }
        }
    }
}

impl TryFrom<serde_json::Value> for DefaultClass {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl fmt::Display for DefaultClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 { f.pad("none") } else { self.0.fmt(f) }
    }
}

/// A weight or a cap for the flows that match every one of `job`, `user` and `traffic_class`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// A job's name, in which `*` stands for any text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// A user's name or number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_class: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<Weight>,
    /// Caps the sum of the matching flows on a device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_rate: Option<Cap>,
}

impl Rule {
    pub fn selects_the_same_as(&self, other: &Self) -> bool {
        (&self.job, &self.user, self.traffic_class)
            == (&other.job, &other.user, other.traffic_class)
    }

    /// Refuses a rule that would match every flow, or do nothing.
    pub fn check(&self) -> Result<(), &'static str> {
        if self.selects_the_same_as(&Self::default()) {
            return Err("a rule needs at least one of job, user and traffic_class");
        }
        self.check_names()?;
        if !self.has_effect() {
            return Err(
                "a rule needs a weight, max_rate, share, priority, cc, class or observe_only",
            );
        }
        Ok(())
    }

    pub fn has_effect(&self) -> bool {
        self.weight.is_some() || self.max_rate.is_some()
    }

    pub(super) fn check_names(&self) -> Result<(), &'static str> {
        if self
            .job
            .iter()
            .chain(&self.user)
            .any(|name| name.is_empty() || *name != clean_job_name(name))
        {
            return Err(
                "a rule's job or user has 1 to 64 printable characters, with no space at either end",
            );
        }
        Ok(())
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let join = |parts: &[Option<String>]| {
            parts.iter().flatten().cloned().collect::<Vec<_>>().join(", ")
        };
        let selectors = join(&[
            self.job.as_ref().map(|job| format!("job {job}")),
            self.user.as_ref().map(|user| format!("user {user}")),
            self.traffic_class.map(|class| format!("traffic class {class}")),
        ]);
        let effects = join(&[
            self.weight.map(|weight| format!("weight {}", weight.get())),
            self.max_rate.map(|cap| format!("max rate {cap}")),
        ]);
        write!(f, "{selectors}: {effects}")
    }
}

/// What a device runs with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub cc: cc::Name,
    pub max_rate: Cap,
    pub observe_only: bool,
    /// Of the rules that match a flow, the last with a weight and the last with a cap apply.
    pub policy: Vec<Rule>,
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = if self.observe_only { "observing only" } else { "enforcing" };
        write!(f, "{}, {mode}, max rate {}", self.cc, self.max_rate)?;
        self.policy.iter().try_for_each(|rule| write!(f, "; {rule}"))
    }
}

/// What `rocecc set` asks for. Whatever it leaves out stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Change {
    /// First forget every earlier change, and so return to the config.
    pub reset: bool,
    pub cc: Option<cc::Name>,
    pub max_rate: Option<Cap>,
    pub observe_only: Option<bool>,
    pub policy: Vec<Rule>,
}

impl Change {
    /// The one change that does what this one and then `later` do.
    pub fn followed_by(&self, later: &Self) -> Self {
        let earlier = if later.reset { &Self::default() } else { self };
        Self {
            reset: false,
            cc: later.cc.or(earlier.cc),
            max_rate: later.max_rate.or(earlier.max_rate),
            observe_only: later.observe_only.or(earlier.observe_only),
            policy: merge(&earlier.policy, &later.policy),
        }
    }

    pub fn applied_to(&self, settings: &Settings) -> Settings {
        Settings {
            cc: self.cc.unwrap_or(settings.cc),
            max_rate: self.max_rate.unwrap_or(settings.max_rate),
            observe_only: self.observe_only.unwrap_or(settings.observe_only),
            policy: merge(&settings.policy, &self.policy),
        }
    }
}

/// A [`Change`], and all else that `rocecc set` can ask for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Adjustment {
    pub change: Change,
    pub default_traffic_class: Option<DefaultClass>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths: Option<paths::Mode>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub job_rules: Vec<JobRule>,
    /// Forget what was set for the flows that this selects.
    pub remove: Option<Rule>,
    /// The daemon takes it all back after this time.
    pub lasts: Option<Duration>,
}

impl Adjustment {
    pub const DURATIONS: RangeInclusive<Duration> =
        Duration::from_secs(1)..=Duration::from_hours(30 * 24);

    /// Whether an operator may be using it to get out of trouble.
    pub fn lifts_limits(&self) -> bool {
        let Change { reset, cc, max_rate, observe_only, policy } = &self.change;
        let lifts = |cc, observe_only| cc == Some(cc::Name::None) || observe_only == Some(true);
        *reset
            || self.remove.is_some()
            || lifts(*cc, *observe_only)
            || self.job_rules.iter().any(|rule| lifts(rule.cc, rule.observe_only))
            || policy
                .iter()
                .map(|rule| rule.max_rate)
                .chain([*max_rate])
                .any(|it| it == Some(Cap::NONE))
    }
}

impl From<Change> for Adjustment {
    fn from(change: Change) -> Self {
        Self { change, ..Self::default() }
    }
}

/// A later rule for the same flows moves to the end, and keeps the values that it leaves out.
fn merge(earlier: &[Rule], later: &[Rule]) -> Vec<Rule> {
    let mut rules = earlier.to_vec();
    for mut rule in later.iter().cloned() {
        if let Some(index) = rules.iter().rposition(|old| old.selects_the_same_as(&rule)) {
            let old = rules.remove(index);
            rule.weight = rule.weight.or(old.weight);
            rule.max_rate = rule.max_rate.or(old.max_rate);
        }
        rules.push(rule);
    }
    rules
}

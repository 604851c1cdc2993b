//! The settings that an operator can change while the daemon runs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{RATE_FLOOR, clean_job_name};
use crate::cc;
use crate::units::Rate;

/// The most rules of one device.
pub const MAX_RULES: usize = 1024;

/// A limit on payload, or `none`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Cap(pub Rate);

impl Cap {
    pub const NONE: Self = Self(Rate::UNLIMITED);
}

impl Default for Cap {
    fn default() -> Self {
        Self::NONE
    }
}

impl FromStr for Cap {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if ["none", "off", "unlimited"].contains(&text.trim().to_lowercase().as_str()) {
            return Ok(Self::NONE);
        }
        let rate: Rate = text.parse().map_err(|error| format!("{error}, or none"))?;
        if rate < RATE_FLOOR {
            return Err(format!("{rate} is too low; allowed: {RATE_FLOOR} or more, or none"));
        }
        Ok(Self(rate))
    }
}

impl fmt::Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NONE { f.pad("none") } else { self.0.fmt(f) }
    }
}

impl TryFrom<String> for Cap {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Cap> for String {
    fn from(cap: Cap) -> Self {
        cap.to_string()
    }
}

/// A flow's share of a bottleneck, against flows of weight 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Weight(f64);

impl Weight {
    const ALLOWED: &str = "allowed: 0.01 to 100";

    pub fn get(self) -> f64 {
        self.0
    }
}

impl TryFrom<f64> for Weight {
    type Error = String;

    fn try_from(weight: f64) -> Result<Self, String> {
        if (0.01..=100.0).contains(&weight) {
            return Ok(Self(weight));
        }
        Err(format!("{weight} is out of range; {}", Self::ALLOWED))
    }
}

impl FromStr for Weight {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().parse::<f64>();
        number.map_err(|_| format!("not a number; {}", Self::ALLOWED))?.try_into()
    }
}

/// A weight or a cap for the flows that match every one of `job`, `user` and `traffic_class`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// A job's name, or the start of one followed by `*`.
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
        if self.weight.is_none() && self.max_rate.is_none() {
            return Err("a rule needs a weight or a max_rate");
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
            self.weight.map(|weight| format!("weight {}", weight.0)),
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

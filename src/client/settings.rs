//! The settings that an operator can change while the daemon runs.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

pub use rocecc_core::control::rule::{Cap, DefaultClass, MAX_RULES, Priority, Rule, Weight};
use rocecc_core::{cc, paths, trial};
use serde::{Deserialize, Serialize};

/// What a device runs with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub cc: cc::Name,
    pub max_rate: Cap,
    pub observe_only: bool,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_traffic_class: Option<DefaultClass>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths: Option<paths::Mode>,
    /// Forget what was set for the flows that this selects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remove: Option<Rule>,
    /// The daemon takes it all back after this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lasts: Option<Duration>,
    /// Begin a trial of this job, for this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trial: Option<(String, Duration)>,
}

impl Change {
    pub const DURATIONS: RangeInclusive<Duration> =
        Duration::from_secs(1)..=Duration::from_hours(30 * 24);

    /// The values that this change and then `later` leave.
    pub fn followed_by(&self, later: &Self) -> Self {
        let earlier = if later.reset { &Self::default() } else { self };
        Self {
            cc: later.cc.or(earlier.cc),
            max_rate: later.max_rate.or(earlier.max_rate),
            observe_only: later.observe_only.or(earlier.observe_only),
            policy: later.rules_after(&earlier.policy),
            default_traffic_class: later.default_traffic_class.or(earlier.default_traffic_class),
            paths: later.paths.or(earlier.paths),
            ..Self::default()
        }
    }

    pub fn applied_to(&self, settings: &Settings) -> Settings {
        Settings {
            cc: self.cc.unwrap_or(settings.cc),
            max_rate: self.max_rate.unwrap_or(settings.max_rate),
            observe_only: self.observe_only.unwrap_or(settings.observe_only),
            policy: self.rules_after(&settings.policy),
        }
    }

    /// Telling a device to observe lifts every limit, so it ends the `earlier` rules that enforce.
    fn rules_after(&self, earlier: &[Rule]) -> Vec<Rule> {
        let mut kept = earlier.to_vec();
        if self.observe_only == Some(true) {
            kept.iter_mut().for_each(|rule| _ = rule.observe_only.take_if(|it| !*it));
            kept.retain(Rule::has_effect);
        }
        Rule::merge(&kept, &self.policy)
    }

    pub fn check_trial(&self) -> Result<(), &'static str> {
        let Some((job, lasts)) = &self.trial else { return Ok(()) };
        Rule { job: Some(job.clone()), observe_only: Some(true), ..Rule::default() }.check()?;
        if job.contains('*') {
            Err("a trial is of one job, so its name may have no `*`")
        } else if !trial::DURATIONS.contains(lasts) {
            Err("a trial lasts from 10s to 6h")
        } else {
            Ok(())
        }
    }

    /// The patterns of the jobs whose mode it chooses, which ends their trials.
    pub fn overruled_trials(&self) -> Vec<&str> {
        let choices = self.policy.iter().filter(|rule| rule.observe_only.is_some());
        let named = choices.chain(&self.remove).filter_map(|rule| rule.job.as_deref());
        named.chain((self.reset || self.observe_only == Some(true)).then_some("*")).collect()
    }

    /// Whether an operator may be using it to get out of trouble.
    pub fn lifts_limits(&self) -> bool {
        let lifts = |cc, max_rate, observe_only| {
            cc == Some(cc::Name::None) || max_rate == Some(Cap::NONE) || observe_only == Some(true)
        };
        self.reset
            || self.remove.is_some()
            || lifts(self.cc, self.max_rate, self.observe_only)
            || self.policy.iter().any(|rule| lifts(rule.cc, rule.max_rate, rule.observe_only))
    }
}

//! Rules for whole jobs: an algorithm, a class, observe-only, a share or a priority.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::settings::{DefaultClass, Rule, Weight};
use rocecc_core::cc;
pub use rocecc_core::wire::shares::Priority;

/// It applies to the processes that match both `job` and `user`. For each of the other fields, the
/// last matching rule that has it counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct JobRule {
    pub job: Option<String>,
    pub user: Option<String>,
    pub cc: Option<cc::Name>,
    pub observe_only: Option<bool>,
    /// For all QPs that it connects from now on, even those that chose their own.
    pub class: Option<DefaultClass>,
    /// The job's claim at a receiver's port, however many flows and hosts it has.
    pub share: Option<Weight>,
    pub priority: Option<Priority>,
}

impl JobRule {
    /// A [`Rule`] for the same flows, with no effect.
    pub fn selector(&self) -> Rule {
        Rule { job: self.job.clone(), user: self.user.clone(), ..Rule::default() }
    }

    pub fn has_effect(&self) -> bool {
        *self != Self { job: self.job.clone(), user: self.user.clone(), ..Self::default() }
    }

    /// Refuses a rule that would match every job, or do nothing.
    pub fn check(&self) -> Result<(), &'static str> {
        if self.job.is_none() && self.user.is_none() {
            return Err(
                "a rule with cc, observe_only, class, share or priority needs a job or a user",
            );
        }
        self.selector().check_names()?;
        self.has_effect().then_some(()).ok_or("a rule for a job must set something")
    }

    /// Checks a rule as users write it: the same selectors, with effects of either kind or both.
    pub fn check_beside(&self, for_flows: &Rule) -> Result<(), &'static str> {
        match (self.has_effect(), for_flows.traffic_class) {
            (false, _) => for_flows.check(),
            (true, None) => self.check(),
            (true, Some(_)) => {
                Err("cc, observe_only, class, share and priority are for whole jobs, \
                                    so traffic_class cannot select for them")
            }
        }
    }

    /// `later`, with this one's values for those that it leaves out.
    pub fn followed_by(&self, later: &Self) -> Self {
        Self {
            cc: later.cc.or(self.cc),
            observe_only: later.observe_only.or(self.observe_only),
            class: later.class.or(self.class),
            share: later.share.or(self.share),
            priority: later.priority.or(self.priority),
            ..later.clone()
        }
    }

    /// What is left of `rules` once their whole device has been told to only observe.
    pub fn without_enforcing(rules: &[Self]) -> Vec<Self> {
        let lift =
            |rule: &Self| Self { observe_only: rule.observe_only.filter(|&it| it), ..rule.clone() };
        rules.iter().map(lift).filter(Self::has_effect).collect()
    }

    /// A later rule for the same jobs moves to the end, and keeps the values that it leaves out.
    pub fn merge(earlier: &[Self], later: &[Self]) -> Vec<Self> {
        let mut rules = earlier.to_vec();
        for rule in later {
            let same =
                rules.iter().rposition(|old| (&old.job, &old.user) == (&rule.job, &rule.user));
            let old = same.map(|index| rules.remove(index)).unwrap_or_default();
            rules.push(old.followed_by(rule));
        }
        rules
    }
}

impl fmt::Display for JobRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let effects = [
            self.cc.map(|cc| cc.to_string()),
            self.observe_only.map(|it| if it { "observing only" } else { "enforcing" }.to_owned()),
            self.class.map(|class| format!("class {class}")),
            self.share.map(|share| format!("share {}", share.get())),
            self.priority.map(|priority| format!("{priority} priority")),
        ];
        write!(f, "{}{}", self.selector(), Vec::from_iter(effects.into_iter().flatten()).join(", "))
    }
}

//! The `[[policy]]` tables: the rules that every host's daemon has.

use serde::{Deserialize, Serialize};

use super::{Invalid, Scenario};
use rocecc_core::control::rule::{Cap, Weight, matches};
use rocecc_core::wire::shares::Priority;

/// As many as a daemon takes.
const MAX_RULES: usize = 1024;

/// A rule for the jobs that match `job`. For each other key, the last matching rule that has it counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// A job's name, in which `*` stands for any text.
    pub job: String,
    pub weight: Option<Weight>,
    /// Caps the sum of the matching flows on each host.
    pub max_rate: Option<Cap>,
    pub share: Option<Weight>,
    pub priority: Option<Priority>,
}

pub(super) fn check_all(rules: &[Rule]) -> Result<(), Invalid> {
    if rules.len() > MAX_RULES {
        return Err(Invalid::new("policy", format!("allowed: up to {MAX_RULES} tables")));
    }
    let is_idle = |rule: &Rule| *rule == Rule { job: rule.job.clone(), ..Rule::default() };
    rules.iter().position(is_idle).map_or(Ok(()), |index| {
        let message = "a rule needs a weight, max_rate, share or priority";
        Err(Invalid::new(format_args!("policy.{index}"), message))
    })
}

impl Scenario {
    /// The rules that match a job, each with its position.
    pub fn rules_for(&self, job: &str) -> impl Iterator<Item = (usize, &Rule)> {
        self.policy.iter().enumerate().filter(move |(_, rule)| matches(&rule.job, job))
    }

    /// With no jobs, the rules are for programs that `rocecc-lab exec` runs.
    pub(super) fn unmatched_rules(&self) -> impl Iterator<Item = Invalid> {
        let is_unmatched = |(_, rule): &(usize, &Rule)| {
            !self.jobs.is_empty()
                && !self.jobs.iter().any(|job| job.paced && matches(&rule.job, &job.name))
        };
        let doubt =
            |(index, _)| Invalid::new(format!("policy.{index}.job"), "matches no paced job");
        self.policy.iter().enumerate().filter(is_unmatched).map(doubt)
    }
}

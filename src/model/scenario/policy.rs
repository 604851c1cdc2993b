//! The `[[policy]]` tables: the rules that every host's daemon has.

use rocecc_core::control::rule::{MAX_RULES, Rule, matches};

use super::{Invalid, Scenario};

pub(super) fn check_all(rules: &[Rule]) -> Result<(), Invalid> {
    if rules.len() > MAX_RULES {
        return Err(Invalid::new("policy", format!("allowed: up to {MAX_RULES} tables")));
    }
    rules.iter().enumerate().try_for_each(|(index, rule)| {
        let problem = match rule.user {
            Some(_) => Err("a scenario has no users; select by job"),
            None => rule.check(),
        };
        problem.map_err(|problem| Invalid::new(format_args!("policy.{index}"), problem))
    })
}

impl Scenario {
    /// With no jobs, the rules are for programs that `rocecc-lab exec` runs.
    pub(super) fn unmatched_rules(&self) -> impl Iterator<Item = Invalid> {
        let is_unmatched = |(_, rule): &(usize, &Rule)| {
            !self.jobs.is_empty()
                && !self
                    .jobs
                    .iter()
                    .any(|job| job.paced && matches(rule.job.as_deref().unwrap_or("*"), &job.name))
        };
        let doubt =
            |(index, _)| Invalid::new(format!("policy.{index}.job"), "matches no paced job");
        self.policy.iter().enumerate().filter(is_unmatched).map(doubt)
    }
}

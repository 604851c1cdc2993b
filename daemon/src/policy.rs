//! Which rules apply to a job, and to a flow.

use nix::unistd::User;
use rocecc_client::config::FullConfig;
use rocecc_client::job_rule::{JobRule, Priority};
use rocecc_client::settings::{Cap, Rule, Settings, Weight};
use rocecc_core::control;
use rocecc_core::control::rule::matches;
use rocecc_core::control::shares::BACKGROUND_WEIGHT;
use rocecc_core::wire::TrafficClass;

/// The rules, with their users' numbers.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    for_flows: Vec<(Rule, Option<u32>)>,
    for_jobs: Vec<(JobRule, Option<u32>)>,
}

impl Policy {
    /// Leaves out each rule whose user does not exist, and says so.
    pub fn resolve(rules: &[Rule], job_rules: &[JobRule]) -> (Self, Vec<String>) {
        let mut problems = Vec::new();
        let mut uid = |user: &Option<String>| {
            user.as_deref().map(uid_of).transpose().map_err(|problem| problems.push(problem)).ok()
        };
        let for_flows =
            rules.iter().filter_map(|rule| Some((rule.clone(), uid(&rule.user)?))).collect();
        let for_jobs =
            job_rules.iter().filter_map(|rule| Some((rule.clone(), uid(&rule.user)?))).collect();
        problems.dedup();
        (Self { for_flows, for_jobs }, problems)
    }

    /// All the matching rules for whole jobs, as one.
    pub fn for_job(&self, job: &str, uid: u32) -> JobRule {
        let matching =
            self.for_jobs.iter().filter(|(rule, user)| selects((&rule.job, *user), job, uid));
        matching.fold(JobRule::default(), |sum, (rule, _)| sum.followed_by(rule))
    }

    pub fn has_weights(&self) -> bool {
        self.for_flows.iter().any(|(rule, _)| rule.weight.is_some())
    }

    /// The rule of a cap's group.
    pub fn rule(&self, group: usize) -> Option<&Rule> {
        self.for_flows.get(group).map(|(rule, _)| rule)
    }

    /// The flows that one rule caps share its cap.
    pub fn judge(&self, job: &str, uid: u32, class: TrafficClass) -> control::Policy {
        let mut verdict = control::Policy::default();
        for (index, (rule, user)) in self.for_flows.iter().enumerate() {
            // Some drivers set the ECN bits themselves.
            let same_dscp = |wanted| TrafficClass(wanted).dscp() == class.dscp();
            if selects((&rule.job, *user), job, uid) && rule.traffic_class.is_none_or(same_dscp) {
                verdict.weight = rule.weight.map_or(verdict.weight, Weight::get);
                verdict.cap = rule.max_rate.map(|cap| (index, cap.0)).or(verdict.cap);
            }
        }
        verdict
    }
}

fn selects((pattern, user): (&Option<String>, Option<u32>), job: &str, uid: u32) -> bool {
    pattern.as_deref().is_none_or(|pattern| matches(pattern, job))
        && user.is_none_or(|user| user == uid)
}

fn uid_of(user: &str) -> Result<u32, String> {
    let by_name = || Some(User::from_name(user).ok()??.uid.as_raw());
    user.parse().ok().or_else(by_name).ok_or_else(|| format!("there is no user {user:?}"))
}

/// What a valid config asks for in vain, or to its own harm. It may look users up over the network.
pub fn warnings(config: &FullConfig) -> Vec<String> {
    let problems = Policy::resolve(&config.policy, &config.job_rules).1;
    describe(config, (&config.settings(), &config.job_rules), problems)
}

/// [`warnings`], given the settings in force and the problems that [`Policy::resolve`] found.
pub fn describe(
    config: &FullConfig,
    in_force: (&Settings, &[JobRule]),
    problems: Vec<String>,
) -> Vec<String> {
    let rules = problems.into_iter().map(|problem| format!("a rule is ignored: {problem}"));
    let classes = config.traffic_class.iter().chain(config.classes.iter().flatten());
    let marked = classes.map(|&class| TrafficClass(class)).filter(|class| class.is_marked());
    let marked = marked.map(|class| {
        format!("the low bits of class {} say \"congested\"; use {}", class.0, class.with_ect().0)
    });
    rules.chain(marked).chain(unhonoured_weights(in_force)).collect()
}

/// Shares and the priority `background` work through weights too, which may be small.
fn unhonoured_weights((settings, job_rules): (&Settings, &[JobRule])) -> Option<String> {
    let is_weighted =
        |rule: &&JobRule| rule.share.is_some() || rule.priority == Some(Priority::Background);
    let for_jobs = job_rules.iter().filter(is_weighted);
    let for_jobs = for_jobs.map(|rule| (rule.cc.unwrap_or(settings.cc), BACKGROUND_WEIGHT));
    // Under a cap, weights hold whatever the algorithm.
    let is_capped = |rule: &Rule| rule.max_rate.unwrap_or(settings.max_rate) != Cap::NONE;
    let for_flows = settings.policy.iter().filter(|rule| !is_capped(rule));
    let for_flows = for_flows.filter_map(|rule| Some((settings.cc, rule.weight?.get())));
    for_jobs.chain(for_flows).find_map(|(cc, weight)| cc.warning_for_weight(weight))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_matching_weight_and_the_last_matching_cap_apply() {
        let rules: Vec<Rule> = serde_json::from_str(
            r#"[{"user": "root", "max_rate": "10G", "weight": 3},
                {"job": "train*", "weight": 2},
                {"job": "train-b", "traffic_class": 104, "max_rate": "1G"},
                {"user": "nobody has this name", "weight": 9}]"#,
        )
        .unwrap();
        let (policy, problems) = Policy::resolve(&rules, &[]);
        let judge = |job, uid, class| {
            let verdict = policy.judge(job, uid, TrafficClass(class));
            (verdict.weight, verdict.cap.map(|(rule, _)| rule))
        };
        assert_eq!(judge("backup", 1000, 106), (1.0, None));
        assert_eq!(judge("backup", 0, 106), (3.0, Some(0)));
        assert_eq!(judge("train-a", 0, 106), (2.0, Some(0)));
        assert_eq!(judge("train-b", 0, 106), (2.0, Some(2)));
        assert_eq!(judge("train-b", 1000, 0), (2.0, None));
        assert_eq!(problems.len(), 1);
    }
}

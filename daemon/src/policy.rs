//! Which weight and which cap apply to a flow.

use nix::unistd::User;
use rocecc::client::settings::{Rule, Weight};
use rocecc::control;
use rocecc::wire::TrafficClass;

/// The rules, with their users' numbers.
#[derive(Clone, Debug, Default)]
pub struct Policy(Vec<(Rule, Option<u32>)>);

impl Policy {
    /// Leaves out each rule whose user does not exist, and says so.
    pub fn resolve(rules: &[Rule]) -> (Self, Vec<String>) {
        let (mut policy, mut problems) = (Self::default(), Vec::new());
        for rule in rules {
            match rule.user.as_deref().map(uid_of).transpose() {
                Ok(uid) => policy.0.push((rule.clone(), uid)),
                Err(problem) => problems.push(problem),
            }
        }
        (policy, problems)
    }

    /// The flows that one rule caps share its cap.
    pub fn judge(&self, job: &str, uid: u32, class: TrafficClass) -> control::Policy {
        let mut verdict = control::Policy::default();
        for (index, (rule, user)) in self.0.iter().enumerate() {
            // Some drivers set the ECN bits themselves.
            let same_dscp = |wanted| TrafficClass(wanted).dscp() == class.dscp();
            if rule.job.as_deref().is_none_or(|pattern| matches(pattern, job))
                && user.is_none_or(|user| user == uid)
                && rule.traffic_class.is_none_or(same_dscp)
            {
                verdict.weight = rule.weight.map_or(verdict.weight, Weight::get);
                verdict.cap = rule.max_rate.map(|cap| (index, cap.0)).or(verdict.cap);
            }
        }
        verdict
    }
}

fn uid_of(user: &str) -> Result<u32, String> {
    let by_name = || Some(User::from_name(user).ok()??.uid.as_raw());
    user.parse().ok().or_else(by_name).ok_or_else(|| format!("there is no user {user:?}"))
}

fn matches(pattern: &str, job: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == job, |start| job.starts_with(start))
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
        let (policy, problems) = Policy::resolve(&rules);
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

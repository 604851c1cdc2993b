//! What a `[[policy]]` table means, in a daemon's config, in `rocecc set` and in a scenario alike.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Policy;
pub use super::rule_values::{Cap, DefaultClass, RATE_FLOOR, Weight};
use super::shares::BACKGROUND_WEIGHT;
use crate::wire::TrafficClass;
pub use crate::wire::shares::Priority;
use crate::{cc, paths};

/// The most rules of one device.
pub const MAX_RULES: usize = 1024;
/// The most characters of a job's name.
pub const MAX_JOB_NAME: usize = 64;

macro_rules! rule {
    ($($(#[$doc:meta])* $key:ident: $type:ty,)*) => {
        /// It applies to the flows that match every one of `job`, `user` and `traffic_class`. For
        /// each other key, the last matching rule that has it counts.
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
            $($(#[$doc])* #[serde(skip_serializing_if = "Option::is_none")] pub $key: Option<$type>,)*
        }

        impl Rule {
            /// `later`, with this one's values for the keys that it leaves out.
            fn followed_by(&self, later: &Self) -> Self {
                Self { $($key: later.$key.or(self.$key),)* ..later.clone() }
            }

            /// This one, less the keys that `other` has.
            fn without(&self, other: &Self) -> Self {
                Self { $($key: self.$key.filter(|_| other.$key.is_none()),)* ..self.clone() }
            }

            pub fn has_effect(&self) -> bool {
                $(self.$key.is_some())||*
            }
        }
    };
}

rule! {
    weight: Weight,
    /// Caps the sum of the matching flows on a device.
    max_rate: Cap,
    /// The job's claim at a receiver's port, however many flows and hosts it has.
    share: Weight,
    priority: Priority,
    cc: cc::Name,
    /// For all QPs that the job connects from now on, even those that chose their own.
    class: DefaultClass,
    observe_only: bool,
    paths: paths::Mode,
}

impl Rule {
    pub fn selects_the_same_as(&self, other: &Self) -> bool {
        (&self.job, &self.user, self.traffic_class)
            == (&other.job, &other.user, other.traffic_class)
    }

    /// Refuses a rule that would match every flow, or do nothing.
    pub fn check(&self) -> Result<(), &'static str> {
        let is_clean = |name: &String| {
            (1..=MAX_JOB_NAME).contains(&name.chars().count())
                && name.trim() == name
                && !name.contains(char::is_control)
        };
        let is_for_whole_jobs = Self { weight: None, max_rate: None, ..self.clone() }.has_effect();
        if self.selects_the_same_as(&Self::default()) {
            Err("a rule needs at least one of job, user and traffic_class")
        } else if !self.job.iter().chain(&self.user).all(is_clean) {
            Err(
                "a rule's job or user has 1 to 64 printable characters, with no space at either end",
            )
        } else if !self.has_effect() {
            Err(
                "a rule needs a weight, max_rate, share, priority, cc, class, paths or observe_only",
            )
        } else if is_for_whole_jobs && self.traffic_class.is_some() {
            Err("cc, observe_only, class, paths, share and priority are for whole jobs, so \
                 traffic_class cannot select for them")
        } else {
            Ok(())
        }
    }

    /// `earlier` and then `later`. Two rules for the same flows become one, unless that would move
    /// a key past another rule that has it too.
    pub fn merge(earlier: &[Self], later: &[Self]) -> Vec<Self> {
        let mut rules = earlier.to_vec();
        for mut rule in later.iter().cloned() {
            for index in (0..rules.len()).rev() {
                if rules[index].selects_the_same_as(&rule) {
                    let rest = rules.remove(index).without(&rule);
                    match rules[index..].iter().all(|other| rest.without(other) == rest) {
                        true => rule = rest.followed_by(&rule),
                        false => rules.insert(index, rest),
                    }
                }
            }
            rules.push(rule);
        }
        rules
    }

    /// What `cc` cannot do of this rule. Under a cap, weights hold whatever the algorithm.
    pub fn warning(&self, cc: cc::Name, device_cap: Cap) -> Option<String> {
        let is_divided = self.share.is_some() || self.priority == Some(Priority::Background);
        let uncapped = self.weight.filter(|_| self.max_rate.unwrap_or(device_cap) == Cap::NONE);
        let weight = if is_divided { BACKGROUND_WEIGHT } else { uncapped?.get() };
        self.cc.unwrap_or(cc).warning_for_weight(weight)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let join =
            |parts: &[Option<String>]| Vec::from_iter(parts.iter().flatten().cloned()).join(", ");
        let selectors = join(&[
            self.job.as_ref().map(|job| format!("job {job}")),
            self.user.as_ref().map(|user| format!("user {user}")),
            self.traffic_class.map(|class| format!("traffic class {class}")),
        ]);
        let effects = join(&[
            self.weight.map(|weight| format!("weight {}", weight.get())),
            self.max_rate.map(|cap| format!("max rate {cap}")),
            self.cc.map(|cc| cc.to_string()),
            self.observe_only.map(|it| if it { "observing only" } else { "enforcing" }.to_owned()),
            self.class.map(|class| format!("class {class}")),
            self.paths.map(|mode| format!("paths {mode}")),
            self.share.map(|share| format!("share {}", share.get())),
            self.priority.map(|priority| format!("{priority} priority")),
        ]);
        write!(f, "{selectors}: {effects}")
    }
}

/// A device's rules, each with the number of the user that it names.
#[derive(Clone, Debug, Default)]
pub struct Rules(pub Vec<(Rule, Option<u32>)>);

impl Rules {
    fn matching(&self, job: &str, uid: u32) -> impl Iterator<Item = (usize, &Rule)> {
        let selects = move |(index, (rule, user)): (usize, &'_ (Rule, Option<u32>))| {
            (rule.job.as_deref().is_none_or(|it| matches(it, job))
                && user.is_none_or(|it| it == uid))
            .then_some(index)
        };
        self.0.iter().enumerate().filter_map(selects).map(|index| (index, &self.0[index].0))
    }

    /// All the rules that match a job, as one. Its weight and cap are for [`Rules::for_flow`].
    pub fn for_job(&self, job: &str, uid: u32) -> Rule {
        self.matching(job, uid).fold(Rule::default(), |sum, (_, rule)| sum.followed_by(rule))
    }

    /// The flows that one rule caps share its cap, so a cap's group is the rule's index.
    pub fn for_flow(&self, job: &str, uid: u32, class: TrafficClass) -> Policy {
        let (mut policy, mut priority) = (Policy::default(), None);
        for (index, rule) in self.matching(job, uid) {
            // Some drivers set the ECN bits themselves.
            if rule.traffic_class.is_none_or(|wanted| TrafficClass(wanted).dscp() == class.dscp()) {
                policy.weight = rule.weight.map_or(policy.weight, Weight::get);
                policy.cap = rule.max_rate.map(|cap| (index, cap.0)).or(policy.cap);
                priority = rule.priority.or(priority);
            }
        }
        if priority == Some(Priority::Background) {
            policy.weight *= BACKGROUND_WEIGHT;
        }
        policy
    }

    pub fn has_weights(&self) -> bool {
        self.0.iter().any(|(rule, _)| rule.weight.is_some())
    }
}

/// Whether `job` is `pattern`, with some text or none in the place of each `*`.
pub fn matches(pattern: &str, job: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == job;
    };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = job.strip_prefix(start).and_then(|job| job.strip_suffix(end));
    let find_all =
        |text| middle.split('*').try_fold(text, |text: &str, part| Some(text.split_once(part)?.1));
    between.and_then(find_all).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(json: &str) -> Vec<Rule> {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn the_last_matching_weight_and_the_last_matching_cap_apply() {
        let all = rules(
            r#"[{"user": "root", "max_rate": "10G", "weight": 3},
                {"job": "train*", "weight": 2},
                {"job": "train-b", "traffic_class": 104, "max_rate": "1G"}]"#,
        );
        let rules = Rules(all.into_iter().zip([Some(0), None, None]).collect());
        let judge = |job, uid, class| {
            let policy = rules.for_flow(job, uid, TrafficClass(class));
            (policy.weight, policy.cap.map(|(rule, _)| rule))
        };
        assert_eq!(judge("backup", 1000, 106), (1.0, None));
        assert_eq!(judge("backup", 0, 106), (3.0, Some(0)));
        assert_eq!(judge("train-a", 0, 106), (2.0, Some(0)));
        assert_eq!(judge("train-b", 0, 106), (2.0, Some(2)));
        assert_eq!(judge("train-b", 1000, 0), (2.0, None));
    }

    #[test]
    fn merging_changes_no_precedence() {
        let earlier = rules(r#"[{"job": "a", "max_rate": "1G"}, {"job": "*", "max_rate": "2G"}]"#);
        let later = rules(r#"[{"job": "a", "share": 2}, {"job": "*", "weight": 3}]"#);
        let merged = Vec::from_iter(Rule::merge(&earlier, &later).iter().map(Rule::to_string));
        assert_eq!(
            merged,
            ["job a: max rate 1Gbps", "job a: share 2", "job *: weight 3, max rate 2Gbps"]
        );
    }

    #[test]
    fn a_star_stands_for_any_text_anywhere() {
        for pattern in ["*train", "pre*", "*-*", "p*e*n", "*", "pre-train*", "pre-train"] {
            assert!(matches(pattern, "pre-train"), "{pattern}");
        }
        for pattern in ["train*", "*pre", "pre-t*train", "p*x*n", "*n*p*", "pre"] {
            assert!(!matches(pattern, "pre-train"), "{pattern}");
        }
    }
}

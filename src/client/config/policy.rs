//! A `[[policy]]` table, which may hold a rule for flows, one for whole jobs, or both.

use serde::Deserialize;

use crate::job_rule::{JobRule, Priority};
use crate::settings::{Cap, DefaultClass, Rule, Weight};
use rocecc_core::cc;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PolicyTable {
    job: Option<String>,
    user: Option<String>,
    traffic_class: Option<u8>,
    weight: Option<Weight>,
    max_rate: Option<Cap>,
    share: Option<Weight>,
    priority: Option<Priority>,
    cc: Option<cc::Name>,
    class: Option<DefaultClass>,
    observe_only: Option<bool>,
}

impl PolicyTable {
    pub fn split(&self) -> (Rule, JobRule) {
        let Self {
            traffic_class, weight, max_rate, share, priority, cc, class, observe_only, ..
        } = *self;
        let (job, user) = (self.job.clone(), self.user.clone());
        let for_flows =
            Rule { job: job.clone(), user: user.clone(), traffic_class, weight, max_rate };
        (for_flows, JobRule { job, user, cc, observe_only, class, share, priority })
    }
}

//! What a status is asked to add about one job. The job is named by its hash, and the addition holds
//! no name, so it tells nothing to a caller who does not know the name already.

use std::time::Duration;

use rocecc_core::control::interleave::JobKey;
use serde::{Deserialize, Serialize};

/// The history has one status for each multiple of this since the Unix epoch.
pub const TICK: Duration = Duration::from_secs(5);
/// What a past status calls the job that was asked about.
pub const THIS_JOB: &str = "";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Trial {
        job: u64,
    },
    Timeline {
        job: u64,
        since_s: u64,
    },
    /// In place of the present status, that of the tick `to`, with that of `from` as its `earlier`.
    Moment {
        job: u64,
        from: u64,
        to: u64,
    },
}

impl Topic {
    pub fn key_of(job: &str) -> u64 {
        JobKey::of(job).get()
    }

    /// What follows the `?` in the address of the page `/status`.
    pub fn to_query(self) -> String {
        match self {
            Self::Trial { job } => format!("trial={job}"),
            Self::Timeline { job, since_s } => format!("timeline={job},{since_s}"),
            Self::Moment { job, from, to } => format!("moment={job},{from},{to}"),
        }
    }

    pub fn from_query(query: &str) -> Option<Self> {
        let (name, values) = query.split_once('=')?;
        let values: Vec<u64> =
            values.split(',').map(|it| it.parse().ok()).collect::<Option<_>>()?;
        match (name, &values[..]) {
            ("trial", &[job]) => Some(Self::Trial { job }),
            ("timeline", &[job, since_s]) => Some(Self::Timeline { job, since_s }),
            ("moment", &[job, from, to]) => Some(Self::Moment { job, from, to }),
            _ => None,
        }
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(rocecc_core::testing::seeded(256))]

    #[test]
    fn a_query_reads_back_and_no_other_text_does_harm(job: u64, from: u64, text in "(trial|moment|x)?=?[0-9,-]{0,30}") {
        for topic in [Topic::Trial { job }, Topic::Timeline { job, since_s: from }, Topic::Moment { job, from, to: 1 }] {
            assert_eq!(Topic::from_query(&topic.to_query()), Some(topic));
        }
        Topic::from_query(&text).inspect(|it| assert_eq!(Topic::from_query(&it.to_query()), Some(*it)));
    }
}

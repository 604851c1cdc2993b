//! What a status is asked to add about one job. The job is named by its hash, and the addition holds
//! no name, so it tells nothing to a caller who does not know the name already.

use rocecc_core::control::interleave::JobKey;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Trial { job: u64 },
}

impl Topic {
    pub fn key_of(job: &str) -> u64 {
        JobKey::of(job).get()
    }

    /// What follows the `?` in the address of the page `/status`.
    pub fn to_query(self) -> String {
        match self {
            Self::Trial { job } => format!("trial={job}"),
        }
    }

    pub fn from_query(query: &str) -> Option<Self> {
        let (name, values) = query.split_once('=')?;
        let values: Vec<u64> =
            values.split(',').map(|it| it.parse().ok()).collect::<Option<_>>()?;
        match (name, &values[..]) {
            ("trial", &[job]) => Some(Self::Trial { job }),
            _ => None,
        }
    }
}

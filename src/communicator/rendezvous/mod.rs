//! Ranks' side channel over TCP: for setting up, and for agreeing on why a job failed.
//!
//! Every rank, 0 included, has one connection to a hub in rank 0's process. A rank that dies closes
//! its connection, and the hub tells the rest. A rank that waits too long has the hub call the
//! roll, so that the blame falls on the rank that stalled rather than on its neighbour.

mod hub;
mod meeting;
mod protocol;
mod session;
#[cfg(test)]
mod tests;

pub use meeting::{MAX_RANKS, Meeting};

use super::Error;
use protocol::ToHub;
use serde::{Serialize, de::DeserializeOwned};
use session::Session;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::time::Duration;

/// Some or all of a job's ranks. Every member must make the same calls in the same order; calls on
/// different groups are independent, and may come from different threads.
pub struct Group {
    session: Arc<Session>,
    name: String,
    /// Each member's rank in the whole job.
    members: Vec<usize>,
    rank: usize,
    calls: u64,
    timeout: Duration,
}

impl Group {
    /// Waits for every rank of the job.
    pub fn meet(meeting: Meeting) -> Result<Self, Error> {
        let (rank, ranks, timeout) = (meeting.rank, meeting.ranks, meeting.timeout);
        let session = Arc::new(meeting.attend(None)?);
        Ok(Self {
            session,
            name: String::new(),
            members: (0..ranks).collect(),
            rank,
            calls: 0,
            timeout,
        })
    }

    /// The group of `members`, ranked in that order; `None` if this rank is not among them. It
    /// involves no other rank. No two subgroups of one group may have the same name.
    pub fn subgroup(&self, name: &str, members: &[usize]) -> Option<Self> {
        Some(Self {
            rank: members.iter().position(|&member| member == self.rank)?,
            members: members
                .iter()
                .map(|&it| self.members.get(it).copied())
                .collect::<Option<_>>()?,
            session: Arc::clone(&self.session),
            name: format!("{}/{name:?}", self.name),
            calls: 0,
            timeout: self.timeout,
        })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn ranks(&self) -> usize {
        self.members.len()
    }

    /// A member's rank in the whole job, by which messages name it.
    pub fn job_rank(&self, member: usize) -> usize {
        self.members.get(member).copied().unwrap_or(member)
    }

    /// How long a call waits for another rank.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Gives each peer its value, and returns what each gave this rank, in the same order. Each
    /// peer must name this rank in turn.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        values: &[(usize, T)],
    ) -> Result<Vec<T>, Error> {
        self.calls += 1;
        values.iter().try_for_each(|(peer, value)| self.post([*peer], value))?;
        values.iter().map(|(peer, _)| self.take(*peer)).collect()
    }

    /// Every member's value on rank 0, and nothing on the others, who do not wait.
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>, Error> {
        self.calls += 1;
        self.post([0], value)?;
        let from = if self.rank == 0 { 0..self.ranks() } else { 0..0 };
        from.map(|member| self.take(member)).collect()
    }

    /// Rank 0's value.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<T, Error> {
        self.calls += 1;
        if self.rank == 0 {
            self.post(0..self.ranks(), value)?;
        }
        self.take(0)
    }

    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &mut self,
        value: &T,
    ) -> Result<Vec<T>, Error> {
        let all = self.gather(value)?;
        self.broadcast(&all)
    }

    pub fn barrier(&mut self) -> Result<(), Error> {
        self.gather(&())?;
        self.broadcast(&())
    }

    /// Ends the job because of a fault at this rank. Every rank gets the error that this returns.
    pub fn abort(&self, error: &Error) -> Error {
        self.check().err().unwrap_or_else(|| self.session.state.appeal(&ToHub::Abort(error.into())))
    }

    /// Ends the job because of a symptom that another rank may have caused.
    pub fn suspect(&self, symptom: String) -> Error {
        self.session.state.appeal(&ToHub::Suspect(symptom))
    }

    /// Fails once the job has ended.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        self.session.state.check()
    }

    /// Readable once the job has ended.
    pub(super) fn ended(&self) -> BorrowedFd<'_> {
        self.session.state.ended.as_fd()
    }

    /// Says, should the roll be called, that this rank waits for others.
    pub(super) fn while_waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.session.state.waiting.fetch_add(1, Relaxed);
        let result = wait();
        self.session.state.waiting.fetch_sub(1, Relaxed);
        result
    }

    fn key(&self) -> String {
        format!("{}#{}", self.name, self.calls)
    }

    fn post(
        &self,
        to: impl IntoIterator<Item = usize>,
        value: &impl Serialize,
    ) -> Result<(), Error> {
        let value = serde_json::to_value(value).map_err(|error| Error::Usage(error.to_string()))?;
        let to = to.into_iter().map(|member| self.job_rank(member)).collect();
        self.session.state.send(&ToHub::Post { to, key: self.key(), value });
        Ok(())
    }

    fn take<T: DeserializeOwned>(&self, member: usize) -> Result<T, Error> {
        let key = (self.job_rank(member), self.key());
        let (from, timeout) = (key.0, self.timeout);
        let value = (self.session.state.wait(timeout, |inbox| inbox.posts.remove(&key))?)
            .ok_or_else(|| self.suspect(format!("no word from rank {from} for {timeout:?}")))?;
        serde_json::from_value(value).map_err(|error| {
            self.abort(&Error::Usage(format!(
                "rank {from} made another call than this rank: {error}"
            )))
        })
    }
}

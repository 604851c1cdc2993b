//! Conditional allreduce (after Bongo et al., ISPDC 2004; this protocol is our own).
//!
//! Each round answers one question, `operation(every rank's value) > threshold`, such as "not
//! converged yet?". A cluster reduces its values at its first rank, the leader. The leader folds
//! the clusters' partial results twice, with each missing one at its lowest and at its highest. If
//! both folds give the same answer, it needs nothing from far away. Rounding is monotone, so the
//! answer is always that of a full allreduce in the same order.
//!
//! A leader that cannot decide sends its own partial to the others and subscribes to theirs, those
//! of later rounds too: that is the prefetch. Notes may overtake each other.

mod note;
mod remote;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

pub use note::Note;
use remote::Remote;

/// How many rounds a leader may run ahead of the last that another has reported.
pub const MAX_LEAD: u64 = 4096;
/// After this many rounds decided alone, a leader stops its prefetch.
const PATIENCE: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fold {
    Sum,
    Min,
    Max,
}

impl Fold {
    pub fn over(self, values: impl IntoIterator<Item = f64>) -> f64 {
        let fold = match self {
            Self::Sum => std::ops::Add::add,
            Self::Min => f64::min,
            Self::Max => f64::max,
        };
        values.into_iter().reduce(fold).unwrap_or(0.0)
    }
}

/// The question of every round. All ranks must give the same.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub fold: Fold,
    pub threshold: f64,
    /// What any one rank's value is promised to lie in: `0.0..=f64::INFINITY` for a residual.
    /// `None` decides nothing early, which makes each round a plain hierarchical allreduce.
    pub bounds: Option<RangeInclusive<f64>>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ConditionError {
    #[error("the clusters must hold each rank exactly once")]
    Clusters,
    #[error("the threshold is not a number")]
    Threshold,
    #[error("the value {0} is not finite, or is outside the declared bounds")]
    Value(f64),
}

/// How a leader came by its decisions. Other ranks count nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Rounds that the cluster's own values decided.
    pub local: u64,
    /// Rounds that needed remote values, and found them already there.
    pub hidden: u64,
    /// Rounds that waited for remote values.
    pub waited: u64,
    /// Notes sent to other clusters.
    pub distant_notes: u64,
}

/// One rank's side of a series of rounds. After each call, send [`Self::take_notes`].
pub struct Conditional {
    condition: Condition,
    /// The leader and, on the leader, the rest of its cluster.
    members: Vec<usize>,
    place: usize,
    cluster: usize,
    cluster_sizes: Vec<usize>,
    /// The other clusters, in order. Empty unless this rank leads.
    remotes: Vec<Remote>,
    values: Vec<Option<f64>>,
    /// This cluster's partial, while the round waits for others.
    waiting: Option<f64>,
    round: u64,
    reported: u64,
    /// While subscribed, the last round that needed remote values.
    last_needed: Option<u64>,
    finished: bool,
    decision: Option<bool>,
    notes: Vec<(usize, Note)>,
    tally: Tally,
}

impl Conditional {
    pub fn new(
        clusters: &[Vec<usize>],
        rank: usize,
        condition: Condition,
    ) -> Result<Self, ConditionError> {
        super::Schedule::hierarchical(clusters.to_vec()).ok_or(ConditionError::Clusters)?;
        if condition.threshold.is_nan() {
            return Err(ConditionError::Threshold);
        }
        let locate = |(cluster, ranks): (usize, &Vec<usize>)| {
            Some((cluster, ranks.iter().position(|&r| r == rank)?))
        };
        let (cluster, place) =
            clusters.iter().enumerate().find_map(locate).ok_or(ConditionError::Clusters)?;
        let others =
            clusters.iter().map(|ranks| ranks[0]).filter(|&leader| place == 0 && leader != rank);
        Ok(Self {
            condition,
            members: clusters[cluster][..if place == 0 { clusters[cluster].len() } else { 1 }]
                .into(),
            place,
            cluster,
            cluster_sizes: clusters.iter().map(Vec::len).collect(),
            remotes: others.map(|leader| Remote { leader, ..Remote::default() }).collect(),
            values: vec![None; if place == 0 { clusters[cluster].len() } else { 0 }],
            waiting: None,
            round: 0,
            reported: 0,
            last_needed: None,
            finished: false,
            decision: None,
            notes: Vec::new(),
            tally: Tally::default(),
        })
    }

    /// The ranks that this one exchanges notes with, each with how many notes it may send beyond
    /// one that is still unread.
    pub fn peers(&self) -> Vec<(usize, u64)> {
        let near = if self.place == 0 { &self.members[1..] } else { &self.members[..1] };
        let far = self.remotes.iter().map(|remote| (remote.leader, 4 * MAX_LEAD));
        near.iter().map(|&rank| (rank, 1)).chain(far).collect()
    }

    /// Begins this rank's next round, once it has taken the last one's decision.
    pub fn contribute(&mut self, value: f64) -> Result<(), ConditionError> {
        let in_bounds = self.condition.bounds.as_ref().is_none_or(|bounds| bounds.contains(&value));
        if !(value.is_finite() && in_bounds) {
            return Err(ConditionError::Value(value));
        }
        if self.place == 0 {
            self.receive(self.members[0], Note::Value(value));
        } else {
            self.notes.push((self.members[0], Note::Value(value)));
        }
        Ok(())
    }

    pub fn receive(&mut self, from: usize, note: Note) {
        if let Some(remote) = self.remotes.iter_mut().find(|remote| remote.leader == from) {
            remote.receive(note, self.round);
        } else if let Note::Decision(above) = note {
            self.decision = Some(above);
        } else if let Note::Value(value) = note
            && let Some(slot) = self
                .members
                .iter()
                .position(|&rank| rank == from)
                .and_then(|at| self.values.get_mut(at))
        {
            *slot = Some(value);
        }
        if self.place == 0 {
            self.lead();
        }
    }

    /// The answer to the round under way, once.
    pub fn take_decision(&mut self) -> Option<bool> {
        self.decision.take()
    }

    /// The notes to send, each with its rank.
    pub fn take_notes(&mut self) -> Vec<(usize, Note)> {
        std::mem::take(&mut self.notes)
    }

    /// Follows the last round. A leader that ran ahead must go on serving until [`Self::is_closed`].
    pub fn finish(&mut self) {
        if !std::mem::replace(&mut self.finished, true) {
            self.tell_all(Note::Finished);
            self.serve();
        }
    }

    pub fn is_closed(&self) -> bool {
        self.finished
            && self
                .remotes
                .iter()
                .all(|remote| remote.closed && remote.closes_after == Some(remote.received))
    }

    pub fn tally(&self) -> Tally {
        Tally { distant_notes: self.remotes.iter().map(|remote| remote.sent).sum(), ..self.tally }
    }

    fn lead(&mut self) {
        let within_lead = |remote: &Remote| {
            remote.finished || self.round < remote.progress.0.saturating_add(MAX_LEAD)
        };
        if self.values.iter().all(Option::is_some) && self.remotes.iter().all(within_lead) {
            let partial = self.condition.fold.over(self.values.iter_mut().filter_map(Option::take));
            self.open_round(partial);
        }
        if let Some(above) = self.waiting.and_then(|partial| self.decide(partial, true)) {
            self.close_round(above);
        }
        self.serve();
    }

    fn open_round(&mut self, partial: f64) {
        let round = self.round;
        self.waiting = Some(partial);
        if self.decide(partial, false).is_some() {
            self.tally.local += 1;
            self.remotes.iter_mut().for_each(|remote| remote.withheld.push_back((round, partial)));
            return;
        }
        match self.decide(partial, true) {
            Some(_) => self.tally.hidden += 1,
            None => self.tally.waited += 1,
        }
        // The others are likely to be undecided too, and would otherwise pay a round trip to ask.
        self.tell_all(Note::Partial { round, value: partial });
        if self.last_needed.replace(round).is_none() {
            self.report();
        }
    }

    fn close_round(&mut self, above: bool) {
        self.notes.extend(self.members[1..].iter().map(|&rank| (rank, Note::Decision(above))));
        for remote in &mut self.remotes {
            remote.partials.remove(&self.round);
        }
        (self.waiting, self.decision) = (None, Some(above));
        self.round += 1;
        let lost_patience =
            self.last_needed.take_if(|needed| self.round > *needed + PATIENCE).is_some();
        if lost_patience || self.round >= self.reported + MAX_LEAD / 4 {
            self.report();
        }
    }

    /// The answer, if this cluster's `partial` settles it, alone or with the remote ones at hand.
    fn decide(&self, partial: f64, use_remote: bool) -> Option<bool> {
        let Condition { fold, threshold, bounds } = &self.condition;
        let known = |cluster: usize| match cluster.cmp(&self.cluster) {
            std::cmp::Ordering::Equal => Some(partial),
            _ if !use_remote => None,
            order => self.remotes[cluster - usize::from(order.is_gt())]
                .partials
                .get(&self.round)
                .copied(),
        };
        let total = |missing: Option<f64>| {
            let partials = self.cluster_sizes.iter().enumerate().map(|(cluster, &size)| {
                known(cluster).or_else(|| Some(fold.over(std::iter::repeat_n(missing?, size))))
            });
            Some(fold.over(partials.collect::<Option<Vec<_>>>()?))
        };
        if let Some(exact) = total(None) {
            return Some(exact > *threshold);
        }
        let (low, high) = bounds.clone()?.into_inner();
        if total(Some(low))? > *threshold {
            return Some(true);
        }
        (total(Some(high))? <= *threshold).then_some(false)
    }

    fn report(&mut self) {
        self.reported = self.round;
        self.tell_all(Note::Progress { round: self.round, subscribed: self.last_needed.is_some() });
    }

    fn tell_all(&mut self, note: Note) {
        self.remotes.iter_mut().for_each(|remote| remote.tell(note, &mut self.notes));
    }

    fn serve(&mut self) {
        self.remotes.iter_mut().for_each(|remote| remote.serve(self.finished, &mut self.notes));
    }
}

//! Who sends which part of a block to whom, step by step.

use crate::units::Bytes;
use std::{collections::BTreeSet, sync::Arc};

/// An allreduce algorithm.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Schedule {
    /// Reduce-scatter, then all-gather, each rank sending to the next. It moves the fewest bytes.
    Ring,
    /// Recursive doubling: whole vectors, swapped with ever more distant ranks. It takes the fewest
    /// steps. Ranks beyond a power of two hand their vector to a partner and get the result back.
    Doubling,
    /// Each cluster reduces along a chain to its first rank, those ranks run a ring, and the result
    /// goes back down the chains. Only the ring crosses between clusters.
    Hierarchical(Arc<Clusters>),
}

/// A partition of the ranks.
#[derive(Debug, PartialEq, Eq)]
pub struct Clusters {
    members: Vec<Vec<usize>>,
    /// Each rank's cluster, and its place there.
    places: Vec<(usize, usize)>,
    /// The steps of the longest chain.
    depth: usize,
}

/// Where a rank's own value for a part lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Input,
    Output,
}

/// Part `index` of a block cut into `of`, and the rank at the other end.
#[derive(Debug, Clone, Copy)]
pub(super) struct Transfer {
    pub peer: usize,
    pub index: usize,
    pub of: usize,
    /// What is sent, or what the received part is combined with.
    pub own: Source,
}

/// What one rank does in one step. A send is the peer's receive in the step of the same number.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Step {
    pub send: Option<Transfer>,
    pub receive: Option<Transfer>,
    /// The scratch area where parts land to be combined. With none they are final, and land in
    /// the output.
    pub area: Option<usize>,
    /// After this step's combining, the part holds every rank's contribution.
    pub completes: bool,
}

/// About how many bytes a link carries in the time that one step takes to start.
const STEP_COST: Bytes = Bytes::kib(16);

impl Schedule {
    /// The faster of ring and doubling, when each step costs a fixed time besides its bytes.
    pub fn for_size(size: Bytes, ranks: usize) -> Self {
        let cost = |schedule: Self, each: Bytes| (STEP_COST + each) * schedule.steps(ranks) as u64;
        // Two ranks move the same bytes either way, but only the ring does without a copy.
        let is_small = size <= STEP_COST * 8;
        if is_small && cost(Self::Doubling, size) < cost(Self::Ring, size / ranks as u64) {
            Self::Doubling
        } else {
            Self::Ring
        }
    }

    /// `None` unless the clusters hold each rank from 0 upwards exactly once.
    pub fn hierarchical(members: Vec<Vec<usize>>) -> Option<Self> {
        let mut places = vec![None; members.iter().map(Vec::len).sum()];
        for (cluster, ranks) in members.iter().enumerate() {
            ranks.first()?;
            for (place, &rank) in ranks.iter().enumerate() {
                *places.get_mut(rank)? = Some((cluster, place));
            }
        }
        let places = places.into_iter().collect::<Option<_>>()?;
        let depth = members.iter().map(Vec::len).max()? - 1;
        Some(match members.len() {
            1 => Self::Ring,
            _ => Self::Hierarchical(Arc::new(Clusters { members, places, depth })),
        })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Doubling => "doubling",
            Self::Hierarchical(_) => "hierarchical",
        }
    }

    /// Whether it can run on this many ranks.
    pub fn fits(&self, ranks: usize) -> bool {
        !matches!(self, Self::Hierarchical(clusters) if clusters.places.len() != ranks)
    }

    /// The ranks that `rank` sends to or receives from.
    pub fn peers(&self, rank: usize, ranks: usize) -> BTreeSet<usize> {
        let steps = (0..self.steps(ranks)).map(|index| self.step(rank, ranks, index));
        steps.flat_map(|step| [step.send, step.receive]).flatten().map(|it| it.peer).collect()
    }

    pub(super) fn steps(&self, ranks: usize) -> usize {
        match self {
            Self::Ring => 2 * (ranks - 1),
            Self::Doubling => ranks.ilog2() as usize + if ranks.is_power_of_two() { 0 } else { 2 },
            Self::Hierarchical(clusters) => 2 * (clusters.depth + clusters.members.len() - 1),
        }
    }

    /// How many parts a block is cut into at most.
    pub(super) fn parts(&self, ranks: usize) -> usize {
        match self {
            Self::Ring => ranks,
            Self::Doubling => 1,
            Self::Hierarchical(clusters) => clusters.members.len(),
        }
    }

    /// How many scratch areas of a block's size it lands in.
    pub(super) fn areas(&self, ranks: usize) -> usize {
        match self {
            Self::Ring => 1,
            Self::Doubling => self.steps(ranks),
            Self::Hierarchical(_) => 2,
        }
    }

    pub(super) fn step(&self, rank: usize, ranks: usize, index: usize) -> Step {
        match self {
            Self::Ring => ring_step(rank, ranks, index, Source::Input),
            Self::Doubling => doubling_step(rank, ranks, index),
            Self::Hierarchical(clusters) => clusters.step(rank, index),
        }
    }
}

fn whole(peer: usize, own: Source) -> Option<Transfer> {
    Some(Transfer { peer, index: 0, of: 1, own })
}

/// A rank passes on the part that it received a step earlier.
fn ring_step(rank: usize, ranks: usize, step: usize, own: Source) -> Step {
    let part = |back: usize| (rank + 2 * ranks - back) % ranks;
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let sent = if step == 0 { own } else { Source::Output };
    Step {
        send: Some(Transfer { peer: next, index: part(step), of: ranks, own: sent }),
        receive: Some(Transfer { peer: previous, index: part(step + 1), of: ranks, own }),
        area: (step + 1 < ranks).then_some(0),
        completes: step + 2 == ranks,
    }
}

fn doubling_step(rank: usize, ranks: usize, step: usize) -> Step {
    let rounds = ranks.ilog2() as usize;
    let core = 1 << rounds;
    let (is_extra, has_extra) = (rank >= core, rank + core < ranks);
    let partner = |acts: bool, own| whole(rank ^ core, own).filter(|_| acts);
    let area = Some(step);
    match step.checked_sub(usize::from(core < ranks)) {
        None => Step {
            send: partner(is_extra, Source::Input),
            receive: partner(has_extra, Source::Input),
            area,
            completes: false,
        },
        Some(round) if round < rounds => {
            let own = if round == 0 && !has_extra { Source::Input } else { Source::Output };
            let swap = whole(rank ^ (1 << round), own).filter(|_| !is_extra);
            Step { send: swap, receive: swap, area, completes: round + 1 == rounds }
        }
        Some(_) => Step {
            send: partner(has_extra, Source::Output),
            receive: partner(is_extra, Source::Output),
            ..Step::default()
        },
    }
}

impl Clusters {
    fn step(&self, rank: usize, step: usize) -> Step {
        let (cluster, place) = self.places[rank];
        let chain = &self.members[cluster];
        let own = if place + 1 == chain.len() { Source::Input } else { Source::Output };
        // The link between places `far - 1` and `far` of each chain that is that long.
        let towards_first = |far: usize, own| (place == far).then(|| whole(chain[far - 1], own))?;
        let towards_last = |far, own| whole(*chain.get(far).filter(|_| place + 1 == far)?, own);
        let ring_steps = 2 * (self.members.len() - 1);
        if step < self.depth {
            let far = self.depth - step;
            let (send, receive) = (towards_first(far, own), towards_last(far, Source::Input));
            Step { send, receive, area: Some(1), completes: false }
        } else if step >= self.depth + ring_steps {
            let far = step - self.depth - ring_steps + 1;
            let (send, receive) = (towards_last(far, Source::Output), towards_first(far, own));
            Step { send, receive, ..Step::default() }
        } else if place == 0 {
            let ring = ring_step(cluster, self.members.len(), step - self.depth, own);
            let to_rank = |it: Transfer| Transfer { peer: self.members[it.peer][0], ..it };
            Step { send: ring.send.map(to_rank), receive: ring.receive.map(to_rank), ..ring }
        } else {
            Step::default()
        }
    }
}

//! What makes transfers alike, so that the packets of one can stand for the others.

use rocecc_model::graph::{Collective, Role, Split};

/// How much other traffic a transfer meets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Contention {
    /// Its slowdown at steady rates, in half powers of two.
    pub slowdown: u8,
    /// Whether one of its links is so loaded that queues form.
    pub has_queues: bool,
    /// Whether it has met another job or kind of parallelism in such a queue. Congestion control
    /// remembers that, so it holds until the transfer ends.
    pub is_mixed: bool,
}

/// Everything but the group, for transfers on rails that are alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Kind {
    pub job: usize,
    pub role: Role,
    pub pattern: Pattern,
    /// The links on its longest path.
    pub hops: u8,
    /// Its time alone on the fabric, in powers of two. All long transfers have the same.
    pub length: u8,
    /// The first of a group's short transfers finds its connections unused.
    pub is_first: bool,
    pub contention: Contention,
}

/// Rings send the same whatever they compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Pattern {
    Ring,
    Direct(Collective),
}

/// A kind in one group, which has its own paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Case {
    pub kind: Kind,
    pub group: usize,
    pub split: Split,
}

impl Kind {
    /// How poorly `other` would stand for it.
    pub fn distance(self, other: Self) -> u32 {
        let (own, theirs) = (self.contention, other.contention);
        u32::from(self.hops != other.hops)
            + u32::from((self.job, self.role) != (other.job, other.role))
            + 2 * u32::from(self.is_first != other.is_first)
            + 2 * u32::from(self.length.abs_diff(other.length))
            + 2 * u32::from(own.slowdown.abs_diff(theirs.slowdown))
            + 4 * u32::from(own.has_queues != theirs.has_queues)
            + 4 * u32::from(own.is_mixed != theirs.is_mixed)
            + 16 * u32::from(self.pattern != other.pattern)
    }
}

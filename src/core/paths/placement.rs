//! The path that a QP connects on.
//!
//! Jobs connect before they send, when every path is free. So paths are told apart as traceroute
//! does, by the second switch on them, and a host deals its QPs out over those spines in turn.
//! Each host begins at a spine that follows from its address, so that neighbours differ.

use super::{Action, Ends, Label};
use crate::control::FlowId;
use crate::units::{Span, Time};
use rand::Rng;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::net::IpAddr;

/// Traces in a round: so many for each spine that is known, within these bounds. While new spines
/// turn up it is three times as many, since hosts that miss one begin at the wrong place.
const TRACES_PER_SPINE: usize = 3;
const FEWEST_TRACES: usize = 16;
const MOST_TRACES: usize = 256;
const MOST_ROUNDS: u32 = 4;
/// No fabric has more, so further addresses are not of spines.
const MOST_SPINES: usize = 1024;
/// If no switch has answered for so many peers, only one further QP in as many is traced.
const SILENCES: usize = 64;
/// The list of silent peers starts afresh beyond this.
const MOST_SILENT_PEERS: usize = 4096;

/// The label that a flow was given, and one for each spine.
type Found = (Label, Vec<Label>);

struct Search {
    ends: Ends,
    unanswered: Vec<Label>,
    found: BTreeMap<IpAddr, Label>,
    has_new_spine: bool,
    rounds: u32,
    give_up: Time,
}

pub(super) struct Placement {
    wait: Span,
    /// How many of this device's flows were placed on each spine.
    spines: BTreeMap<IpAddr, u32>,
    /// Each flow's spine, and until they are asked for, all paths that it could have taken.
    placed: HashMap<FlowId, (IpAddr, Option<Found>)>,
    searches: BTreeMap<FlowId, Search>,
    /// They are in this rack, or the switches toward them do not answer.
    silent_peers: HashSet<IpAddr>,
    connections: usize,
}

impl Placement {
    pub fn new(wait: Span) -> Self {
        let (spines, placed, searches, silent_peers) = Default::default();
        Self { wait, spines, placed, searches, silent_peers, connections: 0 }
    }

    pub fn begin(
        &mut self,
        id: FlowId,
        ends: Ends,
        now: Time,
        random: &mut impl Rng,
        actions: &mut VecDeque<Action>,
    ) {
        self.connections += 1;
        let is_hopeless = self.spines.is_empty() && self.silent_peers.len() >= SILENCES;
        if (is_hopeless || self.silent_peers.contains(&ends.peer))
            && !self.connections.is_multiple_of(SILENCES)
        {
            return actions.push_back(Action::Take(id, Label::draw(random)));
        }
        let (unanswered, found) = Default::default();
        let search =
            Search { ends, unanswered, found, has_new_spine: false, rounds: 0, give_up: now };
        self.trace(id, search, now, random, actions);
    }

    fn trace(
        &mut self,
        id: FlowId,
        mut search: Search,
        now: Time,
        random: &mut impl Rng,
        actions: &mut VecDeque<Action>,
    ) {
        let thoroughness = if search.has_new_spine { 3 } else { 1 };
        let count =
            (self.spines.len() * TRACES_PER_SPINE * thoroughness).clamp(FEWEST_TRACES, MOST_TRACES);
        search.unanswered = (0..count).map(|_| Label::draw(random)).collect();
        actions.extend(search.unanswered.iter().map(|&label| Action::Trace(id, label)));
        (search.has_new_spine, search.give_up) = (false, now + self.wait);
        search.rounds += 1;
        self.searches.insert(id, search);
    }

    pub fn on_trace(
        &mut self,
        (peer, label): (IpAddr, Label),
        spine: IpAddr,
        now: Time,
        random: &mut impl Rng,
        actions: &mut VecDeque<Action>,
    ) {
        let asked =
            |search: &Search| search.ends.peer == peer && search.unanswered.contains(&label);
        let Some((&id, search)) = self.searches.iter_mut().find(|(_, search)| asked(search)) else {
            return;
        };
        search.unanswered.retain(|&other| other != label);
        if !self.spines.contains_key(&spine) && self.spines.len() < MOST_SPINES {
            self.spines.insert(spine, 0);
            search.has_new_spine = true;
        }
        if self.spines.contains_key(&spine) {
            search.found.insert(spine, label);
        }
        if search.unanswered.is_empty() {
            self.end_round(id, now, random, actions);
        }
    }

    pub fn deadline(&self) -> Time {
        self.searches.values().map(|search| search.give_up).min().unwrap_or(Time::NEVER)
    }

    pub fn on_timer(&mut self, now: Time, random: &mut impl Rng, actions: &mut VecDeque<Action>) {
        while let Some((&id, _)) = self.searches.iter().find(|(_, search)| search.give_up <= now) {
            self.end_round(id, now, random, actions);
        }
    }

    pub fn end_round(
        &mut self,
        id: FlowId,
        now: Time,
        random: &mut impl Rng,
        actions: &mut VecDeque<Action>,
    ) {
        let Some(search) = self.searches.remove(&id) else { return };
        let order = self.preference(search.ends.own);
        let best = order.iter().position(|spine| search.found.contains_key(spine));
        let Some(rank) = best else {
            if self.silent_peers.len() >= MOST_SILENT_PEERS {
                self.silent_peers.clear();
            }
            self.silent_peers.insert(search.ends.peer);
            return actions.push_back(Action::Take(id, Label::draw(random)));
        };
        // A switch that left some unanswered is at its limit for such answers.
        let may_go_on = search.unanswered.is_empty() && search.rounds < MOST_ROUNDS;
        if may_go_on && (rank > 0 || search.has_new_spine) {
            return self.trace(id, search, now, random, actions);
        }
        self.silent_peers.remove(&search.ends.peer);
        let label = search.found[&order[rank]];
        self.placed.insert(id, (order[rank], Some((label, search.found.into_values().collect()))));
        self.spines.entry(order[rank]).and_modify(|flows| *flows += 1);
        actions.push_back(Action::Take(id, label));
    }

    /// The least used spines first, and equals in turn from this host's own.
    fn preference(&self, own: IpAddr) -> Vec<IpAddr> {
        let mut order: Vec<IpAddr> = self.spines.keys().copied().collect();
        let first = first_spine(own, order.len());
        order.rotate_left(first);
        order.sort_by_key(|spine| self.spines[spine]);
        order
    }

    pub fn take_paths(&mut self, id: FlowId) -> Option<Found> {
        self.placed.get_mut(&id)?.1.take()
    }

    /// The flow has gone, or has left its spine.
    pub fn forget(&mut self, id: FlowId) {
        self.searches.remove(&id);
        if let Some((spine, _)) = self.placed.remove(&id) {
            self.spines.entry(spine).and_modify(|flows| *flows -= 1);
        }
    }
}

/// A rack's addresses step by 1 or by some power of two. Whatever the step, the sums of their digits
/// in a base that is a power of two differ, as long as the rack keeps to an aligned block of that size.
/// Hosts are numbered from 1, as 0 names the subnet, so blocks are counted from there.
fn first_spine(own: IpAddr, spines: usize) -> usize {
    let address: u128 = match own {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    let Some(bits @ 1..) = spines.checked_ilog2() else { return 0 };
    let digit = |shift: u32| (address.saturating_sub(1) >> shift) as usize % (1 << bits);
    (0..u128::BITS).step_by(bits as usize).map(digit).sum::<usize>() % (1 << bits)
}

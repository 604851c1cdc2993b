//! Steers flows around ECMP collisions, by their UDP source ports. Like the controller it does no
//! I/O: the daemon and the simulator feed it, and carry out each [`Action`].
//!
//! - [`placement`] spreads a host's QPs over the spines as they connect.
//! - [`watch`] finds a flow that the fabric slows, and its job's pauses.
//! - [`survey`] finds it a path with room.

mod placement;
mod settings;
mod survey;
#[cfg(test)]
mod tests;
mod watch;

pub use settings::{Label, Mode, Paths};

use crate::control::FlowId;
use crate::pacer::{Progress, Timers};
use crate::units::{Bytes, Rate, Span, Time};
use placement::Placement;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;
use std::collections::VecDeque;
use std::net::IpAddr;
use survey::{Findings, MOST_CANDIDATES, Survey, Surveyor};
use watch::{Load, Watch};

/// A flow lets no more of its chances to move go by, so that bad luck cannot keep it on a bad path.
const MOST_PASSES: u32 = 2;

/// What the driver must do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Send a packet along this label's path with a hop limit of 2, and pass the address of the
    /// switch that complains to [`Steering::on_trace`].
    Trace(FlowId, Label),
    /// Send so many full packets along it in the flow's class, for nobody.
    Train(FlowId, Label, u32),
    /// Send a full probe along it in the flow's class, and pass the time of its round trip to
    /// [`Steering::on_reply`].
    Probe(FlowId, Label),
    /// The flow is to take this label: as it connects, or else once it has nothing in flight.
    Take(FlowId, Label),
}

/// What is known of a flow when it is added.
#[derive(Debug, Clone, Copy)]
pub struct Ends {
    pub own: IpAddr,
    pub peer: IpAddr,
    pub mtu: Bytes,
}

#[derive(Default)]
struct Flow {
    mtu: Bytes,
    watch: Watch,
    /// The paths that it could take: one label for each spine, where traces found them.
    alternatives: Vec<Label>,
    /// The label that steering gave it.
    label: Option<Label>,
    pending: Option<Pending>,
}

/// A free path, which the flow takes in its job's pause.
#[derive(Clone, Copy)]
struct Pending {
    label: Label,
    /// If no pause has come by then, it moves without.
    latest: Time,
    /// It has let this pause go by.
    has_passed: bool,
    /// How many chances it has let go by in all.
    passes: u32,
}

/// The paths of one device's flows.
pub struct Steering {
    paths: Paths,
    link_rate: Rate,
    flows: Vec<Option<Flow>>,
    load: Load,
    placement: Placement,
    surveyor: Surveyor,
    /// When each flow's move is due.
    moves: Timers,
    random: Pcg64Mcg,
    actions: VecDeque<Action>,
}

impl Steering {
    /// A switch that has not answered a trace after `trace_wait` never will.
    pub fn new(paths: Paths, link_rate: Rate, trace_wait: Span, seed: u64) -> Self {
        Self {
            paths,
            link_rate,
            flows: Vec::new(),
            load: Load::default(),
            placement: Placement::new(trace_wait),
            surveyor: Surveyor::default(),
            moves: Timers::default(),
            random: Pcg64Mcg::seed_from_u64(seed),
            actions: VecDeque::new(),
        }
    }

    pub fn configure(&mut self, paths: Paths, link_rate: Rate) {
        (self.paths, self.link_rate) = (paths, link_rate);
        if paths.mode != Mode::Move {
            (0..self.flows.len()).for_each(|id| self.stand_down(id));
        }
    }

    /// Adds a flow that is about to connect. An [`Action::Take`] answers.
    pub fn place(&mut self, id: FlowId, ends: Ends, now: Time) {
        self.placement.begin(id, ends, now, &mut self.random, &mut self.actions);
    }

    /// From now on the flow may be moved.
    pub fn watch(&mut self, id: FlowId, mtu: Bytes) {
        if id >= self.flows.len() {
            self.flows.resize_with(id + 1, || None);
        }
        self.flows[id].get_or_insert_with(|| Flow { mtu, ..Flow::default() });
    }

    pub fn unwatch(&mut self, id: FlowId) {
        self.stand_down(id);
        if let Some(mut flow) = self.flows.get_mut(id).and_then(Option::take) {
            flow.watch.end(&mut self.load);
        }
    }

    pub fn remove(&mut self, id: FlowId) {
        self.unwatch(id);
        self.placement.forget(id);
        self.actions.retain(|action| action.flow() != id);
    }

    fn stand_down(&mut self, id: FlowId) {
        self.surveyor.cancel(id);
        if let Some(Some(flow)) = self.flows.get_mut(id) {
            flow.pending = None;
            self.moves.set(id, Time::NEVER);
        }
    }

    /// A pacer's report. `base_rtt` is asked for only now and then.
    #[inline]
    pub fn on_progress(
        &mut self,
        id: FlowId,
        progress: &Progress,
        base_rtt: impl FnOnce() -> Option<Span>,
        now: Time,
    ) {
        if self.paths.mode == Mode::Move {
            self.take_progress(id, progress, base_rtt, now);
        }
    }

    fn take_progress(
        &mut self,
        id: FlowId,
        progress: &Progress,
        base_rtt: impl FnOnce() -> Option<Span>,
        now: Time,
    ) {
        let Some(Some(flow)) = self.flows.get_mut(id) else { return };
        let is_slowed = flow.watch.take(progress, base_rtt, &mut self.load, self.link_rate, now);
        if let Some(pending) = &mut flow.pending {
            pending.has_passed &= !flow.watch.is_busy();
            let pause =
                if pending.has_passed { Time::NEVER } else { flow.watch.pause_is_sure_at() };
            self.moves.set(id, pause.min(pending.latest));
        } else if let Some(gap) = self.paths.shuffle_every {
            let latest = now + gap.scale(self.random.random_range(0.5..1.5));
            let label = Label::draw(&mut self.random);
            flow.pending = Some(Pending { label, latest, has_passed: true, passes: 0 });
            self.moves.set(id, latest);
        } else if is_slowed && flow.watch.is_worth_a_move() && self.surveyor.is_free() {
            if let Some((label, all)) = self.placement.take_paths(id) {
                (flow.label, flow.alternatives) = (Some(label), all);
            }
            let mut candidates = match flow.alternatives.is_empty() {
                true => (0..MOST_CANDIDATES).map(|_| Label::draw(&mut self.random)).collect(),
                false => flow.alternatives.clone(),
            };
            candidates.retain(|&label| Some(label) != flow.label);
            candidates.shuffle(&mut self.random);
            candidates.truncate(MOST_CANDIDATES);
            let (base_rtt, period) = (flow.watch.base_rtt(), flow.watch.period());
            self.surveyor.begin(
                Survey::new(id, candidates, (flow.mtu, self.link_rate), base_rtt, period),
                (flow.watch.share(), self.load.acked() / self.link_rate),
                now,
            );
        }
    }

    /// The switch at `hop` answered an [`Action::Trace`] to `peer`.
    pub fn on_trace(&mut self, peer: IpAddr, label: Label, hop: IpAddr, now: Time) {
        self.placement.on_trace((peer, label), hop, now, &mut self.random, &mut self.actions);
    }

    /// No more answers will come to the flow's traces.
    pub fn stop_waiting(&mut self, id: FlowId, now: Time) {
        self.placement.end_round(id, now, &mut self.random, &mut self.actions);
    }

    /// The flow has done what an [`Action::Take`] asked. Until then it is not judged.
    pub fn on_moved(&mut self, id: FlowId, now: Time) {
        if let Some(Some(flow)) = self.flows.get_mut(id) {
            flow.watch.on_moved(&self.load, now);
        }
    }

    /// The answer to an [`Action::Probe`].
    pub fn on_reply(&mut self, id: FlowId, label: Label, round_trip: Span, now: Time) {
        let findings = self.surveyor.on_reply((id, label), round_trip, now, &mut self.actions);
        self.conclude(findings, now);
    }

    pub fn deadline(&mut self) -> Time {
        self.moves.earliest().min(self.surveyor.deadline()).min(self.placement.deadline())
    }

    pub fn on_timer(&mut self, now: Time) {
        self.placement.on_timer(now, &mut self.random, &mut self.actions);
        let findings = self.surveyor.on_timer(now, &mut self.actions);
        self.conclude(findings, now);
        while let Some(id) = self.moves.pop_due(now) {
            self.decide(id, now);
        }
    }

    /// The flow has paused, or has waited long enough for that.
    fn decide(&mut self, id: FlowId, now: Time) -> Option<()> {
        let (flow, is_forced) = (self.flows[id].as_mut()?, self.paths.shuffle_every.is_some());
        let Pending { label, passes, .. } =
            flow.pending.take().filter(|_| is_forced || flow.watch.is_worth_a_move())?;
        // Of two flows that collide only one should leave, and they cannot ask each other.
        if is_forced || passes == MOST_PASSES || self.random.random() {
            flow.watch.begin_move(now);
            flow.label = Some(label);
            self.placement.forget(id);
            self.actions.push_back(Action::Take(id, label));
        } else {
            let latest = now + flow.watch.patience();
            flow.pending = Some(Pending { label, latest, has_passed: true, passes: passes + 1 });
            self.moves.set(id, latest);
        }
        Some(())
    }

    fn conclude(&mut self, findings: Option<Findings>, now: Time) -> Option<()> {
        let (id, free) = findings?;
        let flow = self.flows[id].as_mut()?;
        let Some(&label) = free.first() else {
            flow.watch.back_off(now);
            return None;
        };
        // A pause that is under way may end before the move does.
        let has_passed = now >= flow.watch.pause_is_sure_at();
        // A flow that is sending has been waiting for a pause since its last one.
        let waits_since = if has_passed { now } else { flow.watch.resumed_at() };
        let latest = (waits_since + flow.watch.patience()).max(now);
        flow.pending = Some(Pending { label, latest, has_passed, passes: 0 });
        self.moves
            .set(id, if has_passed { latest } else { flow.watch.pause_is_sure_at().min(latest) });
        Some(())
    }

    #[inline]
    pub fn pop_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn pop_action_of(&mut self, id: FlowId) -> Option<Action> {
        self.actions.remove(self.actions.iter().position(|action| action.flow() == id)?)
    }
}

impl Action {
    pub fn flow(self) -> FlowId {
        let (Self::Trace(id, _) | Self::Train(id, ..) | Self::Probe(id, _) | Self::Take(id, _)) =
            self;
        id
    }
}

//! Runs jobs as whole transfers, which begin when their last member is ready and share links at
//! steady rates. On each link a transfer gets what the others leave, or else its connections' share.

use super::corrections::Corrections;
use super::kind::{Case, Contention, Kind, Pattern};
use super::links::{LinkId, Links, Route, Solo};
use super::sample::long_transfer;
use crate::network::Stuck;
use crate::trace::Observer;
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_model::graph::{Graph, Role, Transfer};
use rocecc_model::workload::{Action, Chain, Event, Rank, RankRecord, Workload};
use slab::Slab;
use smallvec::SmallVec;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

/// The observer, which may end the run, hears of progress once in so many nodes.
const NODES_BETWEEN_CALLS: u64 = 1 << 16;
/// About how much payload runs as packets in the time that one rank's node takes here.
pub const NODE_AS_PAYLOAD: Bytes = Bytes::kib(1);

/// One transfer over the fabric.
pub struct Logged {
    /// Without contention.
    pub case: Case,
    pub transfer: Transfer,
    pub route: Rc<Route>,
    pub start: Time,
    pub end: Time,
    pub phases: SmallVec<[Phase; 1]>,
}

/// All of a transfer's time under one degree of contention.
#[derive(Clone, Copy)]
pub struct Phase {
    pub contention: Contention,
    pub time: Span,
    /// When that first began.
    pub since: Time,
}

pub struct Outcome {
    /// By job and rank.
    pub records: Vec<Vec<RankRecord>>,
    /// In the order in which they ended. A run with corrections keeps none.
    pub log: Vec<Logged>,
}

struct Moving {
    logged: Logged,
    intensity: f64,
    /// What is left of its time alone, in seconds, as of `updated`.
    left: f64,
    updated: Time,
    speed: f64,
    contention: Option<Contention>,
    /// By how much packets are slower, under that contention.
    correction: f64,
    is_stale: bool,
}

#[derive(Clone, Default)]
struct Sharing {
    load: f64,
    connections: f64,
    users: Vec<usize>,
    /// How many of them each job has in each role, where it has any.
    families: Vec<((usize, Role), i32)>,
    has_changed: bool,
}

#[derive(Clone, Copy, Default)]
struct GroupState {
    joined: usize,
    has_moved: bool,
}

enum Due {
    Wake {
        job: usize,
        rank: usize,
    },
    /// A transfer within a server ends.
    Local {
        job: usize,
        group: usize,
    },
    /// A moving transfer ends, unless its end has changed since.
    End(usize),
}

struct Engine<'a, 's> {
    graphs: Vec<&'a Graph>,
    links: &'a mut Links<'s>,
    corrections: Option<&'a mut Corrections>,
    ranks: Vec<Vec<Rank>>,
    groups: Vec<Vec<GroupState>>,
    chain: Chain,
    now: Time,
    /// Ranks that are alike act at the same times, so there are few different ones.
    agenda: BTreeMap<Time, Vec<Due>>,
    events: VecDeque<(usize, usize, Event)>,
    moving: Slab<Moving>,
    sharing: Vec<Sharing>,
    changed: Vec<LinkId>,
    log: Vec<Logged>,
}

pub fn run(
    workloads: &[Workload],
    links: &mut Links<'_>,
    corrections: Option<&mut Corrections>,
    observer: &mut dyn Observer,
) -> Result<Outcome, Stuck> {
    const CHECKED: &str = "the fast mode takes only jobs with graphs";
    let graphs: Vec<_> = (workloads.iter())
        .map(|it| it.graph().or(it.job().graph.as_deref()).expect(CHECKED))
        .collect();
    let ranks = |it: &Workload| {
        (0..it.hosts().len()).map(|rank| it.rank_of_transfers(rank).expect(CHECKED)).collect()
    };
    let jobs: Vec<_> = workloads.iter().map(|workload| workload.job().clone()).collect();
    let mut engine = Engine {
        groups: graphs.iter().map(|it| vec![GroupState::default(); it.groups.len()]).collect(),
        graphs,
        links,
        corrections,
        ranks: workloads.iter().map(ranks).collect(),
        chain: Chain::new(&jobs),
        now: Time::ZERO,
        agenda: BTreeMap::new(),
        events: VecDeque::new(),
        moving: Slab::new(),
        sharing: Vec::new(),
        changed: Vec::new(),
        log: Vec::new(),
    };
    engine.tell_jobs((0..jobs.len()).collect(), Event::Start);
    engine.tell_jobs(engine.chain.released_at_start().to_vec(), Event::Released);
    engine.run(observer);
    if !engine.ranks.iter().flatten().all(|rank| rank.is_done() || rank.awaits_release()) {
        return Err(Stuck::Stalled(engine.now.since_zero()));
    }
    let records = |ranks: Vec<Rank>| ranks.into_iter().map(Rank::into_record).collect();
    Ok(Outcome { records: engine.ranks.into_iter().map(records).collect(), log: engine.log })
}

impl Engine<'_, '_> {
    fn run(&mut self, observer: &mut dyn Observer) {
        let (mut actions, mut nodes) = (Vec::new(), 0);
        loop {
            while let Some((job, rank, event)) = self.events.pop_front() {
                self.ranks[job][rank].handle(self.now, event, &mut actions);
                nodes += actions.len() as u64;
                actions.drain(..).for_each(|action| self.act(job, rank, action));
                if nodes >= NODES_BETWEEN_CALLS {
                    observer.progress(NODE_AS_PAYLOAD * std::mem::take(&mut nodes));
                }
            }
            self.share_out();
            let Some((now, due)) = self.agenda.pop_first() else { return };
            self.now = now;
            for due in due {
                match due {
                    Due::Wake { job, rank } => self.events.push_back((job, rank, Event::Timer)),
                    Due::Local { job, group } => self.tell_group(job, group, true),
                    Due::End(id) => self.end(id),
                }
            }
        }
    }

    fn act(&mut self, job: usize, rank: usize, action: Action) {
        match action {
            Action::Wake { at } => self.plan(at, Due::Wake { job, rank }),
            Action::Join { group, transfer } => {
                let joined = &mut self.groups[job][group].joined;
                *joined = (*joined + 1) % self.graphs[job].groups[group].ranks.len();
                if *joined == 0 {
                    self.begin(job, group, transfer);
                }
            }
            Action::IterationEnded => {
                let followers = self.chain.iteration_ended(job, rank).to_vec();
                self.tell_jobs(followers, Event::Released);
            }
            Action::Done => {}
            Action::Send { .. } | Action::Allreduce => unreachable!("these ranks send no messages"),
        }
    }

    fn plan(&mut self, at: Time, due: Due) {
        self.agenda.entry(at).or_default().push(due);
    }

    fn tell_jobs(&mut self, jobs: Vec<usize>, event: Event) {
        for job in jobs {
            self.events.extend((0..self.ranks[job].len()).map(|rank| (job, rank, event.clone())));
        }
    }

    fn tell_group(&mut self, job: usize, group: usize, has_ended: bool) {
        let ranks = self.graphs[job].groups[group].ranks.iter();
        self.events.extend(ranks.map(|&rank| (job, rank, Event::Transfer { group, has_ended })));
    }

    fn begin(&mut self, job: usize, group: usize, transfer: Transfer) {
        let (graph, collective, now) = (self.graphs[job], transfer.collective, self.now);
        if collective.is_point_to_point() {
            self.tell_group(job, group, false);
        }
        if graph.groups[group].is_local() {
            let end = now + graph.traffic(group, transfer).nvlink_time();
            return self.plan(end, Due::Local { job, group });
        }
        let Solo { route, time, intensity } = self.links.solo(job, graph, group, transfer);
        let long = long_transfer(self.links.scenario);
        let whole = time.scale(1.0 / f64::from(transfer.share));
        let has_moved = std::mem::replace(&mut self.groups[job][group].has_moved, true);
        let kind = Kind {
            job,
            role: graph.groups[group].role,
            pattern: if collective.is_ring() { Pattern::Ring } else { Pattern::Direct(collective) },
            hops: route.hops,
            length: whole.min(long).ticks().max(1).ilog2() as u8,
            is_first: !has_moved && whole < long,
            contention: Contention::default(),
        };
        let case = Case { kind, group, split: transfer.split };
        let id = self.moving.insert(Moving {
            logged: Logged {
                case,
                transfer,
                route,
                start: now,
                end: Time::NEVER,
                phases: SmallVec::new(),
            },
            intensity,
            left: time.as_secs_f64(),
            updated: now,
            speed: 0.0,
            contention: None,
            correction: 1.0,
            is_stale: false,
        });
        self.sharing.resize(self.links.links.len(), Sharing::default());
        self.change_use(id, true);
    }

    fn end(&mut self, id: usize) {
        let Some(moving) = self.moving.get_mut(id).filter(|it| it.logged.end == self.now) else {
            return;
        };
        moving.catch_up(self.now);
        self.change_use(id, false);
        let logged = self.moving.remove(id).logged;
        self.tell_group(logged.case.kind.job, logged.case.group, true);
        self.log.extend(self.corrections.is_none().then_some(logged));
    }

    fn change_use(&mut self, id: usize, begins: bool) {
        let Moving { logged, intensity, .. } = &self.moving[id];
        let weight = if begins { *intensity } else { -intensity };
        for it in &logged.route.uses {
            let link = &mut self.sharing[it.link];
            link.count((logged.case.kind.job, logged.case.kind.role), if begins { 1 } else { -1 });
            link.load += it.load * weight;
            link.connections += it.connections * weight;
            if begins {
                link.users.push(id)
            } else {
                link.users.retain(|&user| user != id)
            }
            if !std::mem::replace(&mut link.has_changed, true) {
                self.changed.push(it.link);
            }
        }
    }

    /// Gives a new speed to each transfer on a link whose users have changed.
    fn share_out(&mut self) {
        let mut stale = Vec::new();
        for link in self.changed.drain(..) {
            self.sharing[link].has_changed = false;
            let users = self.sharing[link].users.iter().copied();
            stale.extend(
                users.filter(|&id| !std::mem::replace(&mut self.moving[id].is_stale, true)),
            );
        }
        for id in stale {
            let (speed, contention) = self.speed_of(&self.moving[id]);
            let moving = &mut self.moving[id];
            moving.is_stale = false;
            moving.catch_up(self.now);
            if moving.contention.replace(contention) != Some(contention)
                && let Some(corrections) = &mut self.corrections
            {
                moving.correction = corrections.of(moving.logged.case_under(contention));
            }
            let speed = speed / moving.correction;
            if (speed - moving.speed).abs() > 1e-6 * speed {
                let end = self.now + Span::from_secs_f64(moving.left / speed);
                (moving.speed, moving.logged.end) = (speed, end);
                self.plan(end, Due::End(id));
            }
        }
    }

    /// As a share of its speed alone.
    fn speed_of(&self, Moving { logged, intensity, contention, .. }: &Moving) -> (f64, Contention) {
        let mut is_mixed = contention.is_some_and(|it| it.is_mixed);
        let (mut speed, mut has_queues) = (1.0f64, logged.route.hinders_itself);
        for it in &logged.route.uses {
            let (link, wanted) = (&self.sharing[it.link], it.load * intensity);
            if link.load > self.links.links[it.link].calm_load {
                has_queues = true;
                is_mixed |= link.families.len() > 1;
            }
            if link.load > 1.0 && wanted > 0.0 {
                let fair = it.connections * intensity / link.connections;
                speed = speed.min(fair.max(1.0 - (link.load - wanted)) / wanted);
            }
        }
        (speed, Contention { slowdown: (-2.0 * speed.log2()).round() as u8, has_queues, is_mixed })
    }
}

impl Sharing {
    fn count(&mut self, family: (usize, Role), change: i32) {
        match self.families.iter_mut().find(|it| it.0 == family) {
            Some((_, count)) => *count += change,
            None => self.families.push((family, change)),
        }
        self.families.retain(|&(_, count)| count > 0);
    }
}

impl Moving {
    fn catch_up(&mut self, now: Time) {
        let since = std::mem::replace(&mut self.updated, now);
        let (Some(contention), time) = (self.contention, now - since) else { return };
        self.left = (self.left - time.as_secs_f64() * self.speed).max(0.0);
        match self.logged.phases.iter_mut().find(|phase| phase.contention == contention) {
            Some(phase) => phase.time += time,
            None => self.logged.phases.push(Phase { contention, time, since }),
        }
    }
}

impl Logged {
    pub fn case_under(&self, contention: Contention) -> Case {
        Case { kind: Kind { contention, ..self.case.kind }, ..self.case }
    }
}

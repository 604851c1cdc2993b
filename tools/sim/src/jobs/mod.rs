//! Runs a scenario's jobs: each rank's state machine, over simulated connections.

mod allreduce;
mod channel;
mod nccl;
mod ring;

use crate::endpoint::Endpoint;
use crate::network::{Connection, Happening, Network, QpId, Stuck};
use allreduce::{Allreduce, Piece, Steps};
use channel::{Channel, Spreading, Token};
use nccl::{LEAST_PART, Pipeline, Shape};
use ring::Ring;
use rocecc_core::cc;
use rocecc_core::collective::{Paths, Plan, Run, Schedule};
use rocecc_core::units::Bytes;
use rocecc_model::fabric::{NodeId, Tuple};
use rocecc_model::scenario::{Fabric, Job, Kind, Program, Scenario};
use rocecc_model::workload::{Action, Chain, Event, Message, Rank, RankRecord, Via, Workload};
use slab::Slab;
use std::collections::{HashMap, VecDeque};

const DATA_PRIORITY: u8 = 3;
/// Allreduces are of 32-bit floats.
const ELEMENT: usize = 4;
/// RoCE has so many source ports.
const PORTS: usize = 1 << 14;

/// A rank of a job, counted over all jobs.
type MemberId = usize;

struct Member {
    job: usize,
    rank: usize,
    machine: Rank,
    allreduce: Option<Allreduce>,
    /// The ranks that it sends to, in order, each with whether in a ring.
    peers: Vec<(u32, bool)>,
    /// The channel to the first of them. The others' follow it.
    first_channel: usize,
}

/// Something on its way between two members.
struct Transfer {
    from: MemberId,
    to: MemberId,
    cargo: Cargo,
    /// How many of its messages have yet to arrive, and to be acknowledged. Either may reach zero
    /// first, as each end polls in its own time.
    travelling: u64,
    unacknowledged: u64,
}

enum Cargo {
    Message { id: u64, message: Message, own_connection: Option<QpId> },
    Piece { label: u32, allreduce: usize },
}

pub struct Jobs<'a, 'n, E> {
    network: &'a mut Network<'n, E>,
    workloads: &'a [Workload],
    cc: cc::Name,
    program: Program,
    fabric: &'a Fabric,
    chain: Chain,
    members: Vec<Member>,
    /// The first member of each job.
    first: Vec<MemberId>,
    running: usize,
    events: VecDeque<(MemberId, Event)>,
    transfers: Slab<Transfer>,
    channels: Vec<Channel>,
    channel_of: HashMap<QpId, usize>,
    pipelines: Vec<Pipeline>,
}

impl<'a, 'n, E: Endpoint> Jobs<'a, 'n, E> {
    /// Jobs that name no algorithm of their own run under `cc`.
    pub fn new(
        network: &'a mut Network<'n, E>,
        workloads: &'a [Workload],
        cc: cc::Name,
        scenario: &'a Scenario,
    ) -> Self {
        let (program, fabric) = (scenario.host.program, &scenario.fabric);
        let (mut members, mut first) = (Vec::new(), Vec::new());
        for (job, workload) in workloads.iter().enumerate() {
            first.push(members.len());
            let (spec, ranks) = (workload.job(), workload.hosts().len());
            let count = (spec.size.get() as usize).div_ceil(ELEMENT);
            let plan = (workload.schedule())
                .map(|schedule| Plan::new(schedule.clone(), ranks, count, ELEMENT, spec.qps));
            let is_nccl_ring =
                program == Program::Unmodified && workload.schedule() == Some(&Schedule::Ring);
            let steps = |plan: &Plan, rank| match is_nccl_ring {
                true => Steps::Nccl(Ring::new(spec.size, rank, ranks, spec.qps)),
                false => Steps::Planned(plan.clone(), Box::new(Run::new(plan.clone(), rank))),
            };
            members.extend((0..ranks).map(|rank| Member {
                job,
                rank,
                machine: workload.rank(rank),
                allreduce: plan.as_ref().map(|plan| Allreduce::new(steps(plan, rank))),
                peers: peers(workload, rank),
                first_channel: 0,
            }));
        }
        let specs: Vec<_> = workloads.iter().map(|workload| workload.job().clone()).collect();
        Self {
            network,
            workloads,
            cc,
            program,
            fabric,
            chain: Chain::new(&specs),
            running: members.len(),
            events: (0..members.len()).map(|member| (member, Event::Start)).collect(),
            members,
            first,
            transfers: Slab::new(),
            channels: Vec::new(),
            channel_of: HashMap::new(),
            pipelines: Vec::new(),
        }
    }

    /// Runs every job to its end, and returns the records of each one's ranks.
    pub fn run(mut self) -> Result<Vec<Vec<RankRecord>>, Stuck> {
        (0..self.members.len()).for_each(|member| self.connect(member));
        self.network.begin();
        self.release(self.chain.released_at_start().to_vec());
        let mut actions = Vec::new();
        loop {
            while let Some((member, event)) = self.events.pop_front() {
                self.members[member].machine.handle(self.network.now(), event, &mut actions);
                actions.drain(..).for_each(|action| self.act(member, action));
            }
            if self.running == 0 {
                break;
            }
            match self.network.advance() {
                Ok(happening) => self.observe(happening),
                // A job may end early, and leave its followers with iterations to spare.
                Err(Stuck::Stalled(_)) if self.only_followers_remain() => break,
                Err(stuck) => return Err(stuck),
            }
        }
        let mut records = vec![Vec::new(); self.workloads.len()];
        for member in self.members {
            records[member.job].push(member.machine.into_record());
        }
        Ok(records)
    }

    fn only_followers_remain(&self) -> bool {
        self.members
            .iter()
            .all(|member| member.machine.is_done() || member.machine.awaits_release())
    }

    fn observe(&mut self, happening: Happening) {
        match happening {
            Happening::Timer(member) => self.events.push_back((member, Event::Timer)),
            Happening::Arrived(token) => match token.into() {
                Token::Whole(transfer) => self.arrived(transfer),
                Token::Message { pipeline, transfer } => {
                    self.pipelines[pipeline].on_arrival(self.network);
                    self.arrived(transfer);
                }
                Token::ClearToSend(pipeline) => {
                    self.pipelines[pipeline].on_clear_to_send(self.network);
                }
            },
            Happening::Acknowledged(token) => match token.into() {
                Token::Whole(transfer) => self.acknowledged(transfer),
                Token::Message { pipeline, transfer } => {
                    self.pipelines[pipeline].on_acknowledgement(self.network);
                    self.acknowledged(transfer);
                }
                Token::ClearToSend(_) => {}
            },
            Happening::Room(qp) => {
                if let Channel::Spread(spreading) = &mut self.channels[self.channel_of[&qp]] {
                    spreading.flush(self.network);
                }
            }
        }
    }

    fn act(&mut self, member: MemberId, action: Action) {
        let Member { job, rank, .. } = self.members[member];
        match action {
            Action::Send { to, id, message, via: Via::Note } => {
                self.events
                    .push_back((self.first[job] + to, Event::Received { from: rank, message }));
                self.events.push_back((member, Event::Sent { id }));
            }
            Action::Send { to, id, message, via } => {
                self.send_message(member, self.first[job] + to, id, message, via);
            }
            Action::Join { .. } => unreachable!("these ranks send messages"),
            Action::Allreduce => self.step_allreduce(member, Allreduce::begin),
            Action::Wake { at } => self.network.set_timer(at, member),
            Action::IterationEnded => {
                let followers = self.chain.iteration_ended(job, rank).to_vec();
                self.release(followers);
            }
            Action::Done => self.running -= 1,
        }
    }

    fn release(&mut self, jobs: Vec<usize>) {
        for job in jobs {
            let members = self.first[job]..self.first[job] + self.workloads[job].hosts().len();
            self.events.extend(members.map(|member| (member, Event::Released)));
        }
    }

    fn send_message(&mut self, from: MemberId, to: MemberId, id: u64, message: Message, via: Via) {
        let size = message.size;
        let own_connection = (via == Via::OwnConnection)
            .then(|| self.open(self.members[from].job, self.nics(from, to), id as usize % PORTS));
        let cargo = Cargo::Message { id, message, own_connection };
        let transfer = self.begin_transfer(from, to, cargo);
        match (own_connection, via) {
            (Some(qp), _) => self.network.send(qp, size, Token::Whole(transfer).into()),
            (_, Via::Ring(channel)) => self.send_on_channel(transfer, size, Some(channel.into())),
            _ => self.send_on_channel(transfer, size, None),
        }
    }

    fn begin_transfer(&mut self, from: MemberId, to: MemberId, cargo: Cargo) -> usize {
        self.transfers.insert(Transfer { from, to, cargo, travelling: 1, unacknowledged: 1 })
    }

    /// A piece of a ring has a `label`, which chooses among NCCL's connections.
    fn send_on_channel(&mut self, transfer: usize, size: Bytes, label: Option<u32>) {
        let Transfer { from, to, .. } = self.transfers[transfer];
        let Member { peers, first_channel, .. } = &self.members[from];
        let nth = peers.binary_search(&(self.members[to].rank as u32, label.is_some()));
        let channel = first_channel + nth.expect("a workload declares all of its channels");
        let pipelines = match &mut self.channels[channel] {
            Channel::Direct(qp) => {
                return self.network.send(*qp, size, Token::Whole(transfer).into());
            }
            Channel::Spread(spreading) => return spreading.send(self.network, transfer, size),
            Channel::Nccl(numbers) => &mut self.pipelines[numbers.clone()],
        };
        let state = &mut self.transfers[transfer];
        let (first, parts) = match label {
            Some(label) => (label as usize % pipelines.len(), 1),
            None => (0, size.get().div_ceil(LEAST_PART.get()).clamp(1, pipelines.len() as u64)),
        };
        let send = |(nth, pipeline): (u64, &mut Pipeline)| {
            pipeline.send(self.network, transfer, Bytes::new((size.get() + nth) / parts))
        };
        state.travelling = (0..parts).zip(&mut pipelines[first..]).map(send).sum();
        state.unacknowledged = state.travelling;
    }

    /// Tells a member's allreduce some news, and sends what follows from it.
    fn step_allreduce(&mut self, from: MemberId, news: impl FnOnce(&mut Allreduce)) {
        let first = self.first[self.members[from].job];
        if let Some(state) = &mut self.members[from].allreduce {
            news(state);
        }
        while let Some(state) = &mut self.members[from].allreduce {
            let Some(Piece { peer, size, label, allreduce }) = state.next_piece() else {
                self.events.extend(state.take_end().then_some((from, Event::Reduced)));
                return;
            };
            let transfer =
                self.begin_transfer(from, first + peer, Cargo::Piece { label, allreduce });
            self.send_on_channel(transfer, size, Some(label));
        }
    }

    fn arrived(&mut self, id: usize) {
        let transfer = &mut self.transfers[id];
        let to = transfer.to;
        transfer.travelling -= 1;
        match transfer.cargo {
            _ if transfer.travelling > 0 => {}
            Cargo::Piece { label, allreduce } => {
                self.step_allreduce(to, |state| state.arrived(label, allreduce));
            }
            Cargo::Message { ref mut message, .. } => {
                let (from, message) = (self.members[transfer.from].rank, std::mem::take(message));
                self.events.push_back((to, Event::Received { from, message }));
            }
        }
        self.forget_if_ended(id);
    }

    fn acknowledged(&mut self, transfer: usize) {
        let state = &mut self.transfers[transfer];
        let from = state.from;
        state.unacknowledged -= 1;
        match state.cargo {
            _ if state.unacknowledged > 0 => {}
            Cargo::Piece { .. } => self.step_allreduce(from, Allreduce::acknowledged),
            Cargo::Message { id, own_connection, .. } => {
                if let Some(qp) = own_connection {
                    self.network.close(qp);
                }
                self.events.push_back((from, Event::Sent { id }));
            }
        }
        self.forget_if_ended(transfer);
    }

    fn forget_if_ended(&mut self, transfer: usize) {
        if let Transfer { travelling: 0, unacknowledged: 0, .. } = self.transfers[transfer] {
            self.transfers.remove(transfer);
        }
    }

    /// Opens a member's channels, as a real job does before its first iteration.
    fn connect(&mut self, from: MemberId) {
        let job = self.members[from].job;
        let spec = self.workloads[job].job();
        self.members[from].first_channel = self.channels.len();
        for nth in 0..self.members[from].peers.len() {
            let (peer, is_ring) = self.members[from].peers[nth];
            let (to, number) = (self.first[job] + peer as usize, first_connection(spec, is_ring));
            let shape = if is_ring { Shape::ALLREDUCE } else { Shape::POINT_TO_POINT };
            let [src, dst] = self.nics(from, to);
            let qps: Vec<_> =
                (0..spec.qps).map(|nth| self.open(job, [src, dst], number + nth)).collect();
            let channel = if self.program.posts_as_nccl(spec) {
                let first = self.pipelines.len();
                for (nth, data) in qps.into_iter().enumerate() {
                    let clear_to_send = self.open(job, [dst, src], number + spec.qps + nth);
                    self.network.hide(clear_to_send);
                    self.pipelines.push(Pipeline::new(first + nth, data, clear_to_send, shape));
                }
                Channel::Nccl(first..self.pipelines.len())
            } else if spec.qps == 1 {
                Channel::Direct(qps[0])
            } else {
                self.channel_of.extend(qps.iter().map(|&qp| (qp, self.channels.len())));
                Channel::Spread(Box::new(Spreading::new(qps, Paths::new(spec.spread, spec.qps))))
            };
            self.channels.push(channel);
        }
    }

    fn nics(&self, from: MemberId, to: MemberId) -> [NodeId; 2] {
        let job = self.workloads[self.members[from].job].job();
        nics(self.fabric, job, [from, to].map(|member| self.members[member].rank))
    }

    fn open(&mut self, job: usize, [src, dst]: [NodeId; 2], nth: usize) -> QpId {
        let workload = &self.workloads[job];
        let cc = workload.job().cc.unwrap_or(self.cc);
        let is_bare = self.program == Program::Unmodified && cc == cc::Name::None;
        self.network.open(Connection {
            tuple: Tuple::of_connection(job, src, dst, nth),
            paths: workload.job().qps,
            priority: DATA_PRIORITY,
            cc,
            job,
            paced: workload.job().paced && !is_bare,
        })
    }
}

/// The NICs between which one rank's data goes to another. Only NCCL changes rails over NVLink.
pub fn nics(fabric: &Fabric, job: &Job, ranks: [usize; 2]) -> [NodeId; 2] {
    let [from, to] = ranks.map(|rank| job.hosts[rank]);
    let from = if job.graph_of_messages().is_some() { fabric.nic_towards(from, to) } else { from };
    [from, to].map(|host| host as NodeId)
}

/// The number of the first connection to a peer. A step may have rings and sends to the same one.
pub fn first_connection(job: &Job, is_ring: bool) -> usize {
    if matches!(job.kind, Kind::Step) && !is_ring { 2 * job.qps } else { 0 }
}

/// The ranks to which `rank` keeps connections, in order, each with whether for a ring.
fn peers(workload: &Workload, rank: usize) -> Vec<(u32, bool)> {
    let peers: Vec<_> = match (workload.graph(), &workload.job().kind, workload.schedule()) {
        (Some(graph), ..) => graph.peers(rank),
        (_, Kind::Flows(_), _) => Vec::new(),
        (.., Some(schedule)) => {
            schedule.peers(rank, workload.hosts().len()).into_iter().map(|it| (it, true)).collect()
        }
        _ => workload.channels(rank).into_keys().map(|peer| (peer, false)).collect(),
    };
    peers.into_iter().map(|(peer, is_ring)| (peer as u32, is_ring)).collect()
}

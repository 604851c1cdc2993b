//! Runs a scenario's jobs: each rank's state machine, over simulated connections.

mod allreduce;
mod channel;

use crate::endpoint::Endpoint;
use crate::network::{Connection, Happening, Network, QpId, Stuck};
use allreduce::Allreduce;
use channel::Channel;
use rocecc::cc;
use rocecc::collective::{Paths, Plan};
use rocecc::fabric::{NodeId, Tuple};
use rocecc::units::Bytes;
use rocecc::workload::{Action, Chain, Event, Message, Rank, RankRecord, Workload};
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
}

/// Something on its way between two members.
struct Transfer {
    from: MemberId,
    to: MemberId,
    cargo: Cargo,
}

enum Cargo {
    Message { id: u64, message: Message, own_connection: Option<QpId> },
    Piece { label: u32, allreduce: usize },
}

pub struct Jobs<'a, 'n, E> {
    network: &'a mut Network<'n, E>,
    workloads: &'a [Workload],
    cc: cc::Name,
    chain: Chain,
    members: Vec<Member>,
    /// The first member of each job.
    first: Vec<MemberId>,
    running: usize,
    events: VecDeque<(MemberId, Event)>,
    transfers: Slab<Transfer>,
    channels: Vec<Channel>,
    channel_between: HashMap<(MemberId, MemberId), usize>,
    channel_of: HashMap<QpId, usize>,
}

impl<'a, 'n, E: Endpoint> Jobs<'a, 'n, E> {
    /// Jobs that name no algorithm of their own run under `cc`.
    pub fn new(network: &'a mut Network<'n, E>, workloads: &'a [Workload], cc: cc::Name) -> Self {
        let (mut members, mut first) = (Vec::new(), Vec::new());
        for (job, workload) in workloads.iter().enumerate() {
            first.push(members.len());
            let (spec, ranks) = (workload.job(), workload.hosts().len());
            let count = (spec.size.get() as usize).div_ceil(ELEMENT);
            let plan = (workload.schedule())
                .map(|schedule| Plan::new(schedule.clone(), ranks, count, ELEMENT, spec.qps));
            members.extend((0..ranks).map(|rank| Member {
                job,
                rank,
                machine: workload.rank(rank),
                allreduce: plan.clone().map(|plan| Allreduce::new(plan, rank)),
            }));
        }
        let specs: Vec<_> = workloads.iter().map(|workload| workload.job().clone()).collect();
        Self {
            network,
            workloads,
            cc,
            chain: Chain::new(&specs),
            running: members.len(),
            events: (0..members.len()).map(|member| (member, Event::Start)).collect(),
            members,
            first,
            transfers: Slab::new(),
            channels: Vec::new(),
            channel_between: HashMap::new(),
            channel_of: HashMap::new(),
        }
    }

    /// Runs every job to its end, and returns the records of each one's ranks.
    pub fn run(mut self) -> Result<Vec<Vec<RankRecord>>, Stuck> {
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
            Happening::Arrived(token) => self.arrived(token as usize),
            Happening::Acknowledged(token) => self.acknowledged(token as usize),
            Happening::Room(qp) => self.channels[self.channel_of[&qp]].flush(self.network),
        }
    }

    fn act(&mut self, member: MemberId, action: Action) {
        let Member { job, rank, .. } = self.members[member];
        match action {
            Action::Send { to, id, message, own_connection } => {
                self.send_message(member, self.first[job] + to, id, message, own_connection);
            }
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

    fn send_message(&mut self, from: MemberId, to: MemberId, id: u64, message: Message, own: bool) {
        let size = message.size;
        let own_connection = own.then(|| self.open(from, to, id as usize % PORTS));
        let cargo = Cargo::Message { id, message, own_connection };
        let token = self.transfers.insert(Transfer { from, to, cargo }) as u64;
        if let Some(qp) = own_connection {
            return self.network.send(qp, size, token);
        }
        let channel = self.channel(from, to);
        self.channels[channel].send(self.network, size, token);
    }

    /// Tells a member's allreduce some news, and sends what follows from it.
    fn step_allreduce(&mut self, from: MemberId, news: impl FnOnce(&mut Allreduce)) {
        let first = self.first[self.members[from].job];
        if let Some(state) = &mut self.members[from].allreduce {
            news(state);
        }
        while let Some(state) = &mut self.members[from].allreduce {
            let Some((piece, allreduce)) = state.next_piece() else {
                self.events.extend(state.take_end().then_some((from, Event::Reduced)));
                return;
            };
            let (to, cargo) = (first + piece.peer, Cargo::Piece { label: piece.label, allreduce });
            let transfer = Transfer { from, to, cargo };
            let token = self.transfers.insert(transfer) as u64;
            let channel = self.channel(from, to);
            self.channels[channel].send(self.network, Bytes::new(piece.bytes.len() as u64), token);
        }
    }

    fn arrived(&mut self, token: usize) {
        let transfer = &mut self.transfers[token];
        let to = transfer.to;
        match transfer.cargo {
            Cargo::Piece { label, allreduce } => {
                self.step_allreduce(to, |state| state.arrived(label, allreduce));
            }
            Cargo::Message { ref mut message, .. } => {
                let (from, message) = (self.members[transfer.from].rank, std::mem::take(message));
                self.events.push_back((to, Event::Received { from, message }));
            }
        }
    }

    fn acknowledged(&mut self, token: usize) {
        let Transfer { from, cargo, .. } = self.transfers.remove(token);
        match cargo {
            Cargo::Piece { .. } => self.step_allreduce(from, Allreduce::acknowledged),
            Cargo::Message { id, own_connection, .. } => {
                if let Some(qp) = own_connection {
                    self.network.close(qp);
                }
                self.events.push_back((from, Event::Sent { id }));
            }
        }
    }

    /// The channel from one member to another, which opens when it is first used.
    fn channel(&mut self, from: MemberId, to: MemberId) -> usize {
        if let Some(&channel) = self.channel_between.get(&(from, to)) {
            return channel;
        }
        let (spec, channel) = (self.workloads[self.members[from].job].job(), self.channels.len());
        let qps: Vec<QpId> = (0..spec.qps).map(|nth| self.open(from, to, nth)).collect();
        if spec.qps > 1 {
            self.channel_of.extend(qps.iter().map(|&qp| (qp, channel)));
        }
        self.channels.push(Channel::new(qps, Paths::new(spec.spread, spec.qps)));
        self.channel_between.insert((from, to), channel);
        channel
    }

    fn open(&mut self, from: MemberId, to: MemberId, nth: usize) -> QpId {
        let job = self.members[from].job;
        let workload = &self.workloads[job];
        let [src, dst] =
            [from, to].map(|member| workload.hosts()[self.members[member].rank] as NodeId);
        self.network.open(Connection {
            tuple: Tuple::of_connection(job, src, dst, nth),
            paths: workload.job().qps,
            priority: DATA_PRIORITY,
            cc: workload.job().cc.unwrap_or(self.cc),
            job,
            paced: workload.job().paced,
        })
    }
}

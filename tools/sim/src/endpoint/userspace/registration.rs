//! A connection's set-up, which takes no simulated time: a real one is over long before traffic.

use super::{Userspace, steering};
use crate::endpoint::place;
use crate::network::{Connection, Hosts, QpId};
use rocecc_core::control::{FlowSpec, Output};
use rocecc_core::pacer;
use rocecc_core::units::{Bytes, Span};
use rocecc_model::fabric::{NodeId, Tuple, hpcc_address};
use rocecc_model::scenario::Program;
use std::net::{IpAddr, Ipv4Addr};

/// What the preloaded library allows for a program's loop.
const PRELOADED_WAKE_SLACK: Span = Span::micros(2);

/// As NCCL sizes a send queue, and the communicator divides it among the connections to a peer.
pub fn send_queue_slots(hosts: &Hosts, connection: &Connection) -> u16 {
    match hosts.model.program {
        Program::Unmodified => 512,
        _ => (512 / connection.paths as u16).max(64),
    }
}

pub fn address(host: NodeId) -> IpAddr {
    Ipv4Addr::from(hpcc_address(host)).into()
}

impl Userspace {
    /// Leaves the flow with its receiver's budget, its subscription and its first grant in force.
    pub(super) fn register(&mut self, hosts: &mut Hosts, qp: QpId, connection: &Connection) {
        let Tuple { src, dst, .. } = connection.tuple;
        self.daemons[dst as usize].controller.count_inbound(address(src), true);
        self.hand_out_budgets(hosts, dst);

        let daemon = &mut self.daemons[src as usize];
        let (job, now) = (daemon.jobs[&connection.job], daemon.clock.read(hosts.now()));
        if let Some(&priority) = daemon.priorities.get(&job) {
            hosts.qps[qp].header.priority = priority;
        }
        let mtu = Bytes::new(hosts.rules.mtu.into());
        let policy = self.terms[connection.job].policy;
        let spec = FlowSpec { job, peer: address(dst), mtu, cc: Some(connection.cc), policy };
        let id = daemon.controller.add(spec, now);
        place(&mut daemon.qps, id, qp);
        if let Some(steering) = &mut daemon.steering {
            steering::place(steering, hosts, (qp, id), now);
        }
        let flow = &mut self.flows[qp];
        let is_preloaded = hosts.model.program == Program::Unmodified;
        let wake_slack = if is_preloaded { PRELOADED_WAKE_SLACK } else { Span::ZERO };
        let config = pacer::Config { mtu, slots: flow.slots.into(), wake_slack };
        flow.paced = Some((self.libraries[src as usize].scheduler.add(qp, config), id as u32));
        if flow.is_premeasured {
            daemon.measure_idle_path(hosts, id);
        }
        self.apply_at_once(hosts, src);
        self.hand_out_budgets(hosts, src);
    }

    pub(super) fn deregister(&mut self, hosts: &mut Hosts, qp: QpId) {
        let Some((key, id)) = self.flows[qp].paced.take() else {
            return;
        };
        self.flows[qp].subscription = None;
        let Tuple { src, dst, .. } = hosts.qps[qp].header.tuple;
        let library = &mut self.libraries[src as usize];
        library.scheduler.remove(key);
        library.grants.retain(|&(to, ..)| to != qp);
        self.withdraw_claim(dst, qp);
        self.forget_path(src, qp, id as usize);
        self.daemons[src as usize].controller.remove(id as usize);
        self.daemons[dst as usize].controller.count_inbound(address(src), false);
        self.hand_out_budgets(hosts, src);
        self.hand_out_budgets(hosts, dst);
    }

    fn hand_out_budgets(&mut self, hosts: &mut Hosts, receiver: NodeId) {
        while let Some((peer, budget)) = self.daemons[receiver as usize].controller.pop_budget() {
            let sender = self.host_at[&peer];
            let daemon = &mut self.daemons[sender as usize];
            daemon.controller.on_budget(address(receiver), budget, daemon.clock.read(hosts.now()));
            self.apply_at_once(hosts, sender);
        }
    }

    /// Carries out what a controller asks for flows that have yet to send, with no loop delay.
    fn apply_at_once(&mut self, hosts: &mut Hosts, host: NodeId) {
        let host = host as usize;
        while let Some(output) = self.daemons[host].controller.pop_output() {
            let qps = &self.daemons[host].qps;
            match output {
                Output::Grant(id, grant) if hosts.qps[qps[id]].sender.sent().is_zero() => {
                    self.hand_over(hosts, qps[id], self.in_run_time(host, grant));
                }
                Output::Probe(id, probe) if !probe.baseline => {
                    let qp = qps[id];
                    self.subscribe(qp, probe);
                    self.send_probe(hosts, qp, probe);
                }
                other => self.carry_out(hosts, host, other),
            }
        }
        self.drain_outputs(hosts, host);
    }
}

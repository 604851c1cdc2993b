//! Hosts that exchange messages on a virtual clock, over a network that can lose them.

use std::net::{IpAddr, Ipv4Addr};

use super::*;
use crate::cc::Name;
use crate::control::rule::Rules;
use crate::units::{Bytes, Rate};
use crate::wire::Message;

const LINK: Rate = Rate::gbps(100.0);
const STEP: Span = Span::millis(1);
const DELAY: Span = Span::micros(3);

fn ip(host: usize) -> IpAddr {
    Ipv4Addr::new(192, 0, 2, host as u8).into()
}

struct Network {
    hosts: Vec<Host<()>>,
    settings: Settings,
    now: Time,
    /// The flows that have work, each with its host and what it has sent.
    busy: Vec<(usize, FlowId, Bytes)>,
    /// Says whether a message is lost.
    loses: Box<dyn FnMut(&Message) -> bool>,
    paired: Vec<(usize, FlowId)>,
}

impl Network {
    fn new(hosts: usize, rules: &str) -> Self {
        let rules: Vec<_> = serde_json::from_str(rules).unwrap();
        let rules = Rules(rules.into_iter().map(|rule| (rule, None)).collect());
        let mut network = Self {
            hosts: Vec::new(),
            settings: Settings { rules, ..Settings::new(LINK) },
            now: Time::ZERO + Span::secs(5),
            busy: Vec::new(),
            loses: Box::new(|_| false),
            paired: Vec::new(),
        };
        network.hosts = (0..hosts).map(|host| network.start(host, 1)).collect();
        network
    }

    fn start(&self, index: usize, qpn: u32) -> Host<()> {
        let (ip, mut host) = (ip(index), Host::new(self.settings.clone()));
        let (sees_packets, is_privileged) = (true, true);
        host.set_address(0, Some(LocalAddress { ip, qpn, mtu: 4096, sees_packets, is_privileged }));
        host
    }

    fn register(
        &mut self,
        (own, peer): (usize, usize),
        (uid, job): (u32, &str),
        qpn: u32,
    ) -> FlowId {
        let [gid, peer_gid] =
            [own, peer].map(|it| Ipv4Addr::new(192, 0, 2, it as u8).to_ipv6_mapped().octets());
        let (mtu, traits) = (Bytes::kib(4), Traits::default());
        let qp = Registration {
            port: 1,
            gid,
            peer_gid,
            qpn,
            peer_qpn: qpn,
            mtu,
            traffic_class: 106,
            flow_label: 0,
        };
        let process = self.hosts[own].join(uid, job, None, self.now);
        self.hosts[own].register((process, ()), (qp, traits), Some(0), false, self.now).unwrap()
    }

    /// A connection to host 0, which always has work.
    fn stream(&mut self, from: usize, job: &str) -> (usize, FlowId) {
        let qpn = 100 + self.busy.len() as u32;
        self.register((0, from), (7, job), qpn);
        let id = self.register((from, 0), (7, job), qpn);
        self.busy.push((from, id, Bytes::ZERO));
        (from, id)
    }

    fn pass(&mut self, millis: u64) {
        for _ in 0..millis {
            for (host, id, sent) in &mut self.busy {
                *sent += Bytes::kib(4);
                let report =
                    Progress { sent: *sent, acked: *sent, backlog: *sent, ..Progress::default() };
                self.hosts[*host].on_report(*id, &report, self.now);
                self.hosts[*host].settle(self.now);
            }
            self.hosts.iter_mut().for_each(|host| host.on_timer(self.now));
            let next = self.now + STEP;
            while self.deliver() {}
            self.now = next;
        }
    }

    fn deliver(&mut self) -> bool {
        let mut packets = Vec::new();
        for (index, host) in self.hosts.iter_mut().enumerate() {
            while let Some(output) = host.pop_output(self.now) {
                match output {
                    Output::Transmit(_, transmit) => packets.push((index, transmit)),
                    Output::Offer(id, _) => self.paired.push((index, id)),
                    _ => {}
                }
            }
        }
        let has_packets = !packets.is_empty();
        self.now += DELAY;
        for (from, transmit) in packets {
            let (to, arrival) = match transmit {
                Transmit::Udp { peer, message, .. } if !(self.loses)(&message) => {
                    (peer, Arrival::Udp { port: 1023, message: *message })
                }
                Transmit::Datagram { route, qpn, message, .. } if !(self.loses)(&message) => {
                    let own = |host: usize| self.hosts[host].address(0).unwrap();
                    if !(0..self.hosts.len())
                        .any(|to| (own(to).ip, own(to).qpn) == (route.peer, qpn))
                    {
                        continue;
                    }
                    let (qpn, class) = (own(from).qpn, route.class);
                    (route.peer, Arrival::Datagram { qpn, class, at: self.now, message: *message })
                }
                _ => continue,
            };
            let to = (0..self.hosts.len()).find(|&host| ip(host) == to).unwrap();
            self.hosts[to].receive(0, ip(from), arrival, self.now);
        }
        has_packets
    }

    fn status(&self, (host, id): (usize, FlowId)) -> control::FlowStatus {
        self.hosts[host].controller().status(id).unwrap()
    }

    /// Host 0's daemon starts anew, and its processes register again.
    fn restart_receiver(&mut self, jobs: &[(usize, &str)]) {
        self.hosts[0] = self.start(0, 2);
        for (&(peer, job), qpn) in jobs.iter().zip(100..) {
            self.register((0, peer), (7, job), qpn);
        }
    }
}

const JOBS: [(usize, &str); 3] = [(1, "a"), (2, "b"), (3, "b")];

/// Job `a` has three times the share of `b`, which sends from two hosts.
fn shared_port() -> (Network, impl Fn(&Network) -> [f64; 3]) {
    let mut network = Network::new(4, r#"[{"job": "a", "share": 3}]"#);
    let flows = JOBS.map(|(from, job)| network.stream(from, job));
    (network, move |network: &Network| flows.map(|flow| network.status(flow).weight))
}

const DIVIDED: [f64; 3] = [2.25, 0.375, 0.375];

#[test]
fn a_port_is_divided_within_half_a_second_and_stays_so_while_most_messages_are_lost() {
    let (mut network, weights) = shared_port();
    network.pass(500);
    assert_eq!(weights(&network), DIVIDED);
    let mut count = 0;
    network.loses = Box::new(move |_| {
        count += 1;
        count % 11 < 6
    });
    for _ in 0..50 {
        network.pass(100);
        assert_eq!(weights(&network), DIVIDED);
    }
}

#[test]
fn shares_lapse_without_the_receivers_daemon_and_return_with_it() {
    let (mut network, weights) = shared_port();
    network.pass(500);
    network.loses = Box::new(|_| true);
    network.pass(800);
    assert_eq!(weights(&network), DIVIDED);
    network.pass(400);
    assert_eq!(weights(&network), [1.0; 3]);
    network.restart_receiver(&JOBS);
    network.loses = Box::new(|_| false);
    network.pass(500);
    assert_eq!(weights(&network), DIVIDED);
}

#[test]
fn a_job_that_falls_silent_gives_up_its_claim() {
    let (mut network, weights) = shared_port();
    network.pass(500);
    network.busy.remove(0);
    network.pass(3_500);
    assert_eq!(weights(&network), [1.0; 3]);
}

#[test]
fn a_flow_falls_back_while_its_probes_go_to_a_daemon_that_is_gone_and_finds_the_next() {
    let mut network = Network::new(2, r#"[{"job": "a", "cc": "dcqcn"}]"#);
    network.hosts[1].set_probe_cost(Duration::ZERO);
    let flow = network.stream(1, "a");
    network.pass(300);
    assert_eq!(network.status(flow).cc, Name::Dcqcn);
    network.restart_receiver(&JOBS[..1]);
    network.loses = Box::new(|_| true);
    network.pass(400);
    assert_eq!(network.status(flow).cc, Name::FALLBACK);
    network.loses = Box::new(|_| false);
    network.pass(300);
    assert_eq!(network.status(flow).cc, Name::Dcqcn);
}

#[test]
fn a_crowded_receivers_budget_lowers_the_first_window_unless_it_is_lost() {
    let first_window = |is_lost: bool| {
        let mut network = Network::new(33, "[]");
        network.loses = Box::new(move |it| {
            is_lost && matches!(it, Message::Hello(hello) if hello.budget.is_some())
        });
        let flows = Vec::from_iter((1..33).map(|from| network.stream(from, "a")));
        network.busy.clear();
        network.pass(10);
        network.status(flows[0]).decided.window
    };
    assert!(first_window(false) * 4 < first_window(true));
}

#[test]
fn an_offer_is_relayed_only_to_the_same_user() {
    let is_relayed = |receivers_uid| {
        let mut network = Network::new(2, "[]");
        let receiver = network.register((0, 1), (receivers_uid, "a"), 5);
        let sender = network.register((1, 0), (7, "a"), 5);
        network.hosts[1].send_offer(sender, vec![1, 2, 3]);
        network.pass(2);
        network.paired == [(0, receiver)]
    };
    assert_eq!([7, 8].map(is_relayed), [true, false]);
}

//! Replays the input files of the HPCC authors' ns-3 simulator and its descendants, under its model of a NIC.

mod config;
mod unused;

use crate::endpoint::nic::{Model, Nic, Quirks};
use crate::network::{Connection, Happening, Network, QpId, Rules, Stuck};
use crate::trace::Observer;
use config::Config;
use rocecc_core::cc::{self, Signal};
use rocecc_core::units::{Bytes, Span, Time};
use rocecc_model::fabric::{
    self, Damage, Fault, Link, NodeId, Path, Pfc, Routes, Topology, Tuple, hpcc_address,
};
use rocecc_model::report::{Run, Setup};
use rocecc_model::scenario::document::read_text;
use rocecc_model::scenario::flows::{self, Flow};
use rocecc_model::scenario::topology_file::{self, TopologyFile};
use rocecc_model::scenario::{Error, Transport};
use rocecc_model::workload::FlowRecord;
use std::collections::{HashMap, HashSet};
use std::io;

/// The HPCC simulator's packets have no preamble, gap or checksum.
const HEADER: u64 = 48;
const ACK: u32 = 46;
const SHORTEST_FRAME: u32 = 60;
const FIRST_PORT: u16 = 10_000;
const MAX_FILE_BYTES: u64 = 1 << 26;
/// The tokens of the driver's timers.
const NEXT_START: usize = 0;
const STOP: usize = 1;

/// A topology, flows and settings that fit together.
pub struct Replay {
    topology: Topology,
    config: Config,
    flows: Vec<Planned>,
    longest_rtt: Span,
    warnings: Vec<String>,
}

struct Planned {
    flow: Flow,
    tuple: Tuple,
    /// Its completion time on an idle fabric.
    ideal: Span,
}

/// A run's figures, and the completion time of each flow in the order in which they ended.
pub struct Outcome {
    pub run: Run,
    completions: Vec<(usize, Span)>,
}

/// As the HPCC simulator reckons it: the payload's time on each link once, and its delay twice.
fn base_rtt(path: &Path, mtu: u32) -> Span {
    path.round_trip(Bytes::new(mtu.into()), Bytes::ZERO)
}

impl Replay {
    pub fn load(
        topology_file: &std::path::Path,
        flow_file: &std::path::Path,
        config_file: Option<&std::path::Path>,
    ) -> Result<Self, Error> {
        let name = topology_file.display().to_string();
        let TopologyFile { mut topology, nvswitches, warning, .. } =
            topology_file::parse(&name, &read_text(topology_file, MAX_FILE_BYTES)?)?;
        let routes = Routes::new(&topology, 0).map_err(|error| Error::new(&name, error))?;
        let (flows, surplus) = flows::read_with_warning(flow_file, topology.nodes())?;
        let mut config = Config::published(topology.host_rate());
        if let Some(file) = config_file {
            let name = file.display().to_string();
            config.read(&name, &read_text(file, MAX_FILE_BYTES)?)?;
            let has_switch = |link: &&Link| link.ends.iter().any(|&end| !topology.is_host(end));
            config.check_marking(
                &name,
                topology.links.iter().filter(has_switch).map(|link| link.cable.rate),
            );
        }
        for link in topology.links.iter_mut().filter(|link| link.cable.loss == 0.0) {
            link.cable.loss = config.error_rate;
        }
        let flows = plan(flows, &topology, &routes, &nvswitches, config.mtu)
            .map_err(|problem| Error::new(flow_file.display(), format!("{problem} in {name}")))?;
        let longest_rtt = routes.longest(&topology, |path| base_rtt(path, config.mtu));
        if let Some((at, ends)) = config.link_down {
            let fault = Fault::new(ends, Damage::Down, Time::ZERO..Time::NEVER);
            if let Err(problem) = check_survival(&topology, &flows, &fault) {
                config.link_down = None;
                config.warnings.push(format!(
                    "LINK_DOWN at {at} is left out, which changes the result: {problem}"
                ));
            }
        }
        let warnings =
            warning.into_iter().chain(surplus).chain(config.warnings.drain(..)).collect();
        Ok(Self { topology, config, flows, longest_rtt, warnings })
    }

    /// The config file's algorithm.
    pub fn algorithm(&self) -> Option<cc::Name> {
        self.config.cc.clone().ok().flatten()
    }

    /// What to run if the user names no algorithm. Fails if `CC_MODE` names one that we lack.
    pub fn default_algorithm(&self) -> Result<cc::Name, Error> {
        Ok(self.config.cc.clone()?.unwrap_or(cc::Name::Hpcc))
    }

    /// Where the files probably do not say what was meant, or ask for what is not modelled.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The fabric, for a report.
    pub fn setup(&self, name: &str) -> Setup {
        let Config { mtu, buffer, pfc, .. } = self.config;
        Setup::of_graph(name, &self.topology, mtu, buffer, pfc)
    }

    /// About how much memory one run takes, unless most of its flows are under way at once.
    pub fn memory_needed(&self) -> Bytes {
        crate::memory::of_fabric(&self.topology) + crate::memory::FLOW * self.flows.len() as u64
    }

    /// The config file's keys that have no effect, and would not change the result in ns-3.
    pub fn ignored_keys(&self) -> &[String] {
        &self.config.ignored
    }

    pub fn total_bytes(&self) -> Bytes {
        self.flows.iter().map(|planned| planned.flow.size).sum()
    }

    /// Time counts from the start of the first flow.
    fn origin(&self) -> Span {
        self.flows[0].flow.start
    }

    pub fn run(
        &self,
        name: cc::Name,
        seed: u64,
        observer: &mut dyn Observer,
    ) -> anyhow::Result<Outcome> {
        let config = &self.config;
        let rules = Rules {
            overhead: HEADER as u32,
            ack_size: ACK,
            padded_ack_size: SHORTEST_FRAME,
            ack_every: 1,
            ..Rules::roce(Transport::Hardware, config.mtu)
        };
        let nic = Nic::new(Model {
            params: config.params.clone(),
            base_rtt: config.global_rtt.then_some(self.longest_rtt),
            pint_base: config.pint_base,
            hpcc_simulator: Some(Quirks {
                int_multiple: config.int_multiple,
                window: config.window(),
            }),
        });
        let fabric = self.fabric(name, seed);
        let mut network = Network::new(&fabric, rules, nic, observer)?;
        let fail = |(at, ends)| {
            Fault::new(ends, Damage::Down, Time::ZERO + (at - self.origin())..Time::NEVER)
        };
        network
            .hosts
            .fabric
            .schedule_faults(&fabric, config.link_down.map(fail).into_iter().collect());
        let completions = self.drive(&mut network, name)?;
        let run = network.finish(Run::new(name, seed));
        let record = |&(index, completion): &(usize, Span)| {
            let Planned { flow, ideal, .. } = &self.flows[index];
            FlowRecord { size: flow.size, completion, ideal: *ideal }
        };
        let mut run = run.with_flows(completions.iter().map(record).collect());
        let unfinished = self.flows.len() - completions.len();
        if unfinished > 0 {
            run.extra.insert("unfinished_flows".into(), unfinished.into());
            run.warnings.push(format!("{unfinished} flows had not ended by SIMULATOR_STOP_TIME"));
        }
        Ok(Outcome { run, completions })
    }

    fn fabric(&self, name: cc::Name, seed: u64) -> fabric::Config {
        let mut fabric = fabric::Config {
            buffer: self.config.buffer,
            pfc: self.config.pfc.then_some(Pfc {
                lossless: u8::MAX,
                min_headroom_factor: 3.0,
                pauses_acks: !self.config.prioritises_acks(name),
            }),
            base_rtt: self.longest_rtt,
            pint_base: (name.signal() == Some(Signal::Pint)).then_some(self.config.pint_base),
            facc: name.signal() == Some(Signal::Notice),
            seed,
            whole_nanoseconds: true,
            ..fabric::Config::new(self.topology.clone(), Bytes::new(self.config.mtu.into()))
        };
        fabric.mark_by_rate(|rate| self.config.marking(name, rate));
        fabric
    }

    fn drive(
        &self,
        network: &mut Network<'_, Nic>,
        cc: cc::Name,
    ) -> Result<Vec<(usize, Span)>, Stuck> {
        let start = |planned: &Planned| Time::ZERO + (planned.flow.start - self.origin());
        if let Some(stop) = self.config.stop {
            network.set_timer(Time::ZERO + (stop - self.origin()), STOP);
        }
        network.set_timer(Time::ZERO, NEXT_START);
        let (mut qps, mut completions) = (Vec::<QpId>::new(), Vec::new());
        while completions.len() < self.flows.len() {
            match network.advance()? {
                Happening::Timer(STOP) => break,
                Happening::Timer(_) => {
                    while let Some(planned) = self.flows.get(qps.len()) {
                        if start(planned) > network.now() {
                            network.set_timer(start(planned), NEXT_START);
                            break;
                        }
                        let (tuple, priority) = (planned.tuple, planned.flow.priority);
                        let qp = network.open(Connection {
                            tuple,
                            priority,
                            cc,
                            job: 0,
                            paths: 1,
                            paced: true,
                        });
                        network.send(qp, planned.flow.size, qps.len() as u64);
                        qps.push(qp);
                    }
                }
                Happening::Acknowledged(token) => {
                    let index = token as usize;
                    network.close(qps[index]);
                    completions.push((index, network.now() - start(&self.flows[index])));
                }
                Happening::Arrived(_) | Happening::Room(_) => {}
            }
        }
        Ok(completions)
    }

    /// Writes `sip dip sport dport bytes start_ns fct_ns ideal_ns` for each flow that ended.
    pub fn write_fct(&self, outcome: &Outcome, out: &mut impl io::Write) -> io::Result<()> {
        for &(index, completion) in &outcome.completions {
            let Planned { flow, tuple, ideal } = &self.flows[index];
            let [src, dst] = [tuple.src, tuple.dst].map(hpcc_address);
            let [start, fct, ideal] = [flow.start, completion, *ideal].map(Span::as_nanos);
            let (ports, size) = ((tuple.src_port, tuple.dst_port), flow.size.get());
            writeln!(
                out,
                "{src:08x} {dst:08x} {} {} {size} {start} {fct} {ideal}",
                ports.0, ports.1
            )?;
        }
        Ok(())
    }
}

/// Why the flows could not run to their ends without the link that `fault` strikes, if so.
fn check_survival(topology: &Topology, flows: &[Planned], fault: &Fault) -> Result<(), String> {
    let are_down: Vec<bool> = topology.links.iter().map(|link| fault.strikes(link.ends)).collect();
    let [a, b] = fault.ends;
    if !are_down.contains(&true) {
        return Err(format!("no link joins nodes {a} and {b}"));
    }
    let routes = Routes::avoiding(topology, 0, &are_down).map_err(|error| error.to_string())?;
    match flows.iter().find(|planned| routes.path(&planned.tuple).is_none()) {
        Some(Planned { tuple, .. }) => {
            Err(format!("it would cut host {} off from host {}", tuple.src, tuple.dst))
        }
        None => Ok(()),
    }
}

/// Gives each flow its source port and ideal time, or says what keeps one from running.
fn plan(
    flows: Vec<Flow>,
    topology: &Topology,
    routes: &Routes,
    nvswitches: &HashSet<NodeId>,
    mtu: u32,
) -> Result<Vec<Planned>, String> {
    let mut next_port = HashMap::new();
    let servers: HashMap<NodeId, NodeId> = (topology.links.iter())
        .flat_map(|&Link { ends: [a, b], .. }| [(a, b), (b, a)])
        .filter(|(_, switch)| nvswitches.contains(switch))
        .collect();
    let takes_nvlink = |tuple: Tuple| {
        routes
            .next_hop(tuple.src, &tuple)
            .is_some_and(|port| nvswitches.contains(&routes.peer(port)))
    };
    let place = |flow: Flow| {
        let (src, dst) = (flow.src as NodeId, flow.dst as NodeId);
        if let Some(node) = [src, dst].into_iter().find(|&node| !topology.is_host(node)) {
            return Err(format!(
                "a flow runs from node {src} to node {dst}, but {node} is a switch"
            ));
        }
        let port = next_port.entry((src, dst)).or_insert(FIRST_PORT);
        let from = |src_port| Tuple { src, dst, src_port, dst_port: flow.port };
        let mut tuple = from(*port);
        // SimAI prefers NVLink to a path of the same length through the ToR. Here the hash
        // chooses, so a flow within a server skips the source ports that would take it there.
        if servers.contains_key(&src) && servers.get(&src) == servers.get(&dst) {
            let mut later = (0..=u16::MAX).map(|skipped| from(port.wrapping_add(skipped)));
            tuple =
                later.find(|it| takes_nvlink(*it) && takes_nvlink(it.reversed())).unwrap_or(tuple);
        }
        *port = tuple.src_port.wrapping_add(1);
        let path = routes.path(&tuple).ok_or_else(|| {
            format!(
                "the topology is disconnected: a flow has no path from host {src} to host {dst} (only switches forward)"
            )
        })?;
        let headers = Bytes::new(HEADER * flow.size.get().div_ceil(mtu.into()));
        let ideal = base_rtt(&path, mtu) + (flow.size + headers) / path.bottleneck();
        Ok(Planned { flow, tuple, ideal })
    };
    flows.into_iter().map(place).collect()
}

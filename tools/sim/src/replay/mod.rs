//! Replays the input files of the HPCC authors' ns-3 simulator, under its model of a NIC.

mod config;
mod topology;

use crate::endpoint::nic::{Model, Nic, Quirks};
use crate::network::{Connection, Happening, Network, QpId, Rules, Stuck};
use crate::trace::Observer;
use config::Config;
use rocecc::cc::{self, Signal};
use rocecc::fabric::{self, NodeId, Path, Pfc, Routes, Topology, Tuple, hpcc_address};
use rocecc::report::{FlowSummary, Run};
use rocecc::scenario::document::read_text;
use rocecc::scenario::flows::{self, Flow};
use rocecc::scenario::{Error, Transport};
use rocecc::units::{Bytes, Span, Time};
use rocecc::workload::FlowRecord;
use std::collections::HashMap;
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
        let mut topology = topology::parse(&name, &read_text(topology_file, MAX_FILE_BYTES)?)?;
        let routes = Routes::new(&topology, 0).map_err(|error| Error::new(&name, error))?;
        let flows = flows::read(flow_file, topology.nodes())?;
        let mut config = Config::published(topology.host_rate());
        if let Some(file) = config_file {
            config.read(&file.display().to_string(), &read_text(file, MAX_FILE_BYTES)?)?;
        }
        for link in topology.links.iter_mut().filter(|link| link.cable.loss == 0.0) {
            link.cable.loss = config.error_rate;
        }
        let flows = plan(flows, &topology, &routes, config.mtu)
            .map_err(|problem| Error::new(flow_file.display(), format!("{problem} in {name}")))?;
        let longest_rtt = routes.longest(&topology, |path| base_rtt(path, config.mtu));
        Ok(Self { topology, config, flows, longest_rtt })
    }

    /// The config file's algorithm.
    pub fn algorithm(&self) -> Option<cc::Name> {
        self.config.cc
    }

    /// The config file's keys that have no effect.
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
        let mut network = Network::new(&self.fabric(name, seed), rules, nic, observer)?;
        let completions = self.drive(&mut network, name)?;
        let mut run = network.finish(Run::new(name, seed));
        let record = |&(index, completion): &(usize, Span)| {
            let Planned { flow, ideal, .. } = &self.flows[index];
            FlowRecord { size: flow.size, completion, ideal: *ideal }
        };
        run.flows = FlowSummary::new(completions.iter().map(record).collect());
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
            pfc: Some(Pfc {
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

/// Gives each flow its source port and ideal time, or says what keeps one from running.
fn plan(
    flows: Vec<Flow>,
    topology: &Topology,
    routes: &Routes,
    mtu: u32,
) -> Result<Vec<Planned>, String> {
    let mut next_port = HashMap::new();
    let place = |flow: Flow| {
        let (src, dst) = (flow.src as NodeId, flow.dst as NodeId);
        if let Some(node) = [src, dst].into_iter().find(|&node| !topology.is_host(node)) {
            return Err(format!(
                "a flow runs from node {src} to node {dst}, but {node} is a switch"
            ));
        }
        let port = next_port.entry((src, dst)).or_insert(FIRST_PORT);
        let tuple = Tuple { src, dst, src_port: *port, dst_port: flow.port };
        *port = port.wrapping_add(1);
        let path = routes.path(&tuple).ok_or_else(|| {
            format!(
                "the topology is disconnected: a flow has no path from host {src} to host {dst}"
            )
        })?;
        let headers = Bytes::new(HEADER * flow.size.get().div_ceil(mtu.into()));
        let ideal = base_rtt(&path, mtu) + (flow.size + headers) / path.bottleneck();
        Ok(Planned { flow, tuple, ideal })
    };
    flows.into_iter().map(place).collect()
}

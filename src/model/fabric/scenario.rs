//! The fabric that a scenario describes.

use super::{Cable, Config, Fabric, PINT_BASE, Pfc, Topology};
use crate::scenario::{self, Clos, Endpoint, Firmware, Scenario};
use rocecc_core::cc::{self, Marking, Signal};
use rocecc_core::pacer::default_chunk;
use rocecc_core::units::{Bytes, PACKET_OVERHEAD, Rate, Span};

/// An acknowledgement on the wire: the headers of any packet, and four bytes more.
pub const ACK_SIZE: Bytes = Bytes::new(PACKET_OVERHEAD.get() + 4);

impl Config {
    /// The switches of `scenario`, set up for a run under `algorithm`. They compute PINT and FACC
    /// only if the run or one of its jobs asks for it: see [`Config::with_every_signal`].
    pub fn for_scenario(scenario: &Scenario, algorithm: cc::Name, seed: u64) -> Self {
        let fabric = &scenario.fabric;
        let mtu = Bytes::new(fabric.mtu.into());
        let of_jobs = scenario.jobs.iter().filter_map(|job| job.cc);
        let used: Vec<cc::Name> = std::iter::once(algorithm).chain(of_jobs).collect();
        let needs = |signal| used.iter().any(|name| name.signal() == Some(signal));
        let mut config = Self {
            buffer: fabric.buffer,
            pfc: fabric.pfc.then(Pfc::default),
            base_rtt: fabric.longest_round_trip(mtu),
            pint_base: needs(Signal::Pint).then_some(PINT_BASE),
            facc: needs(Signal::Notice),
            loss: fabric.loss,
            seed,
            path_seed: seed,
            ..Self::new(fabric.wiring(), mtu)
        };
        // Switches are set up for the firmware, if there is one, whatever runs above it.
        let has_firmware = scenario.host.firmware != Firmware::None;
        let chunk = match scenario.control.endpoint {
            _ if has_firmware => Bytes::ZERO,
            Endpoint::Nic => Bytes::ZERO,
            Endpoint::Userspace => {
                scenario.control.chunk.unwrap_or(default_chunk(fabric.link_rate))
            }
        };
        let reads_marks =
            |name: &&cc::Name| matches!(name.signal(), Some(Signal::Cnp | Signal::Echo));
        let marker = match has_firmware {
            true => cc::Name::Dcqcn,
            false => *used.iter().find(reads_marks).unwrap_or(&algorithm),
        };
        let base_rtt = config.base_rtt;
        config.mark_by_rate(|link_rate: Rate| {
            let suited = marker.marking(&cc::Path { link_rate, base_rtt, mtu, chunk });
            Some(fabric.ecn.over(suited))
        });
        config
    }

    /// For a fabric whose hosts may change their algorithm while it runs.
    pub fn with_every_signal(self) -> Self {
        Self { pint_base: Some(PINT_BASE), facc: true, ..self }
    }
}

impl<P> Fabric<P> {
    /// Sets when the switches pause and resume. Call it before the first packet.
    pub fn set_pause_thresholds(&mut self, pause: &scenario::Pause) {
        let hosts = self.ports.iter().filter(|port| !port.stats.on_switch);
        let host_rate = hosts.fold(Rate::UNLIMITED, |slowest, port| slowest.min(port.stats.rate));
        for port in &mut self.ports {
            let doublings = (port.stats.rate / host_rate).log2().ceil() as u8;
            port.allowance.shift = (-pause.alpha.log2() as u8).saturating_sub(doublings);
        }
        for pool in &mut self.pools {
            pool.ceiling = pause.xoff.map_or(u64::MAX, Bytes::get);
            pool.resume_offset = pause.xon_offset.get();
        }
    }
}

impl scenario::Fabric {
    /// The hosts come first, then the ToRs, the spines pod by pod, and the cores.
    pub fn wiring(&self) -> Topology {
        let switches = match &self.topology {
            scenario::Topology::Star => 1,
            scenario::Topology::Dumbbell => 2,
            scenario::Topology::Clos(clos) => clos.tors + clos.spines * (clos.pods + clos.cores),
            scenario::Topology::Listed(listed) => return listed.wiring.clone(),
        };
        let access = Cable::new(self.link_rate, self.link_delay);
        let trunk = Cable::new(self.trunk_rate, self.trunk_delay);
        let mut wiring = Topology::racks(self.hosts, switches, access, |it| self.edge_switch(it));
        let mut connect = |a, b| wiring.connect(self.hosts + a, self.hosts + b, trunk);
        match self.topology {
            scenario::Topology::Dumbbell => connect(0, 1),
            scenario::Topology::Clos(clos @ Clos { tors, spines, pods, cores, .. }) => {
                for tor in 0..tors {
                    (0..spines)
                        .for_each(|nth| connect(tor, tors + clos.pod_of(tor) * spines + nth));
                }
                for spine in 0..pods * spines {
                    let first = tors + pods * spines + spine % spines * cores;
                    (first..first + cores).for_each(|core| connect(tors + spine, core));
                }
            }
            _ => {}
        }
        wiring
    }

    fn longest_round_trip(&self, mtu: Bytes) -> Span {
        match &self.topology {
            scenario::Topology::Listed(listed) => (listed.routes).longest(&listed.wiring, |path| {
                path.round_trip(mtu + PACKET_OVERHEAD, Bytes::ZERO)
            }),
            // The first and the last host are as far apart as any.
            _ => self.ideal_completion(0, self.hosts - 1, mtu),
        }
    }
}

impl scenario::Ecn {
    /// The scenario's thresholds win, and one that it leaves out gives way to the other.
    pub fn over(&self, suited: Marking) -> Marking {
        let kmin = self.kmin.unwrap_or(suited.kmin.min(self.kmax.unwrap_or(Bytes::MAX)));
        let kmax = self.kmax.unwrap_or(suited.kmax.max(kmin));
        Marking { kmin, kmax, pmax: self.pmax.unwrap_or(suited.pmax) }
    }
}

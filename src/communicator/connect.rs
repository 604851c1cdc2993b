//! Connecting a group's ranks by RDMA.

use super::allreduce::Collectives;
use super::paced_qp::{PacedQp, Purpose, Request};
use super::pacing::Pacing;
use super::transport::{Peer, Transport};
use super::waiting::{WAKE_LATENESS, has_own_core};
use super::{Communicator, Error, Group, MAX_QPS, Options, Wait};
use rand::{RngCore, SeedableRng};
use rocecc_client::clock::Clock;
use rocecc_client::verbs::{
    CompletionQueue, Connection, Device, Gid, Mtu, QueuePair, Route, TrafficClass,
};
use rocecc_client::{self as client, Client, Registration};
use rocecc_core::collective::Paths;
use rocecc_core::pacer;
use rocecc_core::units::Span;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, time::Duration};

/// Completions for all of a rank's queues together. Soft-RoCE allows no more.
const COMPLETIONS: u32 = 32_000;

/// How long a first packet may take to be acknowledged, unless the QP's own timeout is longer.
const PATH_CHECK: Duration = Duration::from_secs(5);

/// What one end of a pair tells the other.
#[derive(Serialize, Deserialize)]
struct Offer {
    gid: Gid,
    mtu: Mtu,
    qps: Vec<u32>,
}

impl Communicator {
    /// Every member of the group must call it.
    pub fn connect(mut group: Group, device: &Device, options: Options) -> Result<Self, Error> {
        let has_own_core = has_own_core(&mut group)?;
        let setup = Setup::new(&group, device, &options, has_own_core);
        let (setup, completions, pacing) = setup.map_err(|error| group.abort(&error))?;
        let mut this = Self {
            collectives: Collectives::new(options.schedules.clone(), options.qps, &group),
            device: device.clone(),
            class: setup.class,
            warnings: Vec::new(),
            transport: Transport::new(group, completions, pacing, setup.clock, setup.wait),
        };
        this.start(setup, &options).map_err(|error| this.transport.group.abort(&error))?;
        Ok(this)
    }

    fn start(&mut self, mut setup: Setup, options: &Options) -> Result<(), Error> {
        let mtu = options.mtu.map_or(self.device.mtu(), |mtu| mtu.min(self.device.mtu()));
        let offer = |(peer, qps): &(usize, Vec<QueuePair>)| {
            let qps = qps.iter().map(QueuePair::number).collect();
            (*peer, Offer { gid: self.device.gid(), mtu, qps })
        };
        let offers: Vec<_> = setup.qps.iter().map(offer).collect();
        let answers = self.group().exchange(&offers)?;
        for ((peer, qps), answer) in std::mem::take(&mut setup.qps).into_iter().zip(answers) {
            self.check_answer(peer, qps.len(), mtu, &answer)?;
            self.add_peer(
                peer,
                qps,
                &Offer { mtu: mtu.min(answer.mtu), ..answer },
                &setup,
                options,
            )?;
        }
        // No packet may reach a queue pair that is not ready, or it would be sent again.
        self.group().barrier()?;
        if options.checks_paths {
            self.check_paths(options, setup.clock)?;
        }
        let pacing = &mut self.transport.pacing;
        (0..pacing.qps().len()).for_each(|index| pacing.register(index));
        self.group().barrier()
    }

    fn check_answer(
        &mut self,
        peer: usize,
        qps: usize,
        mtu: Mtu,
        answer: &Offer,
    ) -> Result<(), Error> {
        let (peer, gid) = (self.transport.group.job_rank(peer), self.device.gid());
        if answer.qps.len() != qps {
            let theirs = answer.qps.len();
            return Err(Error::Usage(format!(
                "it opens {qps} QPs per peer, but rank {peer} {theirs}"
            )));
        }
        if gid.ip().is_ipv4() != answer.gid.ip().is_ipv4() {
            return Err(Error::Usage(format!(
                "its GID {gid} and rank {peer}'s {} are of different address families. GID indexes \
                 differ between hosts: leave the index unset, or give each host its own",
                answer.gid
            )));
        }
        if mtu < answer.mtu && self.warnings.is_empty() {
            self.warnings.push(format!(
                "its MTU is {mtu}, but rank {peer}'s is {}, so they use {mtu}. For the larger one, \
                 this interface needs an MTU of at least {}",
                answer.mtu,
                u32::from(answer.mtu) + Mtu::HEADERS
            ));
        }
        Ok(())
    }

    fn add_peer(
        &mut self,
        peer: usize,
        qps: Vec<QueuePair>,
        agreed: &Offer,
        setup: &Setup,
        options: &Options,
    ) -> Result<(), Error> {
        let Transport { pacing, peers, group, .. } = &mut self.transport;
        let (first, mtu) = (pacing.qps().len(), agreed.mtu);
        let labels = flow_labels(options, group.job_rank(group.rank()), group.job_rank(peer));
        for ((qp, &peer_qp), flow_label) in qps.into_iter().zip(&agreed.qps).zip(labels) {
            let (class, service_level) = (self.class, options.service_level);
            let registration = Registration {
                port: self.device.port().number,
                gid: self.device.gid().0.octets(),
                peer_gid: agreed.gid.0.octets(),
                qpn: qp.number(),
                peer_qpn: peer_qp,
                mtu: mtu.bytes(),
                traffic_class: class.0,
                flow_label,
            };
            let traits = client::Traits::new(service_level, false);
            let route = Route { service_level, flow_label, ..Route::new(agreed.gid, class) };
            let retry = options.retry.dilated(setup.clock.dilation());
            qp.connect(&Connection { route, peer_qp, mtu, retry })?;
            let wake_slack = match setup.wait {
                Wait::Sleep => setup.clock.to_fabric(WAKE_LATENESS),
                _ => Span::ZERO,
            };
            let config = pacer::Config { mtu: mtu.bytes(), slots: setup.sends, wake_slack };
            let qp = pacing.add(peer, qp, mtu, (registration, traits), config);
            (0..setup.receives).try_for_each(|_| qp.expect_immediate())?;
        }
        peers.insert(
            peer,
            Peer::new(peer, first..pacing.qps().len(), Paths::new(options.spread, options.qps)),
        );
        Ok(())
    }

    /// Sends a tiny packet over every link, then a full one.
    fn check_paths(&mut self, options: &Options, clock: Clock) -> Result<(), Error> {
        let target = self.allocate(Mtu::MAX.get())?;
        let wait = clock.to_fabric(PATH_CHECK.min(self.transport.group.timeout()));
        let wait = wait.max(Span::from(options.retry.wait() * 4).min(Span::secs(30)));
        for is_full in [false, true] {
            for index in 0..self.transport.pacing.qps().len() {
                let PacedQp { peer, mtu, .. } = self.transport.pacing.qps()[index];
                let (memory, to) = (target.memory().clone(), target.at(peer).unwrap_or_default());
                let range = 0..if is_full { mtu.get() } else { 1 };
                let request = Request { memory, range, to, immediate: None, purpose: Purpose::Own };
                self.transport.send(peer, Some(index % options.qps), request)?;
            }
            self.transport.is_trying_mtu = is_full;
            self.transport.drive(clock.now() + wait, None, Transport::is_idle)?;
            if let Some(link) = self.transport.pacing.qps().iter().position(|link| !link.is_idle())
            {
                return Err(self
                    .transport
                    .broken(link, "no packet is acknowledged, though TCP works"));
            }
        }
        self.transport.is_trying_mtu = false;
        self.transport.take_reports();
        self.group().barrier()
    }
}

/// What a rank can prepare before it hears from its peers.
struct Setup {
    clock: Clock,
    wait: Wait,
    class: TrafficClass,
    sends: u32,
    receives: u32,
    qps: Vec<(usize, Vec<QueuePair>)>,
}

impl Setup {
    fn new(
        group: &Group,
        device: &Device,
        options: &Options,
        has_own_core: bool,
    ) -> Result<(Self, CompletionQueue, Pacing), Error> {
        let clock = options.clock.map_or_else(Clock::from_env, Ok);
        let clock = clock.map_err(|error| Error::Usage(error.to_string()))?;
        let peers = peers(group, options)?;
        let links = (peers.len() * options.qps).max(1) as u32;
        let sends = (COMPLETIONS / links / 3).clamp(8, (512 / options.qps as u32).max(64));
        let completions = CompletionQueue::new(device, 3 * sends * links)?;
        let open = |peer| {
            let qps = (0..options.qps).map(|_| QueuePair::new(&completions, sends, 2 * sends));
            Ok((peer, qps.collect::<Result<_, _>>()?))
        };
        let qps = peers.into_iter().map(open).collect::<Result<_, Error>>()?;
        let client = options.paced.then(|| {
            let usual = client::Options::new(&device.port().device, clock);
            let job = options.job.clone().unwrap_or(usual.job.clone());
            Client::connect(client::Options { job, cc: options.cc, ..usual })
        });
        let own = options.traffic_class.0;
        let class = TrafficClass(client.as_ref().map_or(own, |client| client.traffic_class(own)));
        let wait = match options.wait {
            Wait::Adaptive if !has_own_core || clock.dilation() > 1.0 => Wait::Sleep,
            asked => asked,
        };
        let pacing = Pacing::new(client, options.chunk);
        Ok((Self { clock, wait, class, sends, receives: 2 * sends, qps }, completions, pacing))
    }
}

fn peers(group: &Group, options: &Options) -> Result<BTreeSet<usize>, Error> {
    let (rank, ranks) = (group.rank(), group.ranks());
    if !(1..=MAX_QPS).contains(&options.qps) {
        return Err(Error::Usage(format!("QPs per peer must be from 1 to {MAX_QPS}")));
    }
    if options.peers.iter().any(|&peer| peer >= ranks || peer == rank)
        || !options.schedules.iter().all(|schedule| schedule.fits(ranks))
    {
        return Err(Error::Usage(format!("peers and clusters must be other ranks below {ranks}")));
    }
    let scheduled = options.schedules.iter().flat_map(|schedule| schedule.peers(rank, ranks));
    Ok(scheduled.chain(options.peers.iter().copied()).collect())
}

/// The same at both ends, so that acknowledgements and data share a UDP port. Labels below 2^14
/// become that port unchanged, so consecutive ones give each connection its own.
fn flow_labels(options: &Options, rank: usize, peer: usize) -> impl Iterator<Item = u32> + use<> {
    let pair = (rank.min(peer) << 16 | rank.max(peer)) as u64;
    let drawn = rand_pcg::Pcg64::seed_from_u64(options.seed.rotate_left(32) ^ pair).next_u32();
    options.flow_label.unwrap_or(1 + drawn % ((1 << 14) - 1 - MAX_QPS as u32))..
}

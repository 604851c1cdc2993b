//! Who sends what through each port, from one sample of all daemons.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use rocecc_core::cc::Signal;
use rocecc_core::control::Condition;
use rocecc_core::units::{Bytes, Rate, Span};

use super::finding::Culprit;
use crate::sample::{Device, Flow, Rates, Sample, micros};

/// A flow that has work for less of the time does not slow its job.
const LEAST_BUSY: f64 = 0.01;
/// A flow is held by its limits if it waits on them for this much of its busy time.
const HELD: f64 = 0.25;
/// A queue of this many base RTTs is more than a host's jitter.
const SHORTEST_QUEUE: f64 = 0.2;
/// Congestion control may leave a congested port idle for the rest of the time.
const FULL: f64 = 0.75;
/// Other traffic matters from this share of a link, which acknowledgements never reach.
const NOTABLE: f64 = 0.1;
/// Headers as a share of payload: for full packets, and the most that is allowed for.
const USUAL_HEADERS: f64 = 0.02;
const MOST_HEADERS: f64 = 0.1;
const LEAST_REPEATED: Bytes = Bytes::kib(64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    In,
    Out,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::In, Self::Out];
}

/// A device's index in the sample, and one direction of its link.
pub type Port = (usize, Direction);

/// A flow that has rates, with the devices between which its data goes.
pub struct Transfer<'a> {
    pub flow: &'a Flow,
    pub rates: Rates,
    /// `None` if its host was not asked, or did not answer.
    pub peer: Option<usize>,
    /// It carries only small messages for a job that has bulk data too, as a QP for NCCL's
    /// clear-to-sends does. Few of them complete, so it looks busy all the time.
    pub is_signalling: bool,
}

impl Transfer<'_> {
    /// The device that its data leaves, or enters.
    pub fn end(&self, direction: Direction) -> Option<usize> {
        let is_own = (direction == Direction::Out) != self.flow.health.reads;
        if is_own { Some(self.flow.device) } else { self.peer }
    }

    /// It has work that crosses the network.
    pub fn is_active(&self) -> bool {
        self.rates.busy >= LEAST_BUSY && !self.is_signalling && self.peer != Some(self.flow.device)
    }

    pub fn is_throttled(&self) -> bool {
        self.is_active() && self.rates.throttled >= self.rates.busy * HELD
    }

    pub fn is_capped(&self) -> bool {
        self.is_throttled() && self.flow.health.cap.is_some()
    }

    pub fn is_stalled(&self) -> bool {
        self.flow.health.condition == Condition::Stalled
    }

    /// The payload that one retransmission may repeat.
    fn in_flight(&self) -> Bytes {
        let status = &self.flow.status;
        let round_trip = self.base_rtt().unwrap_or_default() + self.rates.queue.unwrap_or_default();
        let usual = self.rates.goodput * round_trip.scale(self.rates.busy.max(LEAST_BUSY).recip());
        usual
            .max(Bytes::new(status.sent_bytes.saturating_sub(status.acked_bytes)))
            .max(LEAST_REPEATED)
    }

    pub fn base_rtt(&self) -> Option<Span> {
        self.flow.status.base_rtt_us.map(micros)
    }

    fn has_queue_of(&self, base_rtts: f64) -> bool {
        self.rates
            .queue
            .zip(self.base_rtt())
            .is_some_and(|(queue, base)| queue >= base.scale(base_rtts))
    }

    /// Whether something other than a limit of ours shows that its path is congested.
    pub fn meets_congestion(&self) -> bool {
        // Algorithms that read the switches' load leave no queue to see.
        let reads_load = matches!(self.flow.status.cc.signal(), Some(Signal::Int | Signal::Pint));
        self.has_queue_of(SHORTEST_QUEUE)
            || self.rates.signals_per_second > 0.0
            || reads_load && self.is_throttled() && !self.rates.was_gated
    }

    pub fn is_slowed_by_congestion(&self) -> bool {
        let is_slowed = self.is_throttled() && self.meets_congestion() || self.has_queue_of(1.0);
        self.is_active() && is_slowed && !self.is_capped() && !self.is_stalled()
    }
}

pub fn goodput(transfers: &[&Transfer<'_>]) -> Rate {
    transfers.iter().map(|transfer| transfer.rates.goodput).sum()
}

pub fn busy_share(transfers: &[&Transfer<'_>]) -> f64 {
    transfers
        .iter()
        .filter(|it| !it.is_signalling)
        .map(|transfer| transfer.rates.busy)
        .fold(0.0, f64::max)
}

/// The shares of a port that one job and all other traffic take, while that job has work.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub own: f64,
    pub others: f64,
}

impl Load {
    pub fn is_full(self) -> bool {
        self.own + self.others >= FULL
    }

    /// Whether the job would get notably more of the port without the others.
    pub fn is_contested(self) -> bool {
        self.is_full() && self.others >= NOTABLE && self.own < 1.0 - NOTABLE
    }
}

pub struct Traffic<'a> {
    pub devices: &'a [Device],
    pub transfers: Vec<Transfer<'a>>,
    /// How many hosts and devices did not answer.
    pub unanswered: usize,
    /// Each flow's device and QP number.
    qps: HashSet<(usize, u32)>,
    /// Indices into `transfers`.
    by_port: HashMap<Port, Vec<usize>>,
}

impl<'a> Traffic<'a> {
    pub fn new(Sample { devices, flows, unanswered }: &'a Sample) -> Self {
        let by_address: HashMap<_, _> = (devices.iter().enumerate())
            .flat_map(|(index, device)| device.status.addresses.iter().map(move |&it| (it, index)))
            .collect();
        let has_bulk: HashSet<_> =
            flows.iter().filter(|it| !it.health.is_small).map(|it| &it.job).collect();
        let transfer = |flow: &'a Flow| {
            Some(Transfer {
                flow,
                rates: flow.rates?,
                is_signalling: flow.health.is_small && has_bulk.contains(&flow.job),
                peer: by_address.get(&flow.status.peer).copied(),
            })
        };
        let transfers: Vec<_> = flows.iter().filter_map(transfer).collect();
        let mut by_port = HashMap::<Port, Vec<usize>>::new();
        for (index, transfer) in transfers.iter().enumerate() {
            for direction in Direction::BOTH {
                if let Some(device) = transfer.end(direction).filter(|_| transfer.is_active()) {
                    by_port.entry((device, direction)).or_default().push(index);
                }
            }
        }
        let qps = flows.iter().map(|flow| (flow.device, flow.status.qpn)).collect();
        Self { devices, transfers, unanswered: unanswered.len(), qps, by_port }
    }

    pub fn has_qp(&self, device: usize, qpn: u32) -> bool {
        self.qps.contains(&(device, qpn))
    }

    /// Each as `FROM to TO`, once.
    pub fn routes(&self, transfers: &[&Transfer<'_>]) -> Vec<String> {
        let route = |transfer: &&Transfer<'_>| {
            [Direction::Out, Direction::In].map(|end| self.name_of_end(transfer, end)).join(" to ")
        };
        Vec::from_iter(BTreeSet::from_iter(transfers.iter().map(route)))
    }

    pub fn link_rate(&self, device: usize) -> Rate {
        Rate::bps(self.devices[device].status.link_rate_bps)
    }

    /// The devices' names in the sample's order, each once.
    pub fn names(&self, devices: impl IntoIterator<Item = usize>) -> Vec<String> {
        BTreeSet::from_iter(devices).into_iter().map(|it| self.devices[it].name.clone()).collect()
    }

    /// A device's name, or else the address of the transfer's peer.
    pub fn name_of_end(&self, transfer: &Transfer<'_>, direction: Direction) -> String {
        let name = transfer.end(direction).map(|device| self.devices[device].name.clone());
        name.unwrap_or_else(|| transfer.flow.status.peer.to_string())
    }

    pub fn through(&self, port: Port) -> Vec<&Transfer<'a>> {
        self.by_port.get(&port).into_iter().flatten().map(|&index| &self.transfers[index]).collect()
    }

    /// What the port carries beyond the paced flows that are known, if that is notable.
    pub fn unpaced(&self, port @ (device, direction): Port) -> Option<Rate> {
        let rates = &self.devices[device].port;
        let all = if direction == Direction::Out { rates.sent? } else { rates.received? };
        // A port counts bytes after they are posted, and before they are acknowledged.
        let most = |transfer: &Transfer<'_>| transfer.rates.goodput.max(transfer.rates.posted);
        let paced: Rate = self.through(port).into_iter().map(most).sum();
        // Ports count packets that are sent again too.
        let mut repeated = BTreeMap::<usize, Bytes>::new();
        for transfer in self.through(port) {
            let most = repeated.entry(transfer.flow.device).or_default();
            *most = transfer.in_flight().max(*most);
        }
        let per_second =
            |device: usize| self.devices[device].port.retransmits_per_second.unwrap_or(0.0);
        let repeated: Rate =
            repeated.iter().map(|(&it, &bytes)| bytes / Span::secs(1) * per_second(it)).sum();
        (all > paced * (1.0 + MOST_HEADERS)
            + repeated.min(paced)
            + self.link_rate(device) * NOTABLE)
            .then(|| all - paced * (1.0 + USUAL_HEADERS))
    }

    /// Jobs that send in bursts are taken to overlap as far as they can.
    pub fn load(&self, port: Port, job: &str) -> Load {
        let mut by_job = BTreeMap::<&str, Vec<_>>::new();
        for transfer in self.through(port) {
            by_job.entry(&transfer.flow.job).or_default().push(transfer);
        }
        let own = by_job.remove(job).unwrap_or_default();
        let (link_rate, own_busy) = (self.link_rate(port.0), busy_share(&own).max(LEAST_BUSY));
        let share = |flows: &Vec<_>| goodput(flows) / link_rate / busy_share(flows).max(own_busy);
        let unpaced = self.unpaced(port).map_or(0.0, |rate| rate / link_rate);
        Load { own: share(&own), others: by_job.values().map(share).sum::<f64>() + unpaced }
    }

    /// The share of its sender's link that the transfer's job fills, while it has work that is not
    /// just waiting for the last acknowledgement of a burst.
    pub fn efficiency(&self, transfer: &Transfer<'_>) -> f64 {
        let device = transfer.flow.device;
        let Rates { busy, bursts, elapsed, .. } = transfer.rates;
        let waiting = transfer.base_rtt().unwrap_or_default() / elapsed * bursts as f64;
        let direction = if transfer.flow.health.reads { Direction::In } else { Direction::Out };
        let own = self.load((device, direction), &transfer.flow.job).own;
        own * busy / (busy - waiting).max(LEAST_BUSY)
    }

    /// The transfers summed by job and source, and then the unpaced senders, the fastest first.
    pub fn culprits<'t>(
        &self,
        transfers: impl IntoIterator<Item = &'t Transfer<'t>>,
        unpaced: impl IntoIterator<Item = (String, Rate)>,
    ) -> Vec<Culprit> {
        let mut sums = BTreeMap::<_, f64>::new();
        for transfer in transfers {
            let key = (Some(transfer.flow.job.clone()), self.name_of_end(transfer, Direction::Out));
            *sums.entry(key).or_default() += transfer.rates.goodput.as_bps();
        }
        sums.extend(unpaced.into_iter().map(|(from, rate)| ((None, from), rate.as_bps())));
        let mut culprits: Vec<_> = sums
            .into_iter()
            .map(|((job, from), rate_bps)| Culprit { job, from, rate_bps })
            .collect();
        culprits.sort_by(|a, b| b.rate_bps.total_cmp(&a.rate_bps));
        culprits
    }
}

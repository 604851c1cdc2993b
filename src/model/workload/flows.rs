//! Independent flows, each of which starts at its own time.

use std::sync::Arc;

use rand::Rng;
use rand_pcg::Pcg64;

use super::Via;
use super::rank::{Io, Pattern};
use super::{FlowRecord, Message};
use crate::scenario::{Arrivals, Fabric, Job};
use rocecc_core::units::{Bytes, Span, Time};

#[derive(Clone, Copy)]
pub(super) struct Planned {
    pub to: usize,
    pub size: Bytes,
    start: Span,
    ideal: Span,
}

/// What each rank sends, in order of its start.
pub(super) fn plan(
    arrivals: &Arrivals,
    job: &Job,
    fabric: &Fabric,
    mut random: Pcg64,
) -> Vec<Arc<[Planned]>> {
    let ranks = job.hosts.len();
    let mut plans = vec![Vec::new(); ranks];
    let mut add = |from: usize, to: usize, size, start| {
        let ideal = fabric.ideal_completion(job.hosts[from], job.hosts[to], size);
        plans[from].push(Planned { to, size, start, ideal });
    };
    match arrivals {
        Arrivals::Listed(flows) => {
            let rank_of = |host| job.hosts.partition_point(|&member| member < host);
            // Flow files start at 2 s by habit. Nobody wants to wait for that.
            flows.iter().for_each(|flow| {
                add(rank_of(flow.src), rank_of(flow.dst), flow.size, flow.start - flows[0].start)
            });
        }
        Arrivals::Random { sizes, load, duration } => {
            let mean_gap = sizes.mean() / (fabric.link_rate * (load * ranks as f64));
            let mut start = Span::ZERO;
            while start < *duration {
                let from = random.random_range(0..ranks);
                let to = (from + random.random_range(1..ranks)) % ranks;
                add(from, to, sizes.quantile(random.random()), start);
                start += mean_gap.scale(-(1.0 - random.random::<f64>()).ln());
            }
        }
    }
    plans.into_iter().map(Arc::from).collect()
}

pub(super) struct Host {
    flows: Arc<[Planned]>,
    origin: Time,
    started: usize,
    inbound: usize,
}

impl Host {
    pub fn new(flows: Arc<[Planned]>, inbound: usize) -> Self {
        Self { flows, origin: Time::ZERO, started: 0, inbound }
    }
}

impl Pattern for Host {
    fn begin(&mut self, io: &mut Io<'_>) {
        self.origin = io.now;
        self.on_timer(io);
    }

    fn ended(&mut self, io: &mut Io<'_>) -> bool {
        io.record.flows.len() == self.flows.len() && self.inbound == 0
    }

    fn on_timer(&mut self, io: &mut Io<'_>) {
        while let Some(flow) = self.flows.get(self.started) {
            if self.origin + flow.start > io.now {
                return io.wake(self.origin + flow.start);
            }
            io.post(
                flow.to,
                Message { tag: self.started as u64, size: flow.size, data: Vec::new() },
                Via::OwnConnection,
            );
            self.started += 1;
        }
    }

    fn on_sent(&mut self, id: u64, io: &mut Io<'_>) {
        let Planned { size, start, ideal, .. } = self.flows[id as usize];
        io.record.flows.push(FlowRecord {
            size,
            completion: io.now - (self.origin + start),
            ideal,
        });
    }

    fn on_received(&mut self, _from: usize, _message: Message, _io: &mut Io<'_>) {
        self.inbound -= 1;
    }
}

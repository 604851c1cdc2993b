//! A server: updates the blocks that it holds, and hands them on when told.

use std::collections::{BTreeMap, BTreeSet};

use super::{Layout, Move, VALUE, encode, model};
use crate::scenario::{Job, ParameterServer};
use crate::workload::Message;
use crate::workload::rank::{Io, Pattern};

pub(super) struct Server {
    keys: ParameterServer,
    host: usize,
    index: usize,
    layout: Layout,
    /// The blocks that are here. One on its way is in the layout before it is in this.
    blocks: BTreeMap<usize, Vec<f32>>,
    /// This iteration's gradients, by worker.
    gradients: BTreeMap<usize, Vec<f32>>,
    announced: Vec<Move>,
    updating: bool,
    updates: usize,
}

impl Server {
    pub fn new(job: &Job, keys: &ParameterServer, rank: usize, layout: Layout) -> Self {
        let index = rank - keys.workers;
        Self {
            keys: keys.clone(),
            host: job.hosts[rank],
            index,
            blocks: layout
                .blocks_of(index)
                .map(|block| (block, vec![0.0; layout.range(block).len()]))
                .collect(),
            layout,
            gradients: BTreeMap::new(),
            announced: Vec::new(),
            updating: false,
            updates: 0,
        }
    }

    fn speed(&self) -> f64 {
        let mut changes = self.keys.changes.iter();
        let latest =
            changes.rfind(|change| change.server == self.host && change.iteration <= self.updates);
        latest.map_or(self.keys.speeds[self.index], |change| change.speed)
    }

    fn update_when_ready(&mut self, io: &mut Io<'_>) {
        let mut held = self.layout.blocks_of(self.index);
        if !self.updating
            && self.gradients.len() == self.layout.workers
            && held.all(|block| self.blocks.contains_key(&block))
        {
            self.updating = true;
            let count =
                self.layout.blocks_of(self.index).map(|block| self.layout.range(block).len()).sum();
            io.wake(io.now + self.layout.update_time(&self.keys, count, self.speed()));
        }
    }

    fn update(&mut self, moves: &[Move]) -> Vec<u8> {
        let gradients: Vec<_> = std::mem::take(&mut self.gradients).into_values().collect();
        let held =
            self.blocks.iter_mut().filter(|(block, _)| self.layout.owners[**block] == self.index);
        let updated = held.flat_map(|(_, values)| values).enumerate().map(|(at, parameter)| {
            *parameter = model::step(
                *parameter,
                gradients.iter().map(|values| values.get(at).copied().unwrap_or(f32::NAN)),
            );
            *parameter
        });
        encode(moves, updated)
    }

    fn hand_over(&mut self, moves: &[Move], io: &mut Io<'_>) {
        let leaving: Vec<_> = moves
            .iter()
            .copied()
            .filter(|&(block, _)| self.layout.owners[block] == self.index)
            .collect();
        for heir in leaving.iter().map(|&(_, server)| server).collect::<BTreeSet<_>>() {
            let parcel: Vec<_> =
                leaving.iter().copied().filter(|&(_, server)| server == heir).collect();
            let values: Vec<_> = parcel
                .iter()
                .filter_map(|(block, _)| self.blocks.remove(block))
                .flatten()
                .collect();
            io.record.count("moved_blocks", parcel.len() as u64);
            io.record.count("moved_bytes", (values.len() * VALUE) as u64);
            io.send_data(
                self.layout.workers + heir,
                self.updates as u64,
                encode(&parcel, values.into_iter()),
            );
        }
        self.layout.apply(moves);
    }
}

impl Pattern for Server {
    fn begin(&mut self, _io: &mut Io<'_>) {}

    fn computes(&self) -> bool {
        false
    }

    fn ended(&mut self, io: &mut Io<'_>) -> bool {
        self.updates > io.iteration
    }

    fn on_received(&mut self, from: usize, message: Message, io: &mut Io<'_>) {
        let (moves, values) = self.layout.decode(&message.data).unwrap_or_default();
        if from < self.layout.workers {
            self.announced.extend(moves);
            self.gradients.insert(from, values);
        } else {
            let mut values = values.into_iter();
            for (block, _) in moves {
                self.blocks
                    .insert(block, values.by_ref().take(self.layout.range(block).len()).collect());
            }
        }
        self.update_when_ready(io);
    }

    fn on_timer(&mut self, io: &mut Io<'_>) {
        let moves = std::mem::take(&mut self.announced);
        let reply = self.update(&moves);
        let workers = self.layout.workers;
        (0..workers).for_each(|turn| {
            io.send_data((self.index + turn) % workers, self.updates as u64, reply.clone())
        });
        self.hand_over(&moves, io);
        self.updating = false;
        self.updates += 1;
    }
}

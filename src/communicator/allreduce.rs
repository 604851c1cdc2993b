//! Carrying out a collective's actions with RDMA writes.
//!
//! Ranks write straight into each other's output and scratch, whose addresses they exchange once,
//! when they allocate them. No round trip precedes a collective: a rank's output is written only
//! with values that already hold its own contribution, and two scratch buffers alternate.
#![allow(unsafe_code)]

use super::paced_qp::{Purpose, Request};
use super::transport::Transport;
use super::{Communicator, Error, Group, MAX_TAG};
use rocecc_client::verbs::{Buffer, Remote};
use rocecc_core::collective::{
    Action, Combine, DataType, Element, Instructions, Kernel, MAX_LABEL, Operation, Piece, Plan,
    Run, Schedule, Source, Target,
};
use rocecc_core::units::{Bytes, Time};
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

/// A buffer that has a twin on every other rank, from the same call of
/// [`Communicator::allocate`]. Peers write to it only while this rank is in an allreduce into it,
/// so it can lend slices. After an allreduce has failed, writes may still arrive: discard it.
pub struct Shared {
    buffer: Buffer,
    twins: BTreeMap<usize, Remote>,
    serial: u32,
}

impl Shared {
    /// The start of a connected peer's twin.
    pub(super) fn at(&self, peer: usize) -> Option<Remote> {
        self.twins.get(&peer).copied()
    }

    /// The whole elements that the buffer holds.
    pub fn elements<T: Element>(&self) -> &[T] {
        // SAFETY: peers write only during an allreduce into this buffer, which borrows it uniquely.
        unsafe { self.buffer.as_slice() }
    }

    pub fn elements_mut<T: Element>(&mut self) -> &mut [T] {
        // SAFETY: as for `elements`.
        unsafe { self.buffer.as_mut_slice() }
    }
}

impl Deref for Shared {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl DerefMut for Shared {
    fn deref_mut(&mut self) -> &mut Buffer {
        &mut self.buffer
    }
}

/// One allreduce, the same on every rank.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reduction {
    pub count: usize,
    pub data: DataType,
    pub operation: Operation,
    /// One of those that the communicator connected for; with `None` it chooses.
    pub schedule: Option<Schedule>,
}

/// A piece's immediate: the top bit, whether its collective is an odd one, a checksum of that
/// collective's arguments, and its label.
const ODD: u32 = MAX_TAG >> 1;
const CHECKSUM: u32 = ODD - MAX_LABEL;

/// What lasts from one collective to the next.
pub(super) struct Collectives {
    schedules: Vec<Schedule>,
    paths: usize,
    instructions: Instructions,
    allocations: u32,
    is_odd: bool,
    /// Two that alternate, and one for plans that free theirs.
    scratch: [Option<Shared>; 3],
    /// Pieces of the next collective, from peers that have begun it.
    early: Vec<(usize, u32)>,
    run: Run,
    /// Holds the values of [`Communicator::allreduce_slice`].
    spare: Option<Shared>,
}

impl Collectives {
    pub fn new(schedules: Vec<Schedule>, paths: usize, group: &Group) -> Self {
        Self {
            schedules,
            paths,
            instructions: Instructions::best(),
            allocations: 0,
            is_odd: false,
            scratch: [None, None, None],
            early: Vec::new(),
            run: Run::new(Plan::new(Schedule::Ring, group.ranks(), 0, 1, paths), group.rank()),
            spare: None,
        }
    }
}

impl Communicator {
    /// Registered memory for an allreduce's output. Every rank must call it, with the same size.
    pub fn allocate(&mut self, bytes: usize) -> Result<Shared, Error> {
        self.flush()?;
        let Transport { group, peers, .. } = &mut self.transport;
        let buffer =
            Buffer::new(&self.device, bytes).map_err(|error| group.abort(&error.into()))?;
        let offers: Vec<_> = peers.keys().map(|&peer| (peer, buffer.remote())).collect();
        let twins = peers.keys().copied().zip(group.exchange(&offers)?).collect();
        self.collectives.allocations += 1;
        Ok(Shared { buffer, twins, serial: self.collectives.allocations })
    }

    /// Reduces a whole buffer in place.
    pub fn allreduce<T: Element>(
        &mut self,
        values: &mut Shared,
        operation: Operation,
    ) -> Result<(), Error> {
        let count = values.len() / size_of::<T>();
        self.allreduce_with(
            &Reduction { count, data: T::TYPE, operation, schedule: None },
            None,
            values,
        )
    }

    /// Reduces ordinary memory in place, at the cost of copying it in and out.
    pub fn allreduce_slice<T: Element>(
        &mut self,
        values: &mut [T],
        operation: Operation,
    ) -> Result<(), Error> {
        let (count, spare) = (values.len(), self.collectives.spare.take());
        let mut spare = self.at_least(spare, size_of_val(values))?;
        spare.elements_mut()[..count].copy_from_slice(values);
        let reduction = Reduction { count, data: T::TYPE, operation, schedule: None };
        self.allreduce_with(&reduction, None, &mut spare)?;
        values.copy_from_slice(&spare.elements()[..count]);
        self.collectives.spare = Some(spare);
        Ok(())
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.allreduce_slice(&mut [0u8], Operation::Max)
    }

    /// The schedule that an allreduce will follow.
    pub fn schedule_for(&self, reduction: &Reduction) -> Result<Schedule, Error> {
        let connected = &self.collectives.schedules;
        let size = Bytes::new(reduction.count as u64) * reduction.data.size() as u64;
        let wanted = reduction.schedule.clone();
        let wanted = wanted.unwrap_or_else(|| Schedule::for_size(size, self.ranks()));
        let fallback = connected.first().filter(|_| reduction.schedule.is_none());
        let found = connected.iter().find(|it| **it == wanted).or(fallback).cloned();
        found.ok_or_else(|| {
            Error::Usage(format!("the ranks are not connected for {}", wanted.name()))
        })
    }

    /// Allocates what an allreduce will need, so that its first call is as quick as the rest. Every
    /// rank must call it.
    pub fn prepare(&mut self, reduction: &Reduction) -> Result<(), Error> {
        let plan = self.plan(reduction)?;
        self.reserve(&plan)
    }

    /// Reduces the first elements of `input` into `output`; with no input, in place.
    pub fn allreduce_with(
        &mut self,
        reduction: &Reduction,
        input: Option<&Buffer>,
        output: &mut Shared,
    ) -> Result<(), Error> {
        let room = output.len().min(input.map_or(usize::MAX, |input| input.len()));
        if reduction.count > room / reduction.data.size() {
            let Reduction { count, data, .. } = reduction;
            let error =
                format!("{count} elements of {data} do not fit in a buffer of {room} bytes");
            return Err(self.transport.group.abort(&Error::Usage(error)));
        }
        if reduction.count == 0 {
            return Ok(());
        }
        let plan = self.plan(reduction)?;
        self.reserve(&plan)?;
        let (ranks, state) = (self.ranks() as u32, &mut self.collectives);
        state.is_odd ^= true;
        let scratch_index = if plan.frees_scratch() { 2 } else { usize::from(state.is_odd) };
        let Some(scratch) = &mut state.scratch[scratch_index] else {
            return Ok(());
        };
        let kernel =
            |divisor| Kernel::new(state.instructions, reduction.data, reduction.operation, divisor);
        let mark = MAX_TAG
            | if state.is_odd { ODD } else { 0 }
            | checksum(reduction, output, scratch_index);
        let mut call = Call { input, output, scratch, kernels: [kernel(1), kernel(ranks)], mark };
        state.run.restart(plan);
        self.transport.pieces.extend(state.early.drain(..));
        call.run(&mut state.run, &mut self.transport, &mut state.early)
    }

    fn plan(&self, reduction: &Reduction) -> Result<Plan, Error> {
        let (schedule, paths) = (self.schedule_for(reduction)?, self.collectives.paths);
        Ok(Plan::new(schedule, self.ranks(), reduction.count, reduction.data.size(), paths))
    }

    fn reserve(&mut self, plan: &Plan) -> Result<(), Error> {
        for scratch_index in if plan.frees_scratch() { 2..3 } else { 0..2 } {
            if self.collectives.scratch[scratch_index]
                .as_ref()
                .is_none_or(|it| it.len() < plan.scratch())
            {
                let old = self.collectives.scratch[scratch_index].take();
                self.collectives.scratch[scratch_index] = Some(self.at_least(old, plan.scratch())?);
            }
        }
        Ok(())
    }

    /// Grows in steps, since each costs an exchange with every peer.
    fn at_least(&mut self, old: Option<Shared>, bytes: usize) -> Result<Shared, Error> {
        match old.filter(|old| old.len() >= bytes) {
            Some(old) => Ok(old),
            None => {
                self.allocate(bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(4096)))
            }
        }
    }
}

fn checksum(reduction: &Reduction, output: &Shared, scratch_index: usize) -> u32 {
    let Reduction { count, data, operation, .. } = *reduction;
    let parts = [count, data as usize, operation as usize, output.serial as usize, scratch_index];
    let mix =
        |sum: u64, part| (sum.rotate_left(5) ^ part as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (parts.into_iter().fold(1, mix) >> 34) as u32 & CHECKSUM
}

/// The memory and arithmetic of one allreduce. Pieces land all the while, so it uses only views.
struct Call<'a> {
    input: Option<&'a Buffer>,
    output: &'a mut Shared,
    scratch: &'a mut Shared,
    /// For a partial result, and for a complete one.
    kernels: [Kernel; 2],
    /// All of its pieces' immediates but the label.
    mark: u32,
}

impl Call<'_> {
    fn run(
        &mut self,
        run: &mut Run,
        transport: &mut Transport,
        early: &mut Vec<(usize, u32)>,
    ) -> Result<(), Error> {
        loop {
            while let Some(action) = run.next_action() {
                match action {
                    Action::Send(piece) => transport.send(piece.peer, None, self.request(piece))?,
                    Action::Combine(combine) => self.combine(combine),
                    Action::Copy(bytes) => {
                        if let Some(input) = self.input {
                            self.output.view_mut(bytes.clone()).copy_from(input.view(bytes));
                        }
                    }
                }
            }
            let is_settled = |it: &Transport| it.lent == 0 && it.has_posted_all();
            match transport.pieces.pop_front() {
                Some(piece @ (_, immediate)) if (immediate ^ self.mark) & ODD != 0 => {
                    early.push(piece)
                }
                Some((peer, immediate)) => {
                    if !run.arrived(immediate ^ self.mark) {
                        return Err(transport.group.abort(&Error::Usage(format!(
                            "rank {} called allreduce with another count, type, operation or buffer",
                            transport.group.job_rank(peer)
                        ))));
                    }
                }
                None if !run.is_done() => {
                    transport.drive(Time::NEVER, run.waiting_for(), |it| !it.pieces.is_empty())?;
                }
                None if is_settled(transport) => return Ok(()),
                None => return transport.drive(Time::NEVER, None, is_settled).map(drop),
            }
        }
    }

    fn request(&mut self, piece: Piece) -> Request {
        let own = self.input.filter(|_| piece.from == Source::Input).unwrap_or(self.output);
        let (twin, offset) = match piece.to {
            Target::Scratch(offset) => (self.scratch.at(piece.peer), offset),
            Target::Output => (self.output.at(piece.peer), piece.bytes.start),
        };
        let (memory, range, purpose) = match piece.staged_at {
            Some(at) => {
                let range = at..at + piece.bytes.len();
                self.scratch.view_mut(range.clone()).copy_from(own.view(piece.bytes));
                (self.scratch.memory(), range, Purpose::Own)
            }
            None => (own.memory(), piece.bytes, Purpose::Lent),
        };
        let (to, immediate) =
            (twin.unwrap_or_default().offset(offset), Some(self.mark | piece.label));
        Request { memory: memory.clone(), range, to, immediate, purpose }
    }

    fn combine(&mut self, Combine { bytes, own, landed_at, completes }: Combine) {
        let kernel = &self.kernels[usize::from(completes)];
        let landed = self.scratch.view(landed_at..landed_at + bytes.len());
        let input = self.input.filter(|_| own == Source::Input);
        let input = input.map(|input| input.view(bytes.clone()));
        self.output.view_mut(bytes).combine(kernel, input, landed);
    }
}

//! One rank's part in its job's allreduces, one after another.

use super::ring::Ring;
use rocecc_core::collective::{Action, Plan, Run};
use rocecc_core::units::Bytes;

pub enum Steps {
    /// As `rocecc-allreduce` takes them.
    Planned(Plan, Box<Run>),
    Nccl(Ring),
}

pub struct Piece {
    pub peer: usize,
    pub size: Bytes,
    /// Also chooses among NCCL's connections to the peer.
    pub label: u32,
    /// The number of the allreduce that it belongs to.
    pub allreduce: usize,
}

pub struct Allreduce {
    steps: Steps,
    /// How many this rank has begun, and whether the last is still going.
    begun: usize,
    active: bool,
    /// Labels from a peer that is already in the next allreduce.
    early: Vec<u32>,
    unacknowledged: usize,
}

impl Allreduce {
    pub fn new(steps: Steps) -> Self {
        Self { steps, begun: 0, active: false, early: Vec::new(), unacknowledged: 0 }
    }

    pub fn begin(&mut self) {
        (self.begun, self.active) = (self.begun + 1, true);
        if let Steps::Planned(plan, run) = &mut self.steps {
            run.restart(plan.clone());
            self.early.drain(..).for_each(|label| _ = run.arrived(label));
        }
    }

    pub fn next_piece(&mut self) -> Option<Piece> {
        while self.active {
            let (peer, size, label) = match &mut self.steps {
                Steps::Planned(_, run) => match run.next_action()? {
                    Action::Send(it) => (it.peer, Bytes::new(it.bytes.len() as u64), it.label),
                    _ => continue,
                },
                Steps::Nccl(ring) => {
                    let (channel, size) = ring.next_slice()?;
                    (ring.successor, size, channel as u32)
                }
            };
            self.unacknowledged += 1;
            return Some(Piece { peer, size, label, allreduce: self.begun });
        }
        None
    }

    pub fn arrived(&mut self, label: u32, number: usize) {
        match &mut self.steps {
            Steps::Planned(..) if number > self.begun => self.early.push(label),
            Steps::Planned(_, run) => _ = run.arrived(label),
            Steps::Nccl(ring) => ring.arrived(label as usize),
        }
    }

    pub fn acknowledged(&mut self) {
        self.unacknowledged -= 1;
    }

    /// True once for each allreduce, when it is over here.
    pub fn take_end(&mut self) -> bool {
        let ended = self.active
            && self.unacknowledged == 0
            && match &mut self.steps {
                Steps::Planned(_, run) => run.is_done(),
                Steps::Nccl(ring) => ring.take_end(),
            };
        self.active &= !ended;
        ended
    }
}

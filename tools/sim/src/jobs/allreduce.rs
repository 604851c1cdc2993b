//! One rank's part in its job's allreduces, one after another.

use rocecc_core::collective::{Action, Piece, Plan, Run};

pub struct Allreduce {
    plan: Plan,
    run: Run,
    /// How many this rank has begun, and whether the last is still going.
    begun: usize,
    active: bool,
    /// Labels from a peer that is already in the next allreduce.
    early: Vec<u32>,
    unacknowledged: usize,
}

impl Allreduce {
    pub fn new(plan: Plan, rank: usize) -> Self {
        let run = Run::new(plan.clone(), rank);
        Self { plan, run, begun: 0, active: false, early: Vec::new(), unacknowledged: 0 }
    }

    pub fn begin(&mut self) {
        self.run.restart(self.plan.clone());
        (self.begun, self.active) = (self.begun + 1, true);
        for label in self.early.drain(..) {
            self.run.arrived(label);
        }
    }

    /// The next piece to send, and the number of the allreduce that it belongs to.
    pub fn next_piece(&mut self) -> Option<(Piece, usize)> {
        while self.active {
            if let Action::Send(piece) = self.run.next_action()? {
                self.unacknowledged += 1;
                return Some((piece, self.begun));
            }
        }
        None
    }

    pub fn arrived(&mut self, label: u32, number: usize) {
        if number > self.begun {
            self.early.push(label);
        } else {
            self.run.arrived(label);
        }
    }

    pub fn acknowledged(&mut self) {
        self.unacknowledged -= 1;
    }

    /// True once for each allreduce, when it is over here.
    pub fn take_end(&mut self) -> bool {
        let ended = self.active && self.unacknowledged == 0 && self.run.is_done();
        self.active &= !ended;
        ended
    }
}

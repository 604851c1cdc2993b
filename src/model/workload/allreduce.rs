//! An allreduce of the job's size in each iteration.

use super::Action;
use super::rank::{Io, Pattern};

#[derive(Default)]
pub(super) struct Bulk {
    reduced: usize,
}

impl Pattern for Bulk {
    fn begin(&mut self, io: &mut Io<'_>) {
        io.act(Action::Allreduce);
    }

    fn ended(&mut self, io: &mut Io<'_>) -> bool {
        self.reduced > io.iteration
    }

    fn on_reduced(&mut self) {
        self.reduced += 1;
    }
}

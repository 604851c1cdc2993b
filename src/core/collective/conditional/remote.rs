//! The exchange between two leaders.

use std::collections::{BTreeMap, VecDeque};

use super::Note;

/// What a leader knows of another.
#[derive(Default)]
pub(super) struct Remote {
    pub leader: usize,
    /// Its partials of this round and later ones.
    pub partials: BTreeMap<u64, f64>,
    /// Our partials that it may still ask for.
    pub withheld: VecDeque<(u64, f64)>,
    /// Its latest `Note::Progress`.
    pub progress: (u64, bool),
    pub finished: bool,
    pub sent: u64,
    pub received: u64,
    pub closed: bool,
    pub closes_after: Option<u64>,
}

impl Remote {
    pub fn receive(&mut self, note: Note, our_round: u64) {
        match note {
            Note::Closed { notes } => return self.closes_after = Some(notes),
            Note::Partial { round, value } if round >= our_round => {
                self.partials.insert(round, value);
            }
            // Within a round a subscription comes last, so the greatest is the latest.
            Note::Progress { round, subscribed } => {
                self.progress = self.progress.max((round, subscribed))
            }
            Note::Finished => self.finished = true,
            _ => {}
        }
        self.received += 1;
    }

    pub fn tell(&mut self, note: Note, notes: &mut Vec<(usize, Note)>) {
        self.sent += 1;
        notes.push((self.leader, note));
    }

    pub fn serve(&mut self, we_finished: bool, notes: &mut Vec<(usize, Note)>) {
        let (from, subscribed) = if self.finished { (u64::MAX, false) } else { self.progress };
        while let Some(&(round, value)) =
            self.withheld.front().filter(|(round, _)| subscribed || *round < from)
        {
            self.withheld.pop_front();
            if round >= from {
                self.tell(Note::Partial { round, value }, notes);
            }
        }
        if we_finished && self.finished && !std::mem::replace(&mut self.closed, true) {
            self.tell(Note::Closed { notes: self.sent }, notes);
        }
    }
}

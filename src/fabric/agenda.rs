//! The event queue: a timing wheel with one slot per nanosecond.
//!
//! Nearly every event is less than a link delay away, so it costs one write and one read, however
//! many are pending, and both move through the wheel in order. The few distant ones wait in a heap.
//! Whether a slot is empty is as good as random, so neither operation branches on it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hint::select_unpredictable;

const SLOTS: usize = 1 << 13;
const WORDS: usize = SLOTS / 64;
const IN_SLOT: usize = 7;

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Slot {
    /// Those that have spilt count too.
    len: u32,
    events: [u32; IN_SLOT],
}

/// Events by nanosecond. Those of one nanosecond come out in the order in which they went in.
pub(super) struct Agenda {
    now: u64,
    /// How many events of the present slot have come out.
    taken: u32,
    occupied: [u64; WORDS],
    slots: Box<[Slot; SLOTS]>,
    /// What each slot had no room for, and emptied lists to use again.
    spilt: Vec<Vec<u32>>,
    spare: Vec<Vec<u32>>,
    /// The time, the order of insertion and the value of each event beyond the wheel.
    distant: BinaryHeap<Reverse<(u64, u64, u32)>>,
    next_distant: u64,
    inserted: u64,
}

impl Agenda {
    pub fn new() -> Self {
        Self {
            now: 0,
            taken: 0,
            occupied: [0; WORDS],
            slots: Box::new([Slot::default(); SLOTS]),
            spilt: vec![Vec::new(); SLOTS],
            spare: Vec::new(),
            distant: BinaryHeap::new(),
            next_distant: u64::MAX,
            inserted: 0,
        }
    }

    #[inline]
    pub fn now(&self) -> u64 {
        self.now
    }

    /// A time in the past means now.
    #[inline(always)]
    pub fn push(&mut self, at: u64, event: u32) {
        let at = at.max(self.now);
        if at - self.now >= SLOTS as u64 {
            return self.push_distant(at, event);
        }
        let index = at as usize % SLOTS;
        let slot = &mut self.slots[index];
        slot.len += 1;
        match slot.events.get_mut(slot.len as usize - 1) {
            Some(place) => *place = event,
            None => self.spill(index, event),
        }
        self.occupied[index / 64] |= 1 << (index % 64);
    }

    /// Removes the next event that is due by `until`, and moves the clock to it.
    #[inline(always)]
    pub fn pop(&mut self, until: u64) -> Option<u32> {
        let at = self.next_near();
        // A distant event went in before every near one of the same time.
        if self.next_distant <= at {
            return self.pop_distant(until);
        }
        if at > until {
            return None;
        }
        self.now = at;
        let index = at as usize % SLOTS;
        let (event, len) = (self.first_of(index), self.slots[index].len);
        let emptied = self.taken + 1 == len;
        if len as usize > IN_SLOT && emptied {
            self.spilt[index].clear();
            self.spare.push(std::mem::take(&mut self.spilt[index]));
        }
        self.taken = select_unpredictable(emptied, 0, self.taken + 1);
        self.slots[index].len = select_unpredictable(emptied, 0, len);
        self.occupied[index / 64] ^= u64::from(emptied) << (index % 64);
        Some(event)
    }

    /// The event that will probably be next, if it is less than a word of slots away.
    #[inline(always)]
    pub fn guess_next(&self) -> u32 {
        let index = self.now as usize % SLOTS;
        let ahead = (self.occupied[index / 64] >> (index % 64)).trailing_zeros();
        self.first_of((index + ahead as usize) % SLOTS)
    }

    /// For the earliest slot that has events.
    #[inline(always)]
    fn first_of(&self, index: usize) -> u32 {
        match self.slots[index].events.get(self.taken as usize) {
            Some(&event) => event,
            None => self.spilt[index][self.taken as usize - IN_SLOT],
        }
    }

    /// Moves the clock forward, but never past an event.
    pub fn advance(&mut self, to: u64) {
        self.now = self.now.max(self.next_time().map_or(to, |next| next.min(to)));
    }

    pub fn next_time(&self) -> Option<u64> {
        let next = self.next_near().min(self.next_distant);
        (next != u64::MAX).then_some(next)
    }

    #[inline(always)]
    fn next_near(&self) -> u64 {
        let index = self.now as usize % SLOTS;
        let (word, bit) = (index / 64, index % 64);
        let ahead = self.occupied[word] >> bit;
        if ahead != 0 {
            return self.now + u64::from(ahead.trailing_zeros());
        }
        for step in 1..=WORDS {
            let bits = self.occupied[(word + step) % WORDS];
            if bits != 0 {
                return self.now + (step * 64 - bit) as u64 + u64::from(bits.trailing_zeros());
            }
        }
        u64::MAX
    }

    #[inline(never)]
    fn spill(&mut self, index: usize, event: u32) {
        if self.spilt[index].is_empty() {
            self.spilt[index] = self.spare.pop().unwrap_or_default();
        }
        self.spilt[index].push(event);
    }

    #[cold]
    fn push_distant(&mut self, at: u64, event: u32) {
        self.inserted += 1;
        self.distant.push(Reverse((at, self.inserted, event)));
        self.next_distant = self.next_distant.min(at);
    }

    #[cold]
    fn pop_distant(&mut self, until: u64) -> Option<u32> {
        if self.next_distant > until {
            return None;
        }
        let Reverse((at, _, event)) = self.distant.pop()?;
        self.now = at;
        self.next_distant = self.distant.peek().map_or(u64::MAX, |Reverse(next)| next.0);
        Some(event)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    proptest! {
        #![proptest_config(crate::testing::seeded(128))]

        #[test]
        fn agrees_with_a_sorted_set(
            steps in prop::collection::vec((0..5usize, 0..3u64, prop::bool::weighted(0.3)), 1..300),
        ) {
            let (mut agenda, mut model) = (Agenda::new(), BTreeSet::new());
            for (id, (range, offset, pop)) in (0u32..).zip(steps) {
                let at = agenda.now() + [0, 63, 1000, SLOTS as u64 - 2, 9190][range] + offset;
                agenda.push(at, id);
                model.insert((at, id));
                if pop {
                    let next = agenda.pop(u64::MAX).map(|id| (agenda.now(), id));
                    prop_assert_eq!(next, model.pop_first());
                }
            }
            for (at, id) in model {
                prop_assert_eq!(agenda.pop(at), Some(id));
                prop_assert_eq!(agenda.now(), at);
            }
            prop_assert_eq!(agenda.next_time(), None);
        }
    }
}

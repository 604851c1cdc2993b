//! The event queue: a timing wheel with one slot per nanosecond.
//!
//! Nearly every event is less than a link delay away, so it costs one list append and one
//! removal, however many are pending. The few distant ones wait in a heap. Whether a slot is empty
//! is as good as random, so neither operation branches on it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hint::select_unpredictable;

const SLOTS: usize = 1 << 13;
const WORDS: usize = SLOTS / 64;
const NONE: u32 = u32::MAX;

/// A link of a list. Each slot's list begins with the entry of the slot's own number, whose value
/// is the list's last entry: itself, when the list is empty.
#[derive(Clone, Copy)]
struct Entry {
    value: u32,
    next: u32,
}

/// Events by nanosecond. Those of one nanosecond come out in the order in which they went in.
pub(super) struct Agenda {
    now: u64,
    occupied: [u64; WORDS],
    entries: Vec<Entry>,
    free: u32,
    /// The time, the order of insertion and the value of each event beyond the wheel.
    distant: BinaryHeap<Reverse<(u64, u64, u32)>>,
    next_distant: u64,
    inserted: u64,
}

impl Agenda {
    pub fn new() -> Self {
        Self {
            now: 0,
            occupied: [0; WORDS],
            entries: (0..SLOTS as u32).map(|value| Entry { value, next: NONE }).collect(),
            free: NONE,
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
        if self.free as usize >= self.entries.len() {
            self.grow();
        }
        let (slot, entry) = (at as usize % SLOTS, self.free);
        self.free = self.entries[entry as usize].next;
        self.entries[entry as usize].value = event;
        let last = std::mem::replace(&mut self.entries[slot].value, entry);
        self.entries[last as usize].next = entry;
        self.occupied[slot / 64] |= 1 << (slot % 64);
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
        let slot = at as usize % SLOTS;
        let Entry { value: last, next: first } = self.entries[slot];
        let Entry { value: event, next } = self.entries[first as usize];
        self.entries[first as usize].next = self.free;
        self.free = first;
        let emptied = first == last;
        self.entries[slot] =
            Entry { value: select_unpredictable(emptied, slot as u32, last), next };
        self.occupied[slot / 64] ^= u64::from(emptied) << (slot % 64);
        Some(event)
    }

    /// The event that will probably be next, if it is less than a word of slots away.
    #[inline(always)]
    pub fn guess_next(&self) -> u32 {
        let index = self.now as usize % SLOTS;
        let ahead = (self.occupied[index / 64] >> (index % 64)).trailing_zeros();
        let first = self.entries[(index + ahead as usize) % SLOTS].next;
        self.entries.get(first as usize).map_or(0, |entry| entry.value)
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

    #[cold]
    fn grow(&mut self) {
        self.free = self.entries.len() as u32;
        self.entries.push(Entry { value: 0, next: NONE });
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
        #![proptest_config(rocecc_core::testing::seeded(128))]

        #[test]
        fn agrees_with_a_sorted_set(
            steps in prop::collection::vec((0..5usize, 0..3u64, any::<bool>()), 1..300),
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

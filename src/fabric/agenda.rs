//! The event queue: a timing wheel with one slot per nanosecond.
//!
//! Nearly every event is less than a link delay away, so it costs one list append and one
//! removal, however many are pending. The few distant ones wait in a heap.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

const SLOTS: usize = 1 << 13;
const WORDS: usize = SLOTS / 64;
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Entry<E> {
    event: E,
    next: u32,
}

#[derive(Clone, Copy)]
struct Slot {
    head: u32,
    tail: u32,
}

/// Events by nanosecond. Those of one nanosecond come out in the order in which they went in.
pub(super) struct Agenda<E> {
    now: u64,
    slots: Box<[Slot; SLOTS]>,
    occupied: [u64; WORDS],
    entries: Vec<Entry<E>>,
    free: u32,
    /// Time, order of insertion and entry of each event beyond the wheel.
    distant: BinaryHeap<Reverse<(u64, u64, u32)>>,
    next_distant: u64,
    inserted: u64,
}

impl<E: Copy> Agenda<E> {
    pub fn new() -> Self {
        Self {
            now: 0,
            slots: Box::new(
                [Slot {
                    head: NONE,
                    tail: NONE,
                }; SLOTS],
            ),
            occupied: [0; WORDS],
            entries: Vec::new(),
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
    #[inline]
    pub fn push(&mut self, at: u64, event: E) {
        let at = at.max(self.now);
        let entry = self.allocate(event);
        if at - self.now >= SLOTS as u64 {
            return self.push_distant(at, entry);
        }
        let index = at as usize % SLOTS;
        let slot = &mut self.slots[index];
        if slot.head == NONE {
            slot.head = entry;
            self.occupied[index / 64] |= 1 << (index % 64);
        } else {
            self.entries[slot.tail as usize].next = entry;
        }
        slot.tail = entry;
    }

    /// Removes the next event that is due by `until`, and moves the clock to it.
    #[inline]
    pub fn pop(&mut self, until: u64) -> Option<E> {
        if self.slots[self.now as usize % SLOTS].head == NONE {
            self.now = self.next_time().filter(|&at| at <= until)?;
        }
        // A distant event went in before every near one of the same time.
        let entry = if self.next_distant <= self.now {
            self.pop_distant()?
        } else {
            self.pop_near()
        };
        let removed = &mut self.entries[entry as usize];
        removed.next = self.free;
        self.free = entry;
        Some(removed.event)
    }

    /// Moves the clock forward, but never past an event.
    pub fn advance(&mut self, to: u64) {
        self.now = self
            .now
            .max(self.next_time().map_or(to, |next| next.min(to)));
    }

    #[inline]
    pub fn next_time(&self) -> Option<u64> {
        let next = self.next_near().min(self.next_distant);
        (next != u64::MAX).then_some(next)
    }

    #[inline]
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

    #[inline]
    fn allocate(&mut self, event: E) -> u32 {
        let entry = Entry { event, next: NONE };
        let index = self.free;
        if let Some(reused) = self.entries.get_mut(index as usize) {
            self.free = reused.next;
            *reused = entry;
            return index;
        }
        self.entries.push(entry);
        self.entries.len() as u32 - 1
    }

    #[inline]
    fn pop_near(&mut self) -> u32 {
        let index = self.now as usize % SLOTS;
        let entry = self.slots[index].head;
        let next = self.entries[entry as usize].next;
        self.slots[index].head = next;
        self.occupied[index / 64] &= !(u64::from(next == NONE) << (index % 64));
        entry
    }

    #[cold]
    fn push_distant(&mut self, at: u64, entry: u32) {
        self.inserted += 1;
        self.distant.push(Reverse((at, self.inserted, entry)));
        self.next_distant = self.next_distant.min(at);
    }

    #[cold]
    fn pop_distant(&mut self) -> Option<u32> {
        let Reverse((_, _, entry)) = self.distant.pop()?;
        self.next_distant = self.distant.peek().map_or(u64::MAX, |Reverse(next)| next.0);
        Some(entry)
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
            steps in prop::collection::vec((0..5usize, 0..3u64, any::<bool>()), 1..300),
        ) {
            let (mut agenda, mut model) = (Agenda::new(), BTreeSet::new());
            for (id, (range, offset, pop)) in steps.into_iter().enumerate() {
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

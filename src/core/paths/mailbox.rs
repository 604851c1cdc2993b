//! A little registered memory at each end of a connection, which the other end writes to.
//!
//! The program's immediate stays as it is. A split message ends with a [`TAIL`](super::TAIL), so both
//! ends count the WRITEs with immediate of exactly that length. Before a tail, the sender writes a
//! [`Descriptor`] under its number, on the same QP. A completion that finds none was never split.
//!
//! Each chunk on a lane is followed there by a numbered *mark*. A message has landed when all the
//! marks before its descriptor have. No receive is used, so the receiver can be as late as it likes.

use super::MAX_POSTS;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

/// In words. Each unfinished post has a place from which its mark or descriptor is sent.
const NOTE: usize = 4;
const MARKS: usize = 0;
const OUTGOING: usize = MARKS + MAX_POSTS;
const DESCRIPTORS: usize = OUTGOING + MAX_POSTS * NOTE;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Descriptor {
    /// Of the whole message.
    pub len: u32,
    /// How many marks were sent before it.
    pub marks: u32,
}

/// A WRITE from this end's mailbox to the other's. All three are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Note {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

/// Memory that began as zeros. Its words are little-endian.
#[derive(Debug, Clone, Copy)]
pub struct Mailbox<'a>(pub &'a [AtomicU32]);

impl Mailbox<'_> {
    /// A word that holds nothing at either end, since a descriptor leaves the last of its place free.
    pub const SPARE: Note =
        Note { from: (OUTGOING + NOTE - 1) * 4, to: (OUTGOING + NOTE - 1) * 4, len: 4 };

    /// The size of one with room for so many descriptors: none, or a power of two.
    pub fn words(descriptors: u32) -> usize {
        DESCRIPTORS + descriptors as usize * NOTE
    }

    pub fn send_mark(self, post: u32, mark: u32) -> Note {
        self.send(post, MARKS + mark as usize % MAX_POSTS, &[mark.wrapping_add(1)])
    }

    /// For the connection's `nth` tail, to a peer that has room for so many `descriptors`.
    pub fn send_descriptor(self, post: u32, nth: u32, it: Descriptor, descriptors: u32) -> Note {
        let place = DESCRIPTORS + (nth % descriptors.max(1)) as usize * NOTE;
        self.send(post, place, &[nth.wrapping_add(1), it.len, it.marks])
    }

    fn send(self, post: u32, to: usize, values: &[u32]) -> Note {
        let from = OUTGOING + post as usize % MAX_POSTS * NOTE;
        for (word, value) in self.0[from..].iter().zip(values) {
            word.store(value.to_le(), Release);
        }
        Note { from: from * 4, to: to * 4, len: values.len() * 4 }
    }

    /// Call it once for the completion of the `nth` tail.
    pub fn take_descriptor(self, nth: u32) -> Option<Descriptor> {
        let room = (self.0.len() - DESCRIPTORS) / NOTE;
        let place = DESCRIPTORS + (nth as usize).checked_rem(room)? * NOTE;
        let [number, len, marks] = [0, 1, 2].map(|word| self.read(place + word));
        // A length of zero is a place that was never written, or has been read.
        self.0[place + 1].store(0, Release);
        (number == nth.wrapping_add(1) && len > 0).then_some(Descriptor { len, marks })
    }

    /// Whether the first so many `marks` have landed. `known` to have landed is kept by the caller.
    pub fn has_landed(self, known: &mut u32, marks: u32) -> bool {
        let is_before = |a: u32, b: u32| (a.wrapping_sub(b) as i32) < 0;
        // A mark is sent only once the one that had its place has been acknowledged.
        if marks.wrapping_sub(*known) as usize > MAX_POSTS {
            *known = marks.wrapping_sub(MAX_POSTS as u32);
        }
        while *known != marks && is_before(*known, self.read(MARKS + *known as usize % MAX_POSTS)) {
            *known = known.wrapping_add(1);
        }
        *known == marks
    }

    fn read(self, word: usize) -> u32 {
        u32::from_le(self.0[word].load(Acquire))
    }
}

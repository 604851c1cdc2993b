//! Where messages lie in a ring, and how every byte of them is checked.
//!
//! A message is a header, its data, and filler up to its size. A checksum covers the first two.
//! Filler depends only on its place in the ring, so the sender writes it before the run, and the
//! receiver compares it afterwards, unless the ring is too small to hold the whole job.

use std::collections::VecDeque;
use std::ops::Range;

use rocecc_client::verbs::{Buffer, View, ViewMut};
use rocecc_core::units::Bytes;
use rocecc_model::workload::{Channel, Load, Message};

pub const ALIGNMENT: usize = 64;
/// The checksum, the length of the data, the tag and the size.
const HEADER: usize = 4 * WORD;
const WORD: usize = 8;

/// Filler is compared in copies of this size, which stay in the cache.
const BLOCK: usize = 16 << 10;

/// The receiver's ring, in which later messages land while earlier ones are read.
pub trait Inbox {
    fn len(&self) -> usize;
    fn view(&self, range: Range<usize>) -> View<'_>;
    fn view_mut(&mut self, range: Range<usize>) -> ViewMut<'_>;
}

impl Inbox for Buffer {
    fn len(&self) -> usize {
        self.len()
    }

    fn view(&self, range: Range<usize>) -> View<'_> {
        self.view(range)
    }

    fn view_mut(&mut self, range: Range<usize>) -> ViewMut<'_> {
        self.view_mut(range)
    }
}

#[derive(Clone, Copy)]
pub struct Ring {
    pub capacity: usize,
    wraps: bool,
    salt: u64,
}

impl Ring {
    /// Holds all of the channel's messages if they fit in `spare`.
    pub fn new(channel: &Channel, spare: Bytes, salt: u64) -> Self {
        let room =
            |load: Load| load.bytes + Bytes::new((HEADER + ALIGNMENT) as u64) * load.messages;
        // A message never straddles the end, which wastes less than another window.
        let capacity = room(channel.total).min(spare.max(room(channel.window) * 2));
        Self {
            capacity: capacity.get() as usize,
            wraps: capacity < room(channel.total),
            salt: salt << 36,
        }
    }

    fn filler(self, from: usize) -> impl Iterator<Item = [u8; WORD]> {
        let first = self.salt + (from / WORD) as u64 + 1;
        (first..).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes())
    }

    fn fill(self, memory: &mut [u8], range: Range<usize>) {
        let mut filler = self.filler(range.start);
        let (words, tail) = memory[range].as_chunks_mut();
        words.iter_mut().zip(&mut filler).for_each(|(word, value)| *word = value);
        tail.iter_mut().zip(filler.flatten()).for_each(|(byte, value)| *byte = value);
    }

    fn wrong_bytes(self, inbox: &impl Inbox, range: Range<usize>) -> u64 {
        let mut copy = vec![0; BLOCK.min(range.len())];
        let check_block = |start: usize| {
            let copy = &mut copy[..BLOCK.min(range.end - start)];
            inbox.view(start..start + copy.len()).copy_to(copy);
            self.wrong_bytes_at(start, copy)
        };
        range.clone().step_by(BLOCK).map(check_block).sum()
    }

    fn wrong_bytes_at(self, start: usize, bytes: &[u8]) -> u64 {
        let differing =
            |got: &[u8], sent: &[u8]| got.iter().zip(sent).filter(|(a, b)| a != b).count() as u64;
        let mut filler = self.filler(start);
        let (words, tail) = bytes.as_chunks();
        let wrong = words.iter().zip(&mut filler).filter(|(got, sent)| *got != sent);
        wrong.map(|(got, sent)| differing(got, &sent)).sum::<u64>()
            + differing(tail, &filler.next().unwrap_or_default())
    }
}

/// The lengths of a message's header and data, and of all of it.
fn lengths(data: usize, size: usize) -> Option<(usize, usize)> {
    let head = data.checked_add(HEADER)?.checked_next_multiple_of(WORD)?;
    Some((head, head.max(size)))
}

pub struct Writer {
    ring: Ring,
    next: usize,
    lap: u64,
    /// Where headers and data have replaced filler, with their lap, oldest first.
    overwritten: VecDeque<(u64, Range<usize>)>,
}

impl Writer {
    pub fn new(ring: Ring, memory: &mut [u8]) -> Self {
        ring.fill(memory, 0..ring.capacity);
        Self { ring, next: 0, lap: 0, overwritten: VecDeque::new() }
    }

    /// Returns the bytes to send, which go to the same place in the receiver's ring.
    pub fn write(&mut self, memory: &mut [u8], message: &Message) -> Range<usize> {
        let (head, length) = lengths(message.data.len(), message.size.get() as usize)
            .expect("the data is in memory");
        if self.next + length > self.ring.capacity {
            (self.next, self.lap) = (0, self.lap + 1);
        }
        let start = self.next;
        self.next = (start + length).next_multiple_of(ALIGNMENT);
        while self
            .overwritten
            .front()
            .is_some_and(|(lap, old)| (lap + 1, old.start) < (self.lap, self.next))
        {
            self.overwritten
                .pop_front()
                .into_iter()
                .for_each(|(_, old)| self.ring.fill(memory, old));
        }
        if self.ring.wraps {
            self.overwritten.push_back((self.lap, start..start + head));
        }
        let (checksum, covered) = memory[start..start + head].split_at_mut(WORD);
        let fields =
            [message.data.len() as u64, message.tag, message.size.get()].map(u64::to_le_bytes);
        covered[..HEADER - WORD].copy_from_slice(fields.as_flattened());
        covered[HEADER - WORD..][..message.data.len()].copy_from_slice(&message.data);
        checksum.copy_from_slice(&u64::from(crc32fast::hash(covered)).to_le_bytes());
        start..start + length
    }
}

pub struct Reader {
    ring: Ring,
    unchecked: Vec<Range<usize>>,
    wrong: u64,
}

impl Reader {
    pub fn new(ring: Ring) -> Self {
        Self { ring, unchecked: Vec::new(), wrong: 0 }
    }

    /// `None` if the header or the data is corrupt.
    pub fn read(&mut self, inbox: &mut impl Inbox, start: usize) -> Option<Message> {
        let room = inbox.len().checked_sub(start).filter(|&room| room >= HEADER)?;
        let mut fields = [[0; WORD]; 4];
        inbox.view(start..start + HEADER).copy_to(fields.as_flattened_mut());
        let [checksum, data, tag, size] = fields.map(u64::from_le_bytes);
        let (head, length) =
            lengths(data as usize, size as usize).filter(|&(_, length)| length <= room)?;
        let bytes = inbox.view(start..start + head).to_vec();
        if u64::from(crc32fast::hash(&bytes[WORD..])) != checksum {
            return None;
        }
        let message =
            Message { tag, size: Bytes::new(size), data: bytes[HEADER..][..data as usize].into() };
        let filler = start + head..start + length;
        if self.ring.wraps {
            self.wrong += self.ring.wrong_bytes(inbox, filler);
            // Or the next lap's filler would look right without having arrived.
            inbox.view_mut(start..start + length).fill(0);
        } else {
            self.unchecked.push(filler);
        }
        Some(message)
    }

    pub fn wrong(&self, inbox: &impl Inbox) -> u64 {
        let later = self.unchecked.iter().map(|range| self.ring.wrong_bytes(inbox, range.clone()));
        self.wrong + later.sum::<u64>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mutate::{quick_and_million, survives};

    impl Inbox for Vec<u8> {
        fn len(&self) -> usize {
            self.len()
        }

        fn view(&self, range: Range<usize>) -> View<'_> {
            self[range].into()
        }

        fn view_mut(&mut self, range: Range<usize>) -> ViewMut<'_> {
            (&mut self[range]).into()
        }
    }

    quick_and_million! { messages }

    fn messages(count: usize) {
        let load = Load { messages: 1, bytes: Bytes::new(200) };
        let ring = Ring::new(&Channel { total: load, window: load }, Bytes::mib(1), 3);
        let mut memory = vec![0; ring.capacity];
        let message = Message { tag: 7, size: Bytes::new(200), data: vec![1; 20] };
        Writer::new(ring, &mut memory).write(&mut memory, &message);
        survives(count, &[memory], |bytes| {
            let (mut reader, mut memory) = (Reader::new(ring), bytes.to_vec());
            reader.read(&mut memory, 0).is_some() && reader.wrong(&memory) == 0
        });
    }

    /// Passes 200 messages of uneven sizes, two at a time, and lets `damage` at each as it lands.
    fn transfer(spare: Bytes, damage: impl Fn(u64, &mut [u8])) -> Option<u64> {
        let load = |messages| Load { messages, bytes: Bytes::new(999) * messages };
        let ring = Ring::new(&Channel { total: load(200), window: load(2) }, spare, 3);
        let (mut near, mut far) = (vec![0; ring.capacity], vec![0; ring.capacity]);
        let (mut writer, mut reader) = (Writer::new(ring, &mut near), Reader::new(ring));
        for pair in 0..100 {
            let landed = [2 * pair, 2 * pair + 1].map(|tag| {
                let size = 999 - tag * 37 % 990;
                let message = Message {
                    tag,
                    size: Bytes::new(size),
                    data: vec![tag as u8; (tag * 11 % size) as usize],
                };
                let range = writer.write(&mut near, &message);
                far[range.clone()].copy_from_slice(&near[range.clone()]);
                damage(tag, &mut far[range.clone()]);
                (range.start, message)
            });
            for (start, message) in landed.into_iter().rev() {
                assert_eq!(reader.read(&mut far, start)?, message);
            }
        }
        Some(reader.wrong(&far))
    }

    #[test]
    fn every_byte_is_checked_whether_or_not_the_ring_wraps() {
        for spare in [Bytes::ZERO, Bytes::mib(1)] {
            let flip = |at: usize| {
                move |tag, bytes: &mut [u8]| {
                    bytes
                        .iter_mut()
                        .skip(at)
                        .take(usize::from(tag == 27))
                        .for_each(|byte| *byte ^= 1)
                }
            };
            assert_eq!(transfer(spare, |_, _| ()), Some(0));
            // Message 27 has 297 bytes of data, and 990 in all.
            assert_eq!([500, 989].map(|at| transfer(spare, flip(at))), [Some(1); 2]);
            assert_eq!([0, 15, 31, 100].map(|at| transfer(spare, flip(at))), [None; 4]);
        }
    }
}

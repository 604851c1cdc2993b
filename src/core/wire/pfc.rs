//! Priority flow control frames (IEEE 802.1Qbb).

use super::Mac;

const DESTINATION: Mac = [0x01, 0x80, 0xc2, 0x00, 0x00, 0x01];
/// The MAC control EtherType, and the opcode of a per-priority pause.
const TYPE_AND_OPCODE: [u8; 4] = [0x88, 0x08, 0x01, 0x01];
const MASK_AT: usize = 17;
const TIMES_AT: usize = 18;

/// A request to pause or resume some priorities on one link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pfc {
    /// By priority, in units of 512 bit times. Zero resumes, and `None` changes nothing.
    pub quanta: [Option<u16>; 8],
}

impl Pfc {
    /// The length of the frame, without its check sequence.
    pub const LEN: usize = 60;

    /// The longest pause of one priority, or its end.
    pub fn for_priority(priority: u8, paused: bool) -> Self {
        let mut frame = Self::default();
        frame.quanta[usize::from(priority & 7)] = Some(if paused { u16::MAX } else { 0 });
        frame
    }

    pub fn emit(&self, source: Mac) -> [u8; Self::LEN] {
        let mut frame = [0; Self::LEN];
        frame[..6].copy_from_slice(&DESTINATION);
        frame[6..12].copy_from_slice(&source);
        frame[12..16].copy_from_slice(&TYPE_AND_OPCODE);
        for (priority, quanta) in self.quanta.iter().enumerate() {
            if let Some(quanta) = quanta {
                frame[MASK_AT] |= 1 << priority;
                frame[TIMES_AT + 2 * priority..][..2].copy_from_slice(&quanta.to_be_bytes());
            }
        }
        frame
    }

    /// `None` for any other Ethernet frame.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let times = frame.get(TIMES_AT..TIMES_AT + 16)?;
        (frame[12..16] == TYPE_AND_OPCODE).then(|| Self {
            quanta: std::array::from_fn(|priority| {
                let time = u16::from_be_bytes([times[2 * priority], times[2 * priority + 1]]);
                (frame[MASK_AT] >> priority & 1 == 1).then_some(time)
            }),
        })
    }
}

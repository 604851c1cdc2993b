//! The streams between host and guest, framed onto one serial port.

use anyhow::{Context, Result, ensure};
use std::io::{self, Read, Write};
use std::sync::Mutex;

/// The size in which streams are copied.
pub const BLOCK: usize = 64 * 1024;

/// Far above the largest job or result; it only keeps a broken frame from exhausting memory.
const MAX_PAYLOAD: usize = 1 << 28;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stream {
    /// To the guest, first: a `Job` as JSON.
    Job,
    /// To the guest. An empty frame ends it.
    Stdin,
    Stdout,
    Stderr,
    /// The bytes of the capture file.
    Capture,
    /// An `Event` as JSON.
    Event,
    /// From the guest, last: one byte of exit status.
    Exit,
}

const STREAMS: [Stream; 7] = [
    Stream::Job,
    Stream::Stdin,
    Stream::Stdout,
    Stream::Stderr,
    Stream::Capture,
    Stream::Event,
    Stream::Exit,
];

/// The sending end, which threads share.
pub struct Sender<W>(Mutex<W>);

impl<W: Write> Sender<W> {
    pub fn new(port: W) -> Self {
        Self(Mutex::new(port))
    }

    pub fn send(&self, stream: Stream, payload: &[u8]) -> io::Result<()> {
        let frame = [&[stream as u8], &(payload.len() as u32).to_le_bytes()[..], payload].concat();
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).write_all(&frame)
    }
}

pub fn receive(port: &mut impl Read) -> Result<(Stream, Vec<u8>)> {
    let mut header = [0; 5];
    port.read_exact(&mut header)?;
    let [kind, length @ ..] = header;
    let stream = *STREAMS.get(usize::from(kind)).context("a frame of unknown kind")?;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(length <= MAX_PAYLOAD, "a frame of {length} bytes");
    let mut payload = vec![0; length];
    port.read_exact(&mut payload)?;
    Ok((stream, payload))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_keep_their_stream_and_a_cut_one_is_an_error() {
        let mut wire = Vec::new();
        for stream in STREAMS {
            Sender::new(&mut wire).send(stream, &vec![7; stream as usize]).unwrap();
        }
        let mut reader = &wire[..];
        for stream in STREAMS {
            assert_eq!(receive(&mut reader).unwrap(), (stream, vec![7; stream as usize]));
        }
        assert!(receive(&mut &[2, 9, 0, 0, 0, 1][..]).is_err());
        assert!(receive(&mut &[2, 255, 255, 255, 255][..]).is_err());
    }
}

//! The pcap file. A thread of its own writes it, so that the switch never waits for a disk.

use anyhow::{Context, Result, anyhow};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use pcap_file::{Endianness, TsResolution};
use rocecc::units::Time;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

const ENDIANNESS: Endianness = Endianness::Little;
const RESOLUTION: TsResolution = TsResolution::NanoSecond;
const BUFFER: usize = 64 * 1024;

/// Starts a file that any number of captures can then append to.
pub fn create(path: &Path) -> std::io::Result<File> {
    let header =
        PcapHeader { endianness: ENDIANNESS, ts_resolution: RESOLUTION, ..PcapHeader::default() };
    Ok(PcapWriter::with_header(File::create(path)?, header)
        .map_err(std::io::Error::other)?
        .into_writer())
}

pub struct Capture {
    frames: Sender<(Time, Vec<u8>)>,
    writer: JoinHandle<Result<()>>,
}

impl Capture {
    pub fn append_to(path: &Path) -> Result<Self> {
        let file =
            File::options().append(true).open(path).with_context(|| path.display().to_string())?;
        let (frames, queue) = channel::<(Time, Vec<u8>)>();
        let writer = std::thread::spawn(move || {
            let mut file = BufWriter::with_capacity(BUFFER, file);
            for (at, frame) in queue {
                let at = Duration::from_nanos(at.since_zero().as_nanos());
                let packet = PcapPacket::new_owned(at, frame.len() as u32, frame);
                packet.write_to::<_, byteorder_slice::LittleEndian>(
                    &mut file,
                    RESOLUTION,
                    u32::MAX,
                )?;
            }
            Ok(file.flush()?)
        });
        Ok(Self { frames, writer })
    }

    /// Stamps the frame with fabric time.
    pub fn record(&self, at: Time, frame: Vec<u8>) {
        // If the writer has failed, `finish` says why.
        let _ = self.frames.send((at, frame));
    }

    pub fn finish(self) -> Result<()> {
        drop(self.frames);
        self.writer
            .join()
            .map_err(|_| anyhow!("its writer panicked"))
            .flatten()
            .context("cannot write the capture")
    }
}

//! The pcap file. A thread of its own writes it, so that the switch never waits for a disk.

use anyhow::{Context, Result, anyhow};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapReader, PcapWriter};
use pcap_file::{Endianness, TsResolution};
use rocecc_core::units::Time;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

const ENDIANNESS: Endianness = Endianness::Little;
const RESOLUTION: TsResolution = TsResolution::NanoSecond;
const BUFFER: usize = 64 * 1024;
const FILE_HEADER: usize = 24;
const FRAME_HEADER: usize = 16;

/// Starts a file that any number of captures can then append to.
pub fn create(path: &Path) -> std::io::Result<File> {
    let header =
        PcapHeader { endianness: ENDIANNESS, ts_resolution: RESOLUTION, ..PcapHeader::default() };
    Ok(PcapWriter::with_header(File::create(path)?, header)
        .map_err(std::io::Error::other)?
        .into_writer())
}

/// Removes the part of a frame that a guest which was stopped has left at the end.
pub fn trim(path: &Path) -> Result<()> {
    // What went into a pipe cannot be taken back.
    if !path.is_file() {
        return Ok(());
    }
    let file = File::options().read(true).write(true).open(path)?;
    let (mut reader, mut whole) = (PcapReader::new(&file)?, FILE_HEADER);
    while let Some(Ok(frame)) = reader.next_raw_packet() {
        whole += FRAME_HEADER + frame.data.len();
    }
    Ok(file.set_len(whole as u64)?)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_capture_keeps_its_whole_frames() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let one_frame = (FILE_HEADER + FRAME_HEADER + 100) as u64;
        let two_frames = one_frame + FRAME_HEADER as u64 + 100;
        for (cut, kept) in
            [(one_frame + 3, one_frame), (two_frames - 1, one_frame), (two_frames, two_frames)]
        {
            let file = create(&path).unwrap();
            let capture = Capture::append_to(&path).unwrap();
            (0..2).for_each(|_| capture.record(Time::ZERO, vec![7; 100]));
            capture.finish().unwrap();
            file.set_len(cut).unwrap();
            trim(&path).unwrap();
            assert_eq!(file.metadata().unwrap().len(), kept);
        }
    }
}

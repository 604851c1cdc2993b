//! Reads a recorded training step: the PyTorch profiler's JSON, Chakra's protobuf or SimAI's AICB
//! text, each plain or gzipped. The content tells which.

mod aicb;
mod chakra;
mod pytorch;
mod recording;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;

use crate::graph::Graph;
use crate::scenario::{Error, Fabric, MAX_HOSTS};
use recording::Recording;
use rocecc_core::units::Bytes;

/// Of one file once it is unpacked, and of all files of a folder.
const MAX_FILE: Bytes = Bytes::mib(2 << 10);
const MAX_FOLDER: Bytes = Bytes::mib(32 << 10);
const QUICK_TO_READ: Bytes = Bytes::mib(512);
const GZIP: [u8; 2] = [0x1f, 0x8b];
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The job that is to run a trace.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub fabric: &'a Fabric,
    pub ranks: usize,
    /// A GPU's operations a second, for a trace that counts operations and has no times.
    pub flops: Option<f64>,
}

enum Parsed {
    OneRank(Box<Recording>),
    AllRanks(Box<Graph>),
}

/// Reads one file that stands for all ranks, or a folder with a file for each.
pub fn read(path: &Path, target: Target<'_>) -> Result<Graph, Error> {
    let failed = |problem: &dyn std::fmt::Display| Error::new(path.display(), problem);
    let files = files(path).map_err(|error| failed(&error))?;
    if files.len() != 1 && files.len() != target.ranks {
        return Err(failed(&format_args!(
            "the folder holds {} files, and the job has {} GPUs. Give it one trace for each, or name one file to stand for all",
            files.len(),
            target.ranks
        )));
    }
    let sizes =
        files.iter().map(|file| unpacked_size(file).map_err(|it| Error::new(file.display(), it)));
    let sizes = sizes.collect::<Result<Vec<_>, _>>()?;
    let (largest, total) = (sizes.iter().copied().max(), sizes.iter().copied().sum::<Bytes>());
    if let Some(largest) = largest.filter(|&size| size > MAX_FILE) {
        return Err(failed(&too_large(largest)));
    }
    if total > MAX_FOLDER {
        return Err(failed(&format_args!(
            "its traces hold about {total:.1}; allowed: up to {MAX_FOLDER}. Name one file to stand for all ranks"
        )));
    }
    let mut recordings = Vec::new();
    let shows_progress = total > QUICK_TO_READ && io::stderr().is_terminal();
    for (nth, file) in (1..).zip(&files) {
        let name = file.display().to_string();
        if shows_progress {
            eprint!("reading trace {nth} of {}\r", files.len());
        }
        match parse(&name, &unpack(file).map_err(|it| Error::new(&name, it))?, target)? {
            Parsed::OneRank(recording) => recordings.push(*recording),
            Parsed::AllRanks(graph) if files.len() == 1 => return Ok(*graph),
            Parsed::AllRanks(_) => {
                return Err(Error::new(
                    name,
                    "an AICB workload describes all ranks; name this file, not its folder",
                ));
            }
        }
    }
    recording::graph(&path.display().to_string(), recordings, target)
}

/// Reads the unpacked `content` of one file.
pub fn from_bytes(name: &str, content: &[u8], target: Target<'_>) -> Result<Graph, Error> {
    match parse(name, content, target)? {
        Parsed::OneRank(recording) => recording::graph(name, vec![*recording], target),
        Parsed::AllRanks(graph) => Ok(*graph),
    }
}

/// A file itself, or a folder's files that are not hidden, in order of the numbers in their names.
pub fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = path.read_dir()?.take(4 * MAX_HOSTS).map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<io::Result<Vec<_>>>()?;
    let name = |file: &PathBuf| file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    files.retain(|file| file.is_file() && !name(file).starts_with('.'));
    files.sort_by_cached_key(|file| (numbers_in(&name(file)), name(file)));
    Ok(files)
}

fn numbers_in(text: &str) -> Vec<usize> {
    text.split(|c: char| !c.is_ascii_digit()).filter_map(|word| word.parse().ok()).collect()
}

fn too_large(size: Bytes) -> String {
    format!(
        "the trace holds {size:.1} or more; allowed: up to {MAX_FILE} in a file. Record fewer steps, and no stacks"
    )
}

/// A gzip file ends in its content's size, modulo 4 GiB. A file that is cut short ends in anything,
/// so that size counts only if deflate can reach it on a trace, which shrinks about twentyfold.
fn unpacked_size(path: &Path) -> io::Result<Bytes> {
    use std::os::unix::fs::FileExt;
    let file = File::open(path)?;
    let (length, mut head, mut tail) = (file.metadata()?.len(), [0; 2], [0; 4]);
    file.read_at(&mut head, 0)?;
    file.read_at(&mut tail, length.saturating_sub(4))?;
    let stated =
        Some(u32::from_le_bytes(tail).into()).filter(|&size| head == GZIP && size / 40 < length);
    Ok(Bytes::new(stated.unwrap_or(0).max(length)))
}

fn unpack(path: &Path) -> Result<Vec<u8>, String> {
    let stored = std::fs::read(path).map_err(|error| error.to_string())?;
    if !stored.starts_with(&GZIP) {
        return Ok(stored);
    }
    let mut content = Vec::new();
    MultiGzDecoder::new(&stored[..]).take(MAX_FILE.get() + 1).read_to_end(&mut content).map_err(|error| {
        format!("the gzip file is cut short or damaged ({error}). Copy it again, or record it anew and let the profiler finish writing before the job ends")
    })?;
    match Bytes::new(content.len() as u64) {
        size if size > MAX_FILE => Err(too_large(size)),
        _ => Ok(content),
    }
}

fn parse(name: &str, content: &[u8], target: Target<'_>) -> Result<Parsed, Error> {
    let text = content.strip_prefix(BYTE_ORDER_MARK).unwrap_or(content);
    let recording = if chakra::is_likely(content) {
        chakra::parse(content, target.flops)
    } else if matches!(text.trim_ascii_start(), [b'{' | b'[', ..]) {
        pytorch::parse(text)
    } else if let Some(text) = std::str::from_utf8(text).ok().filter(|text| aicb::is_likely(text)) {
        return aicb::parse(name, text, target).map(|graph| Parsed::AllRanks(Box::new(graph)));
    } else {
        Err("this is no trace of a known format; allowed: the PyTorch profiler's JSON, Chakra's \
             protobuf, or an AICB workload whose first line has `model_parallel_NPU_group:`. Text must be UTF-8"
            .into())
    };
    recording.map(|it| Parsed::OneRank(Box::new(it))).map_err(|problem| Error::new(name, problem))
}

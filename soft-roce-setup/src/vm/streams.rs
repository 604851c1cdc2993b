//! Connects the guest's standard streams and its capture to the host's.

use super::channel::{self, BLOCK, Sender, Stream};
use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{Winsize, openpty};
use nix::sys::stat::Mode;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, mkfifo};
use std::fs::File;
use std::io::{PipeReader, PipeWriter, Read, Write, pipe};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

const CAPTURE_PIPE: &str = "/run/rocecc-lab.pcap";

/// More than a pipe holds. It bounds the last read, since a background process may write for ever.
const LAST_BLOCKS: usize = 4;

pub struct Streams {
    pumps: Vec<JoinHandle<()>>,
    /// Closing it tells the pumps to finish.
    running: PipeWriter,
    capture: bool,
}

impl Streams {
    /// Replaces this process's standard streams, which its children inherit.
    pub fn connect(
        port: File,
        sender: &Arc<Sender<File>>,
        terminal: Option<(u16, u16)>,
        capture: bool,
    ) -> Result<Self> {
        let (input, mut outputs) = match terminal {
            Some(size) => use_terminal(size)?,
            None => use_pipes()?,
        };
        if capture {
            mkfifo(CAPTURE_PIPE, Mode::S_IRWXU)?;
            // Also open for writing, so that it neither blocks now nor ends between two runs.
            outputs.push((
                Stream::Capture,
                File::options().read(true).write(true).open(CAPTURE_PIPE)?.into(),
            ));
        }
        std::thread::spawn(move || feed(port, input.into()));
        let (finished, running) = pipe()?;
        let mut pumps = Vec::new();
        for (stream, source) in outputs {
            let (sender, finished) = (Arc::clone(sender), finished.try_clone()?);
            pumps.push(std::thread::spawn(move || pump(source.into(), stream, &sender, &finished)));
        }
        Ok(Self { pumps, running, capture })
    }

    /// The file whose bytes become the host's capture.
    pub fn capture(&self) -> Option<&Path> {
        self.capture.then_some(Path::new(CAPTURE_PIPE))
    }

    /// Sends what has been written so far.
    pub fn drain(self) {
        drop(self.running);
        for pump in self.pumps {
            let _ = pump.join();
        }
    }
}

type Ends = (OwnedFd, Vec<(Stream, OwnedFd)>);

fn use_pipes() -> Result<Ends> {
    let (stdin, stdout, stderr) = (pipe()?, pipe()?, pipe()?);
    dup2_stdin(stdin.0)?;
    dup2_stdout(stdout.1)?;
    dup2_stderr(stderr.1)?;
    Ok((stdin.1.into(), vec![(Stream::Stdout, stdout.0.into()), (Stream::Stderr, stderr.0.into())]))
}

fn use_terminal((ws_row, ws_col): (u16, u16)) -> Result<Ends> {
    let terminal = openpty(&Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
    dup2_stdin(&terminal.slave)?;
    dup2_stdout(&terminal.slave)?;
    dup2_stderr(&terminal.slave)?;
    Ok((terminal.master.try_clone()?, vec![(Stream::Stdout, terminal.master.try_clone()?)]))
}

fn feed(mut port: File, mut input: File) {
    while let Ok((Stream::Stdin, block)) = channel::receive(&mut port) {
        if block.is_empty() || input.write_all(&block).is_err() {
            return;
        }
    }
}

fn pump(mut source: File, stream: Stream, sender: &Sender<File>, finished: &PipeReader) {
    let mut block = vec![0; BLOCK];
    let mut blocks_left = LAST_BLOCKS;
    while blocks_left > 0 {
        let mut ready =
            [source.as_fd(), finished.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if poll(&mut ready, PollTimeout::NONE).is_err() {
            continue;
        }
        let [readable, finishing] = ready.map(|fd| fd.any() == Some(true));
        let length = if readable { source.read(&mut block).unwrap_or(0) } else { 0 };
        if length == 0 || sender.send(stream, &block[..length]).is_err() {
            return;
        }
        blocks_left -= usize::from(finishing);
    }
}

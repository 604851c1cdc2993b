//! A paced process's end of the socket. Nothing here waits.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr, connect, recvmsg,
    send, socket,
};
use serde::Serialize;

use super::descriptor::Private;
use super::protocol::{Answer, MAX_LINE, Relayed, line};

/// A daemon that leaves this much unread is taken for gone.
const MAX_OUTBOX: usize = 16 << 20;

/// A plain `connect` waits without end when a stopped daemon's backlog is full.
pub(super) fn connect_without_waiting(path: &Path) -> io::Result<UnixStream> {
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let stream = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(stream.into())
}

pub(super) struct Connection {
    stream: Private<UnixStream>,
    outbox: VecDeque<u8>,
    /// What has come and has not been taken.
    inbox: Vec<u8>,
    is_answered: bool,
    descriptors: Vec<OwnedFd>,
}

impl Connection {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self {
            stream: Private::new(connect_without_waiting(path)?),
            outbox: VecDeque::new(),
            inbox: Vec::new(),
            is_answered: false,
            descriptors: Vec::new(),
        })
    }

    /// Fails if the program has closed it.
    pub fn socket(&self) -> nix::Result<BorrowedFd<'_>> {
        self.stream.get().map(AsFd::as_fd).ok_or(Errno::EBADF)
    }

    /// Queues a message for [`flush`](Self::flush).
    pub fn queue(&mut self, message: &impl Serialize) {
        self.outbox.extend(line(message));
    }

    /// Sends as much as the socket takes.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.outbox.is_empty() {
            // The host program may not ignore SIGPIPE.
            match send(
                self.socket()?.as_raw_fd(),
                self.outbox.as_slices().0,
                MsgFlags::MSG_NOSIGNAL,
            ) {
                Ok(sent) => drop(self.outbox.drain(..sent)),
                Err(Errno::EAGAIN | Errno::EINTR) if self.outbox.len() <= MAX_OUTBOX => break,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    /// Reads what has arrived. Returns the answer and its descriptors when they become whole.
    pub fn receive(&mut self) -> io::Result<Option<(Answer, Vec<OwnedFd>)>> {
        let mut buffer = [0; MAX_LINE];
        let len = match self.read(&mut buffer) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) => len,
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        };
        self.inbox.extend(&buffer[..len]);
        if self.is_answered {
            return Ok(None);
        }
        match self.take_line() {
            Some(line) => {
                self.is_answered = true;
                Ok(Some((serde_json::from_slice(&line)?, std::mem::take(&mut self.descriptors))))
            }
            None if self.inbox.len() > MAX_LINE => Err(io::ErrorKind::InvalidData.into()),
            None => Ok(None),
        }
    }

    /// The offers among what was received after the answer.
    pub fn take_offers(&mut self) -> impl Iterator<Item = Relayed> {
        let lines = std::iter::from_fn(|| self.is_answered.then(|| self.take_line())?);
        lines.filter(|line| line.len() > 1).filter_map(|line| serde_json::from_slice(&line).ok())
    }

    fn take_line(&mut self) -> Option<Vec<u8>> {
        let end = self.inbox.iter().position(|&byte| byte == b'\n')?;
        Some(self.inbox.drain(..=end).collect())
    }

    fn read(&mut self, buffer: &mut [u8]) -> nix::Result<usize> {
        if self.is_answered {
            return nix::unistd::read(self.socket()?, buffer);
        }
        let mut control = nix::cmsg_space!([RawFd; 2]);
        let mut buffers = [IoSliceMut::new(buffer)];
        let (socket, flags) = (self.socket()?.as_raw_fd(), MsgFlags::MSG_CMSG_CLOEXEC);
        let message = recvmsg::<()>(socket, &mut buffers, Some(&mut control), flags)?;
        for control in message.cmsgs()? {
            if let ControlMessageOwned::ScmRights(received) = control {
                // SAFETY: the kernel has just opened these for this process, and nothing else has them.
                let owned = received.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
                self.descriptors.extend(owned);
            }
        }
        Ok(message.bytes)
    }
}

//! The two sockets that probes need: UDP to learn the other end's queue pair, and RoCE to probe.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Context;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rocecc_client::verbs::{Datagram, Datagrams, Device};
use rocecc_core::wire::{Hello, Message, QKEY};

/// How many probes may be under way at once.
pub const DEPTH: u16 = 16;

pub struct Sockets {
    pub udp: UdpSocket,
    pub roce: Datagrams,
}

impl Sockets {
    pub fn open(device: &Device, udp_port: u16) -> anyhow::Result<Self> {
        let address = SocketAddr::new(device.gid().ip(), udp_port);
        // In the control class, a greeting passes the queue that the jobs fill.
        let udp = roceccd::control_socket(device.gid_entry(), udp_port)
            .with_context(|| format!("cannot bind {address}"))?;
        let roce = Datagrams::new(device, QKEY, 2 * DEPTH, device.mtu().get())?;
        Ok(Self { udp, roce })
    }

    pub fn hello(&self, wants_answer: bool) -> Vec<u8> {
        let qpn = self.roce.number();
        Message::Hello(Hello { qpn, wants_answer, budget: None }).to_bytes()
    }

    /// The next greeting that has arrived, if any.
    pub fn receive_hello(&self) -> io::Result<Option<(SocketAddr, Hello)>> {
        let mut bytes = [0; 64];
        loop {
            match self.udp.recv_from(&mut bytes) {
                Ok((len, from)) => {
                    if let Ok(Message::Hello(hello)) = Message::parse(&bytes[..len]) {
                        return Ok(Some((from, hello)));
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }

    /// Hands over each message that has arrived over RoCE.
    pub fn receive(&mut self, mut each: impl FnMut(&Datagram<'_>, Message)) -> anyhow::Result<()> {
        Ok(self.roce.receive(|datagram| {
            if let Ok(message) = Message::parse(datagram.payload) {
                each(&datagram, message);
            }
        })?)
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.udp.as_fd(), self.roce.as_fd()]
    }
}

/// Sleeps until one of `descriptors` is readable, or for `timeout`.
pub fn wait<'a>(
    descriptors: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> io::Result<()> {
    let readable = |descriptor| PollFd::new(descriptor, PollFlags::POLLIN);
    let mut descriptors: Vec<_> = descriptors.into_iter().map(readable).collect();
    let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
    poll(&mut descriptors, timeout)?;
    Ok(())
}

//! Sends traces, and hears the switches at which they expire.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use libc::{BPF_B, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET};
use rocecc_core::wire::trace::{self, TIME_EXCEEDED};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use rocecc_core::host::Arrival;

/// Enough for an error's headers, and for those that it quotes.
const HEARD_LEN: usize = 192;

pub struct Tracer {
    raw: Socket,
    /// A raw socket, of which only `recv_from` is used.
    errors: UdpSocket,
    is_v4: bool,
}

/// A raw socket at `local`. With `IPPROTO_RAW` it sends whole IP packets.
pub fn raw_socket(interface: &str, local: SocketAddr, protocol: Protocol) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(local), Type::RAW.nonblocking(), Some(protocol))?;
    // The kernel routes by the bound address, not by the one in the packet.
    socket.bind(&local.into())?;
    socket.bind_device(Some(interface.as_bytes()))?;
    Ok(socket)
}

impl Tracer {
    pub fn open(interface: &str, local: SocketAddr) -> io::Result<Self> {
        let is_v4 = local.is_ipv4();
        let errors =
            raw_socket(interface, local, if is_v4 { Protocol::ICMPV4 } else { Protocol::ICMPV6 })?;
        let step = |code: u32, operand: u32| SockFilter::new(code as u16, 0, 0, operand);
        // Pings must not wake the control loop.
        errors.attach_filter(&[
            step(BPF_LDX | if is_v4 { BPF_B | BPF_MSH } else { BPF_IMM }, 0),
            step(BPF_LD | BPF_B | BPF_IND, 0),
            SockFilter::new(
                (BPF_JMP | BPF_JEQ) as u16,
                0,
                1,
                TIME_EXCEEDED[usize::from(!is_v4)].into(),
            ),
            step(BPF_RET, HEARD_LEN as u32),
            step(BPF_RET, 0),
        ])?;
        let raw = raw_socket(interface, local, libc::IPPROTO_RAW.into())?;
        Ok(Self { raw, errors: errors.into(), is_v4 })
    }

    pub fn send(&self, mut packet: Vec<u8>, to: SocketAddr) -> io::Result<()> {
        trace::limit_hops(&mut packet);
        self.raw.send_to(&packet, &to.into()).map(drop)
    }

    /// `None` when nothing more has come, and `Some(None)` for an error about something else.
    pub fn receive(&self) -> Option<Option<(IpAddr, Arrival)>> {
        let mut buffer = [0; HEARD_LEN];
        let (len, from) = self.errors.recv_from(&mut buffer).ok()?;
        let expiry = |(peer, port): (IpAddr, u16)| (from.ip(), Arrival::Expiry { peer, port });
        Some(trace::expired(&buffer[..len], self.is_v4).map(expiry))
    }
}

impl AsFd for Tracer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.errors.as_fd()
    }
}

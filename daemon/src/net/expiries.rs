//! Hears the switches at which traces expire.
//!
//! A trace is a UD packet, but its ICMP error comes to the kernel, which hands it to the UDP socket
//! that has the trace's source port. So this needs no privilege.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::ControlMessageOwned::{Ipv4RecvErr, Ipv6RecvErr};
use nix::sys::socket::{MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt};
use rocecc_core::host::Arrival;
use socket2::{Domain, Socket, Type};

/// ICMP's and ICMPv6's types for "time exceeded".
const TIME_EXCEEDED: (u8, u8) = (11, 3);

pub struct Expiries {
    /// One descriptor for good, whichever socket there is.
    poller: Epoll,
    socket: Option<(u16, Socket)>,
}

impl Expiries {
    pub fn new() -> io::Result<Self> {
        Ok(Self { poller: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, socket: None })
    }

    /// From now on it hears of the traces from `local`, and of no others.
    pub fn listen(&mut self, local: SocketAddr) -> io::Result<()> {
        if self.socket.take_if(|(port, _)| *port != local.port()).is_some() || self.socket.is_none()
        {
            let socket = Socket::new(Domain::for_address(local), Type::DGRAM.nonblocking(), None)?;
            match local {
                SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?,
                SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?,
            }
            socket.bind(&local.into())?;
            self.poller.add(&socket, EpollEvent::new(EpollFlags::EPOLLERR, 0))?;
            self.socket = Some((local.port(), socket));
        }
        Ok(())
    }

    /// `None` when nothing more has come, and `Some(None)` for an error of another kind.
    pub fn receive(&self) -> Option<Option<(IpAddr, Arrival)>> {
        let (source_port, socket) = self.socket.as_ref()?;
        let (mut quoted, mut control) =
            ([0; 1], nix::cmsg_space!(libc::sock_extended_err, libc::sockaddr_in6));
        let mut parts = [IoSliceMut::new(&mut quoted)];
        let Ok(message) = recvmsg::<SockaddrStorage>(
            socket.as_raw_fd(),
            &mut parts,
            Some(&mut control),
            MsgFlags::MSG_ERRQUEUE,
        ) else {
            // An error that found the queue full would keep the socket ready for ever.
            let _ = socket.take_error();
            return None;
        };
        let peer = message.address.and_then(|to| {
            let v4 = to.as_sockaddr_in().map(|to| IpAddr::from(to.ip()));
            v4.or(to.as_sockaddr_in6().map(|to| to.ip().into()))
        });
        let switch = message.cmsgs().into_iter().flatten().find_map(|control| match control {
            Ipv4RecvErr(error, Some(from)) if error.ee_type == TIME_EXCEEDED.0 => {
                Some(IpAddr::from(Ipv4Addr::from(from.sin_addr.s_addr.to_ne_bytes())))
            }
            Ipv6RecvErr(error, Some(from)) if error.ee_type == TIME_EXCEEDED.1 => {
                Some(Ipv6Addr::from(from.sin6_addr.s6_addr).into())
            }
            _ => None,
        });
        Some(switch.zip(peer.map(|peer| Arrival::Expiry { peer, source_port: *source_port })))
    }
}

impl AsFd for Expiries {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.0.as_fd()
    }
}

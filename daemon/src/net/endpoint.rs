//! One local address: everything that is sent from it or received at it.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use nix::net::if_::if_nametoindex;
use rocecc::clock::monotonic;
use rocecc::verbs::{self, Datagrams, GidEntry, GidPreference, Port, Route};
use rocecc::wire::{
    CONTROL_PORT, Datagram, Envelope, MAX_ANNOUNCEMENT, Message, QKEY, TrafficClass,
};
use socket2::{Domain, Protocol, Socket, Type};

use super::packet_socket;

/// With full-sized buffers, this locks 1 MiB of memory.
const QUEUE_DEPTH: u16 = 120;
/// A probe with room for the longest path. The rest of a datagram is padding.
const UNPADDED_LEN: usize = 128;
/// A flood on one socket must leave the loop time for the others.
const RECEIVE_BATCH: usize = 64;
/// Any but zero, which the kernel would replace, and so break the invariant CRC.
const IP_ID: u16 = 1;
/// The part of a UDP source port that a flow label sets.
const PORT_ENTROPY: u16 = 0x3fff;

/// A descriptor of an endpoint that can become readable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Control,
    Datagrams,
    Packets,
}

/// A packet as it came in, not yet trusted.
#[derive(Debug)]
pub enum Arrival {
    Control {
        from: IpAddr,
        port: u16,
        bytes: Vec<u8>,
    },
    /// `at` is on the monotonic clock, by the NIC's timestamp where it gives one.
    Datagram {
        from: IpAddr,
        qpn: u32,
        class: TrafficClass,
        at: Duration,
        bytes: Vec<u8>,
    },
    /// A CNP or the start of a marked packet, from its IP header on.
    Packet(Vec<u8>),
}

/// What decides a packet's queue and its way through the fabric.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub peer: IpAddr,
    pub class: TrafficClass,
    pub source_port: u16,
}

impl Path {
    /// Any way to `peer`, in the control class.
    pub fn control(peer: IpAddr) -> Self {
        Self { peer, class: TrafficClass::CONTROL, source_port: !PORT_ENTROPY }
    }
}

/// Soft-RoCE's packets pass through the kernel, so the daemon can see them and make its own.
struct PacketAccess {
    tap: Socket,
    raw: Socket,
}

pub struct Endpoint {
    address: IpAddr,
    /// The interface's index, without which a link-local address means nothing.
    scope: u32,
    interface: String,
    /// The file of the GID table that held the address.
    gid_file: PathBuf,
    mtu: usize,
    control: UdpSocket,
    datagrams: Datagrams,
    packets: Result<PacketAccess, String>,
}

impl Endpoint {
    /// With `tap`, it also tries to see the port's packets.
    pub fn open(port: &Port, gid: &GidEntry, tap: bool) -> anyhow::Result<Self> {
        let address = gid.gid.ip();
        let interface = gid.interface.clone().unwrap_or_default();
        let scope = if_nametoindex(interface.as_str()).unwrap_or(0);
        let wish = GidPreference { index: Some(gid.index), ..GidPreference::default() };
        let device = verbs::Device::open(port, &wish)?;
        let control = control_socket(scoped(address, CONTROL_PORT, scope))
            .with_context(|| format!("cannot use UDP port {CONTROL_PORT} of {address}"))?;
        let packets = match (tap, port.is_soft_roce()) {
            (_, false) => Err("the NIC hides its packets from the kernel".into()),
            (false, _) => Err("the config asks for hardware signals only".into()),
            _ => PacketAccess::open(&interface, address, scope)
                .map_err(|error| format!("a packet socket needs CAP_NET_RAW ({error})")),
        };
        let datagrams = Datagrams::new(&device, QKEY, QUEUE_DEPTH, verbs::Mtu::MAX.get())?;
        let (gid_file, mtu) = (port.path.join(format!("gids/{}", gid.index)), device.mtu().get());
        Ok(Self { address, scope, interface, gid_file, mtu, control, datagrams, packets })
    }

    /// Whether the address still has the same GID index and interface.
    pub fn is_current(&self) -> bool {
        let gid = std::fs::read_to_string(&self.gid_file).unwrap_or_default();
        gid.trim().parse().is_ok_and(|gid: IpAddr| gid.to_canonical() == self.address)
            && if_nametoindex(self.interface.as_str()).unwrap_or(0) == self.scope
    }

    pub fn address(&self) -> IpAddr {
        self.address
    }

    pub fn mtu(&self) -> usize {
        self.mtu
    }

    pub fn qpn(&self) -> u32 {
        self.datagrams.number()
    }

    /// Whether it sees the marks on data packets, and if not, why.
    pub fn sees_packets(&self) -> Result<(), &str> {
        self.packets.as_ref().map(drop).map_err(String::as_str)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = (Source, BorrowedFd<'_>)> {
        let tap = self.packets.iter().map(|packets| (Source::Packets, packets.tap.as_fd()));
        [(Source::Control, self.control.as_fd()), (Source::Datagrams, self.datagrams.as_fd())]
            .into_iter()
            .chain(tap)
    }

    /// Sends a message as plain UDP in the control class.
    pub fn send_control(&self, peer: IpAddr, message: &Message<'_>) -> io::Result<()> {
        self.send_to_port(peer, CONTROL_PORT, message)
    }

    pub fn send_to_port(&self, peer: IpAddr, port: u16, message: &Message<'_>) -> io::Result<()> {
        let to = scoped(peer, port, self.scope);
        self.control.send_to(&message.to_bytes(), to).map(drop)
    }

    /// Sends a message to a daemon's UD queue pair along `path`, padded to at least `len` bytes.
    ///
    /// A hardware NIC takes the source port from the flow label. Soft-RoCE gives a UD queue pair
    /// one port for good, so there the packet is built by hand.
    pub fn send_datagram(
        &mut self,
        path: Path,
        qpn: u32,
        message: &Message<'_>,
        len: usize,
    ) -> io::Result<()> {
        let mut payload = message.to_bytes();
        payload.resize(payload.len().max(len.min(self.mtu)), 0);
        if self.packets.is_ok() && path.peer != self.address {
            let datagram = Datagram { source_qpn: self.qpn(), destination_qpn: qpn, qkey: QKEY };
            return self.send_raw(path, &self.envelope(path).ud_send(datagram, &payload));
        }
        let route = Route {
            flow_label: flow_label_for(path.source_port),
            ..Route::new(path.peer.into(), path.class)
        };
        match self.datagrams.send(&route, qpn, &payload) {
            Ok(true) => Ok(()),
            Ok(false) => Err(io::ErrorKind::WouldBlock.into()),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    pub fn send_cnp(&self, path: Path, sender_qpn: u32) -> io::Result<()> {
        self.send_raw(path, &self.envelope(path).cnp(sender_qpn))
    }

    fn envelope(&self, path: Path) -> Envelope {
        Envelope {
            source: self.address,
            destination: path.peer,
            traffic_class: path.class,
            source_port: path.source_port,
            id: IP_ID,
        }
    }

    fn send_raw(&self, path: Path, packet: &[u8]) -> io::Result<()> {
        let packets = self.packets.as_ref().or(Err(io::ErrorKind::Unsupported))?;
        packets.raw.send_to(packet, &scoped(path.peer, 0, self.scope).into()).map(drop)
    }

    /// Adds a batch of what has come in. An error means that the endpoint must be opened anew.
    pub fn receive(&mut self, source: Source, into: &mut Vec<Arrival>) -> Result<(), verbs::Error> {
        let mut buffer = [0; 2 * MAX_ANNOUNCEMENT];
        match (source, &self.packets) {
            (Source::Control, _) => {
                let next = || {
                    let (len, from) = self.control.recv_from(&mut buffer).ok()?;
                    Some(Arrival::Control {
                        from: from.ip(),
                        port: from.port(),
                        bytes: buffer[..len].to_vec(),
                    })
                };
                into.extend(std::iter::from_fn(next).take(RECEIVE_BATCH));
            }
            (Source::Packets, Ok(packets)) => {
                let next = || {
                    let len = (&packets.tap).read(&mut buffer).ok()?;
                    Some(Arrival::Packet(buffer[..len].to_vec()))
                };
                into.extend(std::iter::from_fn(next).take(RECEIVE_BATCH));
            }
            (Source::Packets, Err(_)) => {}
            (Source::Datagrams, _) => self.datagrams.receive(|datagram| {
                into.push(Arrival::Datagram {
                    from: datagram.from.ip(),
                    qpn: datagram.from_qp,
                    class: datagram.class,
                    at: monotonic().saturating_sub(datagram.age.unwrap_or_default()),
                    bytes: datagram.payload[..datagram.payload.len().min(UNPADDED_LEN)].to_vec(),
                });
            })?,
        }
        Ok(())
    }
}

impl PacketAccess {
    fn open(interface: &str, address: IpAddr, scope: u32) -> io::Result<Self> {
        let local = scoped(address, 0, scope);
        let whole_packets = Some(Protocol::from(libc::IPPROTO_RAW));
        let raw = Socket::new(Domain::for_address(local), Type::RAW.nonblocking(), whole_packets)?;
        // The kernel routes by the bound address, not by the one in the packet.
        raw.bind(&local.into())?;
        Ok(Self { tap: packet_socket::open(interface, address)?, raw })
    }
}

fn control_socket(local: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(local), Type::DGRAM.nonblocking(), None)?;
    let class = TrafficClass::CONTROL.0.into();
    if local.is_ipv4() {
        socket.set_tos_v4(class)?
    } else {
        socket.set_tclass_v6(class)?
    }
    socket.bind(&local.into())?;
    Ok(socket.into())
}

fn scoped(address: IpAddr, port: u16, scope: u32) -> SocketAddr {
    match address {
        IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, scope).into(),
        IpAddr::V4(_) => SocketAddr::new(address, port),
    }
}

/// A label that folds to `source_port`. It is never zero, which would leave the choice to the NIC.
fn flow_label_for(source_port: u16) -> u32 {
    1 << 14 | u32::from(source_port & PORT_ENTROPY ^ 1)
}

#[cfg(test)]
mod tests {
    use rocecc::wire::flow_source_port;

    #[test]
    fn a_probes_flow_label_gives_the_flows_port() {
        for port in 0xc000..=0xffff {
            assert_eq!(flow_source_port(super::flow_label_for(port), 17, 18), port);
        }
    }
}

//! One local address: everything that is sent from it or received at it.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use nix::net::if_::if_nametoindex;
use rocecc_client::clock::monotonic;
use rocecc_client::verbs::{self, Datagrams, GidEntry, GidPreference, Port, Route, Sysfs};
use rocecc_core::wire::{
    CONTROL_PORT, Datagram, Envelope, MAX_ANNOUNCEMENT, Message, PRIVILEGED_PORTS, QKEY,
    TrafficClass, Trailer,
};
use socket2::{Domain, Socket, Type};

use super::packet_socket;
use super::tracer::{Tracer, raw_socket};

/// With full-sized buffers, these lock 1.5 MiB of memory.
const QUEUE_DEPTH: u16 = 120;
const DATA_QUEUE_DEPTH: u16 = 60;
/// A probe with room for the longest path, and its trailer. The rest of a datagram is padding.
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
    /// Replies to the probes that went in a data class.
    DataDatagrams,
    Packets,
    /// ICMP errors about traces.
    Expiries,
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
    /// A trace to `peer` from this source port expired at a switch.
    Expiry {
        at: IpAddr,
        peer: IpAddr,
        port: u16,
    },
}

/// What decides a packet's queue and its way through the fabric.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub peer: IpAddr,
    pub class: TrafficClass,
    pub service_level: u8,
    pub source_port: u16,
}

impl Path {
    /// Any way to `peer`, in the control class.
    pub fn control(peer: IpAddr) -> Self {
        // Where a fabric goes by VLAN priority, the service level picks the queue.
        let class = TrafficClass::CONTROL;
        Self { peer, class, service_level: class.priority(), source_port: !PORT_ENTROPY }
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
    sysfs: Sysfs,
    interface_mtu: Option<u32>,
    mtu: usize,
    is_soft_roce: bool,
    control: UdpSocket,
    /// What messages to other daemons leave from. `None` without `CAP_NET_BIND_SERVICE`.
    privileged: Option<UdpSocket>,
    /// The queue pair that peers know, which sends in the control class.
    datagrams: Datagrams,
    /// A queue pair sends in order, so a probe that PFC holds up must not be ahead of a reply.
    data_datagrams: Datagrams,
    packets: Result<PacketAccess, String>,
    /// `None` without `CAP_NET_RAW`.
    tracer: Option<Tracer>,
}

impl Endpoint {
    /// With `tap`, it also tries to see the port's packets.
    pub fn open(sysfs: &Sysfs, port: &Port, gid: &GidEntry, tap: bool) -> anyhow::Result<Self> {
        let address = gid.gid.ip();
        let interface = gid.interface.clone().unwrap_or_default();
        let scope = if_nametoindex(interface.as_str()).unwrap_or(0);
        let interface_mtu = sysfs.interface_mtu(&interface);
        let wish = GidPreference { index: Some(gid.index), ..GidPreference::default() };
        let device = verbs::Device::open(port, &wish)?;
        let control = control_socket(gid, CONTROL_PORT)
            .with_context(|| format!("cannot use UDP port {CONTROL_PORT} of {address}"))?;
        let packets = match (tap, port.is_soft_roce()) {
            (_, false) => Err("the NIC hides its packets from the kernel".into()),
            (false, _) => Err("the config asks for hardware signals only".into()),
            _ => PacketAccess::open(&interface, address, scope)
                .map_err(|error| format!("a packet socket needs CAP_NET_RAW ({error})")),
        };
        let queue_pair = |depth| Datagrams::new(&device, QKEY, depth, verbs::Mtu::MAX.get());
        Ok(Self {
            tracer: Tracer::open(&interface, scoped(address, 0, scope)).ok(),
            address,
            scope,
            interface,
            gid_file: port.path.join(format!("gids/{}", gid.index)),
            sysfs: sysfs.clone(),
            interface_mtu,
            mtu: device.mtu().get(),
            is_soft_roce: port.is_soft_roce(),
            control,
            privileged: privileged_socket(gid),
            datagrams: queue_pair(QUEUE_DEPTH)?,
            data_datagrams: queue_pair(DATA_QUEUE_DEPTH)?,
            packets,
        })
    }

    /// Whether the address still has the same GID index and interface, and that the same MTU.
    pub fn is_current(&self) -> bool {
        let gid = std::fs::read_to_string(&self.gid_file).unwrap_or_default();
        gid.trim().parse().is_ok_and(|gid: IpAddr| gid.to_canonical() == self.address)
            && if_nametoindex(self.interface.as_str()).unwrap_or(0) == self.scope
            && self.sysfs.interface_mtu(&self.interface) == self.interface_mtu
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
            .chain([(Source::DataDatagrams, self.data_datagrams.as_fd())])
            .chain(tap)
            .chain(self.tracer.iter().map(|tracer| (Source::Expiries, tracer.as_fd())))
    }

    /// Sends a message as plain UDP in the control class.
    pub fn send_control(&self, peer: IpAddr, message: &Message<'_>) -> io::Result<()> {
        self.send_to_daemon(peer, &message.to_bytes())
    }

    pub fn send_to_daemon(&self, peer: IpAddr, message: &[u8]) -> io::Result<()> {
        let socket = self.privileged.as_ref().unwrap_or(&self.control);
        socket.send_to(message, scoped(peer, CONTROL_PORT, self.scope)).map(drop)
    }

    /// Answers a program that is not known to be a daemon, from the port that it wrote to.
    pub fn answer(&self, peer: IpAddr, port: u16, message: &Message<'_>) -> io::Result<()> {
        self.control.send_to(&message.to_bytes(), scoped(peer, port, self.scope)).map(drop)
    }

    pub fn is_privileged(&self) -> bool {
        self.privileged.is_some()
    }

    /// Whether a message from this source port counts as a daemon's. Where daemons run without the
    /// privilege, they have only the control port to send from.
    pub fn is_daemon_port(&self, port: u16) -> bool {
        PRIVILEGED_PORTS.contains(&port) || (port == CONTROL_PORT && !self.is_privileged())
    }

    /// Sends a message to a daemon's UD queue pair along `path`, padded to at least `len` bytes.
    ///
    /// A hardware NIC takes the source port from the flow label. Soft-RoCE gives a UD queue pair
    /// one port for good, so there the packet is built by hand.
    pub fn send_datagram(
        &mut self,
        path: Path,
        qpn: u32,
        (message, trailer): (Message<'_>, Trailer),
        len: usize,
    ) -> io::Result<()> {
        let mut payload = message.to_bytes_with(trailer);
        payload.resize(payload.len().max(len.min(self.mtu)), 0);
        if self.packets.is_ok() && path.peer != self.address {
            let datagram = Datagram { source_qpn: self.qpn(), destination_qpn: qpn, qkey: QKEY };
            return self.send_raw(path, &self.envelope(path).ud_send(datagram, &payload));
        }
        // mlx5 makes RC packets ECN-capable whatever their class, but not datagrams.
        let class = if self.is_soft_roce { path.class } else { path.class.with_ect() };
        let route = Route {
            flow_label: flow_label_for(path.source_port),
            service_level: path.service_level,
            ..Route::new(path.peer.into(), class)
        };
        let is_control = path.class == TrafficClass::CONTROL;
        let queue_pair = if is_control { &mut self.datagrams } else { &mut self.data_datagrams };
        match queue_pair.send(&route, qpn, &payload) {
            Ok(true) => Ok(()),
            Ok(false) => Err(io::ErrorKind::WouldBlock.into()),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    /// Sends an empty datagram along `path` that expires at the second switch.
    pub fn send_trace(&self, path: Path, qpn: u32) -> io::Result<()> {
        let tracer = self.tracer.as_ref().ok_or(io::ErrorKind::PermissionDenied)?;
        let datagram = Datagram { source_qpn: self.qpn(), destination_qpn: qpn, qkey: QKEY };
        tracer.send(self.envelope(path).ud_send(datagram, &[]), scoped(path.peer, 0, self.scope))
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
            (Source::Expiries, _) => {
                let errors = std::iter::from_fn(|| self.tracer.as_ref()?.receive());
                into.extend(errors.take(RECEIVE_BATCH).flatten());
            }
            (Source::Datagrams, _) => receive_datagrams(&mut self.datagrams, into)?,
            (Source::DataDatagrams, _) => receive_datagrams(&mut self.data_datagrams, into)?,
        }
        Ok(())
    }
}

fn receive_datagrams(from: &mut Datagrams, into: &mut Vec<Arrival>) -> Result<(), verbs::Error> {
    from.receive(|datagram| {
        into.push(Arrival::Datagram {
            from: datagram.from.ip(),
            qpn: datagram.from_qp,
            class: datagram.class,
            at: monotonic().saturating_sub(datagram.age.unwrap_or_default()),
            bytes: datagram.payload[..datagram.payload.len().min(UNPADDED_LEN)].to_vec(),
        });
    })
}

impl PacketAccess {
    fn open(interface: &str, address: IpAddr, scope: u32) -> io::Result<Self> {
        let raw = raw_socket(interface, scoped(address, 0, scope), libc::IPPROTO_RAW.into())?;
        Ok(Self { tap: packet_socket::open(interface, address)?, raw })
    }
}

/// A UDP socket that sends in the control class, from the GID's address and through its interface.
/// With several rails in one subnet, the address alone would leave the NIC to the routing table.
pub fn control_socket(gid: &GidEntry, port: u16) -> io::Result<UdpSocket> {
    let local = SocketAddr::new(gid.gid.ip(), port);
    let socket = Socket::new(Domain::for_address(local), Type::DGRAM.nonblocking(), None)?;
    let class = TrafficClass::CONTROL.0.into();
    if local.is_ipv4() {
        socket.set_tos_v4(class)?
    } else {
        socket.set_tclass_v6(class)?
    }
    socket.bind_device(gid.interface.as_deref().map(str::as_bytes))?;
    socket.bind(&local.into())?;
    Ok(socket.into())
}

/// The highest privileged port that is free, since services take the low ones.
fn privileged_socket(gid: &GidEntry) -> Option<UdpSocket> {
    let mut attempts = PRIVILEGED_PORTS.rev().map(|port| control_socket(gid, port));
    attempts
        .find(|it| !it.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse))?
        .ok()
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
    use rocecc_core::wire::flow_source_port;

    #[test]
    fn a_probes_flow_label_gives_the_flows_port() {
        for port in 0xc000..=0xffff {
            assert_eq!(flow_source_port(super::flow_label_for(port), 17, 18), port);
        }
    }
}

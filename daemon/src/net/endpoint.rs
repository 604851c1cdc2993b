//! One local address: everything that is sent from it or received at it.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use anyhow::Context;
use nix::net::if_::if_nametoindex;
use rocecc_client::clock::{Clock, monotonic};
use rocecc_client::verbs::{self, Datagrams, GidEntry, GidPreference, Port, Route, Sysfs};
use rocecc_core::host::{self, Arrival, LocalAddress, Transmit};
use rocecc_core::units::Bytes;
use rocecc_core::wire::{
    CONTROL_PORT, Datagram, Envelope, Frame, MAX_ANNOUNCEMENT, Message, Opcode, PRIVILEGED_PORTS,
    QKEY, TrafficClass, flow_label_for, limit_hops,
};
use socket2::{Domain, Socket, Type};

use super::expiries::Expiries;
use super::packet_socket;

/// With full-sized buffers, these lock 1.5 MiB of memory.
const QUEUE_DEPTH: u16 = 120;
const DATA_QUEUE_DEPTH: u16 = 60;
/// A flood on one socket must leave the loop time for the others.
const RECEIVE_BATCH: usize = 64;
/// Any but zero, which the kernel would replace, and so break the invariant CRC.
const IP_ID: u16 = 1;

/// A descriptor of an endpoint that can become readable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Control,
    Datagrams,
    /// Replies to the probes that went in a data class.
    DataDatagrams,
    Packets,
    Expiries,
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
    /// What messages to other daemons leave from. Empty without `CAP_NET_BIND_SERVICE`.
    privileged: Vec<UdpSocket>,
    /// The queue pair that peers know, which sends in the control class.
    datagrams: Datagrams,
    /// A queue pair sends in order, so a probe that PFC holds up must not be ahead of a reply.
    data_datagrams: Datagrams,
    packets: Result<PacketAccess, String>,
    expiries: Expiries,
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
            address,
            scope,
            interface,
            gid_file: port.path.join(format!("gids/{}", gid.index)),
            sysfs: sysfs.clone(),
            interface_mtu,
            mtu: device.mtu().get(),
            is_soft_roce: port.is_soft_roce(),
            control,
            privileged: privileged_sockets(gid),
            datagrams: queue_pair(QUEUE_DEPTH)?,
            data_datagrams: queue_pair(DATA_QUEUE_DEPTH)?,
            packets,
            expiries: Expiries::new()?,
        })
    }

    /// Whether the address still has the same GID index and interface, and that the same MTU.
    pub fn is_current(&self) -> bool {
        let gid = std::fs::read_to_string(&self.gid_file).unwrap_or_default();
        gid.trim().parse().is_ok_and(|gid: IpAddr| gid.to_canonical() == self.address)
            && if_nametoindex(self.interface.as_str()).unwrap_or(0) == self.scope
            && self.sysfs.interface_mtu(&self.interface) == self.interface_mtu
    }

    pub fn describe(&self) -> LocalAddress {
        LocalAddress {
            ip: self.address,
            qpn: self.datagrams.number(),
            mtu: self.mtu as u16,
            sees_packets: self.packets.is_ok(),
            is_privileged: !self.privileged.is_empty(),
        }
    }

    /// Whether it sees the marks on data packets, and if not, why.
    pub fn sees_packets(&self) -> Result<(), &str> {
        self.packets.as_ref().map(drop).map_err(String::as_str)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = (Source, BorrowedFd<'_>)> {
        let tap = self.packets.iter().map(|packets| (Source::Packets, packets.tap.as_fd()));
        [(Source::Control, self.control.as_fd()), (Source::Datagrams, self.datagrams.as_fd())]
            .into_iter()
            .chain([
                (Source::DataDatagrams, self.data_datagrams.as_fd()),
                (Source::Expiries, self.expiries.as_fd()),
            ])
            .chain(tap)
    }

    pub fn send(&mut self, transmit: &Transmit) -> io::Result<()> {
        match *transmit {
            Transmit::Udp { peer, port, ref message } => {
                // These must get past a dead trunk, so each takes another path than the last.
                if matches!(**message, Message::Pairing(_) | Message::Hello(_) | Message::Trial(_))
                    && !self.privileged.is_empty()
                {
                    self.privileged.rotate_left(1);
                }
                // Anything but a daemon is answered from the port that it wrote to.
                let socket =
                    self.privileged.first().filter(|_| port.is_none()).unwrap_or(&self.control);
                let to = scoped(peer, port.unwrap_or(CONTROL_PORT), self.scope);
                socket.send_to(&message.to_bytes(), to).map(drop)
            }
            Transmit::Datagram { route, qpn, len, ref message } => {
                if route.hop_limit < host::Route::HOP_LIMIT {
                    // If a program has that port, the trace still tells how far the peer is.
                    let _ =
                        self.expiries.listen(scoped(self.address, route.source_port, self.scope));
                }
                let mut payload = message.to_bytes();
                payload.resize(payload.len().max(self.mtu.min(len.get() as usize)), 0);
                self.send_datagram(route, qpn, &payload)
            }
            Transmit::Cnp { route, qpn } => self.send_raw(route, &self.envelope(route).cnp(qpn)),
        }
    }

    /// A hardware NIC takes the source port from the flow label. Soft-RoCE gives a UD queue pair
    /// one port for good, so there the packet is built by hand.
    fn send_datagram(&mut self, path: host::Route, qpn: u32, payload: &[u8]) -> io::Result<()> {
        if self.packets.is_ok() && path.peer != self.address {
            return self.send_raw(path, &self.ud_packet(path, qpn, payload));
        }
        // mlx5 makes RC packets ECN-capable whatever their class, but not datagrams.
        let class = if self.is_soft_roce { path.class } else { path.class.with_ect() };
        let route = Route {
            flow_label: flow_label_for(path.source_port),
            service_level: path.service_level,
            hop_limit: path.hop_limit,
            ..Route::new(path.peer.into(), class)
        };
        let is_control = path.class == TrafficClass::CONTROL;
        let queue_pair = if is_control { &mut self.datagrams } else { &mut self.data_datagrams };
        match queue_pair.send(&route, qpn, payload) {
            Ok(true) => Ok(()),
            Ok(false) => Err(io::ErrorKind::WouldBlock.into()),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    fn ud_packet(&self, route: host::Route, destination_qpn: u32, payload: &[u8]) -> Vec<u8> {
        let datagram =
            Datagram { source_qpn: self.datagrams.number(), destination_qpn, qkey: QKEY };
        let mut packet = self.envelope(route).ud_send(datagram, payload);
        limit_hops(&mut packet, route.hop_limit);
        packet
    }

    fn envelope(&self, path: host::Route) -> Envelope {
        Envelope {
            source: self.address,
            destination: path.peer,
            traffic_class: path.class,
            source_port: path.source_port,
            id: IP_ID,
        }
    }

    fn send_raw(&self, path: host::Route, packet: &[u8]) -> io::Result<()> {
        let packets = self.packets.as_ref().or(Err(io::ErrorKind::Unsupported))?;
        packets.raw.send_to(packet, &scoped(path.peer, 0, self.scope).into()).map(drop)
    }

    /// Adds a batch of what has come in. An error means that the endpoint must be opened anew.
    pub fn receive(
        &mut self,
        source: Source,
        clock: Clock,
        into: &mut Vec<(IpAddr, Arrival)>,
    ) -> Result<(), verbs::Error> {
        let mut buffer = [0; 2 * MAX_ANNOUNCEMENT];
        match (source, &self.packets) {
            (Source::Control, _) => {
                let next = || {
                    let (len, from) = self.control.recv_from(&mut buffer).ok()?;
                    let arrival = |message| Arrival::Udp { port: from.port(), message };
                    Some((
                        from.ip(),
                        Message::parse(&buffer[..len]).map_or(Arrival::Malformed, arrival),
                    ))
                };
                into.extend(std::iter::from_fn(next).take(RECEIVE_BATCH));
            }
            (Source::Packets, Ok(packets)) => {
                let next = || {
                    let len = (&packets.tap).read(&mut buffer).ok()?;
                    Some(read_packet(&buffer[..len], self.address))
                };
                into.extend(std::iter::from_fn(next).take(RECEIVE_BATCH).flatten());
            }
            (Source::Packets, Err(_)) => {}
            (Source::Expiries, _) => {
                into.extend(
                    std::iter::from_fn(|| self.expiries.receive()).take(RECEIVE_BATCH).flatten(),
                );
            }
            (Source::Datagrams, _) => receive_datagrams(&mut self.datagrams, clock, into)?,
            (Source::DataDatagrams, _) => receive_datagrams(&mut self.data_datagrams, clock, into)?,
        }
        Ok(())
    }
}

/// Reads a CNP or the start of a marked packet, from its IP header on. One for another address of
/// the interface is left to that address's own socket.
fn read_packet(bytes: &[u8], own: IpAddr) -> Option<(IpAddr, Arrival)> {
    let Some((bth, frame)) = Frame::from_ip(bytes).ok().and_then(|it| Some((it.bth()?, it))) else {
        return Some((own, Arrival::Malformed));
    };
    let qpn = bth.destination_qpn;
    let arrival = match bth.opcode {
        _ if frame.destination() != own => return None,
        Opcode::CNP if frame.icrc_is_valid() => Arrival::Cnp { qpn },
        Opcode::CNP => Arrival::Malformed,
        opcode if opcode.is_rc_data() && frame.traffic_class().is_marked() => {
            let payload = Bytes::new(frame.roce_payload_len().unwrap_or(0) as u64);
            Arrival::MarkedData { qpn, payload, is_read_response: opcode.is_read_response() }
        }
        _ => return None,
    };
    Some((frame.source(), arrival))
}

fn receive_datagrams(
    from: &mut Datagrams,
    clock: Clock,
    into: &mut Vec<(IpAddr, Arrival)>,
) -> Result<(), verbs::Error> {
    from.receive(|datagram| {
        let (qpn, class) = (datagram.from_qp, datagram.class);
        let at = clock.at(monotonic().saturating_sub(datagram.age.unwrap_or_default()));
        let arrival = |message| Arrival::Datagram { qpn, class, at, message };
        into.push((
            datagram.from.ip(),
            Message::parse(datagram.payload).map_or(Arrival::Malformed, arrival),
        ));
    })
}

impl PacketAccess {
    fn open(interface: &str, address: IpAddr, scope: u32) -> io::Result<Self> {
        let (local, whole_packets) = (scoped(address, 0, scope), libc::IPPROTO_RAW.into());
        let raw =
            Socket::new(Domain::for_address(local), Type::RAW.nonblocking(), Some(whole_packets))?;
        // The kernel routes by the bound address, not by the one in the packet.
        raw.bind(&local.into())?;
        raw.bind_device(Some(interface.as_bytes()))?;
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

/// The highest privileged ports that are free, since services take the low ones.
fn privileged_sockets(gid: &GidEntry) -> Vec<UdpSocket> {
    const PORTS: usize = 5;
    let attempts = PRIVILEGED_PORTS.rev().map(|port| control_socket(gid, port));
    attempts
        .filter(|it| !it.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse))
        .map_while(Result::ok)
        .take(PORTS)
        .collect()
}

fn scoped(address: IpAddr, port: u16, scope: u32) -> SocketAddr {
    match address {
        IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, scope).into(),
        IpAddr::V4(_) => SocketAddr::new(address, port),
    }
}

//! Checks of the path to a peer, with real RoCE packets in the jobs' own class.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rocecc_client::clock::Clock;
use rocecc_client::verbs::{self, Device, Mtu, Route};
use rocecc_core::wire::{CONTROL_PORT, Check, Message, ROCE_PORT, TrafficClass};

use super::sockets::{DEPTH, Sockets, wait};
use super::{Finding, failure};
use crate::BadInput;

/// How long an answer may take. A greeting is repeated, since its address may still be resolving.
const PATIENCE: Duration = Duration::from_secs(1);
const GREETINGS: usize = 4;

pub fn resolve(name: &str) -> anyhow::Result<IpAddr> {
    let bad =
        |cause| BadInput(format!("--peer {name}: {cause}; give a host name or an IP address"));
    let addresses = (name.trim(), 0).to_socket_addrs();
    let addresses = addresses.map_err(|error| bad(error.to_string()))?;
    let address = addresses.map(|it| it.ip().to_canonical()).min();
    Ok(address.ok_or_else(|| bad("it has no address".into()))?)
}

/// With `all`, every device that could reach `peer`. Else one: that of the kernel's route, if it can.
pub fn sources(devices: &[Device], peer: IpAddr, all: bool) -> Vec<&Device> {
    let could = |device: &&Device| {
        let own = device.gid().ip();
        own != peer && own.is_ipv4() == peer.is_ipv4()
    };
    let mut sources: Vec<_> = devices.iter().filter(could).collect();
    if !all {
        let routed = routed_source(peer);
        sources.sort_by_key(|device| Some(device.gid().ip()) != routed);
        sources.truncate(1);
    }
    sources
}

/// Connecting a UDP socket looks up the route, and sends nothing.
fn routed_source(peer: IpAddr) -> Option<IpAddr> {
    let any = match peer {
        IpAddr::V4(_) => IpAddr::from([0; 4]),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, CONTROL_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

pub fn no_source(peer: IpAddr) -> Finding {
    Finding::fail(
        "reach",
        format!("no working port has a GID of the family of {peer}, other than that address"),
        "Mend the ports above, or give the address of the peer's RoCE interface",
    )
}

pub fn check(device: &Device, peer: IpAddr, class: TrafficClass) -> Vec<Finding> {
    probe(device, peer, class).unwrap_or_else(|error| {
        vec![match error.downcast_ref::<verbs::Error>() {
            Some(error) => failure("reach", error),
            None => Finding::fail("reach", format!("{error:#}"), ping(device, peer)),
        }]
    })
}

fn ping(device: &Device, peer: IpAddr) -> String {
    format!(
        "Check `ping -I {} {peer}`: both addresses must be on RoCE interfaces, with routes between them",
        device.gid()
    )
}

fn probe(device: &Device, peer: IpAddr, class: TrafficClass) -> anyhow::Result<Vec<Finding>> {
    let sockets = Sockets::open(device, 0)?;
    let Some(qp) = greet(&sockets, peer)? else {
        return Ok(vec![Finding::fail(
            "reach",
            format!("nothing answers at {peer}, UDP port {CONTROL_PORT}"),
            format!(
                "Run roceccd or `rocecc doctor --listen` there, and let that port through. {}",
                ping(device, peer)
            ),
        )]);
    };
    let route = Route::new(peer.into(), class);
    let mut prober = Prober { sockets, route, qp, sent: 0 };
    let answers = prober.round(0)?;
    let Some(first) = answers.first() else {
        prober.route.class = TrafficClass::CONTROL;
        if !prober.round(0)?.is_empty() {
            return Ok(vec![Finding::warn(
                "reach",
                format!("RoCE packets reach {peer} in the control class, but not in class {class}"),
                "That class's queue is full, paused or dropped on the way. Look for traffic that \
                 fills the peer's port, and for a PFC storm",
            )]);
        }
        return Ok(vec![Finding::fail(
            "reach",
            format!(
                "{peer} answers plain UDP from {}, but no RoCE packet of class {class}",
                device.gid()
            ),
            format!("Let UDP port {ROCE_PORT} through every switch and firewall, both ways"),
        )]);
    };
    let peer_mtu = Mtu::try_from(u32::from(first.check.mtu)).unwrap_or(Mtu::MIN);
    Ok(vec![
        reach(&answers),
        ends_mtu(device.mtu(), peer_mtu),
        path_mtu(&mut prober, device.mtu().min(peer_mtu))?,
        dscp(class, first.check.class),
        ect(class, first.check.class),
    ])
}

/// The peer's queue pair.
fn greet(sockets: &Sockets, peer: IpAddr) -> anyhow::Result<Option<u32>> {
    sockets.udp.connect((peer, CONTROL_PORT))?;
    for _ in 0..GREETINGS {
        sockets.udp.send(&sockets.hello(true))?;
        wait([sockets.udp.as_fd()], PATIENCE)?;
        match sockets.receive_hello() {
            Ok(Some((_, hello))) => return Ok(Some(hello.qpn)),
            Ok(None) => {}
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => break,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(None)
}

struct Prober {
    sockets: Sockets,
    route: Route,
    qp: u32,
    sent: u32,
}

struct Answer {
    check: Check,
    round_trip: Duration,
}

impl Prober {
    /// Sends [`DEPTH`] probes of at least `size` bytes, and returns their answers as they came.
    fn round(&mut self, size: usize) -> anyhow::Result<Vec<Answer>> {
        let (first, mut sent_at) = (self.sent, Vec::new());
        for _ in 0..DEPTH {
            let (number, class) = (self.sent, self.route.class);
            let mut bytes = Message::Check(Check { number, class, mtu: 0 }).to_bytes();
            bytes.resize(size.max(bytes.len()), 0);
            sent_at.push(Some(Instant::now()));
            self.sockets.roce.send(&self.route, self.qp, &bytes)?;
            self.sent += 1;
        }
        let (mut answers, mut deadline) = (Vec::new(), Instant::now() + PATIENCE);
        while answers.len() < sent_at.len() && Instant::now() < deadline {
            wait([self.sockets.roce.as_fd()], deadline - Instant::now())?;
            self.sockets.receive(|_, message| {
                if let Message::Checked(check) = message
                    && let Some(slot) = sent_at.get_mut(check.number.wrapping_sub(first) as usize)
                    && let Some(sent_at) = slot.take()
                {
                    let round_trip = sent_at.elapsed();
                    answers.push(Answer { check, round_trip });
                    deadline = Instant::now() + PATIENCE;
                }
            })?;
        }
        Ok(answers)
    }
}

fn reach(answers: &[Answer]) -> Finding {
    let best = answers.iter().map(|answer| answer.round_trip).min();
    let clock = Clock::from_env().unwrap_or(Clock::REAL);
    let seen = format!(
        "{} of {DEPTH} RoCE probes were answered, the quickest in {:.1}",
        answers.len(),
        clock.to_fabric(best.unwrap_or_default())
    );
    if answers.len() == usize::from(DEPTH) {
        return Finding::ok("reach", seen);
    }
    let fix = "Look for a link with CRC errors (`ethtool -S`), or a switch queue that drops";
    Finding::warn("reach", seen, fix)
}

fn ends_mtu(own: Mtu, peer: Mtu) -> Finding {
    if own == peer {
        return Finding::ok("peer-mtu", format!("{own} at both ends"));
    }
    Finding::warn(
        "peer-mtu",
        format!("{own} here, but {peer} there; programs that do not take the smaller hang"),
        format!(
            "Give both interfaces the same MTU: {} needs at least {}",
            own.max(peer),
            u32::from(own.max(peer)) + Mtu::HEADERS
        ),
    )
}

fn path_mtu(prober: &mut Prober, wanted: Mtu) -> anyhow::Result<Finding> {
    let mut passing = Some(wanted);
    while let Some(mtu) = passing
        && prober.round(mtu.get())?.is_empty()
    {
        passing = mtu.halved();
    }
    let smaller = passing.map_or("only small ones".into(), |mtu| format!("those of {mtu}"));
    Ok(if passing == Some(wanted) {
        Finding::ok("path-mtu", format!("packets of {wanted} bytes pass"))
    } else {
        Finding::fail(
            "path-mtu",
            format!("packets of {wanted} bytes are lost, and {smaller} pass"),
            format!(
                "Raise the MTU of every switch port on the path to at least {}, or lower the hosts'",
                u32::from(wanted) + Mtu::HEADERS
            ),
        )
    })
}

fn dscp(sent: TrafficClass, arrived: TrafficClass) -> Finding {
    let (sent, arrived) = (sent.dscp(), arrived.dscp());
    if sent == arrived {
        return Finding::ok("dscp", format!("DSCP {sent} arrives unchanged"));
    }
    Finding::warn(
        "dscp",
        format!("DSCP {sent} arrives as {arrived}, so jobs' packets are in another queue"),
        "Make every switch port on the path trust DSCP, and remove any rule that rewrites it",
    )
}

fn ect(sent: TrafficClass, arrived: TrafficClass) -> Finding {
    match (sent.is_ecn_capable(), arrived.is_ecn_capable()) {
        (_, true) => Finding::ok("ect", "packets arrive ECN-capable"),
        (false, false) => Finding::note("ect", "untested, since the class is not ECN-capable"),
        (true, false) => Finding::warn(
            "ect",
            "packets leave ECN-capable but arrive with those bits cleared, so no mark gets through",
            "Find the switch or tunnel that rewrites the whole TOS byte. Until then use \
             `rocecc set --cc swift`, which needs no marks",
        ),
    }
}

//! Bad input for a daemon of the lab: noise, and good messages with random values or damage.

use std::fs::{self, File};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::Duration;

use rand::Rng;
use rocecc_client::protocol::{Greeting, Join, Request, Update, line, socket_path};
use rocecc_client::verbs::{Datagrams, Device, Gid, GidPreference, Route, Sysfs};
use rocecc_client::{FlowId, Registration, run_dir};
use rocecc_core::cc::Signal;
use rocecc_core::units::{Bytes, Rate, Span, Time};
use rocecc_core::wire::{
    CONTROL_PORT, Echo, FlowKey, Hello, Message, Notice, Opcode, Probe, QKEY, ROCE_PORT, Telemetry,
    TrafficClass,
};
use socket2::{Domain, Protocol, Socket, Type};

use super::{HOSTS, Outcome, status};

const PAUSE: Duration = Duration::from_millis(10);

fn address(host: usize) -> IpAddr {
    Ipv4Addr::new(10, 77, 0, host as u8 + 1).into()
}

fn noise(random: &mut impl Rng, most: usize) -> Vec<u8> {
    let mut bytes = vec![0; random.random_range(0..=most)];
    random.fill(&mut bytes[..]);
    bytes
}

/// Of any magnitude, and often the least or the most.
fn number(random: &mut impl Rng) -> u64 {
    let any = random.random::<u64>() >> random.random_range(0..64);
    [0, u64::MAX, any, any][random.random_range(0..4)]
}

fn damaged(random: &mut impl Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    let at = random.random_range(0..bytes.len());
    match random.random_range(0..6) {
        0 => bytes.truncate(at),
        1 => bytes[at] = random.random(),
        2 => return noise(random, 200),
        _ => {}
    }
    bytes
}

pub fn on_socket(host: usize, random: &mut impl Rng) -> Outcome {
    let join = line(&Greeting::new(Request::Join(Join {
        nccl: None,
        job: "garbage".into(),
        cc: None,
        dilation: 1.0,
    })));
    let mut open = Vec::new();
    for _ in 0..12 {
        let socket = socket_path(&run_dir(), &format!("rxe{host}"));
        let mut stream = UnixStream::connect(socket).map_err(|error| error.to_string())?;
        let mut bytes = damaged(random, join.clone());
        for _ in 0..random.random_range(0..8) {
            bytes.extend(line(&update(host, random)));
        }
        bytes.extend(noise(random, 10_000).iter().filter(|_| open.len() % 2 == 0));
        // The daemon may hang up at any point.
        let _ = stream.write_all(&bytes);
        open.push(stream);
        sleep(PAUSE);
    }
    Ok(())
}

fn update(host: usize, random: &mut impl Rng) -> Update {
    let id = FlowId { slot: number(random) as u32, generation: number(random) as u32 };
    let gid = |host| Gid::from(address(host)).0.octets();
    let registration = Registration {
        port: random.random_range(0..3),
        gid: gid(host),
        peer_gid: gid(random.random_range(0..=HOSTS)),
        qpn: number(random) as u32,
        peer_qpn: number(random) as u32,
        mtu: Bytes::new([1024, number(random)][random.random_range(0..2)]),
        traffic_class: random.random(),
        flow_label: number(random) as u32,
    };
    match random.random_range(0..3) {
        0 => Update::Register(id, registration),
        1 => Update::Resume(id, registration),
        _ => Update::Deregister(id),
    }
}

/// Overwrites words that a running rank shares with its daemon, as a stray pointer in it would.
pub fn in_memory(pid: u32, random: &mut impl Rng) -> Outcome {
    const WORDS_A_LINE: u64 = 8;
    // The lines of the header, of the ring, and of the first slots.
    const PARTS: [std::ops::Range<u64>; 3] = [0..8, 8..1032, 1032..1036];
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let mapping = maps.lines().find(|line| line.contains("memfd:rocecc"));
    let range = mapping.ok_or("the rank shares no memory")?.split(' ').next().unwrap();
    let path = format!("/proc/{pid}/map_files/{range}");
    let memory = File::options().write(true).open(path).unwrap();
    for _ in 0..30 {
        for part in PARTS {
            for _ in 0..=(part.end - part.start) / 8 {
                let word = random.random_range(part.start * WORDS_A_LINE..part.end * WORDS_A_LINE);
                memory.write_all_at(&number(random).to_ne_bytes(), word * 8).unwrap();
            }
        }
        sleep(PAUSE);
    }
    Ok(())
}

/// From a real peer's address and about a real flow, so that it gets past the daemon's first checks.
pub fn as_feedback(host: usize, random: &mut impl Rng) -> Outcome {
    let (to, peer) = (address(host), (host + 1) % HOSTS);
    let flows = status(host)?.jobs.into_iter().flat_map(|job| job.flows);
    let flow = flows.into_iter().find(|flow| flow.peer == address(peer));
    let flow = flow.ok_or("the daemon has no flow to the next host")?;
    let key = FlowKey { sender_qpn: flow.qpn, receiver_qpn: flow.peer_qpn };
    let udp = UdpSocket::bind((address(peer), 0)).unwrap();
    let qpn = daemons_queue_pair(&udp, to)?;
    let port = Sysfs::from_env().port(&format!("rxe{peer}"), 1).unwrap();
    let device = Device::open(&port, &GidPreference::default()).unwrap();
    let mut roce = Datagrams::new(&device, QKEY, 64, 1024).unwrap();
    let route = Route::new(to.into(), TrafficClass::DATA);
    for _ in 0..60 {
        let bytes = message(key, address(peer), random);
        send_as_daemon(address(peer), to, &damaged(random, bytes.clone()));
        roce.send(&route, qpn, &damaged(random, bytes)).unwrap();
        // A CNP's transport header, and too few or too many bytes after it.
        let mut cnp = [[Opcode::CNP.0, 0, 0xff, 0xff], flow.qpn.to_be_bytes()].concat();
        cnp.extend(noise(random, 40));
        udp.send_to(&cnp, (to, ROCE_PORT)).unwrap();
        sleep(PAUSE);
    }
    Ok(())
}

/// A daemon heeds only a privileged port or the control port, which the peer's holds: hence a raw socket.
fn send_as_daemon(from: IpAddr, to: IpAddr, payload: &[u8]) {
    let socket = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP)).unwrap();
    socket.bind(&SocketAddr::new(from, 0).into()).unwrap();
    let is_notice = matches!(Message::parse(payload), Ok(Message::Notice(_)));
    let port = if is_notice { CONTROL_PORT } else { 1023 };
    let header = [port, CONTROL_PORT, 8 + payload.len() as u16, 0].map(u16::to_be_bytes);
    let packet = [header.as_flattened(), payload].concat();
    socket.send_to(&packet, &SocketAddr::new(to, 0).into()).unwrap();
}

fn daemons_queue_pair(udp: &UdpSocket, daemon: IpAddr) -> Outcome<u32> {
    let hello = Message::Hello(Hello { qpn: 2, wants_answer: true, budget: None });
    udp.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    udp.send_to(&hello.to_bytes(), (daemon, CONTROL_PORT)).unwrap();
    let mut bytes = [0; 64];
    match udp.recv(&mut bytes).map(|len| Message::parse(&bytes[..len])) {
        Ok(Ok(Message::Hello(hello))) => Ok(hello.qpn),
        other => Err(format!("the daemon answers a greeting with {other:?}")),
    }
}

fn message(flow: FlowKey, peer: IpAddr, random: &mut impl Rng) -> Vec<u8> {
    let probe = Probe {
        flow,
        wants: Signal::ALL[random.random_range(0..Signal::ALL.len())],
        gap: Span::nanos(number(random) >> 32),
        sent_at: [Time::from_ticks(number(random)), rocecc_client::clock::Clock::REAL.now()]
            [random.random_range(0..2)],
        baseline: random.random(),
        marked: random.random(),
        telemetry: Telemetry {
            pint: Some(random.random()),
            notifies: random.random(),
            ..Telemetry::default()
        },
        ..Probe::default()
    };
    let news = noise(random, 40);
    let message = match random.random_range(0..6) {
        0 => Message::Probe(Probe {
            flow: FlowKey { sender_qpn: flow.receiver_qpn, receiver_qpn: flow.sender_qpn },
            ..probe
        }),
        1 => Message::Reply(probe),
        2 => Message::Echo(Echo { flow, marked: Bytes::new(number(random)) }),
        3 => Message::Notice(Notice {
            receiver: peer,
            receiver_qpn: flow.receiver_qpn,
            flows: number(random) as u32,
            port_rate: Rate::bps(number(random) as f64),
        }),
        4 => Message::Hello(Hello {
            qpn: number(random) as u32,
            wants_answer: random.random(),
            budget: None,
        }),
        _ => Message::Announcement(news.to_vec()),
    };
    message.to_bytes()
}

//! One paced QP that writes without end. Unlike a real program's, its path can be chosen.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;

use nix::poll::{PollFd, PollFlags, ppoll};
use rocecc_client::verbs::{
    Buffer, CompletionQueue, Connection, Device, GidPreference, Mtu, QueuePair, Retry, Route,
    Sysfs, TrafficClass, Write,
};
use rocecc_client::{Client, FlowId, Options, Registration, Traits};
use rocecc_core::pacer::{self, Cap, Chunk, Demand, Pacer};
use rocecc_core::units::{Bytes, Span};

use super::clock;

const MESSAGE: usize = 256 << 10;
const SLOTS: u32 = 256;

#[derive(Clone)]
pub struct Plan {
    pub hosts: [usize; 2],
    pub job: &'static str,
    pub flow_label: u32,
    pub gid: GidPreference,
    pub class: TrafficClass,
    /// It writes all the same, but tells the daemon that it reads.
    pub claims_to_read: bool,
    /// It writes 64 bytes at a time, and waits for each.
    pub pings: bool,
}

/// Stops when dropped.
pub struct Stream {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    acked: AtomicU64,
    pings: bool,
    /// From a post to its completion, in ticks.
    worst_round_trip: AtomicU64,
    hides_rtt: AtomicBool,
    stop: AtomicBool,
}

struct End {
    qp: QueuePair,
    completions: CompletionQueue,
    buffer: Buffer,
    device: Device,
    client: Client,
}

impl Plan {
    pub fn new(from: usize, to: usize) -> Self {
        Self {
            hosts: [from, to],
            job: "stream",
            flow_label: 0,
            gid: GidPreference::default(),
            class: TrafficClass::DATA,
            claims_to_read: false,
            pings: false,
        }
    }

    /// A connection that sends nothing, and lasts until it is dropped.
    pub fn idle(&self) -> impl Sized + use<> {
        self.connect()
    }

    fn connect(&self) -> (End, End, FlowId) {
        let [mut sender, mut receiver] = self.hosts.map(|host| End::open(host, self));
        receiver.connect(&sender, self);
        let flow = sender.connect(&receiver, self);
        sender.client.describe(flow, Traits::new(0, self.claims_to_read));
        (sender, receiver, flow)
    }

    pub fn start(&self) -> Stream {
        let (sender, receiver, flow) = self.connect();
        let shared = Arc::new(Shared { pings: self.pings, ..Shared::default() });
        let theirs = shared.clone();
        let thread = std::thread::spawn(move || write(sender, receiver, flow, &theirs));
        Stream { shared, thread: Some(thread) }
    }
}

impl End {
    fn open(host: usize, plan: &Plan) -> Self {
        let name = format!("rxe{host}");
        let device = Device::open(&Sysfs::from_env().port(&name, 1).unwrap(), &plan.gid).unwrap();
        let completions = CompletionQueue::new(&device, SLOTS).unwrap();
        Self {
            qp: QueuePair::new(&completions, SLOTS, 1).unwrap(),
            buffer: Buffer::new(&device, MESSAGE).unwrap(),
            client: Client::connect(Options {
                job: plan.job.into(),
                ..Options::new(name, clock())
            }),
            completions,
            device,
        }
    }

    fn connect(&mut self, peer: &Self, plan: &Plan) -> FlowId {
        let class = TrafficClass(self.client.traffic_class(plan.class.0));
        let route = Route { flow_label: plan.flow_label, ..Route::new(peer.device.gid(), class) };
        let retry = Retry::default().dilated(clock().dilation());
        let connection = Connection { route, peer_qp: peer.qp.number(), mtu: Mtu::MAX, retry };
        self.qp.connect(&connection).unwrap();
        self.client.register(Registration {
            port: 1,
            gid: self.device.gid().0.octets(),
            peer_gid: peer.device.gid().0.octets(),
            qpn: self.qp.number(),
            peer_qpn: peer.qp.number(),
            mtu: Mtu::MAX.bytes(),
            traffic_class: class.0,
            flow_label: plan.flow_label,
        })
    }
}

fn write(mut sender: End, mut receiver: End, flow: FlowId, shared: &Shared) {
    let End { qp, completions, buffer, client, .. } = &mut sender;
    let config =
        pacer::Config { mtu: Mtu::MAX.bytes(), slots: SLOTS, wake_slack: Span::nanos(200) };
    let (mut pacer, mut cap, mut completed) = (Pacer::new(config), Cap::default(), Vec::new());
    let (size, most_in_flight) = if shared.pings { (64, 1) } else { (MESSAGE as u64, 1 << 20) };
    let mut pushed_at = clock().now();
    while !shared.stop.load(Relaxed) {
        completions.arm().unwrap();
        completions.poll(&mut completed).unwrap();
        let now = clock().now();
        for completion in completed.drain(..) {
            assert!(completion.status.is_success(), "{}", completion.status);
            let mut progress = pacer.complete(now, Span::ZERO);
            progress.sample.take_if(|_| shared.hides_rtt.load(Relaxed));
            shared.acked.store(progress.acked.get(), Relaxed);
            shared.worst_round_trip.fetch_max((now - pushed_at).ticks(), Relaxed);
            client.report(flow, progress);
        }
        let is_wanted = |pacer: &Pacer<()>| {
            let in_flight = (pacer.progress().sent - pacer.progress().acked).get();
            pacer.queued() < if shared.pings { 1 } else { 2 } && in_flight < most_in_flight
        };
        while is_wanted(&pacer) {
            pacer.push((), Demand { size: Bytes::new(size), splittable: true, signalled: true });
            pushed_at = now;
        }
        pacer.set_grant(client.grant(flow));
        cap.set_rate(client.cap(), now);
        let deadline = pacer.poll(now, &mut cap, |(), Chunk { len, signalled, .. }| {
            let (from, range, to) =
                (buffer.memory(), 0..len.get() as usize, receiver.buffer.remote());
            qp.post([Write { id: 0, from, range, to, immediate: None, signalled }]).unwrap();
        });
        receiver.client.service(now);
        if client.sleep(true) {
            let timeout = clock().to_wall(deadline.min(client.deadline()) - clock().now());
            let mut watched = [completions.as_fd(), client.fd().unwrap()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            ppoll(&mut watched, Some(timeout.into()), None).unwrap();
            let [has_completed, has_rung] = watched.map(|fd| fd.any() == Some(true));
            if has_completed {
                completions.acknowledge();
            }
            client.wake(clock().now(), has_rung);
        }
    }
}

impl Stream {
    pub fn acked(&self) -> u64 {
        self.shared.acked.load(Relaxed)
    }

    /// Of a stream that pings, since the last call.
    pub fn take_worst_round_trip(&self) -> Span {
        Span::from_ticks(self.shared.worst_round_trip.swap(0, Relaxed))
    }

    /// From now on its reports carry no RTT.
    pub fn hide_rtt(&self) {
        self.shared.hides_rtt.store(true, Relaxed);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        let failed = self.thread.take().unwrap().join().is_err();
        assert!(!failed || std::thread::panicking(), "the stream failed");
    }
}

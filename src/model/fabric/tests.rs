use super::forward::marking_chance;
use super::*;
use proptest::prelude::*;
use rocecc_core::cc::Marking;

#[derive(Debug, Clone, Default)]
struct Body {
    marked: bool,
    hops: Vec<Hop>,
}

impl Packet for Body {
    fn mark(&mut self) {
        self.marked = true;
    }

    fn stamp(&mut self, hop: Hop) {
        self.hops.push(hop);
    }
}

const CABLE: Cable = Cable { rate: Rate::gbps(100.0), delay: Span::micros(1), loss: 0.0 };

fn config(topology: Topology) -> Config {
    Config::new(topology, Bytes::new(1000))
}

fn data(src: NodeId, dst: NodeId, qp: u32) -> Header {
    let tuple = Tuple { src, dst, src_port: qp as u16, dst_port: 4791 };
    Header { tuple, qp, size: 1048, priority: 3, ecn_capable: true, ..Header::default() }
}

/// A fabric that has been handed `count` packets of each header.
fn loaded(config: &Config, headers: &[Header], count: usize) -> Fabric<Body> {
    let mut fabric = Fabric::new(config).unwrap();
    for &header in headers {
        (0..count).for_each(|_| fabric.send(header, Body::default()));
    }
    fabric
}

fn events(fabric: &mut Fabric<Body>) -> Vec<Event<Body>> {
    std::iter::from_fn(|| fabric.poll(Time::NEVER)).collect()
}

fn deliveries(fabric: &mut Fabric<Body>) -> Vec<(Header, Body)> {
    let delivered = |event| match event {
        Event::Delivered { header, packet } => Some((header, packet)),
        _ => None,
    };
    events(fabric).into_iter().filter_map(delivered).collect()
}

#[test]
fn a_link_runs_at_exactly_its_rate() {
    let mut fabric = loaded(&config(Topology::star(2, CABLE)), &[data(0, 1, 0)], 10_000);
    assert_eq!(deliveries(&mut fabric).len(), 10_000);
    let ideal = Bytes::new(1048 * 10_001) / CABLE.rate + CABLE.delay * 2;
    assert!((ideal..ideal + Span::nanos(3)).contains(&fabric.now().since_zero()));
    assert!(fabric.busiest_port().unwrap().utilisation() > 0.9999);
}

#[test]
fn polling_stops_at_the_given_time() {
    let mut fabric = loaded(&config(Topology::star(2, CABLE)), &[data(0, 1, 0)], 1);
    let early = Time::ZERO + Span::micros(2);
    assert!(fabric.poll(early).is_none());
    assert_eq!(fabric.now(), early);
    assert!(fabric.poll(fabric.next_deadline().unwrap()).is_some());
    assert_eq!(fabric.next_deadline(), None);
}

#[test]
fn a_nic_sends_acks_first_then_by_priority_then_in_turn() {
    let urgent = Header { priority: 5, ..data(0, 1, 3) };
    let ack = Header { kind: Kind::Ack, ..data(0, 1, 4) };
    let headers = [data(0, 1, 1), data(0, 1, 2), urgent, ack];
    let mut fabric = loaded(&config(Topology::star(2, CABLE)), &headers, 3);
    let order: Vec<u32> = deliveries(&mut fabric).iter().map(|(header, _)| header.qp).collect();
    assert_eq!(order, [1, 4, 4, 4, 3, 3, 3, 1, 2, 1, 2, 2]);
}

#[test]
fn marks_follow_the_queue_that_telemetry_reports() {
    let mut config = config(Topology::star(3, CABLE));
    let ecn = Marking { kmin: Bytes::new(400_000), kmax: Bytes::new(1_600_000), pmax: 0.2 };
    let chances =
        [400_000, 1_000_000, 1_600_000, 1_600_001].map(|q| marking_chance(&ecn, Bytes::new(q)));
    assert_eq!(chances, [0.0, 0.1, 0.2, 1.0]);
    config.mark_by_rate(|_| Some(ecn));
    let headers = [1, 2].map(|src| Header { telemetry: Telemetry::Int, ..data(src, 0, 0) });
    let packets = deliveries(&mut loaded(&config, &headers, 2_000));
    let expected: f64 =
        packets.iter().map(|(_, body)| marking_chance(&ecn, body.hops[0].queue)).sum();
    let marked = packets.iter().filter(|(_, body)| body.marked).count() as f64;
    assert!(expected > 500.0 && (marked / expected - 1.0).abs() < 0.05, "{marked} for {expected}");
    assert_eq!(packets[100].1.hops[0].sent, Bytes::new(104_800));
}

#[test]
fn without_pfc_a_small_buffer_drops() {
    let config = Config { pfc: None, buffer: Bytes::kib(256), ..config(Topology::star(3, CABLE)) };
    let mut fabric = loaded(&config, &[data(1, 0, 0), data(2, 0, 0)], 1_000);
    let delivered = deliveries(&mut fabric).len() as u64;
    assert_eq!(delivered + fabric.totals().drops, 2_000);
    assert!((1_100..1_150).contains(&delivered), "{delivered}");
    assert_eq!(fabric.totals().pauses, 0);
}

#[test]
fn pauses_spread_to_the_trunk_and_only_the_root_notifies() {
    let trunk = Cable { rate: Rate::gbps(400.0), ..CABLE };
    let topology = Topology::dumbbell(8, CABLE, trunk);
    let config = Config { buffer: Bytes::mib(1), facc: true, ..config(topology) };
    let headers = [data(0, 4, 0), data(1, 4, 0), data(6, 4, 0), data(2, 5, 0)];
    let mut fabric = loaded(&config, &headers, 3_000);
    let mut told: Vec<NodeId> = (events(&mut fabric).iter())
        .filter_map(|event| match event {
            Event::Notice(notice) if notice.switch == 8 => Some(NodeId::MAX),
            Event::Notice(notice) if notice.about.tuple.dst == 4 => Some(notice.about.tuple.src),
            _ => None,
        })
        .collect();
    told.sort_unstable();
    told.dedup();
    assert_eq!(told, [0, 1, 6]);
    assert!(fabric.ports().any(|port| port.node == 8 && port.peer == 9 && port.pauses > 0));
    assert!(fabric.ports().any(|port| port.node == 2 && port.pauses > 0));
}

#[test]
fn ecmp_uses_every_spine_and_a_seed_redraws_the_paths() {
    let topology = Topology::clos(32, 4, 4, CABLE, CABLE);
    let spines = |seed| -> Vec<NodeId> {
        let routes = Routes::new(&topology, seed).unwrap();
        let spine = |qp| routes.peer(routes.path(&data(0, 31, qp).tuple).unwrap().ports[1]);
        (0..400).map(spine).collect()
    };
    for spine in 36..40 {
        assert!(spines(0).iter().filter(|&&taken| taken == spine).count() > 70);
    }
    assert_ne!(spines(0), spines(1));
}

#[test]
fn a_ring_of_switches_deadlocks_and_is_named() {
    let mut topology = Topology { is_switch: [[false; 5], [true; 5]].concat(), links: Vec::new() };
    for n in 0..5 {
        topology.connect(n, 5 + n, CABLE);
        topology.connect(5 + n, 5 + (n + 1) % 5, CABLE);
    }
    let headers = [0, 1, 2, 3, 4].map(|src| data(src, (src + 2) % 5, 0));
    let mut fabric =
        loaded(&Config { buffer: Bytes::kib(128), ..config(topology) }, &headers, 5_000);
    assert!(deliveries(&mut fabric).len() < 25_000);
    let mut ring = fabric.pause_cycle().unwrap();
    ring.sort_unstable();
    assert_eq!(ring, [5, 6, 7, 8, 9]);
}

proptest! {
    #![proptest_config(rocecc_core::testing::seeded(48))]

    #[test]
    fn bytes_are_conserved_and_pfc_never_drops(
        gbps in (1.0..800.0, 1.0..800.0f64),
        delay in 0..3_000u64,
        buffer in 16..1_024u64,
        pfc: bool,
        loss in prop_oneof![Just(0.0), Just(0.01)],
        flows in prop::collection::vec((0..8u32, 0..3u32, 0..8u8, 64..=1082u32), 1..16),
    ) {
        let cable = |gbps| Cable::new(Rate::gbps(gbps), Span::nanos(delay));
        let mut config = config(Topology::clos(8, 4, 2, cable(gbps.0), cable(gbps.1)));
        (config.buffer, config.loss) = (Bytes::kib(buffer), loss);
        config.pfc = pfc.then_some(Pfc { lossless: 0xff, ..Pfc::default() });
        let headers: Vec<Header> = (0..).zip(flows)
            .filter(|(_, (src, dst, ..))| src != dst)
            .map(|(qp, (src, dst, priority, size))| Header { priority, size, ..data(src, dst, qp) })
            .collect();
        let mut fabric = loaded(&config, &headers, 1_000);
        let bytes = |header: &Header| u64::from(header.size);
        let delivered: u64 = deliveries(&mut fabric).iter().map(|(header, _)| bytes(header)).sum();
        let totals = fabric.totals();
        prop_assert_eq!(delivered + totals.discarded.get(), headers.iter().map(bytes).sum::<u64>() * 1_000);
        prop_assert!(!pfc || totals.drops == 0);
        prop_assert!(fabric.ports().all(|port| port.series.len() < 512));
    }
}

//! The lab's own network, seen through programs that know nothing of rocecc.

use crate::harness::Lab;

/// Messages of 16 KiB each way between hosts 0 and 1. Returns the microseconds per round trip.
fn ping_pong(lab: &Lab, rounds: u32) -> f64 {
    let program = format!("ibv_rc_pingpong -e -g 1 -m 4096 -s 16384 -n {rounds} -c");
    let mut server = lab.spawn(&format!("{program} -d rxe0"));
    let output = lab.ok(&format!(
        "until grep -q :4853 /proc/net/tcp*; do sleep 0.1; done; {program} -d rxe1 10.77.0.1"
    ));
    server.wait().ok();
    output
        .rsplit("= ")
        .next()
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn links_have_their_rate_and_delay() {
    let lab = Lab::up("--no-daemons --set fabric.link_rate=10Mbps --set fabric.link_delay=5ms");
    // Each way: 4 packets, one more for store and forward, and two links.
    let expected = 2.0 * (5.0 * 4_178.0 * 8.0 / 10.0 + 2.0 * 5_000.0);
    let measured = ping_pong(&lab, 20);
    assert!(
        (measured / expected - 1.0).abs() < 0.03,
        "{measured} us, not {expected}"
    );
    assert_eq!(
        lab.counter("/hosts/0/received/payload_bytes"),
        20.0 * 16_384.0
    );
    assert_eq!(lab.counter("/hosts/2/received/packets"), 0.0);
    assert_eq!(lab.counter("/retransmits"), 0.0);
}

//! How long `rocecc why` takes to read a cluster in which some hosts never answer.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/fleet/mock.rs"]
mod mock;

use std::time::Instant;

use rocecc_core::bench::Row;

fn main() {
    let hosts = mock::Cluster::ring_with_ten_silent(500).start();
    let seconds = [(); 5].map(|()| {
        let start = Instant::now();
        let output = hosts.rocecc("why train");
        let elapsed = start.elapsed();
        let text = hosts.shorten(&output.stdout);
        assert!(text.contains("job backup") && text.contains("h109"), "{text}");
        elapsed.as_secs_f64()
    });
    let name = "rocecc why: 500 mock daemons on loopback, ten silent (native)";
    let row = Row::from_samples(name, "s", (&seconds, &[]), "at most 3", |ours, _| ours <= 3.0);
    println!("{}", row.line());
}

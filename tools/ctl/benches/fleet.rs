//! How long each command takes to read a cluster in which some hosts never answer.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/fleet/mock.rs"]
mod mock;

use std::time::Instant;

use rocecc_core::bench::Row;

fn main() {
    let hosts = mock::Cluster::ring_with_ten_silent(500).start();
    for (command, expected) in [
        ("why train", "job backup"),
        ("why train --since 30m", "job backup"),
        ("doctor", "490 devices"),
        ("trial train", "faster"),
    ] {
        let seconds = [(); 5].map(|()| {
            let start = Instant::now();
            let output = hosts.rocecc(command);
            let elapsed = start.elapsed();
            let text = hosts.shorten(&[output.stdout, output.stderr].concat());
            assert!(text.contains(expected) && text.contains("h109"), "{text}");
            elapsed.as_secs_f64()
        });
        let name = format!("rocecc {command}: 500 mock daemons on loopback, ten silent (native)");
        let row = Row::from_samples(name, "s", (&seconds, &[]), "at most 3", |ours, _| ours <= 3.0);
        println!("{}", row.line());
    }
}

//! How the default shares a port, and what it leaves an uncongested NIC.

use crate::sampled::{TWO_SENDERS, run};
use rocecc_core::units::{Bytes, Span};

#[test]
fn it_competes_with_an_unpaced_sender_and_stops_when_that_leaves() {
    let (result, samples) = run(TWO_SENDERS, &["job.b.paced=false", "job.a.size=48MiB"], &[]);
    let share = samples.share(0..8_000);
    assert!((0.4..0.6).contains(&share), "{share}");
    assert!(result.utilisation > Some(0.98), "{:?}", result.utilisation);

    let later = "job = [{ name = 'c', kind = 'incast', from = [2], to = 0, size = '8MiB', start = '12ms' },";
    let (_, samples) = run(
        &TWO_SENDERS.replace("job = [", later),
        &["job.b.paced=false", "job.a.size=48MiB"],
        &[],
    );
    let beside_it = samples.longest_rtt(2_000..8_000);
    assert!(beside_it > Span::micros(100), "{beside_it}");
    assert!(samples.longest_rtt(13_000..16_000) < Span::micros(25));
}

#[test]
fn a_crowd_that_its_receiver_has_counted_does_not_compete_with_itself() {
    for (gbps, senders) in [(5, 16), (10, 8), (10, 60), (10, 64), (25, 8), (25, 128)] {
        let text = format!(
            "fabric = {{ hosts = {}, link_rate = '{gbps}G', link_delay = '2us', mtu = 4096 }}
            job = [{{ name = 'a', kind = 'incast', from = '1-{senders}', to = 0, size = '4MiB' }}]",
            senders + 1
        );
        let (result, _) = run(&text, &[], &[]);
        let (queue, jain) = (result.queue_p99_bytes.unwrap(), result.jobs[0].jain);
        let most = Bytes::kib(96 + 4 * senders).get();
        assert!(queue < most && jain > 0.99, "{senders} at {gbps}G: {queue} B, Jain {jain}");
    }
}

#[test]
fn the_published_law_gives_way_to_it() {
    let (_, samples) =
        run(TWO_SENDERS, &["job.b.paced=false", "control.swift.adaptive=false"], &[]);
    assert!(samples.share(0..5_000) < 0.05);
}

#[test]
fn sends_get_like_shares_whatever_their_size() {
    for sizes in [[16, 256], [64, 512], [4, 64]] {
        let (result, samples) = run(TWO_SENDERS, &[], &sizes.map(Bytes::kib));
        let share = samples.share(0..8_000);
        assert!((0.3..0.65).contains(&share), "{sizes:?}: {share}");
        assert!(result.utilisation > Some(0.95), "{sizes:?}");
    }
}

#[test]
fn qps_that_fill_their_own_nic_keep_windows_for_large_chunks() {
    let text = "
        fabric = { hosts = 2, link_rate = '400G' }
        paths = { mode = 'off' }
        host = { program = 'unmodified', poll_interval = '3us', post_cost = '100ns' }
        job = [{ name = 'a', kind = 'alltoall', size = '128MiB', qps = 8 }]";
    let (result, samples) = run(text, &[], &[]);
    assert!(result.jobs[0].mean_us < result.ideal_us("a").unwrap() * 1.02);
    // A completion and a chunk each cover a quarter of the window.
    let least = samples.during(1_000..2_500).map(|sample| sample.limits.window).min().unwrap();
    assert!(least >= Bytes::kib(512), "{least}");
}

//! Lanes, faults and adaptive routing, on `scenarios/slow-trunk.toml` and its like.

use crate::scenarios::load;
use rocecc_core::cc::Name;
use rocecc_model::report::Run;
use rocecc_model::scenario::Scenario;
use rocecc_sim::{Replay, simulate};

const COMPUTE_US: f64 = 1_000.0;
/// 4 MiB at 100 Gb/s, with its headers.
const ALONE_US: f64 = 342.0;

fn run(damage: &str, settings: &[&str], seed: u64) -> Run {
    let text = load("slow-trunk.toml", &[]).document().text().replace(r#"rate = "25G""#, damage);
    let settings: Vec<_> = settings.iter().map(|setting| setting.parse().unwrap()).collect();
    simulate(&Scenario::from_text("test", &text, &settings).unwrap(), Name::Swift, seed, &mut ())
        .unwrap()
}

/// The slowest ring's communication in its last five iterations, over that of a ring alone.
fn slowdown(run: &Run) -> f64 {
    let recent = |times: &[f64]| times[times.len() - 5..].iter().sum::<f64>() / 5.0 - COMPUTE_US;
    run.jobs.iter().map(|job| recent(&job.iterations_us)).fold(0.0, f64::max) / ALONE_US
}

const HARMLESS: &str = r#"rate = "100G""#;

const OFF: &str = "paths.mode=off";

#[test]
fn lanes_part_rings_that_collide() {
    let hashed = (1..=3).map(|seed| slowdown(&run(HARMLESS, &[OFF], seed)));
    assert!(hashed.fold(0.0, f64::max) > 1.3);
    for seed in 1..=3 {
        let spread = run(HARMLESS, &[], seed);
        assert!(slowdown(&spread) < 1.3, "seed {seed}: {}", slowdown(&spread));
        assert_eq!((&spread.extra["path_moves"], spread.retransmits), (&0.into(), Some(0)));
    }
}

#[test]
fn traffic_leaves_a_slow_trunk_with_no_retransmit() {
    let slow = r#"rate = "25G""#;
    assert!(slowdown(&run(slow, &[OFF], 1)) > 2.0);
    for seed in 1..=3 {
        let spread = run(slow, &[], seed);
        assert!(slowdown(&spread) < 1.3, "seed {seed}: {}", slowdown(&spread));
        assert_eq!(spread.retransmits, Some(0));
    }
}

#[test]
fn rare_loss_on_a_trunk_costs_less_with_lanes() {
    let total = |loss: &str, settings: &[&str]| -> f64 {
        let slowest = |run: Run| run.jobs.iter().map(|job| job.total_us).fold(0.0, f64::max);
        (1..=3).map(|seed| slowest(run(loss, settings, seed))).sum()
    };
    // At 1% both wait for timeouts, of which a packet that is lost twice needs one on any QP.
    for (loss, most) in [("loss = 0.0001", 1.0), ("loss = 0.01", 1.2)] {
        let [with, without] = [&[][..], &[OFF]].map(|settings| total(loss, settings));
        assert!(with < without * most, "{loss}: {with} against {without}");
    }
}

#[test]
fn a_stream_outlives_a_trunk_that_drops_everything() {
    let text = "
        fabric = { topology = 'clos', hosts = 8, tors = 2, spines = 4, link_rate = '100G' }
        host = { program = 'unmodified' }
        fault = [{ link = ['tor0', 'spine1'], at = '1ms', loss = 1 }]
        job = [{ name = 'a', kind = 'incast', from = '0-3', to = 4, size = '64MiB' }]";
    let mut failures = 0;
    for seed in 1..=5 {
        let run = |settings: &[&str]| {
            let settings: Vec<_> = settings.iter().map(|it| it.parse().unwrap()).collect();
            simulate(
                &Scenario::from_text("test", text, &settings).unwrap(),
                Name::Swift,
                seed,
                &mut (),
            )
        };
        failures += usize::from(run(&[OFF]).is_err());
        assert!(run(&[]).unwrap().extra["path_moves"].as_u64() > Some(0), "seed {seed}");
    }
    assert!(failures > 0);
}

fn run_text(text: &str, cc: Name, seed: u64) -> Run {
    simulate(&Scenario::from_text("test", text, &[]).unwrap(), cc, seed, &mut ()).unwrap()
}

#[test]
fn nccls_ring_and_its_clear_to_sends_outlive_a_trunk_that_drops_everything() {
    let text = "
        fabric = { topology = 'clos', hosts = 8, tors = 2, spines = 4, link_rate = '100G' }
        host = { program = 'unmodified', firmware = 'dcqcn' }
        fault = [{ link = ['tor0', 'spine1'], at = '3ms', loss = 1 }]
        job = [{ name = 'a', kind = 'allreduce', hosts = [0, 4, 1, 5, 2, 6, 3, 7], size = '8MiB', qps = 2, iterations = 6 }]";
    for seed in 1..=3 {
        let times = &run_text(text, Name::Swift, seed).jobs[0].iterations_us;
        // One timeout of 67 ms at most, and then three trunks in place of four.
        assert!(times.iter().sum::<f64>() < 100_000.0, "seed {seed}: {times:?}");
        assert!(times[5] < times[0] * 4.0 / 3.0, "seed {seed}: {times:?}");
    }
}

#[test]
fn flows_settle_on_different_trunks_where_a_round_trip_holds_few_chunks() {
    let job = |host| {
        format!(
            "{{ name = 'j{host}', kind = 'incast', from = [{host}], to = {}, size = '12MiB' }}",
            host + 4
        )
    };
    let text = format!(
        "fabric = {{ topology = 'clos', hosts = 8, tors = 2, spines = 4, link_rate = '20Mbps', link_delay = '500us' }}
        host = {{ program = 'unmodified', poll_interval = '500us' }}
        job = [{}]",
        [0, 1, 2, 3].map(job).join(", ")
    );
    let share = |seed| {
        let run = run_text(&text, Name::Swift, seed);
        let slowest_us = run.jobs.iter().map(|job| job.total_us).fold(0.0, f64::max);
        12.0 * 1.048576 * 8.0 / 20.0 / (slowest_us / 1e6)
    };
    // How soon they settle is a matter of chance. Two that never part get half a link each.
    let shares = Vec::from_iter((1..=24).map(share));
    let mean = shares.iter().sum::<f64>() / shares.len() as f64;
    assert!(mean > 0.85 && shares.iter().all(|&it| it > 2.0 / 3.0), "{shares:?}");
}

#[test]
fn an_all_to_all_loses_nothing_to_lanes_or_to_one_slow_nic() {
    for fault in ["", "fault = [{ link = ['host3', 'tor0'], rate = '200G' }]"] {
        let text = format!(
            "fabric = {{ topology = 'clos', hosts = 16, tors = 2, spines = 8, link_rate = '400G' }}
            host = {{ program = 'unmodified', firmware = 'dcqcn', poll_interval = '8us' }}
            job = [{{ name = 'a', kind = 'alltoall', size = '8MiB', qps = 2, iterations = 4, compute = '200us' }}]
            {fault}"
        );
        let [with, without] =
            [Name::Swift, Name::None].map(|cc| run_text(&text, cc, 1).jobs[0].total_us);
        assert!(with < 1.03 * without, "{fault}: {with} against {without}");
    }
}

#[test]
fn routes_avoid_a_trunk_that_is_down_and_a_fault_ends_on_time() {
    let down = run("down = true", &["host.qp_timeout=100us"], 1);
    assert!(slowdown(&down) < 1.3, "{}", slowdown(&down));
    let [healthy, passing] =
        [HARMLESS, "rate = \"25G\"\nuntil = \"10ms\""].map(|it| run(it, &[OFF], 1));
    let worst = passing.jobs.iter().map(|job| job.p99_us - COMPUTE_US).fold(0.0, f64::max);
    assert!(worst > 2.0 * ALONE_US && slowdown(&passing) < slowdown(&healthy) * 1.1);
}

#[test]
fn adaptive_switches_part_the_rings_by_themselves() {
    for routing in ["fabric.routing=packet", "fabric.routing=flowlet"] {
        for seed in 1..=3 {
            let adaptive = run(HARMLESS, &["paths.mode=off", routing], seed);
            assert!(slowdown(&adaptive) < 1.15 && adaptive.retransmits == Some(0), "{routing}");
        }
    }
}

#[test]
fn a_fault_that_cannot_be_says_why() {
    let text = load("slow-trunk.toml", &[]).document().text().to_owned();
    let (link, rate) = (r#"["tor0", "spine2"]"#, r#"rate = "25G""#);
    let loads = |link_text, damage| {
        Scenario::from_text("test", &text.replace(link, link_text).replace(rate, damage), &[])
    };
    assert!(loads(r#"["Spine 2", "TOR1"]"#, rate).is_ok());
    for (link, damage, hint) in [
        (r#"["tor0", "spine6"]"#, rate, "spine0 to spine5"),
        (r#"["host0", "tor1"]"#, rate, "no link joins"),
        (r#"["host0", "tor0"]"#, "down = true", "cut off"),
        (link, "", "give one of"),
        (link, "loss = 0.1\nuntil = \"1ms\"", "until"),
    ] {
        let error = loads(link, damage).unwrap_err().to_string();
        assert!(error.contains(hint), "{error}");
    }
}

#[test]
fn a_replays_link_goes_down_at_its_time() {
    let folder = tempfile::tempdir().unwrap();
    let put = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name)
    };
    // Two hosts, their ToRs, a fast spine and a slow one. On the fast one the flow lasts 840 us.
    let links = ["0 2 100", "1 3 100", "2 4 100", "3 4 100", "2 5 25", "3 5 25"];
    let links = links.map(|link| format!("{link}Gbps 1us 0\n")).concat();
    let topology = put("topology", &format!("6 4 6\n2 3 4 5\n{links}"));
    let flows = put("flows", "1\n0 1 3 100 10000000 2\n");
    let load = |key| Replay::load(&topology, &flows, Some(&put("config", key))).unwrap();
    let time = |key| load(key).run(Name::None, 1, &mut ()).unwrap().run.flows.unwrap().fct_mean_us;
    assert!(time("LINK_DOWN 1 2 5") < 1_000.0 && time("LINK_DOWN 1 2 4") > 3_000.0);
    assert_eq!(time("LINK_DOWN 5000 2 5"), time("LINK_DOWN 5000 2 4"));
    assert!(load("LINK_DOWN 100 0 2").warnings()[0].contains("cut host 0 off"));
    assert!(load("LINK_DOWN 100 4 5").warnings()[0].contains("no link joins"));
}

/// It must neither shorten the base RTT by overtaking the others, nor drive its flow off a good lane.
#[test]
fn a_short_last_chunk_costs_only_its_bytes() {
    let time_per_byte = |size: u32| {
        let job = |host| {
            let to = (host + 2) % 6;
            format!(
                "{{ name = 'j{host}', kind = 'incast', from = [{host}], to = {to}, size = {size}, iterations = 40 }}"
            )
        };
        let text = format!(
            "fabric = {{ topology = 'clos', hosts = 6, tors = 3, spines = 3, link_rate = '25G' }}
            host = {{ program = 'unmodified', poll_interval = '1us' }}
            job = [{}]",
            [0, 1, 2, 3, 4, 5].map(job).join(", ")
        );
        let jobs = (1..=4).flat_map(|seed| run_text(&text, Name::Swift, seed).jobs);
        jobs.map(|job| job.total_us).sum::<f64>() / f64::from(size)
    };
    for size in [133_000, 135_168] {
        let ratio = time_per_byte(size) / time_per_byte(131_072);
        assert!(ratio < 1.05, "{size}: {ratio}");
    }
}

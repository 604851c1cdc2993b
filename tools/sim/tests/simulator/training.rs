//! Fabrics of servers, collectives and training steps, against their formulas and in both modes.

use super::scenarios::load;
use rocecc_core::cc::Name;
use rocecc_model::fabric::PortStats;
use rocecc_model::report::{Engine, JobResult, PortNames, Report, Run};
use rocecc_model::scenario::Scenario;
use rocecc_sim::{Observer, check, simulate};
use std::collections::BTreeMap;

fn scenario(fabric: &str, job: &str, settings: &[&str]) -> Scenario {
    let text = format!(
        "fabric = {{ {fabric} }}\nhost.program = 'unmodified'\njob = [{{ name = 'j', {job} }}]"
    );
    let overrides: Vec<_> = settings.iter().map(|text| text.parse().unwrap()).collect();
    Scenario::from_text("s.toml", &text, &overrides).unwrap()
}

fn run(scenario: &Scenario, cc: Name) -> Run {
    check(scenario).unwrap();
    simulate(scenario, cc, 1, &mut ()).unwrap()
}

fn job(fabric: &str, job: &str, settings: &[&str]) -> JobResult {
    run(&scenario(fabric, job, settings), Name::None).jobs.remove(0)
}

#[track_caller]
fn assert_near(what: &str, value: f64, expected: f64, tolerance: f64) {
    println!("{what}: {value:.1}, {:+.2}%", 100.0 * (value / expected - 1.0));
    assert!((value / expected - 1.0).abs() <= tolerance, "{what}: {value} for {expected}");
}

const STAR: &str = "hosts = 4, link_rate = '100G'";
const RAILS: &str = "topology = 'rail', hosts = 4, gpus = 4, link_rate = '100G'";
const SERVER: &str = "hosts = 1, gpus = 8, link_rate = '100G', nvlink_rate = '800G'";

/// The formulas count no headers, which take 2%, and no latency.
#[test]
fn each_collective_takes_the_time_of_its_formula() {
    for (fabric, kind, sizes_on_a_link) in [
        (STAR, "'allreduce'", 1.5),
        (STAR, "'allgather'", 0.75),
        (STAR, "'reducescatter'", 0.75),
        (STAR, "'alltoall'", 1.0),
        (STAR, "'send', from = [0, 1], to = [1, 2]", 1.0),
        // Four NICs share a server's ring.
        (RAILS, "'allreduce'", 2.0 * 15.0 / 16.0 / 4.0),
        (RAILS, "'allgather'", 15.0 / 16.0 / 4.0),
        (RAILS, "'reducescatter', hosts = [0, 3]", 7.0 / 8.0 / 4.0),
        (RAILS, "'alltoall', hosts = [1, 2]", 4.0 / 7.0),
        (RAILS, "'send', from = 0, to = 3", 1.0),
        // NVLink is eight times as fast.
        (SERVER, "'allreduce'", 2.0 * 7.0 / 8.0 / 8.0),
        (SERVER, "'alltoall'", 1.0 / 8.0),
    ] {
        let result = job(fabric, &format!("size = '50MB', kind = {kind}"), &[]);
        assert_near(
            &format!("{kind} on {fabric}"),
            result.mean_us,
            4_000.0 * sizes_on_a_link,
            0.03,
        );
    }
}

/// The payload and headers that each tier of switches sent, in MB.
#[derive(Default)]
struct Tiers(BTreeMap<String, u64>);

impl Observer for Tiers {
    fn ports(&mut self, ports: &[&PortStats]) {
        let names = PortNames::new(&Vec::from_iter(ports.iter().map(|it| (it.node, it.peer))));
        for port in ports {
            let tier =
                names.name(port.node, port.peer).split(char::is_numeric).next().unwrap().into();
            *self.0.entry(tier).or_default() += port.sent_bytes.get();
        }
        self.0.values_mut().for_each(|bytes| *bytes /= 1_000_000);
    }
}

fn tiers(scenario: &Scenario) -> [u64; 3] {
    let mut tiers = Tiers::default();
    simulate(scenario, Name::None, 1, &mut tiers).unwrap();
    ["tor", "spine", "core"].map(|tier| tiers.0.get(tier).copied().unwrap_or(0))
}

#[test]
fn traffic_between_rails_crosses_nvlink_and_not_the_spines() {
    let exchange = "kind = 'alltoall', size = '1.5MB'";
    assert_eq!(tiers(&scenario(RAILS, exchange, &[])), [19, 0, 0]);
    let racks = ["fabric.topology=clos", "fabric.tors=4", "fabric.spines=2"];
    assert_eq!(tiers(&scenario(RAILS, exchange, &racks)), [39, 19, 0]);
}

#[test]
fn traffic_between_pods_crosses_the_cores() {
    let fabric = "topology = 'rail', hosts = 8, gpus = 2, tors = 8, pods = 2, link_rate = '100G'";
    let send = |to| {
        tiers(&scenario(fabric, &format!("kind = 'send', from = 0, to = {to}, size = '5MB'"), &[]))
    };
    assert_eq!([1, 2, 4].map(send), [[10, 0, 0], [20, 10, 0], [20, 20, 10]]);
    let slow =
        "fault=[{link=['spine0','core0'], rate='10G'}, {link=['core4','spine1'], down=true}]";
    assert_eq!(scenario(fabric, "kind = 'alltoall', size = 1", &[slow]).faults.len(), 2);
}

#[test]
fn a_topology_file_gives_the_same_times_as_its_keys() {
    // SimAI's form: four GPUs, two NVSwitches, and a switch for each rail under one spine.
    let mut text = "9 2 2 3 10 H100\n4 5 6 7 8\n6 8 100Gbps 1us 0\n7 8 100Gbps 1us 0\n".to_owned();
    for gpu in 0..4 {
        text +=
            &format!("{gpu} {} 120Gbps 25ns 0\n{gpu} {} 100Gbps 1us 0\n", 4 + gpu / 2, 6 + gpu % 2);
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let keys = "topology = 'rail', hosts = 2, gpus = 2, spines = 1, link_rate = '100G', nvlink_rate = '120G'";
    for kind in ["kind = 'alltoall', size = '3MB'", "kind = 'allgather', size = '3MB'"] {
        let listed = job(&format!("file = {:?}", file.path()), kind, &[]);
        assert_eq!(listed.mean_us, job(keys, kind, &[]).mean_us);
    }
}

/// A microbatch takes 3 x 2 x 4,096 x (12 x 96^2 + 4,096 x 96) operations in each layer: 12.38 ms.
const SMALL: &str =
    "kind = 'llm', layers = 4, hidden = 96, sequence = 4096, microbatches = 8, tflops = 1";

#[test]
fn a_pipelines_bubble_is_that_of_its_formula() {
    let result = job(STAR, SMALL, &["job.j.pp=4"]);
    let [compute, bubble] = ["compute_us", "bubble_us"].map(|key| result.counters[key] as f64);
    assert_near("compute", compute, 8.0 * 12_381.6, 0.001);
    assert_near("bubble", bubble, compute * 3.0 / 8.0, 0.03);
    assert_near("step", result.mean_us, compute * 11.0 / 8.0, 0.03);
}

#[test]
fn sharding_changes_the_collectives_and_compute_hides_most_of_them() {
    let layer = 2 * 12 * 96 * 96;
    for (shard, collectives) in [("none", 4), ("optimizer", 8), ("full", 3 * 4 * 8)] {
        let counters =
            job(STAR, SMALL, &[&format!("job.j.shard={shard}"), "fabric.link_rate=1G"]).counters;
        assert_eq!(
            [counters["collectives"], counters["collective_bytes"]],
            [collectives, collectives * layer]
        );
        let all_us =
            (collectives * layer * 8 / 1_000) as f64 * if shard == "none" { 1.5 } else { 0.75 };
        assert!(
            (0.1..0.3).contains(&(counters["exposed_data_us"] as f64 / all_us)),
            "{shard}: {counters:?}"
        );
    }
}

#[test]
fn a_busy_expert_holds_up_the_others() {
    let experts = ["job.j.experts=4", "job.j.ep=4", "job.j.microbatches=1"];
    let [even, uneven] = ["job.j.zipf=0", "job.j.zipf=1"]
        .map(|it| job(STAR, SMALL, &[&experts[..], &[it]].concat()));
    assert!(even.counters["compute_us"].abs_diff(uneven.counters["compute_us"]) <= 1);
    assert!(uneven.counters["exposed_expert_us"] > 2 * even.counters["exposed_expert_us"]);
}

#[test]
fn the_fast_mode_samples_a_congested_step_and_agrees_with_the_exact_one() {
    let fabric = "topology = 'clos', hosts = 4, gpus = 2, tors = 2, spines = 2, link_rate = '100G'";
    let step = "kind = 'llm', layers = 8, hidden = 384, sequence = 1024, microbatches = 12, shard = 'full', tflops = 100";
    for cc in [Name::None, Name::Swift] {
        let [exact, fast, again] = ["auto", "fast", "fast"].map(|mode| {
            run(
                &scenario(fabric, step, &["host.firmware=dcqcn", &format!("control.mode={mode}")]),
                cc,
            )
        });
        assert_eq!([exact.mode(), fast.mode()], [Some("exact"), Some("fast")]);
        assert_eq!(fast, again);
        let [sampled, all] =
            ["sampled_bytes", "fabric_bytes"].map(|key| fast.extra[key].as_f64().unwrap());
        assert!(sampled < all / 4.0, "{sampled} of {all}");
        let exposed = |run: &Run| run.jobs[0].counters["exposed_us"] as f64;
        assert_near(cc.as_str(), exposed(&fast), exposed(&exact), 0.05);
    }
}

#[test]
fn the_table_and_the_page_show_the_step() {
    let run = run(
        &scenario(RAILS, SMALL, &["job.j.tp=4", "job.j.pp=2", "job.j.microbatches=2"]),
        Name::None,
    );
    let report = Report::new(Engine::Sim, "s", vec![run]);
    assert_eq!(
        Report::from_json(&report.to_json()).unwrap().runs[0].jobs[0]
            .timeline
            .as_ref()
            .unwrap()
            .tracks
            .len(),
        4
    );
    let (table, page) = (report.table(), report.html());
    assert!(
        ["exact", "bubble", "tensor", "pipeline", "data"].iter().all(|word| table.contains(word)),
        "{table}"
    );
    assert!(page.contains("A step of rank 0") && page.contains(">pipeline</text>"));
}

#[test]
fn the_examples_are_short_and_what_is_too_large_is_refused_with_an_estimate() {
    for name in ["training/dense.toml", "training/experts.toml"] {
        let example = load(name, &[]);
        assert!(example.document().text().lines().count() < 25 && example.warnings().is_empty());
        check(&example).unwrap();
    }
    let refusal =
        |settings: &[&str]| check(&load("training/dense.toml", settings)).unwrap_err().to_string();
    assert!(refusal(&["control.mode=exact", "job.dense.iterations=10"]).contains("about 7 hours"));
    assert!(
        refusal(&["control.mode=fast", "control.interleave=schedule"]).contains("does not model")
    );
    let dense = load("training/dense.toml", &[]).document().clone();
    let endless =
        Scenario::from_document(dense.with(&["job.dense.microbatches=9000".parse().unwrap()]));
    assert!(endless.unwrap_err().to_string().contains("operations in all; allowed: up to"));
}

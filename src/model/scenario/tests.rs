use proptest::prelude::*;

use super::distribution::Distribution;
use super::*;
use rocecc_core::units::{Bytes, Rate, Span};
use rocecc_core::{cc, testing};

const CHECKPOINT: &str = include_str!("../../../scenarios/checkpoint.toml");

fn load(text: &str, settings: &[&str]) -> Result<Scenario, Error> {
    let settings: Vec<_> = settings.iter().map(|text| text.parse().unwrap()).collect();
    Scenario::from_text("s.toml", text, &settings)
}

fn complaint(old: &str, new: &str) -> String {
    assert!(CHECKPOINT.contains(old));
    load(&CHECKPOINT.replacen(old, new, 1), &[]).unwrap_err().to_string()
}

#[test]
fn every_shipped_scenario_loads() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scenarios");
    let files = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let scenarios: Vec<_> =
        files.filter(|path| path.extension() == Some("toml".as_ref())).collect();
    assert!(scenarios.len() >= 8);
    for path in scenarios {
        Scenario::load(&path, &[]).unwrap().require_jobs().unwrap();
    }
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let typed =
        CHECKPOINT.replace('\n', "\r\n").replace("\"star\"", "\"Star\"").replace("25Gbps", "25 G");
    let (typed, clean) =
        (load(&format!("\u{feff}{typed}"), &[]).unwrap(), load(CHECKPOINT, &[]).unwrap());
    assert_eq!(typed.fabric, clean.fabric);
    assert_eq!(format!("{:?}", typed.jobs), format!("{:?}", clean.jobs));
}

#[test]
fn errors_give_the_line_the_key_and_what_is_allowed() {
    let cases = [
        ("\"star\"", "\"torus\"", ["line 3", "fabric.topology", "star, dumbbell, clos"]),
        ("\"star\"", "\"clos\"", ["line 2", "fabric.tors", "needs this key"]),
        ("hosts = 8", "hosts = 1", ["line 4", "fabric.hosts", "2 to 16384"]),
        ("hosts = 8", "hosts = -1", ["line 4", "fabric.hosts", "a whole number"]),
        ("\"25Gbps\"", "\"25GB/s\"", ["line 5", "fabric.link_rate", "bits per second"]),
        ("\"25Gbps\"", "25Gbps", ["line 5", "link_rate", "quote"]),
        ("link_delay", "link_dealy", ["line 6", "fabric.link_dealy", "`link_delay`"]),
        ("4096", "1500", ["line 7", "fabric.mtu", "2048, 4096"]),
        ("pfc = true", "pfc = true\nloss = nan", ["line 9", "fabric.loss", "0 to 0.5"]),
        ("pfc = true", "[control]\ncc = \"cubic\"", ["line 9", "control.cc", "dcqcn"]),
        ("pfc = true", "[control.swift]\nspeed = 1", ["line 9", "control.swift.speed", "expected"]),
        ("pfc = true", "[control]\nspeed = 1", ["line 9", "control.speed", "interleave"]),
        ("pfc = true", "[host]\nfirmware = \"x\"", ["line 9", "host.firmware", "none, dcqcn"]),
        ("pfc = true", "[host]\nstall = \"5us\"", ["line 9", "host.stall", "stall_every"]),
        ("pfc = true", "[host]\nqp_timeout = \"1us\"", ["line 9", "host.qp_timeout", "8us"]),
        ("pfc = true", "pause.alpha = 0.3", ["line 8", "fabric.pause.alpha", "0.25"]),
        ("6, 7]", "6, 8]", ["line 13", "job.checkpoint.from", "0 to 7"]),
        ("6, 7]", "6, true]", ["line 13", "job.checkpoint.from", "host numbers"]),
        ("to = 0", "to = 4", ["line 14", "job.checkpoint.to", "itself"]),
        ("to = 0", "to = 0\nload = 0.5", ["line 15", "job.checkpoint.load", "flows"]),
        ("size = \"16MiB\"", "", ["line 10", "job.checkpoint.size", "needs this key"]),
        ("\"train\"", "\"checkpoint\"", ["line 18", "job.1.name", "must differ"]),
        ("iterations = 10", "iterations = 0", ["line 23", "job.train.iterations", "1 to 1000000"]),
        ("iterations = 10", "after = \"x\"", ["line 23", "job.train.after", "checkpoint, train"]),
    ];
    for (old, new, parts) in cases {
        let message = complaint(old, new);
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    }
}

#[test]
fn overrides_reach_every_table() {
    let settings = [
        "fabric.pfc=false",
        "fabric.ecn.kmin=5KB",
        "control.cc=HPCC",
        "control.dcqcn.form=nic",
        "job.train.size=8MiB",
        "job.train.hosts=4-7,1",
    ];
    let scenario = load(CHECKPOINT, &settings).unwrap();
    assert_eq!((scenario.fabric.pfc, scenario.fabric.ecn.kmin), (false, Some(Bytes::new(5000))));
    assert_eq!(scenario.control.cc, cc::Name::Hpcc);
    assert_ne!(scenario.control.params, cc::Params::default());
    assert_eq!(
        (scenario.jobs[1].size, &scenario.jobs[1].hosts[..]),
        (Bytes::mib(8), &[4, 5, 6, 7, 1][..])
    );
}

#[test]
fn a_bad_override_is_blamed_and_not_the_file() {
    for (setting, hint) in [
        ("fabric.mtu=3", "4096"),
        ("fabric.pcf=1", "`pfc`"),
        ("job.tran.size=1", "checkpoint, train"),
        ("fabric.mtu.x=1", "no key"),
    ] {
        let message = load(CHECKPOINT, &["fabric.pfc=true", setting]).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("--set {setting}: ")) && message.contains(hint),
            "{message}"
        );
    }
}

#[test]
fn sweeps_multiply() {
    let sweeps = ["job.checkpoint.from=[1,2],[3]", "fabric.link_rate=10G,40G"]
        .map(|text| text.parse().unwrap());
    let variants = Variant::all(Document::new("s.toml", CHECKPOINT), &sweeps).unwrap();
    let seen: Vec<_> = variants
        .iter()
        .map(|v| (v.scenario.jobs[0].hosts.len(), v.scenario.fabric.link_rate.as_gbps()))
        .collect();
    assert_eq!(seen, [(3, 10.0), (3, 40.0), (2, 10.0), (2, 40.0)]);
}

#[test]
fn the_ideal_time_counts_every_hop() {
    let fabric =
        load(CHECKPOINT, &["fabric.topology=dumbbell", "fabric.trunk_rate=5G"]).unwrap().fabric;
    let (packet, size) = (Bytes::new(4178), Bytes::kib(8));
    let (fast, slow) = (packet / Rate::gbps(25.0), packet / Rate::gbps(5.0));
    assert_eq!(fabric.ideal_completion(0, 3, size), Span::micros(8) + fast * 3);
    assert_eq!(fabric.ideal_completion(0, 4, size), Span::micros(12) + fast * 2 + slow * 2);
}

#[test]
fn flow_files_load_as_people_save_them() {
    let text = "\u{feff}2\r\n\r\n1\t0 3 100 2000 2.5\r\n0 1 3 100 10 2\rsrc dst and other prose";
    let flows = flows::parse("f", text, 2).unwrap();
    let seen: Vec<_> = flows.iter().map(|flow| (flow.src, flow.size.get(), flow.start)).collect();
    assert_eq!(seen, [(0, 10, Span::secs(2)), (1, 2000, Span::millis(2500))]);
    for (text, hint) in [
        ("2\n1 0 3 100 5 2", "line 1: the file is truncated"),
        ("1\n1 0 3 100", "line 2: the line is truncated"),
        ("1\n1 2 3 100 5 2", "0 to 1"),
        ("1\n1 0 3 100 5 2,5", "start in seconds"),
        ("1\n1 1 3 100 5 2", "itself"),
    ] {
        assert!(flows::parse("f", text, 2).unwrap_err().to_string().contains(hint), "{text}");
    }
}

#[test]
fn distributions_interpolate() {
    let sizes = Distribution::find("WebSearch", Path::new("")).unwrap();
    assert_eq!((sizes.mean().get(), sizes.quantile(0.35).get()), (1_711_250, 40_000));
    assert_eq!(Distribution::parse("d", "500 100").unwrap().quantile(0.9).get(), 500);
    let percent = Distribution::parse("d", "0 0\n10 25\n90 100").unwrap();
    for text in [
        "bytes,cdf\n0,0\n10,0.25\n90,1.0",
        "Flow sizes\nCDF;note;flow size\n0%;;0\n25%;seen twice;10\n100%;;90",
        "size\tcount\tpercent\n0\t0\t0\n10\t1\t25\n90\t3\t100",
    ] {
        assert_eq!(Distribution::parse("d", text).as_ref(), Ok(&percent), "{text}");
    }
    assert!(Distribution::parse("d", "bytes,cdf\n0,0\n1,050,100").is_err());
    assert!(Distribution::parse("d", "0 0\n10 97").unwrap_err().message.contains("reach 100"));
}

/// Set `PROPTEST_CASES` for a longer search.
fn cases() -> ProptestConfig {
    testing::seeded(ProptestConfig::default().cases)
}

proptest! {
    #![proptest_config(cases())]

    #[test]
    fn no_edit_of_a_scenario_panics(
        text in prop::sample::select(vec![CHECKPOINT, include_str!("../../../scenarios/skew.toml"), include_str!("../../../scenarios/two-clusters.toml")]),
        at in 0usize..1000,
        cut in 0usize..6,
        insert in "[-0-9a-z\\[\\]{}\"=.,#é \n]{0,6}",
        key in "(job|job.0|fabric|control)\\.(0|name|hosts|size|from|clusters|blocks|speeds|é|)",
        value in "[-0-9e\\[\\],.]{1,8}",
    ) {
        let at = at % (text.len() - cut);
        let edited = [&text[..at], &insert, &text[at + cut..]].concat();
        for result in [load(&edited, &[]), load(text, &[&format!("{key}={value}")])] {
            match result {
                Ok(scenario) => prop_assert!(scenario.jobs.iter().all(|job| job.hosts.len() >= 2)),
                Err(error) => prop_assert!(!error.message.is_empty()),
            }
        }
    }

    #[test]
    fn no_table_of_numbers_panics(text in "([12]\n)?((0|1|3|100|-1|1e9|nan|x)[ \n]){0,14}", share in 0.0..1.0) {
        if let Ok(flows) = flows::parse("f", &text, 4) {
            prop_assert!(flows.iter().all(|flow| flow.src < 4 && flow.dst < 4 && !flow.size.is_zero()));
        }
        if let Ok(sizes) = Distribution::parse("d", &text) {
            prop_assert!(sizes.quantile(share) <= sizes.quantile(1.0));
        }
    }
}

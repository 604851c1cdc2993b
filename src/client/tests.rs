use std::fs::File;
use std::os::unix::fs::FileExt;

use super::config::{Config, Poll};
use super::memory::{ClientMemory, DaemonMemory, RING_LEN};
use super::protocol::{Greeting, Join, Request, Update, line};
use super::settings::{Cap, Change, Rule};
use super::*;
use rocecc_core::cc::Name;
use rocecc_core::document::Document;
use rocecc_core::pacer::{Grant, Progress};
use rocecc_core::testing::damaged;
use rocecc_core::units::{Bytes, Rate};

const FLOW: FlowId = FlowId { slot: 3, generation: 9 };
const PACKAGED: &str = include_str!("../../daemon/roceccd.toml");

fn memories() -> (DaemonMemory, ClientMemory, File) {
    let (daemon, file) = DaemonMemory::create().unwrap();
    (daemon, ClientMemory::open(&file).unwrap(), file.into())
}

fn sent(bytes: u64) -> Progress {
    Progress { sent: Bytes::new(bytes), ..Progress::default() }
}

fn config(text: &str) -> Result<Config, String> {
    Config::from_document(&Document::new("file", text)).map_err(|error| error.to_string())
}

#[test]
fn reports_keep_their_order_over_many_laps_and_a_full_ring_refuses() {
    let (mut daemon, mut client, _) = memories();
    for lap in 0..100 {
        let numbers = lap * RING_LEN..(lap + 1) * RING_LEN;
        assert!(numbers.clone().all(|number| client.push(FLOW, &sent(number))));
        assert!(!client.push(FLOW, &sent(0)));
        let read = std::iter::from_fn(|| daemon.next_report());
        assert!(read.eq(numbers.map(|number| (FLOW, sent(number)))));
    }
}

#[test]
fn a_doorbell_rings_once_and_only_for_a_sleeper() {
    let (daemon, mut client, _) = memories();
    assert!(!client.must_wake_daemon());
    assert!(daemon.prepare_to_sleep() && client.push(FLOW, &sent(1)));
    assert!(client.must_wake_daemon() && !client.must_wake_daemon());
    assert!(!daemon.prepare_to_sleep());

    assert!(!daemon.announce_changes() && !client.prepare_to_sleep());
    assert!(client.prepare_to_sleep() && daemon.announce_changes() && !daemon.announce_changes());
}

#[test]
fn a_grant_is_for_one_generation_and_never_under_the_floor() {
    let (daemon, client, _) = memories();
    daemon.set_grant(FLOW, Grant { rate: Rate::ZERO, ..Grant::UNLIMITED });
    assert_eq!(client.grant(FLOW).map(|grant| grant.rate), Some(RATE_FLOOR));
    assert_eq!(client.grant(FlowId { generation: 10, ..FLOW }), None);
}

#[test]
fn traits_are_for_one_generation_and_leave_the_grant_alone() {
    let (daemon, client, _) = memories();
    client.set_traits(FLOW, Traits::new(5, true));
    daemon.set_grant(FLOW, Grant::UNLIMITED);
    assert_eq!(
        (daemon.traits(FLOW), client.grant(FLOW)),
        (Traits::new(5, true), Some(Grant::UNLIMITED))
    );
    assert_eq!(daemon.traits(FlowId { generation: 10, ..FLOW }), Traits::default());
}

#[test]
fn a_client_cannot_resize_the_memory_and_its_garbage_reads_as_at_most_a_lap() {
    let (mut daemon, _, file) = memories();
    assert!(file.set_len(0).is_err());
    file.write_all_at(&[0, 0, 0, 0, 0, 0, 1, 0].repeat(20_000), 0).unwrap();
    assert_eq!(std::iter::from_fn(|| daemon.next_report()).take(9999).count(), 1);
    assert!(ClientMemory::open(&file).is_err());
}

#[test]
fn the_packaged_config_only_observes_and_its_examples_are_valid() {
    assert_eq!(config(PACKAGED), Ok(Config { observe_only: true, ..Config::default() }));
    assert_eq!(config(&uncommented()).unwrap().policy.len(), 1);
}

fn uncommented() -> String {
    PACKAGED.replace("\n# ", "\n## ").replace("\n#", "\n")
}

#[test]
fn a_bad_config_names_the_line_the_key_and_what_is_allowed() {
    for (text, expected) in [
        ("\ncc = 'reno'", ["line 2", "cc", "dcqcn, dctcp"]),
        ("\n\nmax_rat = '1G'", ["line 3", "max_rat", "max_rate"]),
        ("cc = 'hpcc'", ["line 1", "`int`", "`switches`"]),
        ("[swift]\nbetta = 1", ["line 2", "swift.betta", "`beta`"]),
        ("\nrealtime_priority = 100", ["line 2", "realtime_priority", "0 to 99"]),
        ("\n[[policy]]\nweight = 2", ["line 2", "policy.0", "job, user"]),
        ("[[policy]]\njob = 'a'\nweight = 0", ["line 3", "weight", "0.01 to 100"]),
        (
            "[[policy]]\njob = 'a'\nshare = 2\n[[policy]]\njob = 'b'",
            ["line 4", "policy.1", "share"],
        ),
        ("[[policy]]\ntraffic_class = 106\nshare = 2", ["line 1", "policy.0", "whole jobs"]),
        ("[[policy]]\njob = 'a'\ncc = 'hpcc'", ["line 3", "policy.0.cc", "`switches`"]),
        ("[[policy]]\njob = 'a'\npriority = 'high'", ["line 3", "priority", "background, latency"]),
        ("\ndefault_traffic_class = 107", ["line 2", "congested", "use 106"]),
        ("default_traffic_class = 256", ["line 1", "default_traffic_class", "0 to 254"]),
        ("default_class = 106", ["line 1", "default_class", "`default_traffic_class`"]),
        ("\npoll = 'spin'", ["line 2", "poll", "auto, event, busy"]),
        ("probe_cpu = 5", ["line 1", "probe_cpu", "0.001 to 1"]),
        ("metrics = 'gpu1:14791'", ["line 1", "metrics", "localhost:14791"]),
        ("max_rate = '1kbps'", ["line 1", "max_rate", "100kbps or more"]),
    ] {
        let error = config(text).unwrap_err();
        assert!(expected.iter().all(|part| error.contains(part)), "{error}");
    }
}

#[test]
fn values_are_read_as_people_write_them() {
    let full = |text| Config::from_document(&Document::new("file", text)).unwrap();
    assert_eq!(full("metrics = ' LocalHost:9100'").metrics.to_string(), "127.0.0.1:9100");
    assert_eq!(full("devices = ['a,b', 'c, d e']").devices, ["a", "b", "c", "d", "e"]);
    let class = |value| {
        let document = Document::new("file", &format!("default_traffic_class = {value}"));
        Config::from_document(&document).unwrap().default_traffic_class.get()
    };
    assert_eq!(["106", "0x6a", "'106'", "'0x6A'"].map(class), [Some(106); 4]);
    assert_eq!(["0", "'None'"].map(class), [None; 2]);
    let polls = ["", "poll = 'event'", "poll = 'Busy'"].map(|text| full(text).poll);
    assert_eq!(polls, [Poll::Auto, Poll::Event, Poll::Busy]);
}

#[test]
fn drop_ins_replace_values_merge_tables_and_add_rules_in_the_order_of_their_names() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    let load = || Config::load(&folder.path().join("a.toml")).map_err(|it| it.to_string());
    let rule = |job| format!("[[policy]]\njob = '{job}'\nweight = 2\n");
    std::fs::create_dir(folder.path().join("a.toml.d")).unwrap();
    write("a.toml", &format!("cc = 'hpcc'\nmax_rate = '1G'\n{}[dcqcn]\ng = 0.5", rule("first")));
    write("a.toml.d/20-rates.toml", "max_rate = '3G'\n[dcqcn]\n");
    write("a.toml.d/20-rates.toml.dpkg-old", "nonsense");
    assert!(load().unwrap_err().contains("a.toml with its drop-ins: cc: hpcc needs"));

    let site = format!("max_rate = '2G'\nswitches = ['192.0.2.1']\n{}", rule("second"));
    write("a.toml.d/10-site.toml", &site);
    let rules = rule("first") + &rule("second");
    let whole = format!("cc='hpcc'\nmax_rate='3G'\nswitches=['192.0.2.1']\n{rules}[dcqcn]\ng=0.5");
    assert_eq!(load(), config(&whole));

    write("a.toml.d/30-bad.toml", "\nchunk = '1B'");
    assert!(load().unwrap_err().contains("30-bad.toml, line 2: chunk"));
}

#[test]
fn later_changes_add_to_earlier_ones_until_a_reset() {
    let rule = |weight: Option<&str>, cap: Option<&str>| Rule {
        job: Some("train".into()),
        weight: weight.map(|weight| weight.parse().unwrap()),
        max_rate: cap.map(|cap| cap.parse().unwrap()),
        ..Rule::default()
    };
    let first = Change {
        cc: Some(Name::Dcqcn),
        policy: vec![rule(Some("2"), Some("1G"))],
        ..Change::default()
    };
    let both =
        first.followed_by(&Change { policy: vec![rule(None, Some("None"))], ..Change::default() });
    assert_eq!((both.cc, &both.policy[..]), (first.cc, &[rule(Some("2"), Some("off"))][..]));
    assert_eq!(both.policy[0].max_rate, Some(Cap::NONE));
    assert_eq!(both.followed_by(&Change { reset: true, ..Change::default() }), Change::default());
}

/// Returns how many of `count` damaged requests, and as many configs, were accepted.
fn parse_damaged(count: usize) -> [usize; 2] {
    let change = Change { policy: config(&uncommented()).unwrap().policy, ..Change::default() };
    let join = Join { job: "train".into(), cc: Some(Name::Swift), dilation: 1.0, nccl: None };
    let mut requests = [Request::Status, Request::Set(change), Request::Join(join)]
        .map(|request| line(&Greeting::new(request)))
        .to_vec();
    requests.push(line(&Update::Deregister(FLOW)));
    let is_request = |line: &Vec<u8>| {
        Greeting::read(line).is_ok() | serde_json::from_slice::<Update>(line).is_ok()
    };
    let configs = [
        "cc = 'dcqcn'\nmax_rate = '10G'\npeers = ['10.0.0.1']\n[dcqcn]\ng = 0.5\n",
        "metrics = '[::1]:9'\nchunk = '16KiB'\n[[policy]]\nuser = 'a'\nweight = 2\n",
    ];
    let is_config = |text: &Vec<u8>| config(&String::from_utf8_lossy(text)).is_ok();
    [
        damaged(requests, count).filter(is_request).count(),
        damaged(configs.map(Vec::from).into(), count).filter(is_config).count(),
    ]
}

#[test]
fn damaged_requests_and_configs_cause_no_panic() {
    assert!(parse_damaged(20_000).iter().all(|accepted| (1..10_000).contains(accepted)));
}

#[test]
#[ignore = "slow"]
fn a_million_damaged_requests_and_configs_cause_no_panic() {
    assert!(parse_damaged(1_000_000).iter().all(|accepted| (1..500_000).contains(accepted)));
}

#[test]
fn devices_may_be_listed_in_one_string_as_for_nccl() {
    for text in ["['mlx5_0,mlx5_1']", "['mlx5_0, mlx5_1,']", "['mlx5_0', 'mlx5_1']"] {
        assert_eq!(config(&format!("devices = {text}")).unwrap().devices, ["mlx5_0", "mlx5_1"]);
    }
}

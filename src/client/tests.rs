use std::fs::File;
use std::os::unix::fs::FileExt;

use super::config::Config;
use super::memory::{ClientMemory, DaemonMemory, RING_LEN};
use super::protocol::{Greeting, Join, Request, Update, line};
use super::settings::{Cap, Change, Rule};
use super::*;
use crate::cc::Name;
use crate::pacer::{Grant, Progress};
use crate::scenario::document::Document;
use crate::units::{Bytes, Rate};
use crate::wire::tests::damaged;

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
        ("max_rate = '1kbps'", ["line 1", "max_rate", "100kbps or more"]),
    ] {
        let error = config(text).unwrap_err();
        assert!(expected.iter().all(|part| error.contains(part)), "{error}");
    }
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
    let join = Join { job: "train".into(), cc: Some(Name::Swift), dilation: 1.0 };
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

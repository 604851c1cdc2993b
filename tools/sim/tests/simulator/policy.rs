//! A scenario's `[[policy]]` tables: weights, caps, shares and priorities.

use crate::sampled::{TWO_SENDERS, run};
use rocecc_core::units::Span;
use rocecc_model::scenario::Scenario;

/// One host's job `a` beside three hosts' job `b`.
const ONE_AND_THREE: &str = "
    fabric = { hosts = 5, link_rate = '100G' }
    job = [{ name = 'a', kind = 'incast', from = [1], to = 0, size = '96MiB' },
           { name = 'b', kind = 'incast', from = '2-4', to = 0, size = '32MiB' }]";

fn ratio(text: &str, settings: &[&str], until_us: u64) -> f64 {
    let share = run(text, settings, &[]).1.share(500..until_us);
    share / (1.0 - share)
}

#[track_caller]
fn assert_within_a_tenth(found: f64, wanted: f64, case: &[&str]) {
    assert!((found / wanted - 1.0).abs() < 0.1, "{case:?}: {found}, not {wanted}");
}

#[test]
fn weights_hold_within_a_tenth() {
    for (rate, size) in [("25G", 16), ("100G", 64), ("400G", 256)] {
        for weight in [0.5, 2.0, 4.0] {
            let settings = [
                &*format!("fabric.link_rate={rate}"),
                &format!("job.a.size={size}MiB"),
                &format!("job.b.size={size}MiB"),
                &format!("policy=[{{ job = 'a', weight = {weight} }}]"),
                "control.transport=hardware",
            ];
            assert_within_a_tenth(ratio(TWO_SENDERS, &settings, 5_000), weight, &settings);
        }
    }
}

#[test]
fn a_weight_of_two_holds_under_dcqcn_and_dctcp() {
    for cc in ["control.cc=dcqcn", "control.cc=dctcp"] {
        let rule = "policy=[{ job = 'a', weight = 2 }]";
        let settings = [cc, rule, "job.a.size=128MiB", "job.b.size=64MiB"];
        assert_within_a_tenth(ratio(TWO_SENDERS, &settings, 50_000), 2.0, &settings);
    }
}

#[test]
fn a_share_holds_however_many_hosts_a_job_sends_from() {
    assert_within_a_tenth(ratio(ONE_AND_THREE, &[], 6_000), 1.0 / 3.0, &[]);
    for share in [1.0, 2.0, 5.0] {
        let rule = format!("policy=[{{ job = 'a*', share = {share} }}]");
        assert_within_a_tenth(ratio(ONE_AND_THREE, &[&rule], 6_000), share, &[&rule]);
    }
}

#[test]
fn a_background_job_takes_only_what_is_left() {
    let rule = "policy=[{ job = 'b', priority = 'background' }]";
    let (result, samples) = run(ONE_AND_THREE, &[rule], &[]);
    assert!(samples.share(500..6_000) > 0.9, "{}", samples.share(500..6_000));
    assert!(result.utilisation > Some(0.95), "{:?}", result.utilisation);
}

#[test]
fn others_keep_the_queue_short_for_a_latency_job() {
    let light = ["job.a.size=1KiB", "job.a.iterations=200", "job.a.compute=20us"];
    let worst = |rules: &str| {
        let (_, samples) = run(ONE_AND_THREE, &[&light[..], &[rules]].concat(), &[]);
        samples.longest_rtt(500..4_000)
    };
    let [plain, ruled] = ["policy=[]", "policy=[{ job = 'a', priority = 'latency' }]"].map(worst);
    assert!(ruled + Span::micros(3) < plain, "{ruled} against {plain}");
}

#[test]
fn a_cap_holds_and_what_an_algorithm_cannot_keep_to_is_said() {
    let rules = "policy=[{ job = '*', share = 2 }, { job = 'a', max_rate = '2G' }]";
    let (result, _) = run(TWO_SENDERS, &[rules, "control.cc=dctcp"], &[]);
    let gbps = (16 << 20) as f64 * 8.0 / result.jobs[0].mean_us / 1e3;
    assert!((1.9..2.1).contains(&gbps), "{gbps}");
    assert!(result.warnings[0].starts_with("dctcp does not keep to"), "{:?}", result.warnings);
    assert_eq!(run(TWO_SENDERS, &[rules], &[]).0.warnings, [""; 0]);
}

#[test]
fn a_rule_that_can_do_nothing_is_refused() {
    let refusal = |settings: &[&str]| {
        let overrides: Vec<_> = settings.iter().map(|text| text.parse().unwrap()).collect();
        let scenario = Scenario::from_text("s.toml", TWO_SENDERS, &overrides);
        scenario.and_then(|scenario| rocecc_sim::check(&scenario)).unwrap_err().to_string()
    };
    assert!(refusal(&["policy=[{ job = 'a' }]"]).contains("needs a weight"));
    assert!(refusal(&["policy=[{ job = 'a', share = 0 }]"]).contains("0.01 to 100"));
    let in_nic = ["policy=[{ job = 'a', share = 2 }]", "control.endpoint=nic"];
    assert!(refusal(&in_nic).contains("rules need daemons"));
}

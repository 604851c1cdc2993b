//! A receiver's daemon sets the rate at which its peers' flows start.

use super::stream::Plan;
use super::{LINK_BPS, lab, pass, status};

#[test]
fn many_senders_to_one_host_start_slowly_unless_it_has_no_daemon() {
    let lab = lab("--cc swift --set fabric.hosts=16");
    // The rate and the window of host 1's only flow, while `others` have one to the same host.
    let start = |others: usize| {
        let _others = Vec::from_iter((0..others).map(|nth| Plan::new(2 + nth, 0).idle()));
        let _own = Plan::new(1, 0).idle();
        pass(100);
        let flow = status(1).jobs.remove(0).flows.remove(0);
        (flow.rate_bps.unwrap_or(LINK_BPS), flow.window_bytes.unwrap())
    };
    let (rate, full_window) = start(3);
    assert_eq!(rate, LINK_BPS);
    let (rate, window) = start(9);
    assert!(rate < LINK_BPS / 2.0 && window < full_window / 2, "{rate} {window} {full_window}");
    assert!(lab.metric(1, "rocecc_messages_received_total", &["budget"]) > 0.0);
    assert_eq!(lab.metric(1, "rocecc_feedback_dropped_total", &["malformed"]), 0.0);

    lab.daemon(0, "kill");
    let (rate, window) = start(9);
    assert!(rate == LINK_BPS && window > full_window * 3 / 4, "{rate} {window} {full_window}");
}

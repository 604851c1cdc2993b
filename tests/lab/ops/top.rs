use std::time::Duration;

use rocecc_core::units::{Rate, Span};

use super::{FABRIC, LINK_BPS, start_incast};
use crate::harness::{Lab, eventually};

#[test]
fn shows_each_flow_of_an_incast_and_gives_the_terminal_back() {
    let lab = Lab::up(&format!("{FABRIC} --cc dctcp"));
    assert!(lab.ok("rocecc top -d 50ms").contains("No paced flows"));
    let _incast = start_incast(&lab);

    let text = lab.ok("rocecc top -n 1 -d 2");
    let mut lines = text.lines().skip_while(|line| !line.contains("PEER")).skip(1);
    let mut goodput = 0.0;
    for line in lines.by_ref().take(3) {
        let cells: Vec<_> = line.split_whitespace().collect();
        let [_job, _device, "10.77.0.4", sent, _rate, window, rtt, signals, ..] = cells[..] else {
            panic!("the senders do not come first:\n{text}");
        };
        goodput += sent.parse::<Rate>().unwrap().as_bps();
        assert!(rtt.parse::<Span>().unwrap() > Span::millis(4), "{text}");
        assert!(window.ends_with('B') && signals != "0", "{text}");
    }
    assert!((0.8..1.0).contains(&(goodput / LINK_BPS)), "{text}");

    // `script` gives it a terminal.
    let mut screen = lab.spawn(
        "(until [ -e $SCRATCH/quit ]; do sleep 0.2; done; printf q) | \
         script -qec 'stty rows 30 cols 120; rocecc top -d 0.3; stty -a' /dev/null",
    );
    let shows = |words: &str| screen.stdout().contains(words);
    eventually("a flow", Duration::from_secs(20), || shows("10.77.0.4"));
    lab.daemon(1, "kill");
    eventually("the dead daemon", Duration::from_secs(20), || shows("rxe1: no daemon answers"));
    std::fs::write(lab.file("quit"), "").unwrap();
    assert!(screen.wait().ok().contains(" icanon"));
}

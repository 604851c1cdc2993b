//! Daemons, ranks and links that fail in mid-run.

use super::{assert_fails, assert_right, assert_says, rank, rows};
use crate::harness::{Background, Lab, eventually};
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

const LONG: Duration = Duration::from_secs(60);

/// Waits for a new result whose time, in microseconds, satisfies `holds`.
fn await_row(run: &Background, what: &str, holds: impl Fn(f64) -> bool) {
    let seen = rows(&run.stdout()).len();
    eventually(what, LONG, || {
        rows(&run.stdout()).iter().skip(seen).any(|row| holds(row[9].parse().unwrap()))
    });
}

#[test]
fn a_run_outlives_its_daemon_and_is_paced_again() {
    // 16 KiB take 262 ms under the cap, and 9 ms on the link.
    let (is_capped, is_freed) = (|time| time > 150e3, |time| time < 100e3);
    let lab = Lab::up("--set fabric.hosts=2");
    lab.ok("rocecc set --device rxe0 --max-rate 500Kbps");
    let mut run = lab.spawn("rocecc-allreduce -b 16K -e 16K -n 1 -w 0 -N 20 --devices rxe0,rxe1");
    await_row(&run, "paced at first", is_capped);
    for (fail, recover) in [("kill", "start"), ("freeze", "thaw")] {
        lab.daemon(0, fail);
        await_row(&run, "the limits lapse", is_freed);
        lab.daemon(0, recover);
        await_row(&run, "paced again", is_capped);
    }
    lab.ok("rocecc set --device rxe0 --max-rate 1Gbps");
    assert_right(&run.wait().ok(), 20);
}

/// Three ranks in the middle of an endless run, with a timeout of 2 s.
fn running(lab: &Lab) -> Vec<Background> {
    let ranks: Vec<_> = (0..3).map(|it| rank(lab, it, 3, "-b 16K -e 16K -n 2 -N 0 -T 2")).collect();
    await_row(&ranks[0], "the run begins", |_| true);
    ranks
}

fn assert_all_name(victim: usize, signal: Signal, within_seconds: u64, words: &[&str]) {
    let lab = Lab::up("--no-daemons --set fabric.hosts=3");
    let mut ranks = running(&lab);
    let (victim, start) = (ranks.remove(victim), Instant::now());
    victim.signal(signal);
    ranks.iter_mut().for_each(|rank| assert_fails(rank.wait_for(LONG), 1, words));
    assert!(start.elapsed().as_secs() < within_seconds, "{:?} after {signal}", start.elapsed());
}

#[test]
fn all_name_a_rank_that_was_killed_or_stopped() {
    assert_all_name(1, Signal::SIGKILL, 2, &["rank 1 (rocecc-lab, rxe1:1) has died"]);
    assert_all_name(2, Signal::SIGSTOP, 8, &["rank 2 (rocecc-lab, rxe2:1) does not answer"]);
}

#[test]
#[ignore = "slow"]
fn all_name_rank_0_though_it_cannot_tell_them() {
    assert_all_name(0, Signal::SIGKILL, 2, &["rank 0 (", "has died"]);
    assert_all_name(0, Signal::SIGSTOP, 8, &["rank 0 (", "does not answer"]);
}

#[test]
#[ignore = "slow"]
fn a_link_that_goes_down_ends_the_run_with_its_addresses() {
    let lab = Lab::up("--set fabric.hosts=3");
    let mut ranks = running(&lab);
    lab.ok("ip link set h2 down");
    for rank in &mut ranks {
        assert_fails(rank.wait_for(LONG), 1, &["GID 10.77.0.3", "both ports are up"]);
    }
}

#[test]
fn a_rank_from_another_job_is_refused() {
    let lab = Lab::up("--no-daemons");
    let flags = "-b 8 -e 8 -n 1 --port 21000";
    let mut first = rank(&lab, 0, 2, flags);
    let stranger = lab.sh(&format!(
        "ROCECC_JOB=other rocecc-allreduce {flags} --rank 1 --nranks 2 --master localhost"
    ));
    assert_fails(stranger, 2, &["rank 1 was refused", "belongs to another job"]);
    rank(&lab, 1, 2, flags).wait().ok();
    assert_says(&first.wait().ok(), &["0 OK"]);
}

//! A seeded campaign of faults under a running allreduce. After each one there must be no wrong sum,
//! no hang, no panic, and no descriptor, flow or memory left behind.
//!
//! `ROCECC_FAULT_SEED` draws another campaign, and `ROCECC_FAULTS` sets its length.

mod garbage;
mod job;
mod stage;
mod witness;

use std::time::{Duration, Instant};

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64Mcg;
use rocecc_client::settings::Change;
use rocecc_client::status::DeviceStatus;
use rocecc_client::{admin, run_dir};
use rocecc_core::cc::Name;

use crate::harness::Lab;
use job::Job;
use stage::Fault;
use witness::Witness;

const HOSTS: usize = 3;
/// Slow, so that waiting is cheap.
const FABRIC: &str = "--set fabric.hosts=3 --set fabric.link_rate=2Mbps --set fabric.mtu=1024";

/// What went wrong, in words. The campaign goes on, and lists them all at its end.
type Outcome<T = ()> = Result<T, String>;

#[test]
fn one_fault_of_each_kind() {
    campaign(FABRIC);
}

fn campaign(fabric: &str) {
    let count = std::env::var("ROCECC_FAULTS").map_or(Fault::ALL.len(), |it| it.parse().unwrap());
    let seed = std::env::var("ROCECC_FAULT_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut faults = Vec::from_iter(Fault::ALL.into_iter().cycle().take(count));
    faults.shuffle(&mut Pcg64Mcg::seed_from_u64(seed));
    let lab = Lab::up(fabric);
    let (mut job, mut witness, mut failures) = (None, Witness::new(), Vec::new());
    for (index, fault) in faults.into_iter().enumerate() {
        // Its own generator, so that a fault is the same whatever came of the others.
        let mut random = Pcg64Mcg::seed_from_u64(seed << 32 | index as u64);
        let host = random.random_range(usize::from(fault.ends_daemon())..HOSTS);
        let cc = Name::ALL[random.random_range(0..Name::ALL.len())];
        let what = format!("fault {} of {count}: {fault:?} on host {host} under {cc}", index + 1);
        println!("{what}");
        let outcome = choose(cc)
            .and_then(|()| round(&lab, &mut job, &mut witness, fault, host, &mut random))
            .and_then(|()| no_daemon_panicked(&lab));
        if let Err(failure) = outcome {
            println!("FAILED: {failure}");
            (0..HOSTS).for_each(|host| println!("host {host} logged:\n{}", tail(&lab.log(host))));
            failures.push(format!("{what}: {failure}"));
            job = None;
            lab.ok(&format!("rocecc-lab up {fabric}"));
            witness = Witness::new();
        }
    }
    drop(job);
    failures.extend(witness.holds_nothing().err());
    println!("{witness}");
    assert!(failures.is_empty(), "seed {seed}:\n{}", failures.join("\n"));
}

/// One fault, under the job that survived the last or under a new one.
fn round(
    lab: &Lab,
    running: &mut Option<Job>,
    witness: &mut Witness,
    fault: Fault,
    host: usize,
    random: &mut Pcg64Mcg,
) -> Outcome {
    let mut job = match running.take() {
        Some(job) => job,
        None => {
            witness.holds_nothing()?;
            Job::start(lab)?
        }
    };
    std::thread::sleep(Duration::from_millis(random.random_range(0..200)));
    fault.stage(lab, &mut job, host, random)?;
    if job.carries_on()? {
        wait("every daemon paces the job again", || {
            let is_paced =
                |it: DeviceStatus| matches!(&it.jobs[..], [job] if job.flows.len() == HOSTS - 1);
            (0..HOSTS).all(|host| status(host).is_ok_and(is_paced))
        })?;
        *running = Some(job);
    } else if !fault.may_end_job() {
        return Err(format!("the job ended:\n{}", job.errors()));
    }
    Ok(())
}

fn choose(cc: Name) -> Outcome {
    let change = Change { cc: Some(cc), ..Change::default() };
    (0..HOSTS).try_for_each(|host| {
        let set = admin::set(&run_dir(), &format!("rxe{host}"), &change);
        set.map(drop).map_err(|error| format!("host {host}: {error}"))
    })
}

fn status(host: usize) -> Outcome<DeviceStatus> {
    admin::status(&run_dir(), &format!("rxe{host}")).map_err(|error| error.to_string())
}

fn no_daemon_panicked(lab: &Lab) -> Outcome {
    match (0..HOSTS).find(|&host| lab.log(host).contains("panicked")) {
        Some(host) => Err(format!("the daemon of host {host} panicked")),
        None => Ok(()),
    }
}

/// Anything that takes longer than this is a hang.
const DEADLINE: Duration = Duration::from_secs(30);

fn wait(what: &str, mut condition: impl FnMut() -> bool) -> Outcome {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > DEADLINE {
            return Err(format!("not within {DEADLINE:?}: {what}"));
        }
        std::thread::sleep(Duration::from_millis(50).max(start.elapsed() / 8));
    }
    Ok(())
}

fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(6)..].join("\n")
}

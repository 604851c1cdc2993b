//! A scenario's `[host]` table in the lab: the NICs' own DCQCN, and unmodified programs.

use crate::harness::Lab;
use rocecc_core::cc::Name;
use rocecc_model::report::{Report, Run};

const SMALL_INCAST: &str = "scenarios/incast.toml --set job.incast.size=1MiB";

fn queue(run: &Run) -> u64 {
    run.queue_p99_bytes.unwrap()
}

#[test]
fn the_firmware_drains_a_queue_that_no_pacer_limits() {
    let flags = "--cc none --set fabric.link_rate=10G --sweep host.firmware=none,dcqcn";
    let runs = Lab::run(&format!("{SMALL_INCAST} {flags}")).runs;
    let [plain, firmware] = &runs[..] else { panic!("two runs") };
    assert!(queue(firmware) * 3 < queue(plain), "{} and {}", queue(firmware), queue(plain));
    assert!(firmware.utilisation > Some(0.8) && firmware.retransmits == Some(0), "{firmware:?}");
}

#[test]
fn unmodified_programs_are_paced_by_the_library_unless_their_job_is_not() {
    let flags = "--cc swift --set host.program=unmodified --sweep job.incast.paced=false,true";
    let report = Lab::run(&format!("{SMALL_INCAST} {flags}"));
    let [bare, paced] = &report.runs[..] else { panic!("two runs") };
    assert!(queue(paced) * 8 < queue(bare), "{} and {}", queue(paced), queue(bare));
    assert!(paced.warnings.is_empty() && report.wrong() == 0, "{paced:?}");
}

/// The firmware's chance cuts decide who wins a port, so one run says little about the mean.
const SEEDS_AGAINST_CHANCE: u32 = 20;
/// Simulated runs are cheap, and more of them leave only the lab's noise in the comparison.
const SIMULATED_PER_MEASURED: u32 = 5;

/// Over so many `seeds`, every job's mean time in the simulator is within 15% of the lab's.
fn check_agreement(scenario: &str, cc: Name, seeds: u32) {
    let list = Vec::from_iter((1..=seeds).map(|seed| seed.to_string())).join(",");
    let arguments = format!("tests/lab/cluster/{scenario}.toml --cc {cc}");
    let measured = Lab::run(&format!("{arguments} --seed {list}"));
    measured.runs.iter().for_each(|run| assert!(run.warnings.is_empty(), "{:?}", run.warnings));
    let arguments = format!("{arguments} --seed 1-{}", seeds * SIMULATED_PER_MEASURED);
    let script = format!("rocecc-sim run {arguments} --json \"$SCRATCH/sim.json\" >&2");
    let simulated = Lab::take().ok(&format!("{script} && cat \"$SCRATCH/sim.json\""));
    let simulated = Report::from_json(&simulated).unwrap();
    let mut misses = 0;
    for job in &measured.runs[0].jobs {
        let [lab, sim] = [&measured.runs, &simulated.runs].map(|runs| {
            let times = runs.iter().map(|run| run.job(&job.name).unwrap().total_us);
            times.sum::<f64>() / runs.len() as f64
        });
        let error = sim / lab - 1.0;
        println!("{cc} {}: {lab:.0} us, simulated {:+.1}%", job.name, error * 100.0);
        misses += usize::from(!(-0.15..=0.15).contains(&error));
    }
    assert_eq!(misses, 0);
}

#[test]
#[ignore = "slow"]
fn the_simulator_agrees_on_a_victim() {
    check_agreement("victim", Name::None, SEEDS_AGAINST_CHANCE);
    check_agreement("victim", Name::Swift, 1);
}

#[test]
#[ignore = "slow"]
fn the_simulator_agrees_on_an_unpaced_neighbour() {
    check_agreement("neighbour", Name::None, SEEDS_AGAINST_CHANCE);
    check_agreement("neighbour", Name::Swift, SEEDS_AGAINST_CHANCE);
}

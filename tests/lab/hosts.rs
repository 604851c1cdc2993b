//! A scenario's `[host]` table in the lab: the NICs' own DCQCN, and unmodified programs.

use crate::harness::Lab;
use rocecc_model::report::Run;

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

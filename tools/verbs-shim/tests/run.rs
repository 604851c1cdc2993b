//! `rocecc run`: on this machine, and with real programs on Soft-RoCE in the lab.
//!
//! The lab's tests are the scripts in `guest/`. Their C programs are compiled out here, which takes
//! a fraction of the time.

mod support;

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use support::{built, compile, folder, output};

const SHARED: [&str; 2] = ["-shared", "-fPIC"];

/// A program of each way to connect, to post and to be loaded.
const SOME_PROGRAMS: [&str; 5] = [
    "ib_write_bw -R connectx",
    "ibv_srq_pingpong",
    "rping",
    "loader libibverbs.so",
    "loader libibverbs.so.1",
];

fn in_lab(test: &str, programs: &[&str], script: &str, arguments: &[&str]) {
    let folder = folder(test);
    for &program in programs {
        let (compiler, suffix, flags) = match program {
            "allreduce" => ("mpicc", "", &["-rdynamic"][..]),
            "connectx" => ("cc", ".so", &SHARED[..]),
            "loader" => ("cc", "", &[][..]),
            _ => ("cc", "", &["-libverbs", "-pthread"][..]),
        };
        let product = folder.join(format!("{program}{suffix}"));
        compile(compiler, &format!("tests/programs/{program}.c"), &product, flags);
    }
    let script = format!("{}/tests/guest/{script}", env!("CARGO_MANIFEST_DIR"));
    let mut lab = Command::new(built("rocecc-lab"));
    lab.args(["exec", "--", "bash", &script]).args(arguments);
    print!("{}", output(lab.current_dir(folder).env_remove("LD_LIBRARY_PATH")));
}

fn programs(test: &str, modes: &[&str], programs: &[&str]) {
    let mut needed = vec!["connectx", "loader"];
    needed.extend(programs.contains(&"mpi").then_some("allreduce"));
    in_lab(test, &needed, "programs.sh", &[modes, &["--"], programs].concat());
}

#[test]
fn random_requests_end_as_without_the_library() {
    in_lab("differential", &["differential"], "differential.sh", &["8"]);
}

#[test]
#[ignore = "slow"]
fn many_random_requests_end_as_without_the_library() {
    in_lab("differential-long", &["differential"], "differential.sh", &["100"]);
}

#[test]
fn large_requests_keep_their_promises_on_trunks_of_unequal_rates() {
    in_lab("lanes-unequal", &["lanes"], "lanes.sh", &["unequal"]);
}

#[test]
#[ignore = "slow"]
fn large_requests_keep_their_promises_on_lossy_trunks() {
    in_lab("lanes-lossy", &["lanes"], "lanes.sh", &["lossy"]);
}

#[test]
fn events_threads_and_forks_work_as_without_the_library() {
    in_lab("habits", &["habits"], "habits.sh", &[]);
}

#[test]
#[ignore = "slow"]
fn programs_are_paced_and_shown() {
    programs("programs", &["paced"], &SOME_PROGRAMS);
}

#[test]
#[ignore = "slow"]
fn a_program_finishes_with_no_daemon_or_a_killed_one() {
    programs("orphans", &["absent", "killed"], &["loader libibverbs.so"]);
}

#[test]
#[ignore = "slow"]
fn every_program_finishes_whatever_the_daemon_does() {
    let mut all = vec!["ibv_rc_pingpong".to_owned(), "ibv_rc_pingpong -N".to_owned()];
    for program in ["ib_write_bw", "ib_send_bw", "ib_read_bw"] {
        all.extend(["", " -R", " connectx", " -R connectx"].map(|way| format!("{program}{way}")));
    }
    let all: Vec<&str> =
        (all.iter().map(String::as_str).chain(SOME_PROGRAMS.into_iter().skip(1))).collect();
    programs("every-program", &["paced", "absent", "killed"], &all);
}

#[test]
#[ignore = "slow"]
fn open_mpi_finishes_whatever_the_daemon_does() {
    programs("mpi", &["paced", "absent", "killed"], &["mpi"]);
}

#[test]
#[ignore = "slow"]
fn open_mpi_gains_from_lanes() {
    in_lab("mpi-lanes", &["allreduce"], "paths.sh", &["mpi", "1"]);
}

#[test]
#[ignore = "slow"]
fn rdma_cores_suite_passes_the_same_tests() {
    in_lab("rdma-core", &[], "rdma-core.sh", &[]);
}

fn run(program: &[&str]) -> Command {
    let mut command = Command::new(built("rocecc"));
    command.args(["run", "--"]).args(program);
    command
}

/// The exit status, and what was said on standard error.
fn outcome(mut command: Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_programs_status_is_passed_on_and_an_unpaced_one_is_named() {
    let (status, said) = outcome(run(&["bash", "-c", "exit 7"]));
    assert_eq!(status, Some(7));
    assert!(said.contains("not paced: bash: it connected no RC QP"), "{said}");
    assert_eq!(run(&["sh", "-c", "kill -9 $$"]).status().unwrap().signal(), Some(9));
    let (status, said) = outcome(run(&["no-such-program"]));
    assert_eq!(status, Some(2));
    assert!(said.contains("cannot run no-such-program"), "{said}");
}

/// So every signal, limit and job control reaches it just as without `rocecc run`.
#[test]
fn the_program_replaces_the_launcher() {
    let child = run(&["sh", "-c", "echo $$"]).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(format!("{}\n", child.id()).into_bytes(), child.wait_with_output().unwrap().stdout);
}

#[test]
fn the_program_ignores_the_signals_that_its_parent_did_and_no_others() {
    for trap in [":", "trap '' CHLD PIPE"] {
        let ignored = |launcher: &str| {
            let script = format!("{trap}; exec {launcher} grep SigIgn /proc/self/status");
            output(Command::new("bash").args(["-c", &script]))
        };
        assert_eq!(ignored(&format!("{} run --", built("rocecc").display())), ignored(""));
    }
}

#[test]
fn a_program_with_address_sanitizer_starts() {
    let program = folder("asan").join("loader");
    compile("cc", "tests/programs/loader.c", &program, &["-fsanitize=address"]);
    let alone = Command::new(&program).output().unwrap();
    let (status, said) = outcome(run(&[program.to_str().unwrap()]));
    assert!(status == alone.status.code() && !said.contains("ASan"), "{said}");
}

//! The virtual machine, from the host. Some tests use the workspace's other programs, so build those first.

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use pcap_file::pcap::PcapReader;
use rocecc_model::report::Report;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const INCAST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scenarios/incast.toml");

fn lab(folder: &Path, flags: &str) -> Command {
    // A shell starts background jobs with Ctrl-C ignored, and the tests may be one.
    let mut command = Command::new("env");
    command.args(["--default-signal=INT", env!("CARGO_BIN_EXE_rocecc-lab")]);
    command.args(flags.split(' ')).current_dir(folder).stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

#[test]
fn exec_passes_on_streams_and_status_and_keeps_only_its_folder() {
    let [folder, elsewhere] =
        [(); 2].map(|()| tempfile::Builder::new().prefix("a lab, ").tempdir().unwrap());
    let script = r#"tr a-z A-Z; ls /sys/class/infiniband; echo "$1" >&2; echo kept >here; echo lost >"$ELSEWHERE/x"
        sleep 9999 & exit 7"#;
    let mut command = lab(folder.path(), "exec --no-daemons --set fabric.hosts=2 -- sh -c");
    command
        .args([script, "sh", "it's $text"])
        .env("ELSEWHERE", elsewhere.path())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"input\n").unwrap();
    let output = child.wait_with_output().unwrap();
    let messages = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(7), "{messages}");
    assert_eq!(String::from_utf8_lossy(&output.stdout), "INPUT\nrxe0\nrxe1\n");
    assert!(messages.ends_with("it's $text\n"), "{messages}");
    assert_eq!(fs::read_to_string(folder.path().join("here")).unwrap(), "kept\n");
    assert_eq!(fs::read_dir(&elsewhere).unwrap().count(), 0);
}

#[test]
#[ignore = "slow"]
fn the_guest_has_the_cpu_that_was_chosen() {
    let folder = tempfile::tempdir().unwrap();
    let has_avx2 = |flags: &str| {
        let flags = format!("exec --no-daemons {flags}-- grep -cw avx2 /proc/cpuinfo");
        String::from_utf8(lab(folder.path(), &flags).output().unwrap().stdout).unwrap()
    };
    assert_eq!(["", "--cpu-model Haswell "].map(has_avx2), ["0\n", "1\n"]);
}

#[test]
fn no_process_outlives_ctrl_c_or_a_kill() {
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = lab(folder.path(), "exec --no-daemons --set fabric.hosts=2 -- sh -c");
        let mut child = command.arg("echo up; cat").spawn().unwrap();
        let _open = child.stdin.take();
        assert_eq!(
            BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap(),
            "up"
        );
        let started = children_of(child.id());
        assert_eq!(started.len(), 1, "only QEMU runs on the host");
        kill(Pid::from_raw(child.id() as i32), signal).unwrap();
        child.wait().unwrap();
        let deadline = Instant::now() + Duration::from_secs(30);
        while state_and_parent(&started[0]).is_some_and(|(state, _)| state != "Z") {
            assert!(Instant::now() < deadline, "QEMU outlived {signal}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

#[test]
fn ctrl_c_of_a_sweep_keeps_the_finished_runs_and_a_whole_capture() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "run --sweep job.incast.size=32KiB,128MiB --pcap c.pcap --json r.json";
    let mut command = lab(folder.path(), flags);
    // A terminal signals the whole group, and so QEMU too.
    let mut child = command.arg(INCAST).stderr(Stdio::piped()).process_group(0).spawn().unwrap();
    let mut said = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    said.find(|line| line.starts_with("[2/2]")).unwrap();
    killpg(Pid::from_raw(child.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(said.last().unwrap(), "rocecc-lab: interrupted: only 1 of 2 runs had finished");
    assert_eq!(child.wait().unwrap().code(), Some(130));
    let json = fs::read_to_string(folder.path().join("r.json")).unwrap();
    assert!(json.contains("only 1 of 2 runs") && json.contains("rocecc_version"), "{json}");
    let settings = Vec::from_iter(
        Report::from_json(&json).unwrap().runs.into_iter().flat_map(|run| run.settings),
    );
    assert_eq!(settings, ["job.incast.size=32KiB"]);
    let mut capture = PcapReader::new(File::open(folder.path().join("c.pcap")).unwrap()).unwrap();
    let frames = std::iter::from_fn(|| capture.next_packet().map(|frame| drop(frame.unwrap())));
    assert!(frames.count() >= 4 * 8);
}

#[test]
fn tshark_decodes_the_capture() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "run --cc dcqcn --set job.incast.size=512KiB --set fabric.buffer=1MiB --pcap c.pcap --json r.json";
    assert!(lab(folder.path(), flags).arg(INCAST).output().unwrap().status.success());
    let mut tshark = Command::new("tshark");
    tshark.args(
        "-r c.pcap -T fields -e infiniband.bth.opcode -e ip.dsfield.ecn -e macc.opcode".split(' '),
    );
    let listing = String::from_utf8(tshark.current_dir(&folder).output().unwrap().stdout).unwrap();
    let frames: Vec<Vec<&str>> = listing.lines().map(|line| line.split('\t').collect()).collect();
    let count = |is_wanted: fn(&[&str]) -> bool| {
        frames.iter().filter(|frame| is_wanted(frame)).count() as u64
    };

    let report = Report::from_json(&fs::read_to_string(folder.path().join("r.json")).unwrap());
    let run = &report.unwrap().runs[0];
    let (marked, cnps) = (count(|frame| frame[1] == "3"), count(|frame| frame[0] == "129"));
    let writes = count(|frame| frame[0].parse().is_ok_and(|opcode: u8| (6..=11).contains(&opcode)));
    assert!(writes >= 4 * 128, "{writes} RoCEv2 writes");
    assert!(marked > 0 && cnps > 0 && run.pfc_pauses > Some(0), "{run:?}");
    assert_eq!([marked, cnps], ["marks", "cnps"].map(|key| run.extra[key].as_u64().unwrap()));
    // Each pause is followed by its resume.
    assert_eq!(Some(count(|frame| frame[2] == "0x0101") / 2), run.pfc_pauses);
}

fn children_of(parent: u32) -> Vec<String> {
    let pids = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    pids.filter(|pid| state_and_parent(pid).is_some_and(|(_, of)| of == parent.to_string()))
        .collect()
}

fn state_and_parent(pid: &str) -> Option<(String, String)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ').map(String::from);
    fields.next().zip(fields.next())
}

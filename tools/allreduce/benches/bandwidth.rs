//! The allreduce on the lab's rxe devices, beside ib_write_bw and Open MPI on the same ones.
//!
//! `-- shaped` or `-- unshaped` runs one half. It starts itself again inside the lab.

use rocecc_client::clock::Clock;
use rocecc_core::bench::Row;
use rocecc_core::units::Bytes;
use std::path::Path;
use std::process::{Command, Stdio};

const REPEATS: usize = 3;
const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");
const SHAPED: &str = "--scenario scenarios/ring.toml";
/// The links are far faster than the guest, which is then the limit.
const UNSHAPED: &str = "--realtime --cpus 2 --no-daemons --set fabric.hosts=2 \
                        --set fabric.link_rate=100Gbps --set fabric.link_delay=1ns";

/// Sizes, with enough iterations to last for many of the scheduler's time slices.
const SIZES: [(Bytes, u32); 5] = [
    (Bytes::new(8), 200),
    (Bytes::kib(4), 200),
    (Bytes::kib(64), 40),
    (Bytes::mib(1), 6),
    (Bytes::mib(16), 1),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    match wanted.join(" ").as_str() {
        "guest shaped" => shaped(),
        "guest unshaped" => unshaped(),
        half => {
            for (name, flags) in [("shaped", SHAPED), ("unshaped", UNSHAPED)] {
                if half.is_empty() || half == name {
                    in_lab(name, flags);
                }
            }
        }
    }
}

fn in_lab(half: &str, flags: &str) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    if half == "unshaped" {
        sh(&format!("mpicc -O2 -o '{SCRATCH}/mpi_allreduce' benches/mpi_allreduce.c"));
    }
    let lab = Path::new(env!("CARGO_BIN_EXE_rocecc-allreduce")).with_file_name("rocecc-lab");
    let mut command = Command::new(lab);
    command
        .arg("exec")
        .args(flags.split_whitespace())
        .arg("--")
        .arg(std::env::current_exe().unwrap());
    let status =
        command.args(["guest", half]).current_dir(root).env_remove("LD_LIBRARY_PATH").status();
    assert!(status.expect("build the workspace first").success());
}

fn shaped() {
    let dilation = Clock::from_env().unwrap().dilation();
    let peer = [write_bandwidth("-n 100") * dilation];
    for (size, least) in [(Bytes::mib(1), 0.96), (Bytes::mib(4), 0.97)] {
        let times = allreduce("rxe0,rxe1,rxe2,rxe3", size, "-n 1 -w 0");
        let ours = times.map(|time| gbps(size, time) * 1.5);
        let name = format!(
            "bus bandwidth of 4 ranks at {size} under swift, beside ib_write_bw (emulated 25Gbps links)"
        );
        print(name, "Gb/s", &ours, &peer, &format!("at least {least} times"), |ours, peer| {
            ours >= least * peer
        });
    }
}

fn unshaped() {
    let (mut ours, mut mpi, mut both_ways) =
        (vec![vec![]; SIZES.len()], vec![vec![]; SIZES.len()], vec![]);
    for _ in 0..REPEATS {
        for (index, time) in mpi_allreduce().into_iter().enumerate() {
            let (size, iterations) = SIZES[index];
            mpi[index].push(time);
            ours[index].push(allreduce("rxe0,rxe1", size, &format!("-n {iterations}"))[0]);
        }
        // It counts both directions, and bus bandwidth one.
        both_ways.push(write_bandwidth("-b -n 200") / 2.0);
    }
    let median = |samples: &[f64]| rocecc_core::bench::quantile(samples, 0.5);
    for (((size, _), ours), mpi) in SIZES.into_iter().zip(ours).zip(mpi) {
        let name =
            |peer| format!("allreduce of 2 ranks at {size}, beside {peer} (emulated, unshaped)");
        print(name("Open MPI"), "us", &ours, &mpi, "no slower", |ours, peer| ours <= peer);
        if size >= Bytes::mib(1) {
            let beats_mpi = 1.3 * median(&ours) <= median(&mpi);
            let ours: Vec<_> = ours.iter().map(|&time| gbps(size, time)).collect();
            let target = "at least 0.9 times, or 1.3 times Open MPI";
            print(name("ib_write_bw -b"), "Gb/s", &ours, &both_ways, target, |ours, peer| {
                beats_mpi || ours >= 0.9 * peer
            });
        }
    }
}

fn print(
    name: String,
    unit: &str,
    ours: &[f64],
    peer: &[f64],
    target: &str,
    holds: impl Fn(f64, f64) -> bool,
) {
    println!("{}", Row::from_samples(name, unit, (ours, peer), target, holds).line());
}

fn gbps(size: Bytes, time_us: f64) -> f64 {
    8.0 * size.as_f64() / time_us / 1e3
}

/// The time out of place and in place, in microseconds.
fn allreduce(devices: &str, size: Bytes, flags: &str) -> [f64; 2] {
    let table =
        sh(&format!("rocecc-allreduce --devices {devices} -b {size} -e {size} -c 0 {flags}"));
    let row = table.lines().find(|line| !line.starts_with('#')).unwrap();
    [5, 9].map(|column| field(row, column))
}

/// The time for each of [`SIZES`], in microseconds.
fn mpi_allreduce() -> Vec<f64> {
    let sizes = SIZES.map(|(size, iterations)| format!("{} {iterations}", size.get())).join(" ");
    let rank =
        |host| format!("-n 1 -x UCX_NET_DEVICES=rxe{host}:1 '{SCRATCH}/mpi_allreduce' {sizes}");
    let times = sh(&format!(
        "UCX_TLS=rc_v,ud_v UCX_IB_GID_INDEX=1 UCX_UD_VERBS_ETH_DGID_CHECK=n UCX_LOG_LEVEL=fatal \
         mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ucx --mca pml_ucx_tls any \
         --mca pml_ucx_devices any --mca btl self --mca osc ^ucx --mca mpi_yield_when_idle 1 \
         --mca oob_tcp_if_include lo {} : {}",
        rank(0),
        rank(1)
    ));
    times.lines().map(|line| field(line, 0)).collect()
}

/// In Gb/s of the guest's time, with 64 KiB messages.
fn write_bandwidth(flags: &str) -> f64 {
    let run = |host| format!("ib_write_bw -d rxe{host} -x 1 -F -s 65536 --tclass 106 {flags}");
    let table = sh(&format!(
        "{} >/dev/null & until ss -Hltn sport 18515 | grep -q .; do kill -0 $! || exit; sleep 0.2; done; \
         {} 127.0.0.1 && wait $!",
        run(0),
        run(1)
    ));
    let row = table.lines().find(|line| line.trim_start().starts_with("65536")).unwrap();
    field(row, 3) * 8.0 * f64::from(1 << 20) / 1e9
}

fn field(line: &str, index: usize) -> f64 {
    let field = line.split_whitespace().nth(index).and_then(|it| it.parse().ok());
    field.unwrap_or_else(|| panic!("no number {index} in {line:?}"))
}

fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-c", script]).stderr(Stdio::inherit()).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "`{script}` failed:\n{stdout}");
    stdout
}

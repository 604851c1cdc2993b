//! What the library adds to a post and its poll, on a provider that does no work.
//!
//! The program is C and the library is the one that users preload. A thread here plays a daemon that
//! polls: it grants limits that are never reached, and reads every report.

#[path = "../../tests/support/mod.rs"]
mod support;

use nix::sys::eventfd::EventFd;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use rocecc::bench::Row;
use rocecc::client::memory::DaemonMemory;
use rocecc::client::protocol::{Answer, RUN_DIR_VARIABLE, line, socket_path};
use rocecc::pacer::Grant;
use rocecc::units::{Bytes, Rate, Time};
use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Finite, so that all of the pacer's arithmetic is done.
const GRANT: Grant = Grant {
    rate: Rate::gbps(100_000.0),
    window: Bytes::mib(1),
    chunk: Bytes::kib(32),
    link_rate: Rate::gbps(100_000.0),
    not_before: Time::ZERO,
};

struct Run {
    allocations_and_calls: f64,
    nanos_per_write: Vec<f64>,
}

fn run(folder: &Path, library: Option<&Path>, size: Bytes) -> Run {
    let mut command = Command::new(folder.join("loop"));
    command
        .arg(size.get().to_string())
        .env("LD_LIBRARY_PATH", folder)
        .env(RUN_DIR_VARIABLE, folder)
        .envs(library.map(|library| ("LD_PRELOAD", library)));
    let output = support::output(&mut command);
    let numbers: Vec<f64> = (output.split_whitespace().map(|word| word.parse().unwrap())).collect();
    Run { allocations_and_calls: numbers[0] + numbers[1], nanos_per_write: numbers[2..].to_vec() }
}

/// Returns how many bytes were reported as acknowledged.
fn play_daemon(listener: &UnixListener, is_done: &AtomicBool) -> Bytes {
    let (stream, _) = listener.accept().unwrap();
    let ((mut memory, file), doorbell) = (DaemonMemory::create().unwrap(), EventFd::new().unwrap());
    memory.set_starting_grant(GRANT);
    memory.beat(1);
    let welcome = line(&Answer::Welcome { cc: "swift".parse().unwrap(), observe_only: false });
    let descriptors = [file.as_raw_fd(), doorbell.as_raw_fd()];
    let (text, rights) = ([IoSlice::new(&welcome)], [ControlMessage::ScmRights(&descriptors)]);
    sendmsg::<()>(stream.as_raw_fd(), &text, &rights, MsgFlags::empty(), None).unwrap();
    let (mut acked, mut beats, start) = (Bytes::ZERO, 1, std::time::Instant::now());
    while !is_done.load(Relaxed) {
        while let Some((flow, progress)) = memory.next_report() {
            if acked.is_zero() {
                memory.set_grant(flow, GRANT);
            }
            acked = progress.acked;
        }
        if start.elapsed() > rocecc::client::HEARTBEAT_INTERVAL * beats {
            beats += 1;
            memory.beat(beats.into());
        }
        std::thread::yield_now();
    }
    acked
}

fn paced(folder: &Path, listener: &UnixListener, size: Bytes) -> Run {
    let (library, is_done) = (support::built("librocecc_verbs.so"), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let daemon = scope.spawn(|| play_daemon(listener, &is_done));
        let run = run(folder, Some(&library), size);
        is_done.store(true, Relaxed);
        assert!(!daemon.join().unwrap().is_zero(), "the writes were not paced");
        run
    })
}

fn main() {
    let folder = support::folder("idle");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/idle");
    let versions = format!("-Wl,-soname,libibverbs.so.1,--version-script={source}/provider.map");
    support::compile(
        "cc",
        "benches/idle/provider.c",
        &folder.join("libibverbs.so.1"),
        &["-shared", "-fPIC", &versions],
    );
    let provider = folder.join("libibverbs.so.1").display().to_string();
    support::compile("cc", "benches/idle/loop.c", &folder.join("loop"), &[&provider, "-pthread"]);
    let listener = UnixListener::bind(socket_path(&folder, "idle0")).unwrap();

    let mut side_effects = Vec::new();
    for size in [Bytes::new(64), Bytes::kib(4), GRANT.chunk] {
        let (direct, ours) = (run(&folder, None, size), paced(&folder, &listener, size));
        let name = format!(
            "a {size} write and its poll through librocecc_verbs.so, beside direct calls (native)"
        );
        let samples = (&ours.nanos_per_write[..], &direct.nanos_per_write[..]);
        let row = Row::from_samples(name, "ns", samples, "at most 50 ns more", |ours, direct| {
            ours - direct <= 50.0
        });
        println!("{}", row.line());
        side_effects.push(ours.allocations_and_calls);
    }
    let name = "allocations and system calls in all of those posts and polls (native)";
    let total = [side_effects.iter().sum()];
    println!(
        "{}",
        Row::from_samples(name, "calls", (&total, &[]), "none", |ours, _| ours == 0.0).line()
    );

    let size = Bytes::mib(1);
    let split = paced(&folder, &listener, size).nanos_per_write;
    let rates: Vec<f64> = split.iter().map(|nanos| size.as_f64() * 8e-3 / nanos).collect();
    let name = "1 MiB writes split into 32 KiB chunks by librocecc_verbs.so, on one core (native)";
    println!(
        "{}",
        Row::from_samples(name, "Tb/s", (&rates, &[]), "at least 3.2", |ours, _| ours >= 3.2)
            .line()
    );
}

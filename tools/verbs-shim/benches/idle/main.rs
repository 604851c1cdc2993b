//! What the library adds to a program's posts and polls, on a provider that does no work.
//!
//! The programs are C, and the library is the one that users preload.

mod generous;
#[path = "../../tests/mock/mod.rs"]
mod mock;
#[path = "../../tests/support/mod.rs"]
mod support;

use mock::Host;
use rocecc_client::protocol::{RUN_DIR_VARIABLE, socket_path};
use rocecc_core::bench::Row;
use rocecc_core::pacer::Grant;
use rocecc_core::paths::{Mode, Paths};
use rocecc_core::units::Bytes;
use std::os::unix::net::UnixListener;
use std::panic::AssertUnwindSafe;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const STAMPS: [(&str, &str); 1] = [("MOCK_STAMPS", "all")];

type Variables<'a> = &'a [(&'a str, &'a str)];

fn numbers(command: &mut Command) -> Vec<f64> {
    support::output(command).split_whitespace().map(|word| word.parse().unwrap()).collect()
}

fn print(
    name: &str,
    unit: &str,
    samples: (&[f64], &[f64]),
    target: &str,
    is_met: impl Fn(f64, f64) -> bool,
) {
    println!(
        "{}",
        Row::from_samples(format!("{name} (native)"), unit, samples, target, is_met).line()
    );
}

/// The output of a program under the library and a daemon that holds nothing back, and without.
fn run_generously(
    (host, program): (&Host, &str),
    arguments: &[String],
    variables: Variables,
    (grant, paths): (Grant, Paths),
) -> [Vec<f64>; 2] {
    let run_dir = tempfile::tempdir().unwrap();
    let listener = UnixListener::bind(socket_path(run_dir.path(), mock::DEVICE)).unwrap();
    let run = |is_paced| {
        let mut command = host.command(is_paced, &host.folder.join(program));
        command.args(arguments).envs(variables.to_vec());
        numbers(command.env(RUN_DIR_VARIABLE, run_dir.path()))
    };
    let (direct, is_done) = (run(false), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let daemon = scope.spawn(|| generous::serve(&listener, grant, paths, &is_done));
        let ours = std::panic::catch_unwind(AssertUnwindSafe(|| run(true)));
        is_done.store(true, Relaxed);
        let totals = daemon.join().unwrap();
        assert!(!totals.acked.is_zero(), "the writes were not paced");
        assert_eq!(totals.lanes > 0, paths.mode == Mode::Move, "lanes");
        [ours.unwrap(), direct]
    })
}

fn run_loop(host: &Host, size: Bytes, threads: u32, variables: Variables) -> [Vec<f64>; 2] {
    let arguments = [size.get().to_string(), threads.to_string()];
    run_generously((host, "loop"), &arguments, variables, (generous::GRANT, Paths::OFF))
}

fn columns<const N: usize>(numbers: &[f64]) -> [Vec<f64>; N] {
    std::array::from_fn(|column| numbers.iter().skip(column).step_by(N).copied().collect())
}

/// The thread at each end of NCCL's connections, on a modelled link of 400 Gb/s and 5 us.
fn both_ends(host: &Host) {
    let link = [("MOCK_GBPS", "400"), ("MOCK_RTT_NS", "5000")];
    for (paths, how, points) in [(Paths::default(), "with", 15.0), (Paths::OFF, "without", 5.0)] {
        let outputs = run_generously((host, "both_ends"), &[], &link, (generous::IDLE_LINK, paths));
        let [ours, direct] = outputs.map(|numbers| columns::<3>(&numbers));
        for (column, end) in ["sender", "receiver"].into_iter().enumerate() {
            let name =
                format!("NCCL's shape {how} lanes: the {end}'s time in verbs, beside direct calls");
            let target = format!("at most {points} points more");
            print(&name, "%", (&ours[column], &direct[column]), &target, |ours, direct| {
                ours - direct <= points
            });
        }
        let name =
            format!("NCCL's shape {how} lanes: its rate on a modelled link, beside direct calls");
        print(&name, "Gb/s", (&ours[2], &direct[2]), "at least 97%", |ours, direct| {
            ours >= 0.97 * direct
        });
    }
}

fn single_writes(host: &Host) {
    let mut side_effects = 0.0;
    let sizes = [Bytes::new(64), Bytes::kib(4), generous::GRANT.chunk];
    let plain = sizes.map(|size| (size, &[][..], ""));
    for (size, variables, how) in
        plain.into_iter().chain([(sizes[2], &STAMPS[..], ", with timestamps")])
    {
        let [ours, direct] = run_loop(host, size, 1, variables);
        let name = format!(
            "a {size} write and its poll through librocecc_verbs.so{how}, beside direct calls"
        );
        print(&name, "ns", (&ours[1..], &direct[1..]), "at most 50 ns more", |ours, direct| {
            ours - direct <= 50.0
        });
        side_effects += ours[0];
    }
    let name = "allocations and system calls in all of those posts and polls";
    print(name, "calls", (&[side_effects], &[]), "none", |ours, _| ours == 0.0);

    let [ours, direct] = run_loop(host, sizes[2], 2, &[]);
    let name = format!(
        "a {} write and its poll while a second thread does the same on the device",
        sizes[2]
    );
    // 32 KiB take 655 ns at 400 Gb/s.
    print(&name, "ns", (&ours[1..], &direct[1..]), "under 655 ns", |ours, _| ours < 655.0);

    let size = Bytes::mib(1);
    let [split, _] = run_loop(host, size, 1, &[]);
    let rates: Vec<f64> = split[1..].iter().map(|nanos| size.as_f64() * 8e-3 / nanos).collect();
    let name = "1 MiB writes split into 32 KiB chunks by librocecc_verbs.so, on one core";
    print(name, "Tb/s", (&rates, &[]), "at least 3.2", |ours, _| ours >= 3.2);
}

/// Under the real daemon with its defaults, on a modelled link of 400 Gb/s and 5 us.
fn nccls_shape(host: &Host) {
    let mut system_calls = 0.0;
    let one_queue = (&[("MOCK_ONE_QUEUE", "1")][..], " on a NIC with one queue for all QPs");
    for (variables, how) in [(&[][..], ""), (&STAMPS[..], " with timestamps"), one_queue] {
        let [ours, direct] = [true, false].map(|is_paced| {
            let mut command = host.command(is_paced, &host.folder.join("proxy"));
            command.envs([("MOCK_GBPS", "400"), ("MOCK_RTT_NS", "5000")]).envs(variables.to_vec());
            let mut numbers = numbers(&mut command);
            system_calls += numbers.pop().unwrap();
            columns::<2>(&numbers)
        });
        let name = format!("NCCL's shape{how}: the thread's time in verbs, beside direct calls");
        print(&name, "%", (&ours[0], &direct[0]), "at most 10 points more", |ours, direct| {
            ours - direct <= 10.0
        });
        let name = format!("NCCL's shape{how}: its rate on a modelled link, beside direct calls");
        print(&name, "Gb/s", (&ours[1], &direct[1]), "at least 97%", |ours, direct| {
            ours >= 0.97 * direct
        });
    }
    let name = "system calls in empty polls while work is held";
    print(name, "calls", (&[system_calls], &[]), "none", |ours, _| ours == 0.0);
}

fn main() {
    let host = Host::start("idle", "");
    for program in ["loop", "proxy", "both_ends"] {
        let (source, flags) =
            (format!("benches/idle/{program}.c"), [&host.libraries[0], "-pthread"]);
        support::compile("cc", &source, &host.folder.join(program), &flags);
    }
    both_ends(&host);
    single_writes(&host);
    nccls_shape(&host);
}

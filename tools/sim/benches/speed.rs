//! The simulator's speed on one core: beside ns-3, on a large fabric, and as the flows multiply.

use anyhow::Context;
use nix::sys::resource::{UsageWho, getrusage};
use nix::time::{ClockId, clock_gettime};
use rocecc_core::bench::Row;
use rocecc_core::cc::Name;
use rocecc_model::scenario::Scenario;
use rocecc_sim::{Replay, simulate};
use std::path::Path;
use std::time::Duration;

const REPEATS: usize = 3;

/// The CPU seconds of each of several runs, as ns-3's time was taken.
fn cpu_seconds<T>(repeats: usize, run: impl Fn() -> anyhow::Result<T>) -> anyhow::Result<Vec<f64>> {
    let now = || clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map(Duration::from);
    let once = |_| {
        let before = now()?;
        run()?;
        Ok((now()? - before).as_secs_f64())
    };
    (0..repeats).map(once).collect()
}

fn beside_ns3(package: &Path) -> anyhow::Result<()> {
    let case = package.join("reference/websearch32");
    let expected: serde_json::Value =
        std::fs::read_to_string(case.join("expected.json"))?.parse()?;
    for cc in [Name::Dcqcn, Name::Dctcp, Name::Timely, Name::Hpcc, Name::HpccPint] {
        let ours = cpu_seconds(REPEATS, || {
            Replay::load(&case.join("topology.txt"), &case.join("flow.txt"), None)?.run(
                cc,
                1,
                &mut (),
            )
        })?;
        let theirs = expected[cc.as_str()]["wall_s"].as_f64().context("ns-3's time is missing")?;
        let name =
            format!("simulator on websearch32 under {cc}, beside ns-3's recorded time (native)");
        let row =
            Row::from_samples(name, "s", (&ours, &[theirs]), "25 times as fast", |ours, peer| {
                ours * 25.0 <= peer
            });
        println!("{}", row.line());
    }
    Ok(())
}

/// The memory is the peak of this process so far.
fn large(
    path: &Path,
    cc: Name,
    job: &str,
    [most_seconds, most_mib]: [f64; 2],
) -> anyhow::Result<()> {
    let seconds = cpu_seconds(1, || simulate(&Scenario::load(path, &[])?, cc, 1, &mut ()))?;
    let mebibytes = getrusage(UsageWho::RUSAGE_SELF)?.max_rss() as f64 / 1024.0;
    for (what, unit, ours, limit) in
        [("time", "s", seconds[0], most_seconds), ("memory", "MiB", mebibytes, most_mib)]
    {
        let name = format!("simulator's {what} for {job} (native)");
        let target = format!("under {limit} {unit}");
        println!(
            "{}",
            Row::from_samples(name, unit, (&[ours], &[]), &target, |ours, _| ours < limit).line()
        );
    }
    Ok(())
}

fn long_trace() -> anyhow::Result<()> {
    let mut text = String::from(r#"{"traceEvents": [{}"#);
    for nth in 1.. {
        let (name, call) = match nth % 100 {
            0 => (
                "ncclKernel",
                r#""Collective name": "allreduce", "In msg nelems": 9, "dtype": "Half","#,
            ),
            _ => ("void at::native::vectorized_elementwise_kernel<4>", ""),
        };
        for category in ["cpu_op", "cuda_runtime", "kernel"] {
            text += &format!(
                r#", {{"ph": "X", "cat": "{category}", "name": "{name}", "ts": {nth}0.125, "dur": 7.5, "args": {{{call} "correlation": {nth}, "grid": [8, 1, 1]}}}}"#
            );
        }
        if text.len() > 200_000_000 {
            break;
        }
    }
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text + "]}")?;
    let scenario = format!(
        "fabric = {{ hosts = 2, link_rate = '100G' }}\njob = [{{ name = 't', kind = 'trace', file = {:?} }}]",
        file.path()
    );
    let seconds = cpu_seconds(REPEATS, || Ok(Scenario::from_text("trace", &scenario, &[])?))?;
    let name = "reading a profiler's trace of 200 MB (native)";
    let row = Row::from_samples(name, "s", (&seconds, &[]), "under 10 s", |ours, _| ours < 10.0);
    println!("{}", row.line());
    Ok(())
}

fn ten_times_the_flows() -> anyhow::Result<()> {
    let seconds = |duration: &str| {
        let text = format!(
            "fabric = {{ topology = 'clos', hosts = 32, tors = 4, spines = 8, link_rate = '100G' }}\n\
             job = [{{ name = 'f', kind = 'flows', distribution = 'FbHdp', load = 0.3, duration = '{duration}' }}]"
        );
        let scenario = Scenario::from_text("flows", &text, &[])?;
        cpu_seconds(1, || simulate(&scenario, Name::default(), 1, &mut ()))
    };
    // In turns, so that a busy neighbour slows both alike.
    let (mut few, mut many) = (Vec::new(), Vec::new());
    for _ in 0..2 * REPEATS + 1 {
        few.extend(seconds("5ms")?);
        many.extend(seconds("50ms")?);
    }
    let name = "simulator on 50,000 flows, beside 5,000 (native)";
    println!(
        "{}",
        Row::from_samples(name, "s", (&many, &few), "at most 12 times as long", |many, few| many
            <= few * 12.0)
        .line()
    );
    Ok(())
}

fn main() -> anyhow::Result<()> {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    beside_ns3(package)?;
    let ring = "a 16 MiB ring on 1,024 hosts at 400 Gb/s";
    large(&package.join("scenarios/clos1024.toml"), Name::default(), ring, [30.0, 1024.0])?;
    for cc in [Name::None, Name::default()] {
        let step = format!("a step of 70 billion parameters on 1,024 GPUs under {cc}");
        large(&package.join("../../scenarios/training/dense.toml"), cc, &step, [120.0, 4096.0])?;
    }
    long_trace()?;
    ten_times_the_flows()
}

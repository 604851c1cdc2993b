//! What interleaving promises.

use rocecc_model::report::{Report, Run};

/// Runs `run ARGUMENTS` on one engine, from the repository's root.
pub type Engine<'a> = &'a dyn Fn(&str) -> Report;

pub const TWO_JOBS: &str = "scenarios/two-jobs.toml";
/// The mean compute time of `two-jobs.toml`, jitter included.
const COMPUTE_US: f64 = 212.5;

pub fn slowest(run: &Run) -> f64 {
    assert!(run.jobs.iter().all(|job| job.wrong == 0));
    run.jobs.iter().map(|job| job.mean_us).fold(0.0, f64::max)
}

/// What `remedies` miss of this claim. Each makes both jobs 1.3 times as fast as sharing in phase,
/// and `gain` times as fast as they are with interleaving off, where they may drift apart by
/// themselves. The best comes within 8% of a job that has the trunk to itself.
pub fn misses_of_two_jobs(engine: Engine, cc: &str, remedies: &[(&str, f64)]) -> Vec<String> {
    let run = |flags: &str| engine(&format!("{TWO_JOBS} --cc {cc} {flags}")).runs.remove(0);
    let slowest_under = |remedy| slowest(&run(&format!("--set control.interleave={remedy}")));
    // The second job's one iteration is over before the first job starts.
    let lone = "--set job.b.iterations=1 --set job.a.start=2ms --set job.a.iterations=10";
    let (alone, off) = (run(lone).jobs[0].mean_us, slowest_under("off"));
    let in_phase = COMPUTE_US + 2.0 * (alone - COMPUTE_US);
    let (mut best, mut misses) = (f64::MAX, Vec::new());
    for &(remedy, gain) in remedies {
        let mean = slowest_under(remedy);
        if in_phase / mean < 1.3 || off / mean < gain {
            misses.push(format!("{cc} {remedy}: {mean} us, off {off} us, in phase {in_phase} us"));
        }
        best = best.min(mean);
    }
    if best > alone * 1.08 {
        misses.push(format!("{cc}: {best} us at best, alone {alone} us"));
    }
    misses
}

pub fn remedies_speed_up_two_jobs(engine: Engine) {
    let swift = [("unfair", 1.03), ("priority", 1.08), ("schedule", 1.03)];
    let mut misses = misses_of_two_jobs(engine, "swift", &swift);
    misses.extend(misses_of_two_jobs(engine, "dcqcn", &[("priority", 1.3), ("schedule", 1.3)]));
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

/// Every job's mean iteration time under `remedy`, over that with interleaving off.
pub fn times_against_off(engine: Engine, arguments: &str, remedy: &str) -> Vec<f64> {
    let report = engine(&format!("{arguments} --sweep control.interleave=off,{remedy}"));
    let mean = |half: &[Run], job: usize| half.iter().map(|run| run.jobs[job].mean_us).sum::<f64>();
    let (off, on) = report.runs.split_at(report.runs.len() / 2);
    (0..off[0].jobs.len()).map(|job| mean(on, job) / mean(off, job)).collect()
}

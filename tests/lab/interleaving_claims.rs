//! What interleaving promises, checked alike in the lab and in the simulator.

use rocecc::report::{Report, Run};

/// Runs `run ARGUMENTS` on one engine, from the repository's root.
pub type Engine<'a> = &'a dyn Fn(&str) -> Report;

pub const TWO_JOBS: &str = "scenarios/two-jobs.toml";
/// The mean compute time of `two-jobs.toml`, jitter included.
const COMPUTE_US: f64 = 212.5;

pub fn slowest(run: &Run) -> f64 {
    assert!(run.jobs.iter().all(|job| job.wrong == 0));
    run.jobs.iter().map(|job| job.mean_us).fold(0.0, f64::max)
}

/// Each remedy makes both jobs 1.3 times as fast as sharing in phase, and the best comes within 8%
/// of a job that has the trunk to itself.
pub fn remedies_speed_up_two_jobs(engine: Engine, cc: &str, remedies: &[&str]) {
    // The second job's one iteration is over before the first job starts.
    let lone = "--set job.b.iterations=1 --set job.a.start=2ms --set job.a.iterations=10";
    let alone = engine(&format!("{TWO_JOBS} --cc {cc} {lone}")).runs[0].jobs[0].mean_us;
    let in_phase = COMPUTE_US + 2.0 * (alone - COMPUTE_US);
    let mut best = f64::MAX;
    for remedy in remedies {
        let report = engine(&format!("{TWO_JOBS} --cc {cc} --set control.interleave={remedy}"));
        let mean = slowest(&report.runs[0]);
        assert!(in_phase / mean >= 1.3, "{cc} {remedy}: {mean} us, in phase {in_phase} us");
        best = best.min(mean);
    }
    assert!(best <= alone * 1.08, "{cc}: {best} us, alone {alone} us");
}

/// Every job's mean iteration time under `remedy`, over that with interleaving off.
pub fn times_against_off(engine: Engine, arguments: &str, remedy: &str) -> Vec<f64> {
    let report = engine(&format!("{arguments} --sweep control.interleave=off,{remedy}"));
    let mean = |half: &[Run], job: usize| half.iter().map(|run| run.jobs[job].mean_us).sum::<f64>();
    let (off, on) = report.runs.split_at(report.runs.len() / 2);
    (0..off[0].jobs.len()).map(|job| mean(on, job) / mean(off, job)).collect()
}

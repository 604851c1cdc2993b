//! Trials of a simulated job, run by the daemons' own code. Compute has 1% of jitter throughout.

use std::time::Duration;

use rocecc_core::cc::Name;
use rocecc_core::host::Host;
use rocecc_core::trial::{Pooled, Results, Verdict};
use rocecc_core::units::Time;
use rocecc_model::scenario::Scenario;
use rocecc_sim::{Observer, simulate};

const HOSTS: usize = 4;
const ITERATIONS: u32 = 300;

/// Each hop of the ring crosses between the racks, and without lanes two can meet on a spine.
fn ring(compute_us: u32, iterations: u32, more: &str) -> Scenario {
    let text = format!(
        "[fabric]\ntopology = 'clos'\nhosts = {HOSTS}\ntors = 2\nspines = 2\nlink_rate = '25G'\n\
         [[job]]\nname = 'train'\nkind = 'allreduce'\nhosts = [0, 2, 1, 3]\nsize = '1MiB'\n\
         iterations = {iterations}\ncompute = '{compute_us}us'\njitter = '{}us'\n{more}",
        compute_us / 100
    );
    Scenario::from_text("trial", &text, &[]).unwrap()
}

#[derive(Clone, Default)]
struct Operator {
    /// Whether the daemons only observe, where no trial says otherwise.
    observes: bool,
    trial: Option<Duration>,
    calendar: Duration,
    misses_command: Option<usize>,
    clock_is_ahead: Option<usize>,
    results: Vec<Option<Results>>,
    left_observed: Vec<bool>,
}

impl Observer for Operator {
    fn daemon_begins(&mut self, host: usize, daemon: &mut Host<u32>, now: Time) {
        let mut settings = daemon.settings().clone();
        settings.control.observe_only = self.observes;
        daemon.configure(settings, now);
        let ahead = Duration::from_secs((self.clock_is_ahead == Some(host)).into());
        daemon.set_calendar(self.calendar + ahead, now);
        if let Some(lasts) = self.trial.filter(|_| self.misses_command != Some(host)) {
            assert!(daemon.start_trial("train", lasts, now));
        }
    }

    fn daemon_ends(&mut self, _: usize, daemon: &mut Host<u32>, _: Time) {
        self.results.push(daemon.trials().next().map(|trial| trial.results.clone()));
        self.left_observed.push(daemon.process(0).is_observed(daemon.settings()));
    }
}

impl Operator {
    /// Returns each iteration's seconds.
    fn run(&mut self, scenario: &Scenario, seed: u64) -> Vec<f64> {
        let run = simulate(scenario, Name::Swift, seed, self).unwrap();
        run.jobs[0].iterations_us.iter().map(|micros| micros / 1e6).collect()
    }

    fn pooled(&self) -> Pooled {
        Pooled::of(&Vec::from_iter(self.results.iter().map(Option::as_ref)))
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

struct Case {
    more: String,
    compute_us: u32,
    seed: u64,
    /// An iteration's seconds in runs with no trial.
    enforced: f64,
    observed: f64,
}

impl Case {
    fn new(more: &str, compute_us: u32, seed: u64) -> Self {
        let [enforced, observed] = [false, true].map(|observes| {
            mean(
                &Operator { observes, ..Operator::default() }
                    .run(&ring(compute_us, ITERATIONS, more), seed)[5..],
            )
        });
        Self { more: more.into(), compute_us, seed, enforced, observed }
    }

    /// Its compute is as long as it must be for enforcing to change its speed by `speedup`.
    fn with_speedup(speedup: f64, more: &str, seed: u64) -> Option<Self> {
        let mut case = Self::new(more, 1_000, seed);
        // Lanes are chosen differently after longer pauses, so one step is not enough.
        for _ in 0..2 {
            let iteration = (case.observed - case.enforced) / speedup;
            let compute_us = f64::from(case.compute_us) + (iteration - case.enforced) * 1e6;
            case = Self::new(more, Some(compute_us as u32).filter(|&it| it > 2_000)?, seed);
        }
        ((case.speedup() / speedup - 1.0).abs() < 0.1).then_some(case)
    }

    fn speedup(&self) -> f64 {
        self.observed / self.enforced - 1.0
    }

    /// A trial of [`ITERATIONS`] at most, and then some more of the job.
    fn try_out(&self, number: u64, operator: Operator) -> (Operator, Vec<f64>) {
        let trial = Duration::from_secs_f64(self.enforced.min(self.observed)) * ITERATIONS;
        let calendar = Duration::from_secs(1_800_000_000 + 1_009 * number);
        let mut operator = Operator { trial: Some(trial), calendar, ..operator };
        let times = operator.run(&ring(self.compute_us, ITERATIONS + 20, &self.more), self.seed);
        (operator, times)
    }
}

fn observing() -> Operator {
    Operator { observes: true, ..Operator::default() }
}

/// Those of the seeds in which the ring collides, and a compute time gives 2.7 to 3.3%.
fn gains() -> impl Iterator<Item = Case> {
    (1..).filter_map(|seed| Case::with_speedup(0.03, "[host]\nprogram = 'unmodified'", seed))
}

const CAP: &str = "[host]\nprogram = 'unmodified'\n[[policy]]\njob = 'train'\nmax_rate = '8G'";

fn finds_gains(count: usize) {
    for case in gains().take(count) {
        let (operator, _) = case.try_out(case.seed, observing());
        let Pooled { verdict, estimate, iteration_s, .. } = operator.pooled();
        println!("seed {}: truly {:.4}, {estimate:.4?}", case.seed, case.speedup());
        assert_eq!((verdict, operator.left_observed), (Verdict::Gain, vec![false; HOSTS]));
        assert!((estimate.unwrap().speedup - case.speedup()).abs() < 0.01);
        assert!((iteration_s.unwrap().observed / case.observed - 1.0).abs() < 0.005);
    }
}

fn releases_slowed_jobs(count: u64) {
    for seed in 1..=count {
        let case = Case::with_speedup(1.0 / 1.05 - 1.0, CAP, seed).unwrap();
        let (operator, times) = case.try_out(seed, Operator::default());
        let slowed = times.iter().rposition(|&time| time > case.observed * 1.025).unwrap();
        println!("seed {seed}: truly {:.4}, released after {slowed} iterations", case.speedup());
        assert_eq!(operator.pooled().verdict, Verdict::Harm);
        assert_eq!(operator.left_observed, [true; HOSTS]);
        assert!(slowed < ITERATIONS as usize / 2);
    }
}

/// Enforcing with no algorithm, no lanes and no splitting changes nothing. Returns the claims of any host or the sum.
fn false_claims(trials: u64) -> usize {
    let claims = |&seed: &u64| {
        let case = Case::new("cc = 'none'\n[control]\nchunk = '1MiB'", 5_000, seed);
        let (operator, _) = case.try_out(seed, observing());
        let Pooled { verdict, estimate, .. } = operator.pooled();
        let (low, high) = estimate.unwrap().interval.unwrap();
        println!("seed {seed}: truly {:.5}, {verdict}, {low:.4} to {high:.4}", case.speedup());
        assert!(case.speedup().abs() < 0.001);
        !(low..=high).contains(&0.0)
            || operator.results.iter().flatten().any(|it| it.leaves_observed().is_some())
    };
    (1..=trials).filter(claims).count()
}

#[test]
fn a_gain_of_three_percent_is_found_and_kept() {
    finds_gains(1);
}

#[test]
fn a_job_that_is_slowed_by_five_percent_is_released_early() {
    releases_slowed_jobs(1);
}

#[test]
fn a_trial_of_nothing_claims_nothing() {
    assert_eq!(false_claims(2), 0);
}

#[test]
fn a_wrong_clock_or_a_missed_command_harms_nothing_and_is_reported() {
    let case = gains().next().unwrap();
    let (ahead, times) = case.try_out(1, Operator { clock_is_ahead: Some(2), ..observing() });
    let Pooled { verdict, wrong_clocks, missed, .. } = ahead.pooled();
    println!("a wrong clock: {verdict}, {:.4} of the observed time", mean(&times) / case.observed);
    assert!(matches!(wrong_clocks[..], [(2, 0.99..1.01)]) && missed.is_empty(), "{wrong_clocks:?}");
    assert!(
        matches!(verdict, Verdict::Gain | Verdict::Unknown) && mean(&times) < case.observed * 1.002
    );

    let (partial, times) = case.try_out(1, Operator { misses_command: Some(2), ..observing() });
    let Pooled { verdict, wrong_clocks, missed, .. } = partial.pooled();
    println!(
        "a missed command: {verdict}, {:.4} of the observed time",
        mean(&times) / case.observed
    );
    assert_eq!((missed, wrong_clocks), (vec![2], vec![]));
    assert!(
        matches!(verdict, Verdict::Gain | Verdict::Unknown) && mean(&times) < case.observed * 1.002
    );
}

#[test]
#[ignore = "slow"]
fn gains_and_harms_are_found_in_twenty_seeds_each() {
    finds_gains(20);
    releases_slowed_jobs(20);
}

#[test]
#[ignore = "slow"]
fn at_most_eight_of_a_hundred_trials_of_nothing_claim_an_effect() {
    let claims = false_claims(100);
    println!("{claims} of 100 claim an effect");
    assert!(claims <= 8);
}

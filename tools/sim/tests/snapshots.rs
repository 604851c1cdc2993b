//! Control behaviour on the virtual clock. Each test keeps a table in `snapshots/`, so that a change
//! shows as a diff, and asserts the bounds that no accepted diff may cross.
//!
//! To accept a change: `INSTA_UPDATE=always cargo test --profile checked --workspace --test snapshots`.

use rocecc_core::cc::Name::{self, Dcqcn, Facc, Hpcc, HpccPint, Swift};
use rocecc_model::report::Run;
use rocecc_model::scenario::Scenario;
use std::ops::RangeBounds;
use std::path::Path;

/// The runs of one scenario, a row each, and the bounds that they missed.
struct Table {
    scenario: Source,
    rows: Vec<String>,
    misses: Vec<String>,
}

enum Source {
    /// A file in `scenarios/`.
    Shipped(&'static str),
    Text(&'static str),
}

impl Table {
    fn new(scenario: Source) -> Self {
        let header = row(["case", "cc", "used", "p99 KiB", "pauses", "drops", "mean us (Jain)"]);
        Self { scenario, rows: vec![header], misses: Vec::new() }
    }

    /// `settings` are separated by semicolons.
    fn run(&mut self, case: &str, cc: Name, settings: &str) -> Run {
        let overrides =
            Vec::from_iter(settings.split_terminator(';').map(|it| it.trim().parse().unwrap()));
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scenarios");
        let scenario = match self.scenario {
            Source::Shipped(name) => Scenario::load(&folder.join(name), &overrides),
            Source::Text(text) => Scenario::from_text("snapshot.toml", text, &overrides),
        };
        let run = rocecc_sim::simulate(&scenario.unwrap(), cc, 1, &mut ()).unwrap();
        assert!(run.jobs.iter().all(|job| job.wrong == 0), "{case} {cc}");
        let jobs = run.jobs.iter();
        let jobs =
            jobs.map(|job| format!("{} {} ({:.2})", job.name, rounded(job.mean_us), job.jain));
        self.rows.push(row([
            case,
            cc.as_str(),
            &format!("{:.2}", run.utilisation.unwrap()),
            &rounded(queue(&run) / 1024.0).to_string(),
            &rounded(count(run.pfc_pauses)).to_string(),
            &rounded(count(run.drops)).to_string(),
            &Vec::from_iter(jobs).join(", "),
        ]));
        run
    }

    /// Bounds a figure of the latest run.
    fn expect(
        &mut self,
        figure: &str,
        value: f64,
        bounds: impl RangeBounds<f64> + std::fmt::Debug,
    ) {
        if !bounds.contains(&value) {
            let row = self.rows.last().unwrap();
            self.misses.push(format!("{row}\n    {figure} is {value:.3}, outside {bounds:.3?}"));
        }
    }

    fn check(self, name: &str) {
        let table = self.rows.join("\n");
        assert!(self.misses.is_empty(), "{table}\n\nmissed:\n{}", self.misses.join("\n"));
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(name, table);
        });
    }
}

fn row([case, cc, used, queue, pauses, drops, jobs]: [&str; 7]) -> String {
    format!("{case:<12} {cc:<9} {used:>4} {queue:>7} {pauses:>6} {drops:>5}  {jobs}")
}

/// A whole number with at most three significant digits.
fn rounded(value: f64) -> u64 {
    let step = 10u64.pow((value as u64).max(100).ilog10() - 2);
    (value / step as f64).round() as u64 * step
}

fn count(figure: Option<u64>) -> f64 {
    figure.unwrap() as f64
}

fn queue(run: &Run) -> f64 {
    count(run.queue_p99_bytes)
}

fn mean_us(run: &Run, job: &str) -> f64 {
    run.job(job).unwrap().mean_us
}

fn algorithms() -> impl Iterator<Item = Name> {
    Name::ALL.iter().copied().filter(|&cc| cc != Name::None)
}

#[test]
fn an_incast_stays_full_and_fair_with_a_short_queue() {
    let mut table = Table::new(Source::Shipped("incast.toml"));
    for (senders, gbps) in [(2, 10), (2, 100), (4, 25), (12, 10), (12, 100)] {
        let case = format!("{senders} at {gbps}G");
        let settings = format!(
            "fabric.hosts={}; fabric.link_rate={gbps}G; job.incast.from=1-{senders}; control.transport=rxe",
            senders + 1
        );
        let unpaced = table.run(&case, Name::None, &settings);
        for cc in algorithms() {
            let (used, jain, queued) = match cc {
                Swift | Facc => (0.97, 0.98, if gbps == 100 { 1.0 / 6.0 } else { 1.0 / 15.0 }),
                Hpcc | HpccPint => (0.87, 0.90, 0.1),
                _ => (0.90, 0.95, 2.0 / 3.0),
            };
            let run = table.run(&case, cc, &settings);
            table.expect("utilisation", run.utilisation.unwrap(), used..);
            table.expect("Jain's index", run.jobs[0].jain, jain..);
            table.expect(
                "the queue over the unpaced one",
                queue(&run) / queue(&unpaced),
                ..=queued,
            );
        }
    }
    table.check("incast");
}

#[test]
fn control_costs_a_lone_ring_little() {
    let mut table = Table::new(Source::Shipped("ring.toml"));
    let settings = "job.train.iterations=3; control.transport=rxe";
    let unpaced = table.run("", Name::None, settings);
    for cc in algorithms() {
        let run = table.run("", cc, settings);
        // HPCC aims at 95% of a link.
        let allowed = if matches!(cc, Hpcc | HpccPint) { 0.08 } else { 0.02 };
        table.expect(
            "the cost",
            1.0 - mean_us(&unpaced, "train") / mean_us(&run, "train"),
            ..=allowed,
        );
    }
    table.check("ring");
}

#[test]
fn training_is_faster_beside_a_paced_checkpoint() {
    let mut table = Table::new(Source::Shipped("checkpoint.toml"));
    let settings = "control.transport=rxe";
    let unpaced = table.run("", Name::None, settings);
    for (cc, gain, cost) in [(Swift, 7.0, 1.03), (Dcqcn, 5.0, 1.08)] {
        let run = table.run("", cc, settings);
        let time = |job| mean_us(&run, job) / mean_us(&unpaced, job);
        table.expect("training's gain", 1.0 / time("train"), gain..);
        table.expect("the checkpoint's slowdown", time("checkpoint"), ..=cost);
    }
    table.check("checkpoint");
}

#[test]
fn control_spares_the_victim_of_spreading_pauses() {
    let mut table = Table::new(Source::Shipped("victim.toml"));
    let settings =
        "job.incast.size=2MiB; job.victim.size=2MiB; job.victim.start=500us; control.transport=rxe";
    let unpaced = table.run("", Name::None, settings);
    for cc in [Swift, Hpcc, Facc] {
        let run = table.run("", cc, settings);
        table.expect("the pauses left", count(run.pfc_pauses) / count(unpaced.pfc_pauses), ..=0.02);
        table.expect(
            "the victim's gain",
            mean_us(&unpaced, "victim") / mean_us(&run, "victim"),
            3.0..,
        );
    }
    table.check("victim");
}

/// `simulator/policy.rs` bounds the shares themselves.
#[test]
fn rules_favour_one_host_over_three() {
    let mut table = Table::new(Source::Text(
        "fabric = { hosts = 5, link_rate = '100G' }
        job = [{ name = 'a', kind = 'incast', from = [1], to = 0, size = '64MiB' },
               { name = 'b', kind = 'incast', from = '2-4', to = 0, size = '64MiB' }]",
    ));
    let plain = table.run("no rule", Swift, "");
    for (case, rule) in [
        ("a: weight 2", "job = 'a', weight = 2"),
        ("a: share 1", "job = 'a', share = 1"),
        ("a: share 5", "job = 'a', share = 5"),
        ("b: backgr.", "job = 'b', priority = 'background'"),
        ("b: cap 10G", "job = 'b', max_rate = '10G'"),
    ] {
        let run = table.run(case, Swift, &format!("policy=[{{ {rule} }}]"));
        table.expect(
            "a's time over that with no rule",
            mean_us(&run, "a") / mean_us(&plain, "a"),
            ..0.75,
        );
    }
    table.check("rules");
}

#[test]
fn a_wide_incast_starts_within_the_switchs_buffer() {
    let mut table = Table::new(Source::Shipped("incast.toml"));
    for senders in [32, 128] {
        let case = format!("{senders} senders");
        let settings = format!(
            "fabric.hosts={}; fabric.link_rate=100G; job.incast.from=1-{senders}; job.incast.size=512KiB",
            senders + 1
        );
        let unpaced = table.run(&case, Name::None, &settings);
        let run = table.run(&case, Swift, &settings);
        table.expect("pauses", count(run.pfc_pauses), ..=0.0);
        table.expect("the queue over the unpaced one", queue(&run) / queue(&unpaced), ..0.1);
    }
    table.check("wide_incast");
}

/// `interleaving.rs` bounds each remedy's gain.
#[test]
fn two_jobs_take_turns() {
    let mut table = Table::new(Source::Shipped("two-jobs.toml"));
    for cc in [Swift, Dcqcn] {
        for remedy in ["off", "unfair", "priority", "schedule"] {
            table.run(remedy, cc, &format!("control.interleave={remedy}"));
        }
    }
    table.check("interleaving");
}

#[test]
fn flexpara_comes_near_the_best_static_partition() {
    let mut table = Table::new(Source::Shipped("skew.toml"));
    let [hash, oracle, flexpara] = ["hash", "oracle", "flexpara"].map(|partition| {
        mean_us(&table.run(partition, Swift, &format!("job.train.partition={partition}")), "train")
    });
    table.expect("its time over hash's", flexpara / hash, ..0.9);
    table.expect("its time over the oracle's", flexpara / oracle, ..1.1);
    table.check("flexpara");
}

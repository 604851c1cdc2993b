//! FACC beside the algorithms that its paper compares it with.

use crate::{change, file, print_header, print_row, scenario};
use anyhow::Context;
use rayon::prelude::*;
use rocecc_core::cc::Name;
use rocecc_core::units::{Bytes, Rate, Span, Time};
use rocecc_model::report::{FlowSummary, Run, SizeBin};
use rocecc_sim::{Observer, Replay, Sample, simulate};

const ALGORITHMS: [Name; 4] = [Name::Facc, Name::Dcqcn, Name::Timely, Name::Hpcc];
const SIZE_CLASSES: usize = 4;

/// Shares are fair once every flow's rate over each `AVERAGED` steps stays within `TOLERANCE` of an
/// even share of `CAPACITY`, throughout `HOLD` steps.
const STEP: Span = Span::micros(50);
const AVERAGED: usize = 4;
const HOLD: usize = 20;
const TOLERANCE: f64 = 0.2;
/// About the payload that a link of 100 Gb/s carries.
const CAPACITY: Rate = Rate::gbps(95.0);
/// When the third flow of `join-leave.txt` starts.
const JOIN: Span = Span::millis(10);

#[derive(Clone, Copy)]
enum Endpoint {
    /// A replay, with the published parameters.
    Nic,
    /// A scenario, with rocecc's defaults.
    Userspace,
}

/// The same flows as a replay and as a scenario.
struct Case {
    name: &'static str,
    topology: &'static str,
    flows: &'static str,
    scenario: &'static str,
}

const INCAST: Case = Case {
    name: "Incast",
    topology: "reference/incast8/topology.txt",
    flows: "scenarios/mixed-incast.txt",
    scenario: "scenarios/star.toml",
};
const WEBSEARCH: Case = Case {
    name: "WebSearch",
    topology: "reference/websearch32/topology.txt",
    flows: "reference/websearch32/flow.txt",
    scenario: "scenarios/websearch32.toml",
};
const JOIN_LEAVE: Case = Case { flows: "scenarios/join-leave.txt", ..INCAST };
const ENDPOINTS: [(Endpoint, &str); 2] =
    [(Endpoint::Nic, "`nic`"), (Endpoint::Userspace, "`userspace`")];

impl Case {
    fn run(
        &self,
        endpoint: Endpoint,
        cc: Name,
        observer: &mut dyn Observer,
    ) -> anyhow::Result<Run> {
        match endpoint {
            Endpoint::Nic => Ok(Replay::load(&file(self.topology), &file(self.flows), None)?
                .run(cc, 1, observer)?
                .run),
            Endpoint::Userspace => {
                let flows = format!("job.flows.file=\"../{}\"", self.flows);
                simulate(&scenario(self.scenario, &[flows])?, cc, 1, observer)
            }
        }
    }
}

pub fn print() -> anyhow::Result<()> {
    print_completion_times(&INCAST)?;
    print_completion_times(&WEBSEARCH)?;
    print_header(&["endpoint", "algorithm", "after a flow joins", "after it leaves"]);
    for (endpoint, label) in ENDPOINTS {
        for cc in ALGORITHMS {
            let mut shares = Shares::default();
            JOIN_LEAVE.run(endpoint, cc, &mut shares)?;
            let [first, second, third] = shares.ends;
            let joined = shares.time_to_fair(3, Time::ZERO + JOIN, third.min(first).min(second));
            let left = shares.time_to_fair(2, third, first.min(second));
            print_row(&[label.to_owned(), format!("`{cc}`"), joined, left]);
        }
    }
    Ok(())
}

/// The largest size and the mean completion time of each quarter of the flows, by size.
fn by_class(flows: &FlowSummary) -> Vec<(u64, f64)> {
    let class = |bins: &[SizeBin]| {
        let count: usize = bins.iter().map(|bin| bin.count).sum();
        let total: f64 = bins.iter().map(|bin| bin.fct_mean_us * bin.count as f64).sum();
        (bins[bins.len() - 1].max_bytes, total / count as f64)
    };
    flows.by_size.chunks(flows.by_size.len().div_ceil(SIZE_CLASSES)).map(class).collect()
}

fn print_completion_times(case: &Case) -> anyhow::Result<()> {
    println!("{}, mean FCT in us (and `facc`'s against it):\n", case.name);
    for (index, (endpoint, label)) in ENDPOINTS.into_iter().enumerate() {
        let summary = |&cc: &Name| case.run(endpoint, cc, &mut ())?.flows.context("no flow ended");
        let summaries: Vec<_> = ALGORITHMS.par_iter().map(summary).collect::<Result<_, _>>()?;
        if index == 0 {
            let sizes = by_class(&summaries[0])
                .into_iter()
                .map(|(bytes, _)| format!("to {} KB", bytes.div_ceil(1000)));
            let columns = ["endpoint", "algorithm"].map(String::from).into_iter().chain(sizes);
            print_header(&columns.chain(["all".into()]).collect::<Vec<_>>());
        }
        let means = |flows: &FlowSummary| -> Vec<f64> {
            by_class(flows).into_iter().map(|(_, mean)| mean).chain([flows.fct_mean_us]).collect()
        };
        for (cc, flows) in ALGORITHMS.into_iter().zip(&summaries) {
            let cells =
                means(flows).into_iter().zip(means(&summaries[0])).map(|(mean, facc)| match cc {
                    Name::Facc => format!("{mean:.0}"),
                    _ => format!("{mean:.0} ({})", change(facc, mean)),
                });
            print_row(
                &[label.to_owned(), format!("`{cc}`")].into_iter().chain(cells).collect::<Vec<_>>(),
            );
        }
    }
    println!();
    Ok(())
}

/// The bytes that each of three flows moved in each step, and when each ended.
#[derive(Default)]
struct Shares {
    steps: Vec<[f64; 3]>,
    ends: [Time; 3],
}

fn step_of(time: Time) -> usize {
    (time.ticks() / STEP.ticks()) as usize
}

impl Observer for Shares {
    fn wants_flows(&self) -> bool {
        true
    }

    fn flow(&mut self, sample: &Sample) {
        let (flow, began) = (sample.src as usize - 1, sample.at - sample.interval);
        self.ends[flow] = sample.at;
        self.steps.resize(self.steps.len().max(step_of(sample.at) + 1), [0.0; 3]);
        for step in step_of(began)..=step_of(sample.at) {
            let start = Time::ZERO + STEP * step as u64;
            let overlap = (start + STEP).min(sample.at) - start.max(began);
            self.steps[step][flow] += sample.bytes.as_f64() * (overlap / sample.interval);
        }
    }
}

impl Shares {
    /// How long after `from` the first `flows` flows came to share fairly, if they did by `until`.
    fn time_to_fair(&self, flows: usize, from: Time, until: Time) -> String {
        let even: Bytes = CAPACITY * STEP * AVERAGED as u64 / flows as u64;
        let is_fair = |steps: &[[f64; 3]]| {
            let moved = |flow: usize| steps.iter().map(|step| step[flow]).sum::<f64>();
            (0..flows).all(|flow| (moved(flow) / even.as_f64() - 1.0).abs() <= TOLERANCE)
        };
        let first = step_of(from + (STEP - Span::from_ticks(1)));
        let steps = self.steps.get(first..step_of(until)).unwrap_or_default();
        match steps.windows(HOLD).position(|held| held.windows(AVERAGED).all(is_fair)) {
            Some(late) => format!(
                "{:.2} ms",
                ((Time::ZERO + STEP * (first + late) as u64) - from).as_secs_f64() * 1e3
            ),
            None => format!("not in {:.1} ms", (until - from).as_secs_f64() * 1e3),
        }
    }
}

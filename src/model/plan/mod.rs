//! Which of a scenario's jobs can take turns on the links that they share, and what they gain.
//!
//! The circle is that of Rajasekaran et al., "Congestion Control in Machine Learning Clusters"
//! (HotNets 2022), and its score that of CASSINI (NSDI 2024). The search for offsets and the
//! forecast are our own. `docs/configure.md` explains the results.

mod circle;
mod contention;
mod forecast;
mod picture;
#[cfg(test)]
mod tests;
mod traffic;

use serde::Serialize;

use crate::fabric::{Config, Routes};
use crate::scenario::{Clos, Error, Invalid, Scenario, Topology};
use circle::{Beat, Circle};
use contention::Bottleneck;
use forecast::Sharing;
pub use picture::time;
use rocecc_core::units::Span;
use traffic::Traffic;

/// The most jobs that may be tied together by shared links.
pub const MAX_GROUP: usize = 128;
/// The most iterations, over all jobs, that one turn of a circle may hold.
pub const MAX_ARCS: usize = 50_000;

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    /// Of the JSON. Keys may be added without changing it.
    pub version: u32,
    pub scenario: String,
    pub jobs: Vec<JobPlan>,
    /// Periodic jobs that shared links tie together.
    pub groups: Vec<Group>,
    /// What the figures leave out.
    pub warnings: Vec<String>,
}

/// Times of iterations include compute, and are means over all of the job's iterations.
#[derive(Clone, Debug, Serialize)]
pub struct JobPlan {
    pub name: String,
    /// Its position in `groups`, if it is periodic and competes with another that is.
    pub group: Option<usize>,
    pub communication_us: f64,
    pub alone_us: f64,
    /// With every link shared fairly, from the scenario's start times.
    pub fair_us: f64,
    /// With `interleave = "schedule"`, the iterations spent learning included.
    pub predicted_us: f64,
    /// `fair_us / predicted_us`.
    pub gain: f64,
    /// How long to hold its phases back, once.
    pub offset_us: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Group {
    /// Whether offsets exist under which no link is asked for more than it carries.
    pub compatible: bool,
    /// 1 less the mean excess demand on the worst link, in links' worth: with offsets, and without.
    pub score: f64,
    pub score_in_phase: f64,
    /// The time after which all the jobs' phases repeat.
    pub circle_us: f64,
    pub jobs: Vec<Arcs>,
    pub links: Vec<SharedLink>,
    /// Of the pairs that share a link, those that are not compatible even by themselves.
    pub incompatible_pairs: Vec<[String; 2]>,
}

/// One job's phases on a circle.
#[derive(Clone, Debug, Serialize)]
pub struct Arcs {
    pub name: String,
    /// How many of its iterations the circle holds.
    pub count: usize,
    /// How long each keeps the links busy.
    pub length_us: f64,
    pub offset_us: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct SharedLink {
    pub link: String,
    /// How many further links the same jobs load in the same way.
    pub alike: usize,
    pub jobs: Vec<String>,
}

impl Plan {
    /// `seed` draws the paths where several are equal, as it does in the simulator.
    pub fn new(scenario: &Scenario, seed: u64) -> Result<Self, Error> {
        scenario.require_jobs()?;
        let refuse = |message: String| scenario.explain(Invalid::new("job", message));
        let topology = Config::for_scenario(scenario, scenario.control.cc, seed).topology;
        let routes = Routes::new(&topology, seed).map_err(|error| refuse(error.to_string()))?;
        let mut plan = Self {
            version: 1,
            scenario: scenario.document().name().into(),
            jobs: Vec::new(),
            groups: Vec::new(),
            warnings: caveats(scenario, seed),
        };
        let mut jobs = Vec::new();
        for (index, job) in scenario.jobs.iter().enumerate() {
            match traffic::unmodelled(job) {
                Some(reason) => plan.warn(&job.name, "is left out, with its traffic", reason),
                None => jobs.push(Traffic::new(scenario, index, &routes).map_err(refuse)?),
            }
        }
        let links = contention::bottlenecks(&jobs);
        plan.jobs = jobs.iter().map(JobPlan::alone).collect();
        for (members, links) in contention::groups(&links, |_| true) {
            if members.len() > MAX_GROUP {
                return Err(refuse(format!(
                    "shared links tie {} jobs together; allowed: up to {MAX_GROUP}",
                    members.len()
                )));
            }
            plan.forecast(&jobs, &members, &links);
        }
        for (members, links) in contention::groups(&links, |job| jobs[job].aperiodic.is_none()) {
            plan.add_group(scenario, &routes, &jobs, &members, &links).map_err(refuse)?;
        }
        for job in &jobs {
            if let Some(reason) = job.aperiodic {
                plan.warn(&job.name, "takes no turns", reason);
            }
        }
        Ok(plan)
    }

    fn warn(&mut self, job: &str, what: &str, reason: &str) {
        self.warnings.push(format!("{job} {what}: {reason}"));
    }

    fn forecast(&mut self, jobs: &[Traffic], members: &[usize], links: &[Bottleneck]) {
        let traffic: Vec<_> = members.iter().map(|&job| &jobs[job]).collect();
        let fair = forecast::mean_iterations(&traffic, links, Sharing::Fair);
        let in_turns = forecast::mean_iterations(&traffic, links, Sharing::InTurns);
        for ((&job, fair), in_turns) in members.iter().zip(fair).zip(in_turns) {
            let job = &mut self.jobs[job];
            job.fair_us = fair.as_micros_f64();
            job.predicted_us = in_turns.as_micros_f64();
            job.gain = job.fair_us / job.predicted_us;
        }
    }

    fn add_group(
        &mut self,
        scenario: &Scenario,
        routes: &Routes,
        jobs: &[Traffic],
        members: &[usize],
        links: &[Bottleneck],
    ) -> Result<(), String> {
        let name = |member: usize| jobs[members[member]].name.clone();
        let beats: Vec<Beat> = members.iter().map(|&job| jobs[job].beat()).collect();
        let circle = Circle::new(&beats).ok_or_else(|| {
            format!(
                "the periods of `{}` and the jobs that share its links are too far apart: \
                 allowed: up to {MAX_ARCS} iterations in all during the longest",
                name(0)
            )
        })?;
        let offsets = circle.best_offsets(links);
        let score = circle.score(links, &offsets);
        let compatible = circle::is_compatible(score);
        for (&job, offset) in members.iter().zip(&offsets) {
            self.jobs[job].group = Some(self.groups.len());
            self.jobs[job].offset_us = offset.as_micros_f64();
        }
        let arcs = |member: usize| Arcs {
            name: name(member),
            count: circle.turns[member],
            length_us: beats[member].length.as_micros_f64(),
            offset_us: offsets[member].as_micros_f64(),
        };
        let shared = |link: &Bottleneck| SharedLink {
            link: traffic::port_name(&scenario.fabric, routes, link.port),
            alike: link.alike,
            jobs: link.users.iter().map(|user| name(user.job)).collect(),
        };
        let clashes = match compatible {
            true => Vec::new(),
            false => circle::incompatible_pairs(&beats, links),
        };
        self.groups.push(Group {
            compatible,
            score,
            score_in_phase: circle.score(links, &vec![Span::ZERO; members.len()]),
            circle_us: circle.length.as_micros_f64(),
            jobs: (0..members.len()).map(arcs).collect(),
            links: links.iter().map(shared).collect(),
            incompatible_pairs: clashes.into_iter().map(|pair| pair.map(name)).collect(),
        });
        Ok(())
    }
}

impl JobPlan {
    fn alone(job: &Traffic) -> Self {
        let alone_us = job.beat().period.as_micros_f64();
        Self {
            name: job.name.clone(),
            group: None,
            communication_us: (job.length + job.tail).as_micros_f64(),
            alone_us,
            fair_us: alone_us,
            predicted_us: alone_us,
            gain: 1.0,
            offset_us: 0.0,
        }
    }
}

impl Group {
    /// The result, in a few words.
    pub fn verdict(&self) -> String {
        let word = if self.compatible { "" } else { "not " };
        format!("{word}compatible (score {:.3}; in phase {:.3})", self.score, self.score_in_phase)
    }
}

fn caveats(scenario: &Scenario, seed: u64) -> Vec<String> {
    let mut caveats = Vec::new();
    if matches!(
        scenario.fabric.topology,
        Topology::Clos(Clos { spines: 2.., .. } | Clos { cores: 2.., .. }) | Topology::Listed(_)
    ) {
        caveats.push(format!(
            "which connections meet on a spine depends on the ECMP hash; these are the paths of seed {seed}"
        ));
    }
    if scenario.fabric.loss > 0.0 {
        caveats.push("the time that lost packets cost is left out".into());
    }
    caveats
}

//! `rocecc why --since`: finds the moments worth a look in the daemons' timelines of a job.

use std::collections::BTreeMap;
use std::time::Duration;

use rocecc_client::status::{Period, Timeline};
use rocecc_client::topic::{THIS_JOB, TICK, Topic};

use crate::fleet::{Fleet, Unanswered};
use crate::sample::{Sample, Sampler};
use crate::status::hours_and_minutes;

/// The first of a job's processes to end is named if the others outlasted it by so many seconds.
const FIRST_BY_S: f64 = 1.0;

pub struct Past<'a> {
    name: &'a str,
    sampler: Sampler,
    now: u64,
    /// Pairs of ticks, the worst first and the job's last at the end.
    pub moments: Vec<(u64, u64)>,
    /// How the job has ended, if it has anywhere.
    pub ending: Option<String>,
    pub unanswered: Vec<Unanswered>,
}

impl<'a> Past<'a> {
    pub fn read(mut fleet: Fleet, name: &'a str, since: Duration) -> anyhow::Result<Self> {
        let topic = Topic::Timeline { job: Topic::key_of(name), since_s: since.as_secs() };
        let (answers, mut unanswered) = fleet.ask_about(Some(topic));
        fleet.give_up_on(&unanswered);
        let too_old = answers.iter().filter(|it| it.status.timeline.is_none());
        unanswered.extend(too_old.map(|it| Unanswered {
            name: it.name(),
            reason: "its roceccd keeps no history".into(),
        }));
        let timelines =
            answers.iter().filter_map(|it| Some((it.name(), it.status.timeline.as_ref()?)));
        let timelines = Vec::from_iter(timelines.filter(|(_, it)| !it.periods.is_empty()));
        Ok(Self {
            name,
            sampler: Sampler::new(fleet)?,
            now: timelines.iter().map(|(_, it)| it.now).max().unwrap_or_default(),
            moments: choose(&Vec::from_iter(timelines.iter().map(|it| it.1))),
            ending: ending(&timelines),
            unanswered,
        })
    }

    /// How long ago that was, and all devices' rates then.
    pub fn look(&mut self, (from, to): (u64, u64)) -> (Duration, Sample) {
        let mut sample = self.sampler.take_about(Some(Topic::Moment {
            job: Topic::key_of(self.name),
            from,
            to,
        }));
        sample
            .flows
            .iter_mut()
            .filter(|flow| flow.job == THIS_JOB)
            .for_each(|flow| flow.job = self.name.into());
        sample.unanswered.extend(self.unanswered.iter().cloned());
        (Duration::from_secs(TICK.as_secs().saturating_mul(self.now.saturating_sub(to))), sample)
    }
}

/// When most devices were in trouble, when the job was slowest, and its last moment.
fn choose(timelines: &[&Timeline]) -> Vec<(u64, u64)> {
    let mut by_period = BTreeMap::<u64, Vec<&Period>>::new();
    for timeline in timelines {
        timeline
            .periods
            .iter()
            .for_each(|it| by_period.entry(it.from / timeline.step.max(1)).or_default().push(it));
    }
    let rate = |all: &[&Period]| {
        all.iter()
            .map(|it| it.bytes as f64 / it.to.saturating_sub(it.from).max(1) as f64)
            .sum::<f64>()
            / all.len() as f64
    };
    // A job that has yet to send is not slow.
    let periods = Vec::from_iter(
        by_period
            .into_values()
            .skip_while(|all| rate(all) == 0.0 && all.iter().all(|it| it.troubled_at.is_none())),
    );
    let troubled = |all: &[&Period]| Vec::from_iter(all.iter().filter_map(|it| it.troubled_at));
    let in_trouble =
        periods.iter().map(|all| troubled(all)).max_by_key(Vec::len).and_then(|mut ticks| {
            ticks.sort_unstable();
            ticks.get(ticks.len() / 2).map(|&tick| (tick.saturating_sub(1), tick))
        });
    let span = |all: &Vec<&Period>| {
        Some((all.iter().map(|it| it.from).max()?, all.iter().map(|it| it.to).min()?))
    };
    // Its first period may have begun before it did.
    let settled = periods.iter().skip(usize::from(periods.len() > 1)).rev();
    let slowest = settled
        .min_by(|a, b| rate(a).total_cmp(&rate(b)))
        .and_then(span)
        .filter(|(from, to)| from < to);
    let last = periods
        .last()
        .and_then(|all| all.iter().map(|it| it.to).max())
        .map(|to| (to.saturating_sub(1), to));
    let mut chosen = Vec::from_iter([in_trouble, slowest, last].into_iter().flatten());
    chosen.dedup();
    chosen
}

fn ending(timelines: &[(String, &Timeline)]) -> Option<String> {
    let mut ended =
        Vec::from_iter(timelines.iter().filter_map(|(name, it)| Some((it.ended_s_ago?, name))));
    ended.sort_by(|a, b| b.0.total_cmp(&a.0));
    let &(first_s, first) = ended.first()?;
    let ago = hours_and_minutes(first_s as u64);
    Some(match ended.get(1).map(|next| first_s - next.0) {
        Some(lead @ FIRST_BY_S..) => {
            format!("It ended first on {first}, {ago} ago, and elsewhere {lead:.0} s later.")
        }
        None if timelines.len() > 1 => {
            format!("It ended on {first} {ago} ago, and still runs elsewhere.")
        }
        _ => format!("It ended {ago} ago."),
    })
}

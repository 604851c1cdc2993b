//! The links that jobs compete for, and the groups that those tie them into.

use std::collections::{BTreeMap, BTreeSet};

use super::traffic::Traffic;
use crate::fabric::PortId;

/// A link is not overloaded by less than this share, which rounding alone can add.
const ROUNDING: f64 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct User {
    pub job: usize,
    /// The share of the link that the job takes during a phase, when alone.
    pub demand: f64,
    /// A congested link is shared by connection.
    pub connections: usize,
}

/// A port that is asked for more than it carries when all of its users send at once.
#[derive(Clone, Debug)]
pub struct Bottleneck {
    pub port: PortId,
    /// How many other ports have the very same users.
    pub alike: usize,
    pub users: Vec<User>,
}

impl Bottleneck {
    /// The same link with only the jobs that `position` keeps, if they still overload it.
    pub fn among(&self, position: impl Fn(usize) -> Option<usize>) -> Option<Self> {
        let renumber = |user: &User| position(user.job).map(|job| User { job, ..*user });
        let users: Vec<_> = self.users.iter().filter_map(renumber).collect();
        overload(&users).then_some(Self { users, ..*self })
    }
}

fn overload(users: &[User]) -> bool {
    users.iter().map(|user| user.demand).sum::<f64>() > 1.0 + ROUNDING
}

pub fn bottlenecks(jobs: &[Traffic]) -> Vec<Bottleneck> {
    let mut ports = BTreeMap::<PortId, Vec<User>>::new();
    for (job, traffic) in jobs.iter().enumerate() {
        for (&port, load) in &traffic.loads {
            ports.entry(port).or_default().push(User {
                job,
                demand: load.busy.as_secs_f64() / traffic.length.as_secs_f64(),
                connections: load.connections,
            });
        }
    }
    let mut distinct = BTreeMap::<Vec<_>, Bottleneck>::new();
    for (port, users) in ports.into_iter().filter(|(_, users)| overload(users)) {
        let key = |user: &User| (user.job, user.demand.to_bits(), user.connections);
        distinct
            .entry(users.iter().map(key).collect())
            .and_modify(|link| link.alike += 1)
            .or_insert(Bottleneck { port, alike: 0, users });
    }
    distinct.into_values().collect()
}

/// The `wanted` jobs that links tie together, and those links. In them, a job is now a position in
/// its group.
pub fn groups(
    links: &[Bottleneck],
    wanted: impl Fn(usize) -> bool,
) -> Vec<(Vec<usize>, Vec<Bottleneck>)> {
    let mut groups: Vec<(BTreeSet<usize>, Vec<Bottleneck>)> = Vec::new();
    let keep = |link: &Bottleneck| link.among(|job| wanted(job).then_some(job));
    for link in links.iter().filter_map(keep) {
        let mut jobs: BTreeSet<_> = link.users.iter().map(|user| user.job).collect();
        let mut links = Vec::new();
        let touched: Vec<_> =
            groups.extract_if(.., |(others, _)| !others.is_disjoint(&jobs)).collect();
        for (mut others, mut theirs) in touched {
            jobs.append(&mut others);
            theirs.append(&mut links);
            links = theirs;
        }
        links.push(link);
        groups.push((jobs, links));
    }
    groups.sort_by_key(|(jobs, _)| jobs.first().copied());
    let renumber = |(jobs, links): (BTreeSet<usize>, Vec<Bottleneck>)| {
        let jobs = Vec::from_iter(jobs);
        let local = |link: &Bottleneck| link.among(|job| jobs.binary_search(&job).ok());
        let links = links.iter().filter_map(local).collect();
        (jobs, links)
    };
    groups.into_iter().map(renumber).collect()
}

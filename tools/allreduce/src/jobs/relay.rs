//! Carries `after` between hosts: a barrier over the side channel, for each iteration of a job that
//! others follow, among its members and theirs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, Sender, channel};

use rocecc::communicator::{Error, Group};
use rocecc_model::scenario::Job;
use rocecc_model::workload::Chain;

use super::placement::Placement;

/// A member's ends of the relays.
#[derive(Default)]
pub struct Links {
    pub ended: Option<Sender<()>>,
    pub released: Option<Receiver<()>>,
}

/// This host's part in relaying one job's iterations.
pub struct Relay {
    group: Group,
    iterations: usize,
    /// If this host is a member of the job.
    ended: Option<Receiver<()>>,
    followers: Vec<Sender<()>>,
}

pub struct Relays {
    links: BTreeMap<usize, Links>,
    relays: Vec<Relay>,
}

impl Relays {
    pub fn new(jobs: &[Job], placement: &Placement, world: &Group) -> Self {
        let chain = Chain::new(jobs);
        let is_here = |job: &usize| placement.ranks_of(*job).contains(&world.rank());
        let mut this = Self { links: BTreeMap::new(), relays: Vec::new() };
        for leader in (0..jobs.len()).filter(|&job| chain.is_followed(job)) {
            let followers = || (0..jobs.len()).filter(move |&job| jobs[job].after == Some(leader));
            let hosts: BTreeSet<_> = followers()
                .chain([leader])
                .flat_map(|job| placement.ranks_of(job).iter().copied())
                .collect();
            let Some(group) = world.subgroup(&format!("after {leader}"), &Vec::from_iter(hosts))
            else {
                continue;
            };
            let mut relay = Relay {
                group,
                iterations: jobs[leader].iterations,
                ended: None,
                followers: Vec::new(),
            };
            if is_here(&leader) {
                let (sender, receiver) = channel();
                (this.links.entry(leader).or_default().ended, relay.ended) =
                    (Some(sender), Some(receiver));
            }
            for follower in followers().filter(is_here) {
                let (sender, receiver) = channel();
                if chain.released_at_start().contains(&follower) {
                    sender.send(()).expect("the receiver is right here");
                }
                this.links.entry(follower).or_default().released = Some(receiver);
                relay.followers.push(sender);
            }
            this.relays.push(relay);
        }
        this
    }

    pub fn links_of(&mut self, job: usize) -> Links {
        self.links.remove(&job).unwrap_or_default()
    }

    pub fn into_tasks(self) -> impl Iterator<Item = Relay> {
        self.relays.into_iter()
    }
}

impl Relay {
    pub fn run(mut self) -> Result<(), Error> {
        for _ in 0..self.iterations {
            if self.ended.as_ref().is_some_and(|ended| ended.recv().is_err()) {
                // The member has failed, and has told everyone why.
                return self.group.check();
            }
            self.group.barrier()?;
            // A follower with fewer iterations has gone.
            self.followers.retain(|follower| follower.send(()).is_ok());
        }
        Ok(())
    }
}

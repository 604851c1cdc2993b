//! One host's part in one job: drives a [`Rank`] over a [`Communicator`].

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rocecc::communicator::{self, Communicator, Error, Group, Options};
use rocecc_client::State;
use rocecc_client::verbs::Device;
use rocecc_core::cc;
use rocecc_core::collective::Spread;
use rocecc_core::units::Time;
use rocecc_model::scenario::Job;
use rocecc_model::workload::{Action, Event, Rank, Via, Workload};

use super::Outcome;
use super::mailbox::{Mailbox, Routes};
use super::relay::Links;
use super::vectors::Vectors;

pub struct Member {
    pub job: usize,
    rank: Rank,
    communicator: Communicator,
    mailbox: Mailbox,
    vectors: Option<Vectors>,
    /// On this host's clock.
    timers: BinaryHeap<Reverse<Time>>,
    events: VecDeque<Event>,
    cc: Option<cc::Name>,
    warnings: Vec<String>,
}

impl Member {
    /// Connects to the job's other members, and fills every buffer.
    pub fn connect(
        index: usize,
        workload: &Workload,
        group: Group,
        device: &Device,
        shared: &Options,
        is_unmodified: bool,
    ) -> Result<Self, Error> {
        let (job, rank) = (workload.job(), group.rank());
        let routes = Routes::new(workload, rank);
        let options = Options {
            schedules: workload.schedule().cloned().into_iter().collect(),
            peers: routes.peers(),
            qps: routes.paths,
            // NCCL divides each message evenly over its QPs.
            spread: if is_unmodified { Spread::Even } else { job.spread },
            seed: shared.seed.wrapping_add((index as u64) << 16),
            paced: job.paced && shared.paced,
            job: Some(job.name.clone()),
            cc: job.cc.or(shared.cc),
            ..shared.clone()
        };
        let wanted = options.cc.filter(|_| job.paced);
        let mut communicator = Communicator::connect(group, device, options)?;
        let mut warnings = communicator.warnings().to_vec();
        let cc = match is_unmodified {
            true => None,
            false => pacing(job, wanted, communicator.pacing(), &mut warnings)?,
        };
        Ok(Self {
            job: index,
            rank: workload.rank(rank),
            mailbox: Mailbox::open(&routes, &mut communicator)?,
            vectors: workload
                .schedule()
                .map(|schedule| Vectors::new(job, schedule, &mut communicator))
                .transpose()?,
            communicator,
            timers: BinaryHeap::new(),
            events: VecDeque::from([Event::Start]),
            cc: cc.filter(|_| job.cc.is_none()),
            warnings,
        })
    }

    pub fn run(&mut self, origin: Time, links: &Links) -> Result<(), Error> {
        self.drive(origin, links).map_err(|error| self.communicator.group().abort(&error))
    }

    fn drive(&mut self, origin: Time, links: &Links) -> Result<(), Error> {
        let clock = self.communicator.clock();
        // A peer whose clock is a little ahead may write before this host has begun.
        while let Some(event) = self.receive(origin)? {
            self.events.push_back(event);
        }
        let mut actions = Vec::new();
        while !self.rank.is_done() {
            let event = self.next_event(links)?;
            self.rank.handle(Time::ZERO + (clock.now() - origin), event, &mut actions);
            actions.drain(..).try_for_each(|action| self.perform(action, origin, links))?;
        }
        self.communicator.flush()
    }

    fn next_event(&mut self, links: &Links) -> Result<Event, Error> {
        if let Some(event) = self.events.pop_front() {
            return Ok(event);
        }
        if let Some(vectors) = &mut self.vectors {
            vectors.recycle();
        }
        if let Some(released) = links.released.as_ref().filter(|_| self.rank.awaits_release()) {
            released
                .recv()
                .map_err(|_| Error::Failed("the job that this one follows has stopped".into()))?;
            return Ok(Event::Released);
        }
        let deadline = self.timers.peek().map_or(Time::NEVER, |timer| timer.0);
        Ok(self.receive(deadline)?.unwrap_or_else(|| {
            self.timers.pop();
            Event::Timer
        }))
    }

    /// `None` at the deadline.
    fn receive(&mut self, deadline: Time) -> Result<Option<Event>, Error> {
        Ok(match self.communicator.wait(deadline)? {
            Some(communicator::Event::Sent { id }) => {
                Some(Event::Sent { id: self.mailbox.sent(id) })
            }
            Some(communicator::Event::Arrived { peer, tag }) => {
                Some(Event::Received { from: peer, message: self.mailbox.take(peer, tag)? })
            }
            None => None,
        })
    }

    fn perform(&mut self, action: Action, origin: Time, links: &Links) -> Result<(), Error> {
        match action {
            Action::Send { to, id, message, via } => {
                let own_connection = via == Via::OwnConnection;
                self.mailbox.send(&mut self.communicator, to, id, &message, own_connection)?;
            }
            Action::Allreduce => {
                let vectors = self.vectors.as_mut().expect("a job that reduces has a schedule");
                vectors.reduce(&mut self.communicator)?;
                self.events.push_back(Event::Reduced);
            }
            Action::Wake { at } => self.timers.push(Reverse(origin + at.since_zero())),
            Action::IterationEnded => {
                // A relay goes early only when the run has failed, which the next wait reports.
                let _ = links.ended.as_ref().map(|ended| ended.send(()));
            }
            Action::Join { .. } => unreachable!("these ranks send messages"),
            Action::Done => {}
        }
        Ok(())
    }

    /// Checks whatever has not been checked yet.
    pub fn finish(mut self) -> Outcome {
        if self.cc.is_some_and(|cc| cc != cc::Name::None)
            && matches!(self.communicator.pacing(), State::Unpaced(_))
        {
            self.warnings
                .push("a daemon went away during the run, so some traffic was not paced".into());
        }
        if self.mailbox.has_shared_a_connection() {
            self.warnings.push(
                "some flows queued behind others on one connection; raise the job's qps".into(),
            );
        }
        let mut record = self.rank.into_record();
        record.wrong += self.mailbox.wrong() + self.vectors.map_or(0, Vectors::wrong);
        Outcome {
            job: self.job,
            rank: self.communicator.rank(),
            record,
            cc: self.cc,
            warnings: self.warnings,
        }
    }
}

/// The algorithm that paces the job. A comparison must not go on under another than it names.
fn pacing(
    job: &Job,
    wanted: Option<cc::Name>,
    state: State,
    warnings: &mut Vec<String>,
) -> Result<Option<cc::Name>, Error> {
    match (state, wanted) {
        _ if !job.paced => Ok(None),
        (State::Paced { cc, observe_only: false }, _)
            if wanted.is_none_or(|wanted| wanted == cc) =>
        {
            Ok(Some(cc))
        }
        (state, None | Some(cc::Name::None))
            if !matches!(state, State::Paced { observe_only: false, .. }) =>
        {
            warnings.push(format!("traffic was {state}"));
            Ok(Some(cc::Name::None))
        }
        (state, wanted) => Err(Error::Failed(format!(
            "job {} should run under {}, but is {state}. See `rocecc status`",
            job.name,
            wanted.unwrap_or_default()
        ))),
    }
}

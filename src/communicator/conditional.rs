//! The conditional allreduce over RDMA writes.

use std::collections::BTreeMap;

use super::{Communicator, Error, Event, Message};
use rocecc_client::verbs::{Buffer, Remote};
use rocecc_core::collective::conditional::{Condition, ConditionError, Conditional, Note, Tally};
use rocecc_core::units::{Span, Time};

/// A series of tests such as "not converged yet?", which crosses between clusters only when a
/// cluster's own values do not settle the answer.
///
/// Connect with [`Self::peers`] among [`Options::peers`](super::Options). Until [`Self::finish`]
/// the communicator may run allreduces, but must carry no other messages.
///
/// ```no_run
/// use rocecc::collective::conditional::{Condition, Fold};
/// use rocecc::communicator::{Communicator, ConditionalAllreduce, Error};
///
/// fn solve(communicator: &mut Communicator, mut sweep: impl FnMut() -> f64) -> Result<(), Error> {
///     let bounds = Some(0.0..=f64::INFINITY);
///     let condition = Condition { fold: Fold::Sum, threshold: 1e-6, bounds };
///     let clusters = [vec![0, 1], vec![2, 3]];
///     let mut residual = ConditionalAllreduce::new(communicator, &clusters, condition)?;
///     while residual.exceeds(communicator, sweep())? {}
///     residual.finish(communicator).map(drop)
/// }
/// ```
pub struct ConditionalAllreduce {
    protocol: Conditional,
    mailboxes: BTreeMap<usize, Mailbox>,
}

/// Slots for the notes to and from one peer: enough that none is reused before it has been read.
struct Mailbox {
    inbox: Buffer,
    outbox: Buffer,
    twin: Remote,
    next: usize,
}

impl Mailbox {
    fn note(&self, slot: u32) -> Option<Note> {
        let start = slot as usize * Note::BYTES;
        let range = Some(start..start + Note::BYTES).filter(|range| self.inbox.covers(range))?;
        let mut bytes = [0; Note::BYTES];
        self.inbox.view(range).copy_to(&mut bytes);
        Note::from_bytes(&bytes)
    }
}

impl From<ConditionError> for Error {
    fn from(error: ConditionError) -> Self {
        Self::Usage(error.to_string())
    }
}

impl ConditionalAllreduce {
    /// The ranks that `rank` must be connected to.
    pub fn peers(
        clusters: &[Vec<usize>],
        rank: usize,
        condition: &Condition,
    ) -> Result<Vec<usize>, Error> {
        let protocol = Conditional::new(clusters, rank, condition.clone())?;
        Ok(protocol.peers().into_iter().map(|(peer, _)| peer).collect())
    }

    /// Every rank must call it, with the same arguments. Each cluster's first rank leads it.
    pub fn new(
        communicator: &mut Communicator,
        clusters: &[Vec<usize>],
        condition: Condition,
    ) -> Result<Self, Error> {
        Self::open(communicator, clusters, condition)
            .map_err(|error| communicator.group().abort(&error))
    }

    fn open(
        communicator: &mut Communicator,
        clusters: &[Vec<usize>],
        condition: Condition,
    ) -> Result<Self, Error> {
        if clusters.iter().map(Vec::len).sum::<usize>() != communicator.ranks() {
            return Err(ConditionError::Clusters.into());
        }
        let protocol = Conditional::new(clusters, communicator.rank(), condition)?;
        let mut mailboxes = BTreeMap::new();
        for (peer, ahead) in protocol.peers() {
            let slots = || Buffer::new(communicator.device(), (ahead as usize + 1) * Note::BYTES);
            mailboxes.insert(
                peer,
                Mailbox { inbox: slots()?, outbox: slots()?, twin: Remote::default(), next: 0 },
            );
        }
        let offers: Vec<_> =
            mailboxes.iter().map(|(&peer, mailbox)| (peer, mailbox.inbox.remote())).collect();
        let twins = communicator.group().exchange(&offers)?;
        mailboxes.values_mut().zip(twins).for_each(|(mailbox, twin)| mailbox.twin = twin);
        Ok(Self { protocol, mailboxes })
    }

    /// Whether the fold of every rank's `value` is above the threshold. All ranks get the same
    /// answer, but a cluster may get it long before another has begun the round.
    pub fn exceeds(&mut self, communicator: &mut Communicator, value: f64) -> Result<bool, Error> {
        while self.receive(communicator, Time::ZERO)? {}
        self.protocol
            .contribute(value)
            .map_err(|error| communicator.group().abort(&error.into()))?;
        self.serve_until(communicator, Conditional::take_decision)
    }

    /// Serves the clusters that are behind until they have finished too. Every rank must call it.
    pub fn finish(mut self, communicator: &mut Communicator) -> Result<Tally, Error> {
        self.protocol.finish();
        self.serve_until(communicator, |protocol| protocol.is_closed().then_some(()))?;
        communicator.flush()?;
        while self.receive(communicator, Time::ZERO)? {}
        Ok(self.protocol.tally())
    }

    fn serve_until<T>(
        &mut self,
        communicator: &mut Communicator,
        answer: impl Fn(&mut Conditional) -> Option<T>,
    ) -> Result<T, Error> {
        let clock = communicator.clock();
        let patience = clock.to_fabric(communicator.group().timeout()).max(Span::secs(5));
        self.send_notes(communicator)?;
        loop {
            if let Some(answer) = answer(&mut self.protocol) {
                return Ok(answer);
            }
            if !self.receive(communicator, clock.now() + patience)? {
                let symptom = format!("a conditional allreduce heard nothing for {patience:.0}");
                return Err(communicator.group().suspect(symptom));
            }
        }
    }

    /// Handles one event, or returns false at the deadline.
    fn receive(&mut self, communicator: &mut Communicator, deadline: Time) -> Result<bool, Error> {
        let event = communicator.wait(deadline)?;
        if let Some(Event::Arrived { peer, tag }) = event {
            let note = self.mailboxes.get(&peer).and_then(|mailbox| mailbox.note(tag)).ok_or_else(
                || {
                    communicator.group().abort(&Error::Usage(format!(
                        "rank {peer} sent a message during a conditional allreduce"
                    )))
                },
            )?;
            self.protocol.receive(peer, note);
            self.send_notes(communicator)?;
        }
        Ok(event.is_some())
    }

    fn send_notes(&mut self, communicator: &mut Communicator) -> Result<(), Error> {
        for (peer, note) in self.protocol.take_notes() {
            let mailbox = self.mailboxes.get_mut(&peer).expect("notes go only to peers");
            let range = mailbox.next..mailbox.next + Note::BYTES;
            mailbox.next = range.end % mailbox.outbox.len();
            mailbox.outbox.view_mut(range.clone()).copy_from(&note.to_bytes()[..]);
            let (to, tag) = (mailbox.twin.offset(range.start), (range.start / Note::BYTES) as u32);
            communicator.send(Message {
                peer,
                path: None,
                from: &mailbox.outbox,
                range,
                to,
                tag,
                id: 0,
            })?;
        }
        Ok(())
    }
}

//! The loop that moves every connection's writes, and notices when they stop moving.

use super::paced_qp::{PacedQp, Purpose, Request, WorkId};
use super::pacing::Pacing;
use super::waiting::{self, SPIN, Wait};
use super::{Error, Group, MAX_TAG};
use rocecc_client::State;
use rocecc_client::clock::Clock;
use rocecc_client::verbs::{self, Completion, CompletionQueue, Mtu};
use rocecc_core::collective::Paths;
use rocecc_core::units::{Bytes, Span, Time};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// The peer's NIC has acknowledged all of a message.
    Sent { id: u64 },
    /// All of a message is here. Messages on different connections may overtake each other.
    Arrived { peer: usize, tag: u32 },
}

/// What went to one peer. A slow link holds a whole ring to its pace, but only it is always busy.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct LinkReport {
    pub peer: usize,
    pub bytes: Bytes,
    /// For how long some of them were queued or unacknowledged.
    pub busy: Span,
}

pub struct Peer {
    qps: Range<usize>,
    paths: Paths,
    /// Requests for whichever QP has room first.
    unassigned: VecDeque<Request>,
    incomplete: usize,
    busy_since: Time,
    report: LinkReport,
}

impl Peer {
    pub fn new(peer: usize, qps: Range<usize>, paths: Paths) -> Self {
        let report = LinkReport { peer, bytes: Bytes::ZERO, busy: Span::ZERO };
        Self {
            qps,
            paths,
            unassigned: VecDeque::new(),
            incomplete: 0,
            busy_since: Time::ZERO,
            report,
        }
    }
}

pub struct Transport {
    pub clock: Clock,
    pub events: VecDeque<Event>,
    /// The senders and immediates of collectives' pieces that have arrived.
    pub pieces: VecDeque<(usize, u32)>,
    /// Incomplete requests of [`Purpose::Lent`].
    pub lent: usize,
    pub peers: BTreeMap<usize, Peer>,
    pub pacing: Pacing,
    /// Small packets have passed, and the first full ones are under way.
    pub is_trying_mtu: bool,
    incomplete: usize,
    /// The peers with unassigned requests.
    crowded: Vec<usize>,
    completions: CompletionQueue,
    polled: Vec<Completion>,
    /// Until when a completion would have been seen at once.
    watched_until: Time,
    /// The latest completion, or the start of the work under way.
    progressed_at: Time,
    wait: Wait,
    // The connections go before rank 0 waits for the others to leave.
    pub group: Group,
}

impl Transport {
    pub fn new(
        group: Group,
        completions: CompletionQueue,
        pacing: Pacing,
        clock: Clock,
        wait: Wait,
    ) -> Self {
        Self {
            clock,
            events: VecDeque::new(),
            pieces: VecDeque::new(),
            lent: 0,
            peers: BTreeMap::new(),
            pacing,
            is_trying_mtu: false,
            incomplete: 0,
            crowded: Vec::new(),
            completions,
            polled: Vec::new(),
            watched_until: clock.now(),
            progressed_at: clock.now(),
            wait,
            group,
        }
    }

    pub fn smallest_mtu(&self) -> Option<Mtu> {
        self.pacing.qps().iter().map(|qp| qp.mtu).min()
    }

    pub fn waits_by(&self) -> Wait {
        self.wait
    }

    pub fn pacing(&self) -> State {
        let client = self.pacing.client();
        client.map_or(State::Unpaced("asked to bypass the daemon".into()), |client| client.state())
    }

    pub fn take_reports(&mut self) -> Vec<LinkReport> {
        let take = |peer: &mut Peer| {
            let fresh = LinkReport { bytes: Bytes::ZERO, busy: Span::ZERO, ..peer.report };
            std::mem::replace(&mut peer.report, fresh)
        };
        self.peers.values_mut().map(take).collect()
    }

    fn qp_to(&self, peer: usize, path: usize) -> Result<usize, Error> {
        let qp = self.peers.get(&peer).and_then(|peer| peer.qps.clone().nth(path));
        qp.ok_or_else(|| Error::Usage(format!("there is no connection {path} to rank {peer}")))
    }

    pub fn renew_flow(&mut self, peer: usize, path: usize) -> Result<(), Error> {
        let qp = self.qp_to(peer, path)?;
        if !self.pacing.qps()[qp].is_idle() {
            return Err(Error::Usage("only an idle connection can become a new flow".into()));
        }
        self.pacing.register(qp);
        Ok(())
    }

    /// Whether every request has been handed to the NIC.
    pub fn has_posted_all(&self) -> bool {
        !self.pacing.holds_work() && self.crowded.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.incomplete == 0
    }

    /// Queues a request, and posts what may go.
    pub fn send(
        &mut self,
        peer: usize,
        path: Option<usize>,
        request: Request,
    ) -> Result<(), Error> {
        let (qp, now) = (self.qp_to(peer, path.unwrap_or(0))?, self.clock.now());
        if self.is_idle() {
            (self.progressed_at, self.watched_until) = (now, now);
        }
        self.incomplete += 1;
        self.lent += usize::from(request.purpose == Purpose::Lent);
        let Some(to) = self.peers.get_mut(&peer) else {
            return Ok(());
        };
        if to.incomplete == 0 {
            to.busy_since = now;
        }
        to.incomplete += 1;
        let started = if path.is_some() || to.qps.len() == 1 {
            self.pacing.submit(qp, request, now)
        } else {
            if to.unassigned.is_empty() {
                self.crowded.push(peer);
            }
            to.unassigned.push_back(request);
            self.assign(now).map(drop)
        };
        started.map_err(|error| self.group.abort(&error.into()))
    }

    /// Hands waiting requests to QPs with room. Returns when another QP will have some.
    fn assign(&mut self, now: Time) -> Result<Time, verbs::Error> {
        let mut next = Time::NEVER;
        for place in (0..self.crowded.len()).rev() {
            while let Some(peer) = self.peers.get_mut(&self.crowded[place]) {
                if peer.unassigned.is_empty() {
                    self.crowded.swap_remove(place);
                    break;
                }
                let path = peer.paths.choose(|path| {
                    let at = self.pacing.room_at(peer.qps.start + path, now);
                    next = if at > now { next.min(at) } else { next };
                    at <= now
                });
                let Some(qp) = path.map(|path| peer.qps.start + path) else {
                    break;
                };
                if let Some(request) = peer.unassigned.pop_front() {
                    self.pacing.submit(qp, request, now)?;
                }
            }
        }
        Ok(next)
    }

    /// Posts what may go now, and returns when more may.
    fn post(&mut self, now: Time) -> Result<Time, verbs::Error> {
        self.pacing.run(now)?;
        Ok(self.assign(now)?.min(self.pacing.deadline()))
    }

    /// Takes in completions, and returns the time.
    fn collect(&mut self) -> Result<Time, Error> {
        self.polled.clear();
        let polled = self.completions.poll(&mut self.polled);
        polled.map_err(|error| self.group.abort(&error.into()))?;
        let now = self.clock.now();
        let unwatched = now - std::mem::replace(&mut self.watched_until, now);
        for index in 0..self.polled.len() {
            let completion = self.polled[index];
            let id = WorkId::from(completion.id);
            let qp = &self.pacing.qps()[id.qp];
            self.progressed_at = now;
            if !completion.status.is_success() {
                let what = format!("a write failed with {}", completion.status);
                return Err(self.broken(id.qp, &what));
            } else if id.is_receive {
                qp.expect_immediate().map_err(|error| self.group.abort(&error.into()))?;
                match completion.immediate.unwrap_or_default() {
                    tag @ ..MAX_TAG => self.events.push_back(Event::Arrived { peer: qp.peer, tag }),
                    piece => self.pieces.push_back((qp.peer, piece)),
                }
            } else {
                let stamped =
                    completion.age.map(|age| (now - self.clock.to_fabric(age), Span::ZERO));
                let (at, unwatched) = stamped.unwrap_or((now, unwatched));
                let peer = qp.peer;
                if let Some(request) = self.pacing.complete(id, at, unwatched) {
                    self.retire(peer, &request, at);
                }
            }
        }
        Ok(now)
    }

    fn retire(&mut self, peer: usize, request: &Request, at: Time) {
        self.incomplete -= 1;
        match request.purpose {
            Purpose::Message(id) => self.events.push_back(Event::Sent { id }),
            Purpose::Lent => self.lent -= 1,
            Purpose::Own => {}
        }
        if let Some(peer) = self.peers.get_mut(&peer) {
            peer.incomplete -= 1;
            peer.report.bytes += Bytes::new(request.range.len() as u64);
            peer.report.busy += at - std::mem::replace(&mut peer.busy_since, at);
        }
    }

    /// Ends the job because a connection does not carry what it should.
    pub fn broken(&self, qp: usize, what: &str) -> Error {
        let PacedQp { peer, mtu, registration, .. } = &self.pacing.qps()[qp];
        let (from, to) = (registration.address(), registration.peer_address());
        let problem = if self.is_trying_mtu {
            format!(
                "a packet of 1 byte passes, but one of {mtu} does not. Raise the MTU of the \
                 switches between them to {}, or lower the connections' MTU",
                u32::from(*mtu) + Mtu::HEADERS
            )
        } else {
            format!(
                "{what}. Check that both ports are up, that `ping -I {from} {to}` works, and that \
                 nothing between them filters UDP port 4791"
            )
        };
        let peer = self.group.job_rank(*peer);
        self.group.suspect(format!("from GID {from} to rank {peer} at GID {to}, {problem}"))
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.drive(Time::NEVER, None, Self::is_idle).map(drop)
    }

    /// Moves writes until `is_done`, or until `deadline`, which gives false. The job ends if nothing
    /// completes for the group's timeout while writes are under way or a peer is `expected` to send.
    pub fn drive(
        &mut self,
        deadline: Time,
        expected: Option<usize>,
        is_done: impl Fn(&Self) -> bool,
    ) -> Result<bool, Error> {
        // On a dilated fabric, a wait that suits a person is only a few round trips.
        let patience = self.clock.to_fabric(self.group.timeout()).max(Span::secs(1));
        let mut began = None;
        loop {
            self.group.check()?;
            let now = self.collect()?;
            let next_post = self.post(now).map_err(|error| self.group.abort(&error.into()))?;
            let done = is_done(self);
            if done || now >= deadline {
                return Ok(done);
            }
            let quiet_since = self.progressed_at.max(*began.get_or_insert(now));
            let is_due = expected.is_some() || !self.is_idle();
            let stalls_at = if is_due { quiet_since + patience } else { Time::NEVER };
            if now >= stalls_at {
                return Err(self.stalled(expected, patience));
            }
            let until = next_post.min(deadline).min(stalls_at);
            let is_brief = now - quiet_since < SPIN || until - now < SPIN;
            if self.wait == Wait::Spin || (self.wait == Wait::Adaptive && is_brief) {
                // Soft-RoCE does its work in kernel threads, which need this core too.
                self.group.while_waiting(std::thread::yield_now);
            } else if !self.completions.arm().map_err(|error| self.group.abort(&error.into()))? {
                // A shut window needs no word from the daemon: a completion will open it.
                let (is_throttled, client) = (next_post != Time::NEVER, self.pacing.client_mut());
                waiting::sleep(
                    until,
                    is_throttled,
                    self.clock,
                    &mut self.completions,
                    client,
                    &self.group,
                );
                self.watched_until = self.clock.now();
                if is_throttled {
                    let read = self.pacing.read_all_grants(self.watched_until);
                    read.map_err(|error| self.group.abort(&error.into()))?;
                }
            }
        }
    }

    fn stalled(&self, expected: Option<usize>, patience: Span) -> Error {
        match self.pacing.qps().iter().position(|qp| !qp.is_idle()) {
            Some(qp) => self.broken(qp, &format!("nothing was acknowledged for {patience:.0}")),
            None => {
                // A rank whose own writes are stuck knows more, so it gets to speak first.
                std::thread::sleep(std::time::Duration::from_millis(500));
                let peer = self.group.job_rank(expected.unwrap_or_default());
                self.group.suspect(format!("nothing came from rank {peer} for {patience:.0}"))
            }
        }
    }
}

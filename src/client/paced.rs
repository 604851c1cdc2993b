//! A process's standing with the daemon of one device.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{EpollEvent, EpollFlags};

use super::connection::Connection;
use super::descriptor::{Poller, Private};
use super::flows::{Flow, Flows};
use super::job::{clean_job_name, job_name};
use super::lapse::{GRACE, HEARTBEAT_INTERVAL, lift, lifted};
use super::memory::{ClientMemory, MAX_FLOWS};
use super::protocol::{
    Answer, FlowId, Greeting, Join, Registration, Relayed, Request, Traits, Update, run_dir,
    socket_path,
};
use super::session::Session;
use crate::clock::{Clock, monotonic};
use rocecc_core::cc;
use rocecc_core::pacer::scheduler::MAX_GATE;
use rocecc_core::pacer::{Grant, Progress};
use rocecc_core::paths::{Offer, PathReport, Paths};
use rocecc_core::units::{Rate, Time};

const ANSWER_WAIT: Duration = Duration::from_millis(500);
/// Well inside the grace time, so that limits do not lapse over a restart.
const RETRY_WAIT: Duration = Duration::from_millis(200);
const RETRY_WAIT_AFTER_REFUSAL: Duration = Duration::from_secs(10);
const FLUSH_WAIT: Duration = Duration::from_millis(1);
/// More than this are dropped until some are taken. Their senders repeat them.
const MAX_OFFERS: usize = 1024;

#[derive(Clone, Debug)]
pub struct Options {
    pub device: String,
    pub clock: Clock,
    pub job: String,
    /// An algorithm for these flows, in place of the device's.
    pub cc: Option<cc::Name>,
    pub run_dir: PathBuf,
    /// The version of the NCCL that the process has loaded, for a trial's report.
    pub nccl: Option<u32>,
}

impl Options {
    /// With the job and the run folder that the environment names.
    pub fn new(device: impl Into<String>, clock: Clock) -> Self {
        let (job, run_dir) = (job_name(), run_dir());
        Self { device: device.into(), clock, job, cc: None, run_dir, nccl: None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    /// The settings are those at the time of connecting.
    Paced { cc: cc::Name, observe_only: bool },
    /// With the reason. Limits from an earlier daemon may still be lapsing.
    Unpaced(String),
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Paced { cc, observe_only: false } => write!(f, "paced by {cc}"),
            Self::Paced { cc, observe_only: true } => write!(f, "observed by {cc}, not delayed"),
            Self::Unpaced(reason) => write!(f, "unpaced: {reason}"),
        }
    }
}

/// One connection to the daemon, and the flows that it serves.
///
/// Dropping it only closes and unmaps, so a forked child may drop its copy.
pub struct Client {
    options: Options,
    state: State,
    flows: Flows,
    /// Holds the current connection, so that callers have one descriptor for good.
    poller: Option<Private<Poller>>,
    connection: Option<Connection>,
    /// Kept after its daemon has gone, for the limits in it.
    session: Option<Session>,
    heartbeat: u64,
    heard_at: Time,
    /// How far limits have lapsed: 1 while the daemon lives.
    lift: f64,
    /// A gate beyond this is a fault of the daemon's, and is void.
    furthest_gate: Time,
    offers: VecDeque<(FlowId, Offer)>,
    /// An earlier daemon's grants end then, since the new one may never take their flows on.
    old_grants_end: Time,
    retry_at: Time,
    service_at: Time,
}

impl Client {
    /// Waits up to half a second for a daemon that is there to answer.
    pub fn connect(options: Options) -> Self {
        let clock = options.clock;
        let mut client = Self {
            options,
            state: State::Unpaced(String::new()),
            flows: Flows::default(),
            poller: Poller::new().ok().map(Private::new),
            connection: None,
            session: None,
            heartbeat: 0,
            heard_at: Time::ZERO,
            lift: f64::INFINITY,
            furthest_gate: Time::ZERO,
            offers: VecDeque::new(),
            old_grants_end: Time::NEVER,
            retry_at: Time::ZERO,
            service_at: Time::ZERO,
        };
        let give_up = monotonic() + ANSWER_WAIT;
        client.maintain(clock.now());
        while let (Some(connection), None) = (&client.connection, &client.session)
            && let (Some(left), Ok(socket)) =
                (give_up.checked_sub(monotonic()), connection.socket())
        {
            let timeout = PollTimeout::try_from(left + FLUSH_WAIT).unwrap_or(PollTimeout::ZERO);
            let _ = poll(&mut [PollFd::new(socket, PollFlags::POLLIN)], timeout);
            client.maintain(clock.now());
        }
        client
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn state(&self) -> State {
        match self.state {
            State::Paced { .. } if self.lift > 1.0 => {
                State::Unpaced(format!("the daemon has been silent for over {GRACE:?}"))
            }
            _ => self.state.clone(),
        }
    }

    /// The class to connect a QP with: `own`, unless the daemon forces one or `own` is 0 and the
    /// daemon has a default.
    pub fn traffic_class(&self, own: u8) -> u8 {
        self.live_memory().and_then(|memory| memory.traffic_class(own)).unwrap_or(own)
    }

    #[inline]
    fn live_memory(&self) -> Option<&ClientMemory> {
        self.session.as_ref().filter(|_| self.lift == 1.0).map(|session| &session.memory)
    }

    /// Call it after RTR, at both ends. Flows beyond [`MAX_FLOWS`] are unpaced.
    pub fn register(&mut self, registration: Registration) -> FlowId {
        self.register_with(registration, Traits::default())
    }

    /// The same, for a flow that the daemon is to see [described](Self::describe) from the start.
    pub fn register_with(&mut self, registration: Registration, traits: Traits) -> FlowId {
        let flow = self.flows.insert(registration);
        self.describe(flow, traits);
        self.update(flow, Update::Register(flow, registration));
        flow
    }

    /// Says more about a flow, so that its probes share its data's fate. Call it only on a change.
    pub fn describe(&mut self, id: FlowId, traits: Traits) {
        if let Some(flow) = self.flows.get_mut(id) {
            flow.traits = traits;
            self.session.iter().for_each(|session| session.memory.set_traits(id, traits));
        }
    }

    /// What the daemon allows of lanes. `None` while there is none that relays offers.
    #[inline]
    pub fn paths(&self) -> Option<Paths> {
        self.live_memory()?.paths()
    }

    /// For the library at the flow's other end. It may be lost.
    pub fn send_offer(&mut self, flow: FlowId, offer: Offer) {
        if self.paths().is_some() {
            self.update(flow, Update::Offer(Relayed(flow, offer.to_bytes())));
        }
    }

    /// It is dropped if the daemon is behind.
    pub fn report_paths(&mut self, flow: FlowId, report: PathReport) {
        if self.live_memory().is_some_and(ClientMemory::reads_path_reports)
            && self.connection.as_ref().is_some_and(Connection::is_flushed)
        {
            self.update(flow, Update::Paths(flow, report));
        }
    }

    pub fn pop_offer(&mut self) -> Option<(FlowId, Offer)> {
        self.offers.pop_front()
    }

    pub fn deregister(&mut self, flow: FlowId) {
        if self.flows.remove(flow) {
            self.update(flow, Update::Deregister(flow));
        }
    }

    fn update(&mut self, flow: FlowId, update: Update) {
        if let (Some(connection), State::Paced { .. }) = (&mut self.connection, &self.state)
            && flow.slot < MAX_FLOWS
        {
            connection.queue(&update);
            if connection.flush().is_err() || !connection.is_flushed() {
                self.service_at = Time::ZERO;
            }
        }
    }

    /// What the flow must keep to now.
    #[inline]
    pub fn grant(&mut self, id: FlowId) -> Grant {
        let (Some(session), Some(flow), true) =
            (&self.session, self.flows.get_mut(id), id.slot < MAX_FLOWS)
        else {
            return Grant::UNLIMITED;
        };
        flow.grant = session.memory.grant(id).or(flow.grant);
        let mut grant = flow.grant.unwrap_or_else(|| session.memory.starting_grant());
        if grant.not_before > self.furthest_gate {
            grant.not_before = Time::ZERO;
        }
        if self.lift == 1.0 { grant } else { lifted(grant, self.lift) }
    }

    /// True only if [`grant`](Self::grant) has nothing new, and much quicker to ask.
    #[inline(always)]
    pub fn keeps_grant(&mut self, id: FlowId) -> bool {
        match (&self.session, self.flows.get_mut(id)) {
            (Some(session), Some(Flow { grant: Some(grant), .. })) => {
                self.lift == 1.0 && session.memory.holds_grant(id, grant)
            }
            _ => false,
        }
    }

    /// The most payload that all of this client's flows may send.
    #[inline]
    pub fn cap(&self) -> Rate {
        let cap = self.session.as_ref().map_or(Rate::UNLIMITED, |session| session.memory.cap());
        cap * self.lift
    }

    /// Tells the daemon how far the flow has come.
    #[inline]
    pub fn report(&mut self, flow: FlowId, progress: Progress) {
        self.add_report(flow, progress);
        self.announce_reports();
    }

    /// One of several reports, which share the [`announce_reports`](Self::announce_reports) that
    /// must follow. That is the dearer half: it waits for the daemon's core.
    #[inline]
    pub fn add_report(&mut self, flow: FlowId, progress: Progress) {
        if let Some(session) = &mut self.session
            && flow.slot < MAX_FLOWS
        {
            session.push(flow, &progress);
        }
    }

    /// Wakes the daemon, if it sleeps and has reports to read.
    #[inline]
    pub fn announce_reports(&mut self) {
        if let Some(session) = &mut self.session {
            session.announce();
        }
    }

    /// Watches the heartbeat and reconnects. Call it often: until the deadline it does nothing.
    #[inline]
    pub fn service(&mut self, now: Time) {
        if now >= self.service_at {
            self.maintain(now);
        }
    }

    /// When [`service`](Self::service) next has work.
    pub fn deadline(&self) -> Time {
        self.service_at
    }

    /// Call it before sleeping on [`fd`](Self::fd). If work is `throttled`, the descriptor becomes
    /// readable when limits change. False means that they have changed already: read them again.
    #[must_use]
    pub fn sleep(&mut self, throttled: bool) -> bool {
        let Some(session) = &mut self.session else {
            return true;
        };
        session.flush();
        !throttled || session.memory.prepare_to_sleep()
    }

    /// Call it after sleeping, and then read the limits again.
    pub fn wake(&mut self, now: Time, readable: bool) {
        if let Some(session) = &self.session {
            session.memory.mark_awake();
        }
        if readable { self.maintain(now) } else { self.service(now) }
    }

    /// The descriptor to sleep on, the same across reconnections. `None` if the process had none
    /// to spare, or has closed it, and then stays unpaced.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.poller().map(AsFd::as_fd)
    }

    fn poller(&self) -> Option<&Poller> {
        self.poller.as_ref()?.get()
    }

    fn maintain(&mut self, now: Time) {
        self.furthest_gate = self.after(now, HEARTBEAT_INTERVAL) + MAX_GATE;
        if let Err(error) = self.converse(now) {
            let socket = socket_path(&self.options.run_dir, &self.options.device);
            let reason = format!("no daemon at {}: {error}", socket.display());
            self.disconnect(reason, now, RETRY_WAIT);
        }
        if let Some(session) = &mut self.session {
            session.flush();
            // A daemon that is gone may have beaten last at any time since the previous look.
            let heartbeat = session.memory.heartbeat();
            if std::mem::replace(&mut self.heartbeat, heartbeat) != heartbeat {
                self.heard_at = now;
            }
            self.lift = lift(self.options.clock.to_wall(now - self.heard_at));
        }
        if now >= self.old_grants_end {
            self.old_grants_end = Time::NEVER;
            self.flows.forget_grants();
        }
        self.service_at = match &self.connection {
            None if self.lift.is_infinite() => self.retry_at,
            Some(connection) if !connection.is_flushed() => self.after(now, FLUSH_WAIT),
            _ => self.after(now, HEARTBEAT_INTERVAL),
        };
    }

    fn after(&self, now: Time, wait: Duration) -> Time {
        now + self.options.clock.to_fabric(wait)
    }

    fn converse(&mut self, now: Time) -> io::Result<()> {
        if self.connection.is_none() && now >= self.retry_at {
            self.dial()?;
        }
        let Some(connection) = &mut self.connection else {
            return Ok(());
        };
        // Reading comes first, because a daemon that refuses also hangs up.
        match connection.receive()? {
            Some((Answer::Welcome { cc, observe_only }, descriptors)) => {
                self.welcome(descriptors, now)?;
                self.state = State::Paced { cc, observe_only };
            }
            Some((Answer::Refused(reason), _)) => {
                self.disconnect(reason, now, RETRY_WAIT_AFTER_REFUSAL);
            }
            Some((Answer::Status(_), _)) => return Err(io::ErrorKind::InvalidData.into()),
            None => {}
        }
        let Some(connection) = &mut self.connection else { return Ok(()) };
        for Relayed(flow, bytes) in connection.take_offers() {
            let offer = Offer::parse(&bytes).filter(|_| self.offers.len() < MAX_OFFERS);
            self.offers.extend(offer.map(|offer| (flow, offer)));
        }
        connection.flush()
    }

    fn dial(&mut self) -> io::Result<()> {
        let Options { run_dir, device, job, cc, clock, nccl } = &self.options;
        let poller = self.poller().ok_or(nix::Error::EMFILE)?;
        let mut connection = Connection::open(&socket_path(run_dir, device))?;
        poller.0.add(connection.socket()?, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        let join =
            Join { job: clean_job_name(job), cc: *cc, dilation: clock.dilation(), nccl: *nccl };
        connection.queue(&Greeting::new(Request::Join(join)));
        self.connection = Some(connection);
        self.state = State::Unpaced("the daemon has not answered".into());
        Ok(())
    }

    fn welcome(&mut self, descriptors: Vec<OwnedFd>, now: Time) -> io::Result<()> {
        let session = self.session.insert(Session::new(descriptors)?);
        self.flows.iter().for_each(|flow| session.memory.set_traits(flow.id, flow.traits));
        (self.heard_at, self.old_grants_end) = (now, self.after(now, GRACE));
        if let Some(connection) = &mut self.connection {
            for flow in self.flows.iter().filter(|flow| flow.id.slot < MAX_FLOWS) {
                connection.queue(&Update::Resume(flow.id, flow.registration));
            }
        }
        Ok(())
    }

    fn disconnect(&mut self, reason: String, now: Time, retry_wait: Duration) {
        // Closing is not enough while a forked child holds a copy of the socket.
        if let (Some(connection), Some(poller)) = (self.connection.take(), self.poller()) {
            let _ = connection.socket().and_then(|socket| poller.0.delete(socket));
        }
        self.state = State::Unpaced(reason);
        self.retry_at = self.after(now, retry_wait);
    }
}

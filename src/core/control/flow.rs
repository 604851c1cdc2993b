//! One flow: its algorithm, the path as that algorithm sees it, and its fallback.

use super::budget::hosts_behind;
use super::caps::Usage;
use super::condition::{Assessment, Condition};
use super::headers::HeaderShare;
use super::interleave::{Boost, Traffic};
use super::load::Load;
use super::peers::{PeerId, Peers};
use super::probing::{Health, Probing};
use super::{FlowSpec, Policy, Probe, Reply, Settings, Waits};
use crate::cc::{Algorithm, Context, Feedback, Name, Path, Signal, Surroundings};
use crate::pacer::{Grant, Progress, default_chunk};
use crate::units::{Bytes, Rate, Span, Time};

/// After this many smaller posts in a row, a large one is forgotten.
const LARGE_POST_MEMORY: u32 = 64;
/// No verbs message is longer.
const LARGEST_POST: Bytes = Bytes::mib(2048);
const LARGEST_CHUNK: Bytes = Bytes::kib(256);
/// More flows than this have few busy lanes each anyway, and must be able to leave a slow one.
const FEW_FLOWS: usize = 4;
/// However many flows share a device, its chunks need come no closer together than this.
const DOORBELL_GAP: Span = Span::nanos(650);
/// No algorithm may make a flow wait longer than this after a post, however large. A cap may.
const LONGEST_GAP: Span = Span::secs(1);

pub(super) struct Flow {
    pub spec: FlowSpec,
    pub peer: PeerId,
    pub probing: Probing,
    pub usage: Usage,
    pub waits: Waits,
    pub boost: Boost,
    pub published: Option<Grant>,
    /// It has reported since its limits were last worked out.
    pub is_unsettled: bool,
    /// While the flow is observed, this is `none`: an algorithm whose cuts have no effect only sinks.
    algorithm: Box<dyn Algorithm>,
    pub is_observed: bool,
    /// Up to this byte it ran unpaced, so feedback says nothing of the algorithm's limits.
    /// [`Bytes::MAX`] until the next report shows how far that was.
    unpaced_until: Option<Bytes>,
    wanted: Name,
    running: Name,
    path: Path,
    base_rtt: Option<Span>,
    progress: Progress,
    rtt: Option<Span>,
    headers: HeaderShare,
    /// The size of recent posts that could not be split into chunks, or zero.
    large_post: Bytes,
    small_posts: u32,
    /// Up to this byte, large posts may be chunks that it was granted.
    large_chunks_until: Bytes,
    /// How much longer than a chunk such a post takes.
    large_post_time: Span,
    /// The rate at which its receiver lets it start.
    budget: Rate,
    surroundings: Surroundings,
    assessment: Assessment,
}

impl Flow {
    pub fn new(
        spec: FlowSpec,
        peer: PeerId,
        base_rtt: Option<Span>,
        budget: Rate,
        settings: &Settings,
    ) -> Self {
        let name = spec.policy.cc.unwrap_or(settings.cc);
        let is_observed = spec.policy.observe_only.unwrap_or(settings.observe_only);
        let path = Path {
            link_rate: settings.link_rate,
            base_rtt: base_rtt.unwrap_or(settings.assumed_rtt(spec.mtu)),
            mtu: spec.mtu,
            chunk: settings.chunk.max(spec.mtu),
        };
        Self {
            spec,
            peer,
            probing: Probing::default(),
            usage: Usage::default(),
            waits: Waits::default(),
            boost: Boost::default(),
            published: None,
            is_unsettled: false,
            algorithm: settings.params.start_weighted(
                if is_observed { Name::None } else { name },
                &path,
                budget.min(path.link_rate),
                spec.policy.weight,
            ),
            is_observed,
            unpaced_until: None,
            wanted: name,
            running: name,
            path,
            base_rtt,
            progress: Progress::default(),
            rtt: None,
            headers: HeaderShare::new(spec.mtu),
            large_post: Bytes::ZERO,
            small_posts: 0,
            large_chunks_until: Bytes::ZERO,
            large_post_time: Span::ZERO,
            budget,
            surroundings: Surroundings::default(),
            assessment: Assessment::default(),
        }
    }

    #[inline]
    pub fn algorithm(&self) -> &dyn Algorithm {
        &*self.algorithm
    }

    #[inline]
    pub fn is_observed(&self) -> bool {
        self.is_observed
    }

    #[inline]
    fn in_force(&self) -> Name {
        if self.is_observed { Name::None } else { self.running }
    }

    pub fn wanted(&self) -> Name {
        self.wanted
    }

    pub fn running(&self) -> Name {
        self.running
    }

    pub fn rtt(&self) -> Option<Span> {
        self.rtt
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// What waits in the pacer or is in flight.
    pub fn outstanding(&self) -> Bytes {
        self.progress.backlog + (self.progress.sent - self.progress.acked)
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.outstanding().is_zero()
    }

    /// Follows each [`Flow::advance`].
    #[inline]
    pub fn assess(&mut self, now: Time) {
        if !self.is_busy() {
            self.assessment = Assessment::default();
        } else if self.assessment.observe(&self.progress, now)
            && let Some(grant) = &self.published
        {
            let gives_way = self.algorithm.is_competing().is_none();
            self.assessment.conclude(&self.progress, (grant, &self.path), gives_way, now);
        }
    }

    pub fn condition(&self) -> Condition {
        match self.algorithm.is_competing() {
            Some(true) if self.is_busy() => Condition::Competing,
            _ => self.assessment.verdict(),
        }
    }

    /// Wire bytes per byte of payload.
    pub fn header_factor(&self) -> f64 {
        self.headers.factor()
    }

    /// What the algorithm would send with no cap.
    pub fn desired_rate(&self) -> Rate {
        self.algorithm.limits(&self.path).rate
    }

    pub fn reconfigure(&mut self, settings: &Settings, retuned: bool) {
        self.derive_path(settings);
        let was_unpaced = self.in_force() == Name::None;
        let is_observed = self.spec.policy.observe_only.unwrap_or(settings.observe_only);
        let changes_mode = std::mem::replace(&mut self.is_observed, is_observed) != is_observed;
        let wanted = self.spec.policy.cc.unwrap_or(settings.cc);
        if retuned || wanted != self.wanted {
            (self.wanted, self.probing) = (wanted, Probing::default());
            self.switch_to(wanted, settings);
        }
        if changes_mode || was_unpaced != (self.in_force() == Name::None) {
            self.start_afresh(settings);
        }
    }

    /// Forgets what was learnt with or without pacing, since it does not hold for the other.
    fn start_afresh(&mut self, settings: &Settings) {
        (self.large_post, self.small_posts) = (Bytes::ZERO, 0);
        self.assessment = Assessment::default();
        self.unpaced_until = (!self.progress.sent.is_zero()).then_some(Bytes::MAX);
        self.derive_path(settings);
        self.restart(self.budget.min(self.path.link_rate), settings);
    }

    fn switch_to(&mut self, name: Name, settings: &Settings) {
        self.running = name;
        self.restart(self.desired_rate(), settings);
    }

    fn restart(&mut self, rate: Rate, settings: &Settings) {
        self.algorithm = settings.params.start_weighted(
            self.in_force(),
            &self.path,
            rate,
            self.spec.policy.weight,
        );
        self.algorithm.set_surroundings(self.surroundings);
    }

    pub fn set_policy(&mut self, policy: Policy, settings: &Settings) {
        let old = std::mem::replace(&mut self.spec.policy, policy);
        self.reconfigure(settings, false);
        let members = self.running.members(policy.weight);
        if members != self.running.members(old.weight) && !self.algorithm.set_members(members) {
            self.restart(self.desired_rate(), settings);
        }
    }

    pub fn set_budget(&mut self, budget: Rate, settings: &Settings) {
        self.budget = budget;
        if self.progress.acked.is_zero() {
            self.restart(budget.min(self.path.link_rate), settings);
        }
    }

    /// The receiver's other senders are taken to keep as many flows to it busy as this device does.
    #[inline]
    pub fn receiver_flows(&self, flows_to_peer: u32) -> u32 {
        hosts_behind(self.budget, self.path.link_rate) * flows_to_peer.max(1)
    }

    #[inline]
    pub fn set_surroundings(&mut self, surroundings: Surroundings) {
        if std::mem::replace(&mut self.surroundings, surroundings) != surroundings {
            self.algorithm.set_surroundings(surroundings);
        }
    }

    /// A flow that posts large messages whole cannot keep a queue shorter than one of them. Its
    /// algorithm is shown a path whose packets are that large, and so scales all its thresholds.
    fn derive_path(&mut self, settings: &Settings) {
        let chunk = settings.chunk.max(self.spec.mtu);
        self.large_post_time = (self.large_post - chunk) / settings.link_rate;
        let base_rtt = self.base_rtt.unwrap_or(settings.assumed_rtt(self.spec.mtu));
        self.path = Path {
            link_rate: settings.link_rate,
            base_rtt: base_rtt + self.large_post_time,
            mtu: self.spec.mtu.max(self.large_post),
            chunk: chunk.max(self.large_post),
        };
    }

    #[inline]
    pub fn set_base_rtt(&mut self, base_rtt: Option<Span>, settings: &Settings) {
        if base_rtt != self.base_rtt {
            self.change_base_rtt(base_rtt, settings);
        }
    }

    #[cold]
    fn change_base_rtt(&mut self, base_rtt: Option<Span>, settings: &Settings) {
        let assumed = std::mem::replace(&mut self.base_rtt, base_rtt).is_none();
        self.derive_path(settings);
        if assumed {
            // Its first window was sized for a guess.
            self.restart(self.budget.min(self.path.link_rate), settings);
        }
    }

    #[inline]
    fn note_post_size(&mut self, size: Bytes, settings: &Settings) {
        let chunk = settings.chunk.max(self.spec.mtu);
        // The pacer rounds a chunk to whole packets.
        let large = if size > chunk + self.spec.mtu { size.min(LARGEST_POST) } else { Bytes::ZERO };
        self.small_posts = if large * 2 < self.large_post { self.small_posts + 1 } else { 0 };
        if large > self.large_post || self.small_posts > LARGE_POST_MEMORY {
            self.change_large_post(large, settings);
        }
    }

    #[cold]
    fn change_large_post(&mut self, large: Bytes, settings: &Settings) {
        let rate = self.desired_rate();
        let doubled = large > self.large_post * 2;
        (self.large_post, self.small_posts) = (large, 0);
        self.derive_path(settings);
        if doubled {
            self.restart(rate, settings);
        }
    }

    /// Takes in a report, in which counts can only grow, and returns what changed.
    #[inline]
    pub fn advance(
        &mut self,
        report: &Progress,
        base_rtt: Option<Span>,
        settings: &Settings,
    ) -> Traffic {
        self.set_base_rtt(base_rtt, settings);
        if let Some(grant) = &self.published
            && grant.rate == Rate::UNLIMITED
            && grant.chunk > settings.chunk
        {
            // The pacer may go on under this grant for a while after the next.
            self.large_chunks_until = report.sent + grant.window * 2;
        }
        if let Some(until) = self.unpaced_until {
            self.unpaced_until = Some(until.min(report.sent)).filter(|&it| report.acked <= it);
        }
        if let Some(sample) = report.sample {
            self.rtt = Some(sample.rtt);
            if self.unpaced_until.is_none()
                && (report.acked > self.large_chunks_until || sample.size > LARGEST_CHUNK)
            {
                self.note_post_size(sample.size, settings);
            }
        }
        let (before, outstanding_before) = (self.progress, self.outstanding());
        let sent = report.sent.max(before.sent);
        self.progress = Progress { sent, acked: report.acked.clamp(before.acked, sent), ..*report };
        let acked = self.progress.acked - before.acked;
        if let Some(sample) = report.sample {
            self.headers.count(acked, sample.size, self.spec.mtu);
        }
        Traffic {
            acked,
            outstanding_before,
            outstanding: self.outstanding(),
            rtt: report.sample.map(|sample| sample.rtt),
            base_rtt: self.path.base_rtt,
        }
    }

    #[inline]
    fn context(&self, now: Time) -> Context {
        Context {
            now,
            path: self.path,
            sent: self.progress.sent,
            acked: self.progress.acked,
            weight: self.spec.policy.weight * self.boost.factor(),
        }
    }

    #[inline]
    pub fn acknowledge(&mut self, rtt: Option<Span>, now: Time) {
        self.inform(Feedback::Ack { rtt: rtt.map(|rtt| rtt + self.large_post_time) }, now);
    }

    #[inline]
    pub fn inform(&mut self, feedback: Feedback<'_>, now: Time) {
        if self.unpaced_until.is_none()
            && let Some(feedback) = self.boost.distort(feedback, &self.path)
        {
            self.algorithm.on_feedback(&self.context(now), feedback);
        }
    }

    #[inline]
    pub fn deadline(&self) -> Time {
        self.algorithm.deadline()
    }

    pub fn on_timer(&mut self, now: Time) {
        self.algorithm.on_timer(&self.context(now));
    }

    /// The signal that must come from another daemon or a switch, if the flow needs one.
    #[inline]
    fn remote_signal(&self) -> Option<Signal> {
        self.wanted.signal().filter(|signal| *signal != Signal::Rtt)
    }

    #[inline]
    pub fn probe_due(
        &mut self,
        peers: &mut Peers,
        settings: &Settings,
        now: Time,
    ) -> Option<Probe> {
        let signal = self.remote_signal()?;
        let fell_back = self.running != self.wanted;
        let unheard = !settings.sees_packets && matches!(signal, Signal::Cnp | Signal::Echo);
        let (traffic, gate) = ((self.progress.sent, settings.link_rate), peers.gate(self.peer));
        self.probing.is_due((signal, fell_back), traffic, gate, now).then(|| Probe {
            wants: if unheard { Signal::Rtt } else { signal },
            gap: self.algorithm.notification_gap(&self.path),
            baseline: false,
        })
    }

    /// Falls back if the signal has stopped, and then names it.
    #[inline]
    pub fn check_signal(&mut self, settings: &Settings, now: Time) -> Option<Signal> {
        let signal = self.remote_signal().filter(|_| self.running == self.wanted)?;
        let rtt = self.rtt.unwrap_or_default().max(self.path.base_rtt);
        self.probing.is_lost(rtt, settings, now).then(|| {
            self.switch_to(Name::FALLBACK, settings);
            signal
        })
    }

    pub fn on_reply(&mut self, reply: &Reply<'_>, settings: &Settings, now: Time) -> Health {
        let Some(signal) = self.remote_signal() else {
            return Health::Unchanged;
        };
        let (alive, mark) = self.probing.on_reply(signal, reply, self.progress.sent);
        let recovered = alive && self.running != self.wanted;
        if recovered {
            self.switch_to(self.wanted, settings);
        }
        if let Some(feedback) = reply.feedback.or(mark) {
            self.inform(feedback, now);
        }
        if recovered { Health::Recovered } else { Health::Unchanged }
    }

    /// The algorithm's limits, under a `cap` on payload, on a device with that `load`.
    #[inline(always)]
    pub(super) fn grant(
        &self,
        cap: Rate,
        not_before: Time,
        load: &Load,
        settings: &Settings,
    ) -> Grant {
        let busy = load.busy();
        let limits = self.algorithm.limits(&self.path);
        // `none` must not depend on the link rate being right. And at line rate the NIC paces
        // better than a thread can, which may be away for a while.
        let is_unpaced = self.in_force() == Name::None
            || (limits.rate >= settings.link_rate && self.algorithm.is_window_enough());
        let mut rate =
            if is_unpaced { Rate::UNLIMITED } else { limits.rate.max(self.path.mtu / LONGEST_GAP) };
        if cap < Rate::UNLIMITED {
            rate = rate.min(cap * self.header_factor());
        }
        let window = if self.is_observed {
            Bytes::MAX
        } else {
            limits.window.min(self.boost.window(&self.path))
        };
        Grant {
            rate,
            window,
            chunk: match rate {
                Rate::UNLIMITED => unpaced_chunk(window, settings),
                _ if busy > 1 => shared_chunk(rate, busy, settings),
                _ => settings.chunk,
            },
            link_rate: settings.link_rate,
            not_before,
            keeps_lane: self.algorithm.is_competing() == Some(true)
                && load.lately_busy() <= FEW_FLOWS,
        }
    }
}

/// With only a window to keep, chunks go back to back anyway, so each may be all that one
/// completion covers. A chunk that the operator has set is kept.
#[inline]
fn unpaced_chunk(window: Bytes, settings: &Settings) -> Bytes {
    if window == Bytes::MAX || settings.chunk != default_chunk(settings.link_rate) {
        return settings.chunk;
    }
    let quarter = (window / 4).clamp(settings.chunk, LARGEST_CHUNK);
    Bytes::new(1 << quarter.get().ilog2())
}

/// The pacer shrinks a chunk with its flow's rate, so that many flows on one fast device would ring
/// many times the doorbells of one. This is the chunk at line rate that makes up for that.
#[inline]
fn shared_chunk(rate: Rate, busy: usize, settings: &Settings) -> Bytes {
    let sharers = (busy as f64).min(settings.link_rate / rate);
    let unshrunk = (settings.link_rate * DOORBELL_GAP).min(settings.chunk);
    unshrunk.scale(sharers).max(settings.chunk)
}

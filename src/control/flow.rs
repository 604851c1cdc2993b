//! One flow: its algorithm, the path as that algorithm sees it, and its fallback.

use super::caps::Usage;
use super::interleave::{Boost, Traffic};
use super::peers::PeerId;
use super::probing::{Health, Probing};
use super::{FlowSpec, Probe, Reply, Settings};
use crate::cc::{Algorithm, Context, Feedback, Name, Path, Signal};
use crate::pacer::{Grant, Progress};
use crate::units::{Bytes, Rate, Span, Time, wire_bytes};

/// After this many smaller posts in a row, a large one is forgotten.
const LARGE_POST_MEMORY: u32 = 64;
/// No verbs message is longer.
const LARGEST_POST: Bytes = Bytes::mib(2048);

pub(super) struct Flow {
    pub spec: FlowSpec,
    pub peer: PeerId,
    pub probing: Probing,
    pub usage: Usage,
    pub boost: Boost,
    pub published: Option<Grant>,
    /// It has reported since its limits were last worked out.
    pub is_unsettled: bool,
    algorithm: Box<dyn Algorithm>,
    wanted: Name,
    running: Name,
    path: Path,
    base_rtt: Option<Span>,
    progress: Progress,
    rtt: Option<Span>,
    post_size: Bytes,
    /// The size of recent posts that could not be split into chunks, or zero.
    large_post: Bytes,
    small_posts: u32,
    /// How much longer than a chunk such a post takes.
    large_post_time: Span,
}

impl Flow {
    pub fn new(spec: FlowSpec, peer: PeerId, base_rtt: Option<Span>, settings: &Settings) -> Self {
        let name = spec.cc.unwrap_or(settings.cc);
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
            boost: Boost::default(),
            published: None,
            is_unsettled: false,
            algorithm: settings.params.start(name, &path, path.link_rate),
            wanted: name,
            running: name,
            path,
            base_rtt,
            progress: Progress::default(),
            rtt: None,
            post_size: spec.mtu,
            large_post: Bytes::ZERO,
            small_posts: 0,
            large_post_time: Span::ZERO,
        }
    }

    #[inline]
    pub fn algorithm(&self) -> &dyn Algorithm {
        &*self.algorithm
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

    /// Wire bytes per byte of payload.
    pub fn header_factor(&self) -> f64 {
        wire_bytes(self.post_size, self.spec.mtu) / self.post_size
    }

    /// What the algorithm would send with no cap.
    pub fn desired_rate(&self) -> Rate {
        self.algorithm.limits(&self.path).rate
    }

    pub fn reconfigure(&mut self, settings: &Settings, retuned: bool) {
        self.derive_path(settings);
        let wanted = self.spec.cc.unwrap_or(settings.cc);
        if retuned || wanted != self.wanted {
            (self.wanted, self.probing) = (wanted, Probing::default());
            self.switch_to(wanted, settings);
        }
    }

    fn switch_to(&mut self, name: Name, settings: &Settings) {
        self.algorithm = settings.params.start(name, &self.path, self.desired_rate());
        self.running = name;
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
            self.algorithm = settings.params.start(self.running, &self.path, self.path.link_rate);
        }
    }

    #[inline]
    fn note_post_size(&mut self, size: Bytes, settings: &Settings) {
        self.post_size = size.clamp(Bytes::new(1), LARGEST_POST);
        let chunk = settings.chunk.max(self.spec.mtu);
        // The pacer rounds a chunk to whole packets.
        let large = if size > chunk + self.spec.mtu { self.post_size } else { Bytes::ZERO };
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
            self.algorithm = settings.params.start(self.running, &self.path, rate);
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
        if let Some(sample) = report.sample {
            self.rtt = Some(sample.rtt);
            self.note_post_size(sample.size, settings);
        }
        let (before, outstanding_before) = (self.progress, self.outstanding());
        let sent = report.sent.max(before.sent);
        self.progress = Progress { sent, acked: report.acked.clamp(before.acked, sent), ..*report };
        Traffic {
            acked: self.progress.acked - before.acked,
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
        if let Some(feedback) = self.boost.distort(feedback, &self.path) {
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
    pub fn probe_due(&mut self, settings: &Settings, now: Time) -> Option<Probe> {
        let signal = self.remote_signal()?;
        let fell_back = self.running != self.wanted;
        let unheard = !settings.sees_packets && matches!(signal, Signal::Cnp | Signal::Echo);
        self.probing.is_due(signal, fell_back, self.progress.sent, now).then(|| Probe {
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

    /// The algorithm's limits, under a `cap` on payload.
    #[inline(always)]
    pub fn grant(&self, cap: Rate, not_before: Time, settings: &Settings) -> Grant {
        let limits = self.algorithm.limits(&self.path);
        // `none` must not depend on the link rate being right.
        let mut rate = if self.running == Name::None { Rate::UNLIMITED } else { limits.rate };
        if cap < Rate::UNLIMITED {
            rate = rate.min(cap * self.header_factor());
        }
        Grant {
            rate,
            window: limits.window.min(self.boost.window(&self.path)),
            chunk: settings.chunk,
            link_rate: settings.link_rate,
            not_before,
        }
    }
}

//! A device's record of its paths, and the choice of the next one to examine.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use super::{Examined, PathState, PeerSpeed, Survey};
use crate::cc::Path as IdlePath;
use crate::paths::Tally;
use crate::units::{Bytes, Rate, Span, Time};

pub type PathId = (IpAddr, u16);

/// A path is forgotten so long after its last traffic. Until then a finished benchmark can be read.
const KEPT_FOR: Duration = Duration::from_secs(600);
const MAX_PATHS: usize = 8_192;
/// The most of each that a survey lists.
const MAX_LISTED: usize = 128;
/// Figures cover two windows. One ends when it has so many posts, and has lasted this long.
const WINDOW: (u32, Duration) = (32, Duration::from_secs(3));
/// A path is suspect if so many posts have taken this much longer than the peer's do on average.
const SUSPECT: (u32, f32) = (3, 1.2);
/// Packets that take so many times as long as on the idle path have met a queue.
const QUEUED: f32 = 1.5;
/// After this time a path may be examined again, which also notices a repair.
const EXAMINED_FOR: Duration = Duration::from_secs(30);

impl IdlePath {
    fn first_packet(&self) -> Span {
        self.base_rtt + self.mtu / self.link_rate
    }

    /// The base RTT may have one packet's time on the same slow link in it, so only the others count.
    fn slowdown(&self, Tally { fastest: (bytes, ticks), .. }: &Tally) -> f32 {
        let others = Bytes::from_f64((*bytes).into()) - self.mtu;
        let time = Span::from_ticks(*ticks as u64) - self.first_packet();
        if others < self.mtu { f32::INFINITY } else { (time / (others / self.link_rate)) as f32 }
    }
}

#[derive(Clone, Copy, Debug)]
struct Window {
    posts: u32,
    /// The sum over its posts, each over its peer's mean at the time.
    relative_times: f32,
    slowdown: f32,
    /// The sum of its posts' times, each over that of one packet on the idle path.
    idle_times: f32,
    bytes: Bytes,
    busy: Span,
}

impl Window {
    const EMPTY: Self = Self {
        posts: 0,
        relative_times: 0.0,
        slowdown: f32::INFINITY,
        idle_times: 0.0,
        bytes: Bytes::ZERO,
        busy: Span::ZERO,
    };

    fn plus(self, other: Self) -> Self {
        Self {
            posts: self.posts.saturating_add(other.posts),
            relative_times: self.relative_times + other.relative_times,
            slowdown: self.slowdown.min(other.slowdown),
            idle_times: self.idle_times + other.idle_times,
            bytes: self.bytes + other.bytes,
            busy: self.busy + other.busy,
        }
    }
}

/// Windows end by traffic, so what an idle path showed last stays.
#[derive(Debug)]
struct Recent {
    windows: [Window; 2],
    began: Time,
    seen_at: Time,
}

impl Recent {
    fn new(now: Time) -> Self {
        Self { windows: [Window::EMPTY; 2], began: now, seen_at: now }
    }

    fn add(&mut self, news: Window, least_length: Span, now: Time) {
        if self.windows[1].posts >= WINDOW.0 && now - self.began >= least_length {
            (self.windows, self.began) = ([self.windows[1], Window::EMPTY], now);
        }
        (self.windows[1], self.seen_at) = (self.windows[1].plus(news), now);
    }

    fn sum(&self) -> Window {
        self.windows[0].plus(self.windows[1])
    }
}

#[derive(Debug)]
struct Path {
    recent: Recent,
    /// When its traffic last went unanswered.
    stalled_at: Option<Time>,
    /// With the time at which the exam began.
    examined: Option<(Time, Examined)>,
}

impl Path {
    fn relative_time(&self) -> Option<f32> {
        let Window { posts, relative_times, .. } = self.recent.sum();
        (posts > 0).then(|| relative_times / posts as f32)
    }

    fn is_bad(&self) -> bool {
        self.examined.as_ref().is_some_and(|(_, it)| it.probes == 0 || it.gaps > 0)
    }

    /// The higher, the sooner it is examined.
    fn suspicion(&self, stale_before: Time) -> Option<f32> {
        let is_slow = |&time: &f32| time >= SUSPECT.1 && self.recent.sum().posts >= SUSPECT.0;
        let slow = self.relative_time().filter(is_slow);
        match self.examined {
            None => self.stalled_at.map(|_| f32::MAX).or(slow),
            Some((at, _)) if at > stale_before => None,
            Some((at, _)) if self.stalled_at > Some(at) => Some(f32::MAX),
            Some((at, _)) => {
                slow.filter(|_| self.recent.seen_at > at).or(self.is_bad().then_some(1.0))
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Evidence {
    paths: BTreeMap<PathId, Path>,
    peers: BTreeMap<IpAddr, Recent>,
    /// How many times slower than the wall clock the fabric runs.
    pub dilation: f64,
}

impl Evidence {
    fn span(&self, wall: Duration) -> Span {
        Span::from(wall).scale(self.dilation.max(1.0).recip())
    }

    fn path(&mut self, id: PathId, now: Time) -> Option<&mut Path> {
        let has_room = self.paths.len() < MAX_PATHS || self.paths.contains_key(&id);
        let fresh = || Path { recent: Recent::new(now), stalled_at: None, examined: None };
        has_room.then(|| self.paths.entry(id).or_insert_with(fresh))
    }

    /// Takes what some paths to `peer` have carried side by side. Their figures are not trusted.
    pub fn add(&mut self, peer: IpAddr, tallies: &[(u16, Tally)], idle: &IdlePath, now: Time) {
        let is_timed = |it: &Tally| {
            it.posts > 0 && [it.ticks, it.fastest.0].iter().all(|it| (1.0..1e30).contains(it))
        };
        let timed = || tallies.iter().map(|it| it.1).filter(is_timed);
        let mean = timed().map(|it| it.ticks).sum::<f32>()
            / timed().map(|it| it.posts as f32).sum::<f32>();
        let length = self.span(WINDOW.1);
        for (port, tally) in tallies.iter().filter(|it| it.1.is_silent || is_timed(&it.1)) {
            let Some(path) = self.path((peer, *port), now) else { continue };
            path.stalled_at = if tally.is_silent { Some(now) } else { path.stalled_at };
            let news = match is_timed(tally) {
                true => Window {
                    posts: tally.posts,
                    relative_times: tally.ticks / mean,
                    slowdown: idle.slowdown(tally),
                    idle_times: tally.ticks / idle.first_packet().ticks() as f32,
                    ..Window::EMPTY
                },
                false => Window::EMPTY,
            };
            path.recent.add(news, length, now);
            self.peers.entry(peer).or_insert_with(|| Recent::new(now)).add(news, length, now);
        }
    }

    /// So much more has reached `peer`, in so much time with work for it.
    pub fn add_load(&mut self, peer: IpAddr, bytes: Bytes, busy: Span) {
        if let Some(Recent { windows: [_, window], .. }) = self.peers.get_mut(&peer) {
            *window = window.plus(Window { bytes, busy, ..Window::EMPTY });
        }
    }

    /// A full record keeps only what has been in use lately.
    pub fn expire(&mut self, now: Time) {
        let kept_for = if self.paths.len() < MAX_PATHS { KEPT_FOR } else { EXAMINED_FOR };
        let oldest = now - self.span(kept_for);
        self.paths.retain(|_, path| path.recent.seen_at >= oldest);
        self.peers.retain(|_, recent| recent.seen_at >= oldest);
    }

    pub fn knows(&self, peer: IpAddr) -> bool {
        self.toward(peer).next().is_some()
    }

    pub fn is_unexamined(&self, id: PathId) -> bool {
        self.paths.get(&id).is_some_and(|path| path.examined.is_none())
    }

    fn toward(&self, peer: IpAddr) -> impl Iterator<Item = (&PathId, &Path)> {
        self.paths.range((peer, 0)..=(peer, u16::MAX))
    }

    fn suspects(&self, now: Time) -> impl Iterator<Item = (PathId, f32)> {
        let stale_before = now - self.span(EXAMINED_FOR);
        self.paths.iter().filter_map(move |(&id, path)| Some((id, path.suspicion(stale_before)?)))
    }

    /// Among equals, such as stalled paths, the random source port decides, so that all peers get exams.
    pub fn worst_suspect(&self, now: Time) -> Option<PathId> {
        let port = |(_, port): PathId| port;
        let worst =
            self.suspects(now).max_by(|a, b| a.1.total_cmp(&b.1).then(port(a.0).cmp(&port(b.0))));
        worst.map(|(id, _)| id)
    }

    /// A path to compare the peer's suspects with, unless enough sound ones have been examined
    /// lately or several have been tried in vain. It is the busiest, or where there is no other, the port `spare`.
    pub fn reference(&self, peer: IpAddr, spare: u16, now: Time) -> Option<PathId> {
        const TRIES: usize = 6;
        const SUSPECTS_PER_REFERENCE: usize = 3;
        let stale_before = now - self.span(EXAMINED_FOR);
        let is_fresh = |path: &Path| path.examined.as_ref().is_some_and(|it| it.0 > stale_before);
        let is_usual = |path: &Path| path.relative_time().is_none_or(|it| it < SUSPECT.1);
        let fresh = || self.toward(peer).map(|it| it.1).filter(|it| is_fresh(it));
        let wanted =
            1 + fresh().filter(|it| it.is_bad() || !is_usual(it)).count() / SUSPECTS_PER_REFERENCE;
        if fresh().filter(|it| !it.is_bad() && is_usual(it)).count() >= wanted
            || fresh().filter(|it| it.is_bad() && it.recent.sum().posts == 0).count() >= TRIES
        {
            return None;
        }
        let others = self
            .toward(peer)
            .filter(|(_, it)| !is_fresh(it) && it.stalled_at.is_none() && is_usual(it));
        Some(
            others.max_by_key(|(_, it)| it.recent.sum().posts).map_or((peer, spare), |(&id, _)| id),
        )
    }

    pub fn record(&mut self, id: PathId, began: Time, examined: Examined) {
        if let Some(path) = self.path(id, began) {
            path.examined = Some((began, examined));
        }
    }

    pub fn survey(&self, link_rate: Rate, now: Time) -> Survey {
        let oldest = now - self.span(KEPT_FOR);
        let finite = |value: f32| value.is_finite().then_some(value);
        let mut paths =
            Vec::from_iter(self.paths.iter().filter(|it| it.1.recent.seen_at >= oldest));
        paths.sort_by_key(|(_, path)| std::cmp::Reverse(path.examined.as_ref().map(|it| it.0)));
        let paths =
            paths.into_iter().take(MAX_LISTED).filter_map(|(&(peer, source_port), path)| {
                let (began, examined) = path.examined.clone()?;
                Some(PathState {
                    peer,
                    source_port,
                    posts: path.recent.sum().posts,
                    relative_time: path.relative_time().and_then(finite),
                    slowdown: finite(path.recent.sum().slowdown),
                    has_stalled: path.stalled_at.is_some(),
                    age_s: (now - began).as_secs_f64() as f32,
                    examined,
                })
            });
        let is_known = |it: &(_, &Recent)| it.1.seen_at >= oldest && it.1.sum().posts >= WINDOW.0;
        let step = self.peers.len().div_ceil(MAX_LISTED).max(1);
        let peers =
            self.peers.iter().filter(is_known).step_by(step).filter_map(|(&peer, recent)| {
                let Window { posts, slowdown, idle_times, bytes, busy, .. } = recent.sum();
                let load = (bytes / busy.max(Span::nanos(1)) / link_rate) as f32;
                // Congestion control may have cut posts to single packets. Behind a queue, their rate tells.
                let is_queued = idle_times >= posts as f32 * QUEUED;
                let slowdown =
                    if slowdown.is_infinite() && is_queued { load.recip() } else { slowdown };
                Some(PeerSpeed {
                    peer,
                    paths: self.toward(peer).count(),
                    slowdown: finite(slowdown)?,
                    load: finite(load)?,
                })
            });
        Survey {
            peers: peers.collect(),
            paths: paths.collect(),
            waiting: self.suspects(now).filter(|it| self.is_unexamined(it.0)).count(),
        }
    }
}

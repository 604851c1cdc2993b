//! The memory that a paced process shares with the daemon, and each side's half of its protocol.
//!
//! Each cache line has one writer, except for the flags that say who sleeps and for a slot's
//! [`Traits`], which seldom change. Every word stands alone, so a side that dies in mid-write leaves
//! nothing locked, and every index is checked or masked.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use super::mapping::{CacheLine, Mapping};
use super::protocol::{FlowId, Traits, VERSION};
use super::words;
use crate::clock::monotonic;
use rocecc_core::host::ProcessLimits;
use rocecc_core::pacer::{Grant, Progress};
use rocecc_core::paths::{Mode, Paths};
use rocecc_core::units::Rate;

/// The most flows of one connection. Only the pages in use take memory.
pub const MAX_FLOWS: u32 = 1 << 16;
/// How many reports may wait for the daemon.
pub const RING_LEN: u64 = 1024;

/// The daemon gives entries back this many at a time.
const RELEASE_BATCH: u64 = 64;

/// So many damaged reports in a row are stepped over.
const MOST_DAMAGED: u64 = 4;

// Lines go in pairs, because processors fetch them in pairs.
const HEADER: usize = 0;
const STARTING_GRANT: usize = 1;
const CLIENT_SLEEP: usize = 2;
/// The last heartbeat that the client saw. An older client leaves zero.
const HEARTBEAT_ECHO: usize = 3;
const DAEMON_SLEEP: usize = 4;
const CONSUMED: usize = 6;
const RING: usize = 8;
const SLOTS: usize = RING + RING_LEN as usize;
const LINES: usize = SLOTS + MAX_FLOWS as usize;

// The words of the header.
const SIGNATURE: usize = 0;
const HEARTBEAT: usize = 1;
const CAP: usize = 2;
const TRAFFIC_CLASS: usize = 3;
/// Zero is none, and is what an older daemon leaves here.
const DEFAULT_TRAFFIC_CLASS: usize = 4;

/// These bits. The two lowest stay clear, or the last release's library would wait for a path.
const PATHS: usize = 5;
const RELAYS_OFFERS: u64 = 1 << 2;
const USES_LANES: u64 = 1 << 3;
const REPLACES_LABELS: u64 = 1 << 4;
const READS_PATH_REPORTS: u64 = 1 << 5;

/// A slot's last word: the generation that it belongs to, and the flow's [`Traits`].
const TRAITS: usize = 7;

/// The word after the daemon's sleep flag.
const RUNG_AT: usize = 1;

const EXPECTED_SIGNATURE: u64 = u64::from_be_bytes(*b"rocecc\0\0") | VERSION as u64;
const NO_TRAFFIC_CLASS: u64 = u64::MAX;

const AWAKE: u64 = 0;
const ASLEEP: u64 = 1;
/// Limits changed since the client last woke.
const CHANGED: u64 = 2;

struct Layout(Mapping);

impl Layout {
    #[inline]
    fn line(&self, index: usize) -> &CacheLine {
        &self.0.lines()[index]
    }

    #[inline]
    fn word(&self, line: usize) -> &AtomicU64 {
        &self.line(line)[0]
    }

    /// An entry's first word is its [`label`], and is written last.
    #[inline]
    fn entry(&self, position: u64) -> &CacheLine {
        self.line(RING + (position % RING_LEN) as usize)
    }

    /// A slot's first word is the generation that the limits after it belong to.
    #[inline]
    fn slot(&self, flow: FlowId) -> Option<&CacheLine> {
        self.0.lines().get(SLOTS + flow.slot as usize)
    }

    fn read_for(&self, flow: FlowId, word: usize) -> u32 {
        let word = self.slot(flow).map_or(0, |slot| slot[word].load(Relaxed));
        if word >> 32 == u64::from(flow.generation) { word as u32 } else { 0 }
    }

    fn write_for(&self, flow: FlowId, word: usize, value: u32) {
        if let Some(slot) = self.slot(flow) {
            slot[word].store(u64::from(flow.generation) << 32 | u64::from(value), Relaxed);
        }
    }

    #[inline]
    fn grant(&self, flow: FlowId) -> Option<Grant> {
        let [generation, values @ ..] = self.slot(flow)?;
        (generation.load(Acquire) == u64::from(flow.generation))
            .then(|| words::to_grant(load(values)))
    }
}

/// Names a report's flow, and tells the report from the one that held its entry a lap earlier.
#[inline]
fn label(position: u64, flow: FlowId) -> u64 {
    position.wrapping_add(1) << 48 | u64::from(flow.slot as u16) << 32 | u64::from(flow.generation)
}

#[inline]
fn load<const N: usize>(words: &[AtomicU64]) -> [u64; N] {
    std::array::from_fn(|index| words[index].load(Relaxed))
}

#[inline]
fn store<const N: usize>(words: &[AtomicU64], values: [u64; N]) {
    for (word, value) in words.iter().zip(values) {
        word.store(value, Relaxed);
    }
}

/// The daemon's side. It trusts nothing that it reads.
pub struct DaemonMemory {
    layout: Layout,
    consumed: u64,
}

impl DaemonMemory {
    /// The memory, and the descriptor to hand to the client.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::create(LINES)?;
        let memory = Self { layout: Layout(mapping), consumed: 0 };
        memory.layout.line(HEADER)[SIGNATURE].store(EXPECTED_SIGNATURE, Relaxed);
        memory.set_limits(&ProcessLimits::NONE);
        Ok((memory, file))
    }

    /// Any new `count` tells the client that the control loop still runs.
    pub fn beat(&self, count: u64) {
        self.layout.line(HEADER)[HEARTBEAT].store(count, Relaxed);
    }

    /// The last `count` that the client says it has seen.
    pub fn echoed_beat(&self) -> Option<u64> {
        Some(self.layout.word(HEARTBEAT_ECHO).load(Relaxed)).filter(|&count| count != 0)
    }

    pub fn set_limits(&self, limits: &ProcessLimits) {
        let (header, paths) = (self.layout.line(HEADER), limits.paths);
        header[CAP].store(limits.cap.as_bps().to_bits(), Relaxed);
        header[TRAFFIC_CLASS].store(limits.class.map_or(NO_TRAFFIC_CLASS, u64::from), Relaxed);
        header[DEFAULT_TRAFFIC_CLASS].store(limits.default_class.unwrap_or(0).into(), Relaxed);
        let lanes = USES_LANES * u64::from(paths.mode == Mode::Move);
        let labels = REPLACES_LABELS * u64::from(paths.replace_labels);
        header[PATHS].store(RELAYS_OFFERS | READS_PATH_REPORTS | lanes | labels, Relaxed);
        store(self.layout.line(STARTING_GRANT), words::from_grant(limits.starting_grant));
    }

    #[inline]
    pub fn set_grant(&self, flow: FlowId, grant: Grant) {
        if let Some([generation, values @ ..]) = self.layout.slot(flow) {
            store(values, words::from_grant(grant));
            generation.store(flow.generation.into(), Release);
        }
    }

    /// What the client now reads for the flow, unless it has written there itself.
    #[inline]
    pub fn grant(&self, flow: FlowId) -> Option<Grant> {
        self.layout.grant(flow)
    }

    /// The default until the client has described the flow.
    pub fn traits(&self, flow: FlowId) -> Traits {
        words::to_traits(self.layout.read_for(flow, TRAITS))
    }

    /// Ends a batch of changes. True if the client sleeps and wants its doorbell rung.
    #[inline]
    pub fn announce_changes(&self) -> bool {
        self.layout.word(CLIENT_SLEEP).swap(CHANGED, SeqCst) == ASLEEP
    }

    #[inline]
    pub fn has_reports(&self) -> bool {
        self.report_at(self.consumed).is_some()
    }

    #[inline]
    fn report_at(&self, position: u64) -> Option<FlowId> {
        let word = self.layout.entry(position)[0].load(Acquire);
        let flow = FlowId { slot: u32::from((word >> 32) as u16), generation: word as u32 };
        (word == label(position, flow)).then_some(flow)
    }

    #[inline]
    pub fn next_report(&mut self) -> Option<(FlowId, Progress)> {
        let flow = self.report_at(self.consumed)?;
        let progress = words::to_progress(load(&self.layout.entry(self.consumed)[1..]));
        self.consumed = self.consumed.wrapping_add(1);
        // A client that waits on a full ring reads this line, and would take it at every store.
        if self.consumed.is_multiple_of(RELEASE_BATCH) {
            self.layout.word(CONSUMED).store(self.consumed, Release);
        }
        Some((flow, progress))
    }

    /// Gets the ring moving again if a stray write has stopped it. Call it now and then.
    pub fn mend_ring(&mut self) {
        let is_followed = (1..=MOST_DAMAGED)
            .any(|ahead| self.report_at(self.consumed.wrapping_add(ahead)).is_some());
        // In this order, since the client may be writing both now.
        if is_followed && !self.has_reports() {
            self.consumed = self.consumed.wrapping_add(1);
        }
        self.layout.word(CONSUMED).store(self.consumed, Release);
    }

    /// When the client says that it last rang, on the monotonic clock.
    pub fn rung_at(&self) -> Duration {
        Duration::from_nanos(self.layout.line(DAEMON_SLEEP)[RUNG_AT].load(Relaxed))
    }

    /// Asks for the doorbell at the next report. False if one waits already.
    pub fn prepare_to_sleep(&self) -> bool {
        self.layout.word(DAEMON_SLEEP).store(ASLEEP, Relaxed);
        fence(SeqCst);
        !self.has_reports()
    }
}

/// The paced process's side.
pub(super) struct ClientMemory {
    layout: Layout,
    produced: u64,
    /// Read again only when the ring seems full, which keeps its line with the daemon.
    consumed: u64,
}

impl ClientMemory {
    pub fn open(file: impl AsFd) -> io::Result<Self> {
        let mapping = Mapping::open(file)?;
        let lines = mapping.lines();
        if lines.len() != LINES || lines[HEADER][SIGNATURE].load(Relaxed) != EXPECTED_SIGNATURE {
            return Err(io::Error::other("the daemon's memory has another protocol version"));
        }
        Ok(Self { layout: Layout(mapping), produced: 0, consumed: 0 })
    }

    /// Reading it also shows the daemon that this process runs.
    pub fn heartbeat(&self) -> u64 {
        let count = self.layout.line(HEADER)[HEARTBEAT].load(Relaxed);
        self.layout.word(HEARTBEAT_ECHO).store(count, Relaxed);
        count
    }

    #[inline]
    pub fn cap(&self) -> Rate {
        words::to_rate(self.layout.line(HEADER)[CAP].load(Relaxed))
    }

    /// The class that the daemon gives a QP which asks for `own`, if it gives one.
    pub fn traffic_class(&self, own: u8) -> Option<u8> {
        let class = |word: usize| self.layout.line(HEADER)[word].load(Relaxed).try_into().ok();
        class(TRAFFIC_CLASS).or_else(|| class(DEFAULT_TRAFFIC_CLASS).filter(|_| own == 0))
    }

    pub fn starting_grant(&self) -> Grant {
        words::to_grant(load(self.layout.line(STARTING_GRANT)))
    }

    /// `None` until the daemon has taken the flow on.
    #[inline]
    pub fn grant(&self, flow: FlowId) -> Option<Grant> {
        self.layout.grant(flow)
    }

    #[inline(always)]
    pub fn holds_grant(&self, flow: FlowId, grant: &Grant) -> bool {
        let Some([generation, values @ ..]) = self.layout.slot(flow) else {
            return false;
        };
        let mut changes = generation.load(Relaxed) ^ u64::from(flow.generation);
        for (word, known) in values.iter().zip(&words::from_grant(*grant)) {
            changes |= word.load(Relaxed) ^ known;
        }
        changes == 0
    }

    pub fn set_traits(&self, flow: FlowId, traits: Traits) {
        self.layout.write_for(flow, TRAITS, words::from_traits(traits));
    }

    /// `None` if the daemon is too old to relay offers.
    #[inline]
    pub fn paths(&self) -> Option<Paths> {
        let word = self.layout.line(HEADER)[PATHS].load(Relaxed);
        let mode = if word & USES_LANES == 0 { Mode::Off } else { Mode::Move };
        let replace_labels = word & REPLACES_LABELS != 0;
        (word & RELAYS_OFFERS != 0).then_some(Paths { mode, replace_labels, ..Paths::OFF })
    }

    /// An older daemon hangs up on an update that it does not know.
    pub fn reads_path_reports(&self) -> bool {
        self.layout.line(HEADER)[PATHS].load(Relaxed) & READS_PATH_REPORTS != 0
    }

    /// False if the ring is full.
    #[inline]
    pub fn push(&mut self, flow: FlowId, progress: &Progress) -> bool {
        if self.produced.wrapping_sub(self.consumed) >= RING_LEN {
            self.consumed = self.layout.word(CONSUMED).load(Acquire);
            if self.produced.wrapping_sub(self.consumed) >= RING_LEN {
                return false;
            }
        }
        let [first, values @ ..] = self.layout.entry(self.produced);
        store(values, words::from_progress(progress));
        first.store(label(self.produced, flow), Release);
        self.produced = self.produced.wrapping_add(1);
        true
    }

    /// After a push: true, once per sleep, if the daemon wants its doorbell rung.
    #[inline]
    pub fn must_wake_daemon(&self) -> bool {
        fence(SeqCst);
        let sleep = self.layout.word(DAEMON_SLEEP);
        let asleep = sleep.load(Relaxed) == ASLEEP && sleep.swap(AWAKE, Relaxed) == ASLEEP;
        if asleep {
            self.layout.line(DAEMON_SLEEP)[RUNG_AT].store(monotonic().as_nanos() as u64, Relaxed);
        }
        asleep
    }

    /// Asks for the doorbell at the next change of limits. False if they changed already.
    pub fn prepare_to_sleep(&self) -> bool {
        let changed = self.layout.word(CLIENT_SLEEP).swap(ASLEEP, SeqCst) == CHANGED;
        if changed {
            self.mark_awake();
        }
        !changed
    }

    pub fn mark_awake(&self) {
        self.layout.word(CLIENT_SLEEP).swap(AWAKE, SeqCst);
    }
}

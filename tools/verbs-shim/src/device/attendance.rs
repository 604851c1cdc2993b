//! Whether the program polls a CQ often enough to release its own held work.

use rocecc_core::units::{Span, Time};

/// A program that may be sleeping on events is spinning if it polls so often between two counts.
/// Any other needs one poll.
const SPINNING_POLLS: u32 = 4;
/// Empty polls that come close together share one reading of the clock, about this often.
pub const READING_GAP: Span = Span::nanos(500);
const MOST_UNTIMED_POLLS: u8 = 31;

#[derive(Debug, Default)]
pub struct Attendance {
    has_events: bool,
    polls: u32,
    polls_at_pass: u32,
    polls_at_count: u32,
    counted_at: Time,
    is_spinning: bool,
    /// How many empty polls go by without the clock, and how many of those are left.
    stride: u8,
    untimed: u8,
}

impl Attendance {
    pub fn new(has_events: bool) -> Self {
        Self { has_events, ..Self::default() }
    }

    #[inline(always)]
    pub fn note_poll(&mut self) {
        self.polls = self.polls.wrapping_add(1);
    }

    /// For an empty poll while there is work to time or release.
    #[inline(always)]
    pub fn needs_clock(&mut self) -> bool {
        self.untimed = self.untimed.wrapping_sub(1);
        self.untimed == u8::MAX
    }

    /// The clock was read, this long after the last time.
    #[inline]
    pub fn note_reading(&mut self, gap: Span) {
        self.stride = match gap {
            _ if gap < READING_GAP / 2 => (self.stride * 2 + 1).min(MOST_UNTIMED_POLLS),
            _ if gap < READING_GAP * 2 => self.stride,
            _ => 0,
        };
        self.untimed = self.stride;
    }

    pub fn has_polled(&self) -> bool {
        self.polls != 0
    }

    /// For each pass of the thread. While that `is_watching` the CQ, a poll may only follow its event.
    ///
    /// Spinning is judged over a `period`, and not pass by pass. A thread that has taken over wakes
    /// so often that no pass would find the program back, and the two would fight for the lock.
    pub fn is_kept(&mut self, is_watching: bool, period: Span, now: Time) -> bool {
        if now >= self.counted_at + period {
            let needed = if self.has_events { SPINNING_POLLS } else { 1 };
            let before = std::mem::replace(&mut self.polls_at_count, self.polls);
            (self.is_spinning, self.counted_at) = (self.polls.wrapping_sub(before) >= needed, now);
        }
        let was_polled = std::mem::replace(&mut self.polls_at_pass, self.polls) != self.polls;
        self.is_spinning || (was_polled && !is_watching)
    }
}

#[test]
fn a_program_that_spins_again_gets_its_work_back_from_a_busy_thread() {
    let (mut attendance, period) = (Attendance::new(true), Span::micros(100));
    let mut pass = |micros: u64, polls: bool| {
        polls.then(|| attendance.note_poll());
        attendance.is_kept(true, period, Time::ZERO + Span::micros(micros))
    };
    assert!((0..200).all(|micros| !pass(micros, false)));
    assert!(
        (200..400).map(|micros| pass(micros, micros % 3 == 0)).skip(100).all(|is_kept| is_kept)
    );
    assert!(!(400..700).map(|micros| pass(micros, false)).skip(200).any(|is_kept| is_kept));
}

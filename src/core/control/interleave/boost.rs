//! `interleave = "unfair"`: a job pushes harder the nearer it is to the end of its phase, so the
//! one that is ahead gets further ahead, until their phases no longer meet.
//!
//! It wraps any algorithm, by scaling the flow's weight and the congestion that it is shown.
//! A larger increase alone would act too slowly for a phase of a few dozen RTTs.

use crate::cc::{Feedback, Path};
use crate::units::Bytes;

/// The factor at the start of a phase. It rises by 1. A lower one separates jobs sooner, but
/// leaves the link idle at times when they cannot be separated.
const FIRST_FACTOR: f64 = 0.8;

#[derive(Debug, Clone, Copy, Default)]
pub struct Boost {
    /// How far the job's phase has come, from 0 to 1; none for traffic with no rhythm.
    pub phase_progress: Option<f64>,
    /// The part of a CNP that is still to be passed on.
    owed_cnps: f64,
}

impl Boost {
    #[inline]
    pub fn factor(&self) -> f64 {
        self.phase_progress.map_or(1.0, |progress| FIRST_FACTOR + progress)
    }

    /// A ceiling on the window, which rises through the phase and always fills an empty path. It
    /// splits a queue unevenly even where marks are too rare to do so within one phase.
    #[inline]
    pub fn window(&self, path: &Path) -> Bytes {
        self.phase_progress.map_or(Bytes::MAX, |progress| path.full_window().scale(1.0 + progress))
    }

    /// The feedback as the algorithm should see it.
    #[inline]
    pub fn distort<'a>(&mut self, feedback: Feedback<'a>, path: &Path) -> Option<Feedback<'a>> {
        if self.phase_progress.is_none() {
            return Some(feedback);
        }
        let share = self.factor().recip();
        Some(match feedback {
            Feedback::Ack { rtt: Some(rtt) } if rtt > path.base_rtt => {
                Feedback::Ack { rtt: Some(path.base_rtt + (rtt - path.base_rtt).scale(share)) }
            }
            Feedback::Marked(bytes) => Feedback::Marked(bytes.scale(share)),
            Feedback::Cnp => {
                self.owed_cnps += share.min(1.0);
                if self.owed_cnps < 1.0 {
                    return None;
                }
                self.owed_cnps -= 1.0;
                feedback
            }
            _ => feedback,
        })
    }
}

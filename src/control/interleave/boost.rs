//! `interleave = "unfair"`: a job pushes harder the nearer it is to the end of its phase, so the
//! one that is ahead gets further ahead, until their phases no longer meet.
//!
//! It wraps any algorithm: the flow's weight grows, and its congestion signals are softened.
//! A larger increase alone would act too slowly for a phase of a few dozen RTTs.

use crate::cc::{Feedback, Path};
use crate::units::Bytes;

/// The factor at the end of a phase. It is 1 at the start, and for traffic with no rhythm.
const MAX_FACTOR: f64 = 3.0;

pub fn factor(phase_progress: Option<f64>) -> f64 {
    1.0 + (MAX_FACTOR - 1.0) * phase_progress.unwrap_or(0.0)
}

#[derive(Debug, Clone, Copy)]
pub struct Boost {
    factor: f64,
    /// The part of a CNP that is still to be passed on.
    owed_cnps: f64,
}

impl Default for Boost {
    fn default() -> Self {
        Self {
            factor: 1.0,
            owed_cnps: 0.0,
        }
    }
}

impl Boost {
    #[inline]
    pub fn set(&mut self, factor: f64) {
        self.factor = factor;
    }

    #[inline]
    pub fn factor(&self) -> f64 {
        self.factor
    }

    /// A ceiling on the window, which grows with the factor and always fills an empty path. It
    /// splits a queue unevenly even where marks are too rare to do so within one phase.
    #[inline]
    pub fn window(&self, path: &Path) -> Bytes {
        if self.factor == 1.0 {
            return Bytes::MAX;
        }
        path.full_window().scale((1.0 + self.factor) / 2.0)
    }

    /// The feedback as the algorithm should see it.
    #[inline]
    pub fn soften<'a>(&mut self, feedback: Feedback<'a>, path: &Path) -> Option<Feedback<'a>> {
        if self.factor == 1.0 {
            return Some(feedback);
        }
        let share = self.factor.recip();
        Some(match feedback {
            Feedback::Ack { rtt: Some(rtt) } if rtt > path.base_rtt => Feedback::Ack {
                rtt: Some(path.base_rtt + (rtt - path.base_rtt).scale(share)),
            },
            Feedback::Marked(bytes) => Feedback::Marked(bytes.scale(share)),
            Feedback::Cnp => {
                self.owed_cnps += share;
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

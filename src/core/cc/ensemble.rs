//! A weight for algorithms that react to marks: a flow of weight `n` runs as `n` flows of weight 1.
//!
//! A larger increase alone does little, since a faster flow also meets more marks, and neither its
//! rate nor its window may pass what fills the link. So the algorithm controls one `n`th of the
//! flow and is shown only that part's bytes and marks, and its limits are multiplied by `n`.

use super::{Algorithm, Context, Feedback, Limits, Path};
use crate::units::{Bytes, Span, Time};

pub(super) struct Ensemble {
    member: Box<dyn Algorithm>,
    members: f64,
    /// CNPs and echoes since the last that was passed on.
    notifications: f64,
    acked: Bytes,
    /// What was acknowledged when `members` last changed, and the member's part of that.
    counted: (Bytes, Bytes),
}

impl Ensemble {
    pub fn new(member: Box<dyn Algorithm>, members: f64) -> Self {
        Self {
            member,
            members,
            notifications: 0.0,
            acked: Bytes::ZERO,
            counted: Default::default(),
        }
    }

    fn part(&self, count: Bytes) -> Bytes {
        self.counted.1 + (count - self.counted.0).scale(self.members.recip())
    }

    fn part_of(&mut self, flow: &Context) -> Context {
        let (sent, acked) = (self.part(flow.sent), self.part(flow.acked));
        self.acked = flow.acked;
        Context { sent, acked, weight: flow.weight / self.members, ..*flow }
    }
}

impl Algorithm for Ensemble {
    fn on_feedback(&mut self, flow: &Context, feedback: Feedback<'_>) {
        if matches!(feedback, Feedback::Cnp | Feedback::Marked(_)) {
            self.notifications += 1.0;
            if self.notifications < self.members {
                return;
            }
            self.notifications -= self.members;
        }
        let part = self.part_of(flow);
        self.member.on_feedback(&part, feedback);
    }

    fn limits(&self, path: &Path) -> Limits {
        let Limits { rate, window } = self.member.limits(path);
        Limits {
            rate: (rate * self.members).min(path.link_rate),
            window: if window == Bytes::MAX { window } else { window.scale(self.members) },
        }
    }

    fn deadline(&self) -> Time {
        self.member.deadline()
    }

    fn on_timer(&mut self, flow: &Context) {
        let part = self.part_of(flow);
        self.member.on_timer(&part);
    }

    fn notification_gap(&self, path: &Path) -> Span {
        self.member.notification_gap(path).scale(self.members.recip())
    }

    fn set_members(&mut self, members: f64) -> bool {
        self.counted = (self.acked, self.part(self.acked));
        self.members = members;
        true
    }
}

//! Which of a CQ's events are the program's.
//!
//! While the CQ carries only completions that the program asked for, each event of the provider
//! is the program's. Otherwise events are *filtered*: one is passed on only if the program armed
//! the CQ and a completion that it can see has come since.

use crate::abi::Wc;

/// What a CQ is armed for. The later wakes for more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arm {
    Solicited,
    Next,
}

#[derive(Debug, Default)]
pub struct Notifier {
    /// The program's request, until it gets its event.
    wanted: Option<Arm>,
    /// How many of its earlier requests were answered by events that are still to be read. It may
    /// be too high, since mlx5 ignores an arming until the last event is read.
    unread: u32,
    /// What the provider is certainly armed for, or has raised an event for that is not yet read.
    armed: Option<Arm>,
    /// A completion has come that may answer `wanted`.
    answered: bool,
    filtered: bool,
}

impl Notifier {
    #[inline]
    pub fn is_filtered(&self) -> bool {
        self.filtered
    }

    /// The next completion of any kind raises an event.
    pub fn is_watching(&self) -> bool {
        self.filtered && self.armed == Some(Arm::Next)
    }

    /// The program is shown `wc`. A completion does not say whether it was solicited.
    #[inline]
    pub fn show(&mut self, wc: &Wc) {
        if let Some(wanted) = self.wanted {
            self.answered |= wanted == Arm::Next || wc.is_receive() || wc.failed();
        }
    }

    /// Call it before a post whose completion is hidden.
    #[inline]
    pub fn expect_hidden(&mut self) {
        self.filtered |= self.armed.or(self.wanted).is_some();
    }

    /// The program arms the CQ, which has just been drained. Returns whether it is owed an event
    /// for its previous request.
    pub fn request(&mut self, arm: Arm, has_hidden: bool) -> bool {
        let was_answered = std::mem::take(&mut self.answered);
        // A receive may not have been a solicited one.
        let has_ended = self.wanted.take_if(|&mut it| was_answered && it == Arm::Next).is_some();
        let is_owed = has_ended && self.filtered;
        self.unread = self.unread.saturating_add((was_answered && !is_owed).into());
        self.wanted = self.wanted.max(Some(arm));
        if was_answered && !is_owed {
            // The event that is on its way has used up the provider's arming.
            self.armed = None;
        }
        self.filtered = has_hidden || (self.filtered && self.armed.is_some());
        is_owed
    }

    /// How the provider must be armed, if it is not, to serve the program's request.
    pub fn arm_for_program(&mut self) -> Option<Arm> {
        // A filtered CQ has one event under way at most, after which it is armed again.
        let is_needed = !self.filtered || self.armed < self.wanted;
        let arm = self.wanted.filter(|_| is_needed)?;
        self.armed = self.armed.max(Some(arm));
        Some(arm)
    }

    /// The same for held work, which waits on completions. A program that wants only solicited
    /// events comes first, because afterwards nothing would tell those from the rest.
    pub fn arm_for_pacer(&mut self) -> Option<Arm> {
        if self.wanted == Some(Arm::Solicited) {
            return None;
        }
        self.filtered = true;
        (self.armed.replace(Arm::Next) != Some(Arm::Next)).then_some(Arm::Next)
    }

    /// The provider raised an event, and a filtered CQ was drained. True if it is the program's.
    pub fn on_event(&mut self) -> bool {
        let armed = self.armed.take();
        if self.unread > 0 {
            self.unread -= 1;
            return true;
        }
        // Only the provider knows whether a completion was solicited.
        self.answered |= !self.filtered || (armed == Some(Arm::Solicited) && self.wanted == armed);
        self.take_answer()
    }

    /// True, once, if a completion has answered the program's request.
    pub fn take_answer(&mut self) -> bool {
        let answered = std::mem::take(&mut self.answered);
        self.wanted.take_if(|_| answered);
        answered
    }

    /// Ends the filtering if nothing is hidden or held and no event of the library's can come.
    pub fn relax(&mut self, is_quiet: bool) {
        self.filtered &= !(is_quiet && self.armed.is_none());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SENT: Wc = Wc {
        id: 0,
        status: 0,
        opcode: 1,
        vendor_error: 0,
        len: 0,
        immediate: 0,
        qpn: 0,
        source_qpn: 0,
        flags: 0,
        pkey_index: 0,
        source_lid: 0,
        service_level: 0,
        path_bits: 0,
    };

    fn armed(arm: Arm, has_hidden: bool) -> Notifier {
        let mut notifier = Notifier::default();
        assert!(!notifier.request(arm, has_hidden));
        assert_eq!(notifier.arm_for_program(), Some(arm));
        notifier
    }

    #[test]
    fn with_nothing_hidden_every_event_is_the_programs() {
        let mut notifier = armed(Arm::Next, false);
        assert!(!notifier.is_filtered() && notifier.on_event());
        assert_eq!(notifier.arm_for_program(), None);
    }

    #[test]
    fn a_hidden_completion_neither_wakes_the_program_nor_uses_up_its_request() {
        let mut notifier = armed(Arm::Next, false);
        notifier.expect_hidden();
        assert!(!notifier.on_event());
        assert_eq!(notifier.arm_for_program(), Some(Arm::Next));
        notifier.show(&SENT);
        assert!(notifier.on_event());
        notifier.relax(true);
        assert!(!notifier.is_filtered());
    }

    #[test]
    fn the_pacers_events_do_not_reach_a_program_that_never_armed() {
        let mut notifier = Notifier::default();
        assert_eq!(notifier.arm_for_pacer(), Some(Arm::Next));
        notifier.show(&SENT);
        notifier.relax(true);
        assert!(!notifier.on_event());
    }

    #[test]
    fn arming_twice_around_a_completion_gives_two_events() {
        let mut notifier = armed(Arm::Next, true);
        notifier.show(&SENT);
        assert!(notifier.request(Arm::Next, true));
        assert!(!notifier.on_event());
        assert_eq!(notifier.arm_for_program(), Some(Arm::Next));
        notifier.show(&SENT);
        assert!(notifier.on_event());
    }

    #[test]
    fn the_provider_is_armed_again_after_any_event_however_often_it_was_armed_before() {
        for is_answered_between in [false, true] {
            let mut notifier = armed(Arm::Next, false);
            is_answered_between.then(|| notifier.show(&SENT));
            assert!(!notifier.request(Arm::Next, false));
            assert_eq!(notifier.arm_for_program(), Some(Arm::Next));
            assert!(notifier.on_event());
            notifier.expect_hidden();
            notifier.request(Arm::Next, true);
            assert_eq!(notifier.arm_for_program(), Some(Arm::Next));
        }
    }

    #[test]
    fn a_request_for_solicited_events_is_not_widened() {
        let mut notifier = armed(Arm::Solicited, true);
        assert_eq!(notifier.arm_for_pacer(), None);
        notifier.show(&SENT);
        assert!(!notifier.take_answer() && notifier.on_event());
    }
}

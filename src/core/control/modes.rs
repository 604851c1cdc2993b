//! Choices that a scenario and the daemon's config spell alike.

use crate::keyword_enum;

keyword_enum! {
    /// How periodic jobs that share a link are made to take turns.
    #[derive(Default)]
    pub enum Interleave {
        #[default]
        Off = "off",
        Unfair = "unfair",
        Priority = "priority",
        Schedule = "schedule",
    }
}

keyword_enum! {
    /// Which feedback the daemons may use.
    #[derive(Default)]
    pub enum Signals {
        #[default]
        All = "all",
        /// Only what a hardware NIC gives.
        Hardware = "hardware",
    }
}

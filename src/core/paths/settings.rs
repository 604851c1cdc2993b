//! The `[paths]` table, and the label that names a path.

use crate::document::{Invalid, within};
use crate::keyword_enum;
use crate::units::Span;
use rand::Rng;
use serde::{Deserialize, Serialize};
use std::num::NonZeroU16;

keyword_enum! {
    #[derive(Default)]
    pub enum Mode {
        #[default]
        Off = "off",
        /// A path is chosen when a QP connects.
        Place = "place",
        /// A connected QP is also moved off a congested or slow path.
        Move = "move",
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    pub mode: Mode,
    /// Whether a flow label that the program chose is replaced too.
    pub replace_labels: bool,
    /// For trying out a driver: busy flows move to a random path about this often.
    pub shuffle_every: Option<Span>,
}

impl Paths {
    pub fn check(&self) -> Result<(), Invalid> {
        let allowed = Span::micros(10)..=Span::secs(3_600);
        self.shuffle_every.map_or(Ok(()), |gap| within("shuffle_every", gap, allowed).map(drop))
    }
}

/// A flow label that is short enough to be the end of the UDP source port, on every driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(NonZeroU16);

const FIRST_PORT: u16 = 0xc000;

impl Label {
    /// `None` for 0, which leaves the choice to the NIC, and for what is too long.
    pub fn new(label: u16) -> Option<Self> {
        NonZeroU16::new(label).filter(|_| label & FIRST_PORT == 0).map(Self)
    }

    pub fn of_port(port: u16) -> Option<Self> {
        Self::new(port.checked_sub(FIRST_PORT)?)
    }

    pub fn get(self) -> u16 {
        self.0.get()
    }

    pub fn source_port(self) -> u16 {
        FIRST_PORT | self.get()
    }

    pub(super) fn draw(random: &mut impl Rng) -> Self {
        Self(NonZeroU16::MIN.saturating_add(random.random_range(0..!FIRST_PORT)))
    }
}

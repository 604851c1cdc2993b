//! The `[paths]` table, and the label that names a path.

use crate::keyword_enum;
use crate::units::Span;
use rand::Rng;
use serde::{Deserialize, Serialize};
use std::num::NonZeroU16;

keyword_enum! {
    #[derive(Default)]
    pub enum Mode {
        Off = "off",
        /// Large requests go over lanes. Stored settings may say `place`, which this has replaced.
        #[default]
        Move = "move" | "place",
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    pub mode: Mode,
    /// Whether a QP gets lanes although its program chose a flow label for it.
    pub replace_labels: bool,
    /// It has no effect, and is read only so that stored files open.
    #[serde(skip_serializing)]
    pub shuffle_every: Option<Span>,
}

impl Paths {
    pub const OFF: Self = Self { mode: Mode::Off, replace_labels: false, shuffle_every: None };
}

/// A flow label that is short enough to be the end of the UDP source port, on every driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(NonZeroU16);

const FIRST_PORT: u16 = 0xc000;

impl Label {
    pub fn get(self) -> u16 {
        self.0.get()
    }

    pub fn source_port(self) -> u16 {
        FIRST_PORT | self.get()
    }

    pub fn of_port(source_port: u16) -> Option<Self> {
        NonZeroU16::new(source_port & !FIRST_PORT).map(Self)
    }

    pub fn draw(random: &mut impl Rng) -> Self {
        Self(NonZeroU16::MIN.saturating_add(random.random_range(0..!FIRST_PORT)))
    }
}

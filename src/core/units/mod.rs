//! Rates, sizes and times as types, so that bits cannot pass for bytes.
//!
//! Each parses from the forms that people type (`25G`, `25 Gbps`, `16MiB`, `2us`), prints in a
//! form that parses back, and is a string in TOML and JSON. Arithmetic saturates.

mod bytes;
mod float;
mod rate;
mod text;
mod time;

pub use bytes::Bytes;
pub use rate::Rate;
pub use text::UnitError;
pub use time::{Span, Time};

/// What RoCEv2 over IPv4 adds to each packet's payload on the wire: preamble and gap 20,
/// Ethernet 18, IP 20, UDP 8, BTH 12, ICRC 4.
pub const PACKET_OVERHEAD: Bytes = Bytes::new(82);

/// The link capacity that one message of `payload` takes. An empty one is still a packet.
#[inline]
pub fn wire_bytes(payload: Bytes, mtu: Bytes) -> Bytes {
    payload + PACKET_OVERHEAD * payload.get().div_ceil(mtu.get().max(1)).max(1)
}

/// Saturating arithmetic for a newtype over `u64`.
macro_rules! quantity {
    ($name:ident) => {
        impl std::ops::Add for $name {
            type Output = Self;
            #[inline]
            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }
        impl std::ops::Sub for $name {
            type Output = Self;
            #[inline]
            fn sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }
        }
        impl std::ops::AddAssign for $name {
            #[inline]
            fn add_assign(&mut self, other: Self) {
                *self = *self + other;
            }
        }
        impl std::ops::SubAssign for $name {
            #[inline]
            fn sub_assign(&mut self, other: Self) {
                *self = *self - other;
            }
        }
        impl std::ops::Mul<u64> for $name {
            type Output = Self;
            #[inline]
            fn mul(self, factor: u64) -> Self {
                Self(self.0.saturating_mul(factor))
            }
        }
        impl std::ops::Div<u64> for $name {
            type Output = Self;
            #[inline]
            fn div(self, parts: u64) -> Self {
                Self(self.0 / parts.max(1))
            }
        }
        /// The ratio of two quantities.
        impl std::ops::Div for $name {
            type Output = f64;
            #[inline]
            fn div(self, other: Self) -> f64 {
                super::float::from_count(self.0) / super::float::from_count(other.0)
            }
        }
        impl std::iter::Sum for $name {
            fn sum<I: Iterator<Item = Self>>(items: I) -> Self {
                items.fold(Self(0), |sum, item| sum + item)
            }
        }
        impl $name {
            pub const ZERO: Self = Self(0);
            pub const MAX: Self = Self(u64::MAX);

            /// Multiplies by `factor`, rounding to nearest.
            #[inline]
            pub fn scale(self, factor: f64) -> Self {
                Self(super::float::to_count(super::float::from_count(self.0) * factor))
            }

            #[inline]
            pub fn is_zero(self) -> bool {
                self.0 == 0
            }
        }
    };
}
use quantity;

#[cfg(test)]
mod tests;

//! Between counts and floats. x86-64 converts only signed numbers in one instruction, and `as` on
//! a `u64` pays for the upper half of its range every time. These give the same results.

#[inline]
pub(super) fn from_count(count: u64) -> f64 {
    #[cold]
    #[inline(never)]
    fn huge(count: u64) -> f64 {
        count as f64
    }
    i64::try_from(count).map_or_else(|_| huge(count), |count| count as f64)
}

/// Rounds to the nearest, and saturates. NaN is zero.
#[inline]
pub(super) fn to_count(value: f64) -> u64 {
    #[cold]
    #[inline(never)]
    fn extreme(value: f64) -> u64 {
        value as u64
    }
    let count = (value + 0.5) as i64;
    if (0..i64::MAX).contains(&count) { count as u64 } else { extreme(value + 0.5) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(4096))]

        #[test]
        fn they_agree_with_the_casts(bits: u64, shift in 0..64u32) {
            let count = bits >> shift;
            prop_assert_eq!(from_count(count), count as f64);
            for value in [f64::from_bits(bits), count as f64, f64::NAN, f64::INFINITY, 2f64.powi(63)] {
                prop_assert_eq!(to_count(value), (value + 0.5) as u64);
            }
        }
    }
}

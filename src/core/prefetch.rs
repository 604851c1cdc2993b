//! A hint to the cache. A plain read would do the same, but holds up the instructions behind it.

#![allow(unsafe_code)]

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "newer compilers call the intrinsic safe")]
    // SAFETY: a prefetch never faults and changes nothing that a program can see, and every
    // x86-64 processor has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Asks for every line of `value`.
#[inline(always)]
pub fn prefetch_all<T: ?Sized>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    (0..size_of_val(value) + 63).step_by(64).for_each(|at| prefetch(start.wrapping_add(at)));
}

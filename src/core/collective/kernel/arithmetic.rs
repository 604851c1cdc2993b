//! Arithmetic on each type, free of branches so that it vectorises.

use std::marker::PhantomData;

/// A type that the CPU computes in.
pub trait Number: Copy {
    /// 64 bytes of them.
    type Line: Copy + AsMut<[Self]> + AsRef<[Self]>;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn larger(self, other: Self) -> Self;
    fn smaller(self, other: Self) -> Self;
    fn divided(self, by: u32) -> Self;
}

macro_rules! numbers {
    ($plus:ident, $times:ident, $larger:path, $smaller:path: $($number:ty => $wide:ty),*) => {$(
        impl Number for $number {
            type Line = [Self; 64 / size_of::<Self>()];
            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.$plus(other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self.$times(other) }
            #[inline(always)]
            fn larger(self, other: Self) -> Self { $larger(self, other) }
            #[inline(always)]
            fn smaller(self, other: Self) -> Self { $smaller(self, other) }
            #[inline(always)]
            fn divided(self, by: u32) -> Self { (self as $wide / by as $wide) as Self }
        }
    )*};
}

// `f32::max` would not do: on Arm it passes over a quiet NaN, but not over a signalling one.
#[inline(always)]
fn larger_number<T: PartialOrd + Copy>(a: T, b: T) -> T {
    let larger = if b > a { b } else { a };
    if a.partial_cmp(&a).is_none() { b } else { larger }
}

#[inline(always)]
fn smaller_number<T: PartialOrd + Copy>(a: T, b: T) -> T {
    let smaller = if b < a { b } else { a };
    if a.partial_cmp(&a).is_none() { b } else { smaller }
}

use std::ops::{Add, Mul};
numbers!(add, mul, larger_number, smaller_number: f32 => f32, f64 => f64);
numbers!(wrapping_add, wrapping_mul, Ord::max, Ord::min:
    i8 => i64, u8 => u32, i32 => i64, u32 => u32, i64 => i64, u64 => u64);

/// How a type lies in memory.
pub trait Stored {
    type Bits: Copy;
    type Number: Number;
    type Line: Copy + AsMut<[Self::Bits]> + AsRef<[Self::Bits]>;
    fn widen(bits: Self::Bits) -> Self::Number;
    fn narrow(number: Self::Number) -> Self::Bits;

    /// # Safety
    /// With `F16C`, the CPU has that extension.
    #[inline(always)]
    unsafe fn map_line<const F16C: bool>(
        a: Self::Line,
        b: Self::Line,
        apply: impl Fn(Self::Number, Self::Number) -> Self::Number,
    ) -> Self::Line {
        map_each::<Self>(a, b, apply)
    }
}

#[inline(always)]
fn map_each<S: Stored + ?Sized>(
    mut a: S::Line,
    b: S::Line,
    apply: impl Fn(S::Number, S::Number) -> S::Number,
) -> S::Line {
    for (a, b) in a.as_mut().iter_mut().zip(b.as_ref()) {
        *a = S::narrow(apply(S::widen(*a), S::widen(*b)));
    }
    a
}

pub struct Plain<N>(PhantomData<N>);

impl<N: Number> Stored for Plain<N> {
    type Bits = N;
    type Number = N;
    type Line = N::Line;

    #[inline(always)]
    fn widen(bits: N) -> N {
        bits
    }

    #[inline(always)]
    fn narrow(number: N) -> N {
        number
    }
}

/// bfloat16: the upper half of an `f32`. A word holds two, and taking them apart with a shift and
/// a mask spares the shuffles that widening each in order would need.
pub struct Brain;

impl Brain {
    /// Rounds the upper half to nearest, ties to even. A NaN stays one, since arithmetic on widened
    /// values gives it a zero lower half, and nothing carries.
    #[inline(always)]
    fn rounded(number: f32) -> u32 {
        let bits = number.to_bits();
        bits.wrapping_add(0x7fff + (bits >> 16 & 1))
    }
}

impl Stored for Brain {
    type Bits = u16;
    type Number = f32;
    type Line = [u16; 32];

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow(number: f32) -> u16 {
        (Self::rounded(number) >> 16) as u16
    }

    #[inline(always)]
    unsafe fn map_line<const F16C: bool>(
        a: [u16; 32],
        b: [u16; 32],
        apply: impl Fn(f32, f32) -> f32,
    ) -> [u16; 32] {
        const UPPER: u32 = 0xffff_0000;
        let (mut a, b): ([u32; 16], [u32; 16]) = (zerocopy::transmute!(a), zerocopy::transmute!(b));
        let on = |a, b| Self::rounded(apply(f32::from_bits(a), f32::from_bits(b)));
        for (a, b) in a.iter_mut().zip(b) {
            *a = on(*a & UPPER, b & UPPER) & UPPER | on(*a << 16, b << 16) >> 16;
        }
        zerocopy::transmute!(a)
    }
}

/// IEEE half precision.
pub struct Half;

/// The difference between the two formats' exponent biases, as a factor.
const REBIAS: f32 = f32::from_bits((127 + 112) << 23);

impl Stored for Half {
    type Bits = u16;
    type Number = f32;
    type Line = [u16; 32];

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        let (sign, rest) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
        // The multiplication also makes subnormals normal.
        let finite = (f32::from_bits(rest) * REBIAS).to_bits();
        f32::from_bits(sign | if rest >= 0x7c00 << 13 { rest | 0x7f80_0000 } else { finite })
    }

    #[inline(always)]
    fn narrow(number: f32) -> u16 {
        let (sign, size) = (number.to_bits() >> 16 & 0x8000, number.abs());
        let bits = size.to_bits();
        // Floats near a half are as far apart as subnormals, so the addition does the rounding.
        let subnormal = (size + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let normal = bits.wrapping_sub(112 << 23).wrapping_add(0xfff + (bits >> 13 & 1)) >> 13;
        let finite = if size < 1.0 / 16_384.0 { subnormal } else { normal };
        let special = if size.is_nan() { 0x7e00 } else { 0x7c00 };
        (sign | if size < 65_536.0 { finite } else { special }) as u16
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    unsafe fn map_line<const F16C: bool>(
        a: [u16; 32],
        b: [u16; 32],
        apply: impl Fn(f32, f32) -> f32,
    ) -> [u16; 32] {
        use std::arch::x86_64::{__m128i, _MM_FROUND_TO_NEAREST_INT};
        use std::arch::x86_64::{_mm256_cvtph_ps, _mm256_cvtps_ph};
        use zerocopy::transmute;
        if !F16C {
            return map_each::<Self>(a, b, apply);
        }
        let (mut a, b): ([__m128i; 4], [__m128i; 4]) = (transmute!(a), transmute!(b));
        for (a, b) in a.iter_mut().zip(b) {
            // SAFETY: the caller vouches for F16C.
            let wide = unsafe { [_mm256_cvtph_ps(*a), _mm256_cvtph_ps(b)] };
            let [mut x, y]: [[f32; 8]; 2] = transmute!(wide);
            for (x, y) in x.iter_mut().zip(y) {
                *x = apply(*x, y);
            }
            // SAFETY: as above.
            *a = unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(transmute!(x)) };
        }
        transmute!(a)
    }
}

//! Element-wise reduction, with the widest vectors that the CPU has.
//!
//! There is one loop, written over fixed-size arrays. The compiler turns it into vector code once
//! for each instruction set, and [`Kernel::new`] picks among them at run time.
#![allow(unsafe_code)]

mod arithmetic;
#[cfg(test)]
mod tests;

use super::{DataType, Operation};
use crate::prefetch::prefetch;
use arithmetic::{Brain, Half, Number, Plain, Stored};
use std::fmt;

/// An instruction set that this CPU has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Instructions(Set);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Set {
    /// What every CPU of the architecture has.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Instructions {
    /// From the narrowest to the widest.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let wider = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("f16c");
            let avx512 = avx2 && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            [avx2.then_some(Set::Avx2), avx512.then_some(Set::Avx512)]
        };
        #[cfg(not(target_arch = "x86_64"))]
        let wider: [Option<Set>; 0] = [];
        std::iter::once(Set::Baseline).chain(wider.into_iter().flatten()).map(Self)
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self(Set::Baseline))
    }
}

impl fmt::Display for Instructions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            Set::Baseline if cfg!(target_arch = "aarch64") => "NEON",
            Set::Baseline if cfg!(target_arch = "x86_64") => "SSE2",
            Set::Baseline => "scalar",
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => "AVX-512",
        })
    }
}

/// `out = a op b` over `bytes` of each. `out` is `a` or overlaps nothing, and none need be aligned.
#[derive(Clone, Copy)]
struct Operands {
    out: *mut u8,
    a: *const u8,
    b: *const u8,
    bytes: usize,
    divisor: u32,
}

type Loop = unsafe fn(Operands);

/// One operation on one type, over vectors given as bytes.
#[derive(Debug, Clone, Copy)]
pub struct Kernel {
    run: Loop,
    divisor: u32,
}

impl Kernel {
    /// For [`Operation::Avg`] it adds, then divides by `divisor`.
    pub fn new(with: Instructions, data: DataType, operation: Operation, divisor: u32) -> Self {
        let operation = match operation {
            Operation::Avg if divisor <= 1 => Operation::Sum,
            other => other,
        };
        let select = match data {
            DataType::I8 => select::<Plain<i8>>,
            DataType::U8 => select::<Plain<u8>>,
            DataType::I32 => select::<Plain<i32>>,
            DataType::U32 => select::<Plain<u32>>,
            DataType::I64 => select::<Plain<i64>>,
            DataType::U64 => select::<Plain<u64>>,
            DataType::F16 => select::<Half>,
            DataType::F32 => select::<Plain<f32>>,
            DataType::F64 => select::<Plain<f64>>,
            DataType::Bf16 => select::<Brain>,
        };
        Self { run: select(with.0, operation), divisor }
    }

    /// `out = a op b`. Panics unless the three are equally long.
    pub fn combine(&self, out: &mut [u8], a: &[u8], b: &[u8]) {
        assert!(out.len() == a.len() && a.len() == b.len());
        // SAFETY: the three are equally long, and `out` is borrowed uniquely.
        unsafe { self.combine_raw(out.as_mut_ptr(), a.as_ptr(), b.as_ptr(), b.len()) }
    }

    /// `out = out op b`. Panics unless the two are equally long.
    pub fn fold(&self, out: &mut [u8], b: &[u8]) {
        assert!(out.len() == b.len());
        let out = out.as_mut_ptr();
        // SAFETY: as in `combine`.
        unsafe { self.combine_raw(out, out, b.as_ptr(), b.len()) }
    }

    /// # Safety
    /// The arguments are as [`Operands`] describes.
    pub unsafe fn combine_raw(&self, out: *mut u8, a: *const u8, b: *const u8, bytes: usize) {
        // SAFETY: the loop reads each element before it writes it, and `Instructions` holds only
        // sets that the CPU has.
        unsafe { (self.run)(Operands { out, a, b, bytes, divisor: self.divisor }) }
    }
}

fn select<S: Stored>(set: Set, operation: Operation) -> Loop {
    fn build<S: Stored, const OPERATION: usize>(set: Set) -> Loop {
        match set {
            Set::Baseline => reduce::<S, OPERATION, false>,
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => reduce_avx2::<S, OPERATION>,
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => reduce_avx512::<S, OPERATION>,
        }
    }
    [build::<S, 0>, build::<S, 1>, build::<S, 2>, build::<S, 3>, build::<S, 4>][operation as usize](
        set,
    )
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn reduce_avx2<S: Stored, const OPERATION: usize>(operands: Operands) {
    // SAFETY: the caller's promises are passed on, and F16C is enabled here.
    unsafe { reduce::<S, OPERATION, true>(operands) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
unsafe fn reduce_avx512<S: Stored, const OPERATION: usize>(operands: Operands) {
    // SAFETY: as in `reduce_avx2`.
    unsafe { reduce::<S, OPERATION, true>(operands) }
}

/// # Safety
/// The operands are as [`Operands`] describes, and with `F16C` the CPU has that extension.
#[inline(always)]
unsafe fn reduce<S: Stored, const OPERATION: usize, const F16C: bool>(operands: Operands) {
    let Operands { out, a, b, bytes, divisor } = operands;
    let apply = |a: S::Number, b: S::Number| match Operation::ALL[OPERATION] {
        Operation::Sum => a.plus(b),
        Operation::Prod => a.times(b),
        Operation::Max => a.larger(b),
        Operation::Min => a.smaller(b),
        Operation::Avg => a.plus(b).divided(divisor),
    };
    let (line, element) = (size_of::<S::Line>(), size_of::<S::Bits>());
    let whole = bytes - bytes % line;
    // SAFETY: each access ends at or before `bytes`, and any bits are a valid number.
    unsafe {
        for at in (0..whole / line).map(|index| index * line) {
            if element == 2 || bytes > CACHED {
                prefetch(a.wrapping_add(at + AHEAD));
                prefetch(b.wrapping_add(at + AHEAD));
            }
            let load = |from: *const u8| from.add(at).cast::<S::Line>().read_unaligned();
            let result = S::map_line::<F16C>(load(a), load(b), apply);
            out.add(at).cast::<S::Line>().write_unaligned(result);
        }
        for at in (0..(bytes - whole) / element).map(|index| whole + index * element) {
            let load = |from: *const u8| S::widen(from.add(at).cast::<S::Bits>().read_unaligned());
            out.add(at).cast::<S::Bits>().write_unaligned(S::narrow(apply(load(a), load(b))));
        }
    }
}

/// The CPU's own prefetching stops at each page's end. The 16-bit types also take so many
/// instructions per line that it does not look far enough ahead to keep memory busy.
const AHEAD: usize = 2048;
/// Smaller vectors are probably in the cache, where asking only costs time.
const CACHED: usize = 1 << 20;

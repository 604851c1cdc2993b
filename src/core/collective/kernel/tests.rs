use super::*;
use crate::collective::Element;
use half::{bf16, f16};
use rand::{RngCore, SeedableRng};
use zerocopy::IntoBytes;

/// Compares every kernel with `expected` on random bits, so with NaNs, infinities and subnormals,
/// at an odd address and a length that leaves a tail.
fn check<T: Element + PartialEq + std::fmt::Debug>(expected: impl Fn(Operation, T, T) -> T) {
    let mut random = vec![0; 2 * 50_021 * size_of::<T>() + 1];
    rand_pcg::Pcg64::seed_from_u64(1).fill_bytes(&mut random);
    let (a, b) = random[1..].split_at(random.len() / 2);
    let read = |bytes: &[u8]| -> Vec<T> {
        bytes.chunks(size_of::<T>()).map(|it| T::read_from_bytes(it).unwrap()).collect()
    };
    for (with, &operation) in
        Instructions::available().flat_map(|with| Operation::ALL.iter().map(move |it| (with, it)))
    {
        let kernel = Kernel::new(with, T::TYPE, operation, 3);
        let (mut out, mut folded) = (vec![0; a.len()], a.to_vec());
        kernel.combine(&mut out, a, b);
        kernel.fold(&mut folded, b);
        assert!(out.as_bytes() == folded.as_bytes());
        for ((a, b), got) in read(a).into_iter().zip(read(b)).zip(read(&out)) {
            let want = expected(operation, a, b);
            let is_nan = |number: T| number.ne(&number);
            assert!(
                got == want || (is_nan(got) && is_nan(want)),
                "{with} {operation} of {a:?} and {b:?} is {got:?}, not {want:?}"
            );
        }
    }
}

macro_rules! float {
    ($operation:expr, $a:expr, $b:expr) => {
        match $operation {
            Operation::Sum => $a + $b,
            Operation::Prod => $a * $b,
            Operation::Max | Operation::Min if $a.is_nan() => $b,
            Operation::Max | Operation::Min if $b.is_nan() => $a,
            Operation::Max => $a.max($b),
            Operation::Min => $a.min($b),
            Operation::Avg => ($a + $b) / 3.0,
        }
    };
}

#[test]
fn floats_match_the_plain_formula() {
    check::<f32>(|operation, a, b| float!(operation, a, b));
    check::<f64>(|operation, a, b| float!(operation, a, b));
    check::<f16>(|operation, a, b| f16::from_f32(float!(operation, a.to_f32(), b.to_f32())));
    check::<bf16>(|operation, a, b| bf16::from_f32(float!(operation, a.to_f32(), b.to_f32())));
}

#[test]
fn integers_wrap() {
    macro_rules! integers {
        ($($integer:ty),*) => {$(
            check::<$integer>(|operation, a, b| match operation {
                Operation::Sum => a.wrapping_add(b),
                Operation::Prod => a.wrapping_mul(b),
                Operation::Max => a.max(b),
                Operation::Min => a.min(b),
                Operation::Avg => a.wrapping_add(b) / 3,
            });
        )*};
    }
    integers!(i8, u8, i32, u32, i64, u64);
}

//! Inputs whose reduction is exact in every type and in any order, and the result that they give.

use half::{bf16, f16};
use rocecc_core::collective::{DataType, Operation};

/// The values repeat after this many elements. It is prime, so a piece in the wrong place shows.
const PERIOD: usize = 1021;

/// How many ranks add to each element; the others give the operation's identity. Which ones they
/// are changes from element to element. With values up to 15, a sum fits even in an int8.
const CONTRIBUTORS: usize = 8;

/// One rank's input and the expected output, as one period of each.
pub struct Pattern {
    input: Vec<u8>,
    expected: Vec<u8>,
    element: usize,
}

impl Pattern {
    /// For up to `count` elements. Another `round` gives other values, so that stale ones show.
    pub fn new(
        data: DataType,
        operation: Operation,
        count: usize,
        rank: usize,
        ranks: usize,
        round: u64,
    ) -> Self {
        let (mut input, mut expected) = (Vec::new(), Vec::new());
        for index in 0..count.clamp(1, PERIOD) {
            let bits = scrambled(round * PERIOD as u64 + index as u64);
            let value = |place: usize| contribution(operation, bits, place);
            push(&mut input, data, value((rank + (bits >> 40) as usize) % ranks), 1);
            let values = (0..ranks.min(CONTRIBUTORS)).map(value);
            let result = match operation {
                Operation::Sum | Operation::Avg => values.sum(),
                Operation::Prod => values.product(),
                Operation::Max => values.fold(0, u8::max),
                Operation::Min => values.fold(u8::MAX, u8::min),
            };
            push(&mut expected, data, result, if operation == Operation::Avg { ranks } else { 1 });
        }
        Self { input, expected, element: data.size() }
    }

    pub fn fill(&self, input: &mut [u8]) {
        for period in input.chunks_mut(self.input.len()) {
            period.copy_from_slice(&self.input[..period.len()]);
        }
    }

    /// How many elements differ from the expected result.
    pub fn count_wrong(&self, output: &[u8]) -> u64 {
        let periods = output.chunks(self.expected.len());
        let differing = periods.filter(|period| !self.expected.starts_with(period));
        let pairs = differing
            .flat_map(|it| it.chunks(self.element).zip(self.expected.chunks(self.element)));
        pairs.filter(|(got, expected)| got != expected).count() as u64
    }
}

/// The finaliser of SplitMix64.
fn scrambled(seed: u64) -> u64 {
    let mix = |bits: u64, shift: u32, factor: u64| (bits ^ bits >> shift).wrapping_mul(factor);
    let bits = mix(mix(seed + 1, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

fn contribution(operation: Operation, bits: u64, place: usize) -> u8 {
    let drawn = (place < CONTRIBUTORS).then(|| ((bits >> (4 * place)) as u8 & 15).max(1));
    match operation {
        Operation::Sum | Operation::Avg | Operation::Max => drawn.unwrap_or(0),
        Operation::Min => drawn.unwrap_or(15),
        // Four factors up to 3 stay below 128.
        Operation::Prod => drawn.filter(|_| place < 4).map_or(1, |it| 1 + it % 3),
    }
}

fn push(bytes: &mut Vec<u8>, data: DataType, value: u8, divisor: usize) {
    let (whole, real) = (usize::from(value) / divisor, f32::from(value) / divisor as f32);
    match data {
        DataType::I8 | DataType::U8 => bytes.push(whole as u8),
        DataType::I32 | DataType::U32 => bytes.extend((whole as u32).to_ne_bytes()),
        DataType::I64 | DataType::U64 => bytes.extend((whole as u64).to_ne_bytes()),
        DataType::F16 => bytes.extend(f16::from_f32(real).to_ne_bytes()),
        DataType::Bf16 => bytes.extend(bf16::from_f32(real).to_ne_bytes()),
        DataType::F32 => bytes.extend(real.to_ne_bytes()),
        DataType::F64 => bytes.extend((f64::from(value) / divisor as f64).to_ne_bytes()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rocecc_core::collective::{Instructions, Kernel};

    const COUNT: usize = 2500;

    fn reduced(data: DataType, operation: Operation, ranks: usize) -> (Pattern, Vec<u8>) {
        let pattern = |rank| Pattern::new(data, operation, COUNT, rank, ranks, 7);
        let (mut output, mut input) = (vec![0; COUNT * data.size()], vec![0; COUNT * data.size()]);
        pattern(0).fill(&mut output);
        for rank in 1..ranks {
            pattern(rank).fill(&mut input);
            let divisor = if rank + 1 == ranks { ranks as u32 } else { 1 };
            Kernel::new(Instructions::best(), data, operation, divisor).fold(&mut output, &input);
        }
        (pattern(0), output)
    }

    #[test]
    fn a_right_result_passes_and_each_wrong_element_counts() {
        for (&data, &operation) in
            DataType::ALL.iter().flat_map(|data| Operation::ALL.iter().map(move |it| (data, it)))
        {
            for ranks in [1, 3, 300] {
                let (pattern, mut output) = reduced(data, operation, ranks);
                assert_eq!(pattern.count_wrong(&output), 0, "{data} {operation} on {ranks}");
                output[0] ^= 1;
                *output.last_mut().unwrap() ^= 1;
                assert_eq!(pattern.count_wrong(&output), 2);
            }
        }
    }

    #[test]
    fn a_result_in_the_wrong_place_shows() {
        let (pattern, mut output) = reduced(DataType::F32, Operation::Sum, 4);
        output.rotate_left(4096);
        assert!(pattern.count_wrong(&output) > COUNT as u64 * 9 / 10);
    }
}

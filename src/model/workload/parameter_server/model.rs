//! What is trained: least squares towards noisy targets, which differ by worker and iteration.

const LEARNING_RATE: f32 = 0.01;

pub(super) fn hash(a: u64, b: u64) -> u32 {
    let mixed = (a ^ b.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ (mixed >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as u32
}

pub(super) fn gradient(parameter: f32, position: usize, worker: usize, iteration: usize) -> f32 {
    let sample = hash(position as u64, ((iteration as u64) << 14) | worker as u64);
    parameter - sample as f32 / (1 << 24) as f32
}

/// The gradients come in the order of the workers, so that every partition rounds alike.
pub(super) fn step(parameter: f32, gradients: impl ExactSizeIterator<Item = f32>) -> f32 {
    let workers = gradients.len() as f32;
    parameter - LEARNING_RATE * gradients.sum::<f32>() / workers
}

/// One parameter after training in a single process.
pub(super) fn trained_alone(position: usize, workers: usize, iterations: usize) -> f32 {
    (0..iterations).fold(0.0, |parameter, iteration| {
        step(parameter, (0..workers).map(|worker| gradient(parameter, position, worker, iteration)))
    })
}

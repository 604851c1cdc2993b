use super::*;
use crate::units::Bytes;
use proptest::prelude::*;
use rand::{Rng, SeedableRng};
use zerocopy::IntoBytes;

/// A rank in a model of RDMA where writes overtake each other, and read their source only when
/// they are delivered.
struct Rank {
    run: Run,
    input: Vec<u8>,
    output: Vec<u8>,
    scratch: Vec<u8>,
    in_place: bool,
}

impl Rank {
    fn own(&self, source: Source) -> &[u8] {
        if source == Source::Input && !self.in_place { &self.input } else { &self.output }
    }

    fn act(&mut self, ranks: u32, mut send: impl FnMut(Piece)) {
        while let Some(action) = self.run.next_action() {
            match action {
                Action::Copy(bytes) => {
                    self.output[bytes.clone()].copy_from_slice(&self.input[bytes])
                }
                Action::Send(piece) => {
                    if let Some(at) = piece.staged_at {
                        let copy = self.own(piece.from)[piece.bytes.clone()].to_vec();
                        self.scratch[at..][..copy.len()].copy_from_slice(&copy);
                    }
                    send(piece);
                }
                Action::Combine(Combine { bytes, own, landed_at, completes }) => {
                    let divisor = if completes { ranks } else { 1 };
                    let own = self.own(own)[bytes.clone()].to_vec();
                    let landed = &self.scratch[landed_at..][..own.len()];
                    Kernel::new(Instructions::best(), DataType::U32, Operation::Avg, divisor)
                        .combine(&mut self.output[bytes], &own, landed);
                }
            }
        }
    }
}

/// Checks an average on every rank, and returns the most bytes that one of them sent.
fn average(schedule: Schedule, count: usize, ranks: usize, paths: usize, seed: u64) -> usize {
    let plan = Plan::new(schedule.clone(), ranks, count, 4, paths);
    let mut random = rand_pcg::Pcg64::seed_from_u64(seed);
    let inputs: Vec<Vec<u32>> =
        (0..ranks).map(|_| (0..count).map(|_| random.random_range(0..1 << 20)).collect()).collect();
    let in_place = seed.is_multiple_of(2);
    let mut all: Vec<Rank> = (inputs.iter().enumerate())
        .map(|(rank, input)| Rank {
            run: Run::new(plan.clone(), rank),
            input: input.as_bytes().to_vec(),
            output: if in_place { input.as_bytes().to_vec() } else { vec![0xee; 4 * count] },
            scratch: vec![0xdd; plan.scratch()],
            in_place,
        })
        .collect();
    let (mut flying, mut sent) = (Vec::new(), vec![0; ranks]);
    for (from, rank) in all.iter_mut().enumerate() {
        rank.act(ranks as u32, |piece| flying.push((from, piece)));
    }
    while !flying.is_empty() {
        let (from, piece) = flying.swap_remove(random.random_range(0..flying.len()));
        assert!(piece.label < MAX_LABEL && schedule.peers(piece.peer, ranks).contains(&from));
        sent[from] += piece.bytes.len();
        let bytes = match piece.staged_at {
            Some(at) => all[from].scratch[at..][..piece.bytes.len()].to_vec(),
            None => all[from].own(piece.from)[piece.bytes.clone()].to_vec(),
        };
        let peer = &mut all[piece.peer];
        match piece.to {
            Target::Scratch(at) => peer.scratch[at..][..bytes.len()].copy_from_slice(&bytes),
            Target::Output => peer.output[piece.bytes].copy_from_slice(&bytes),
        }
        assert!(peer.run.arrived(piece.label));
        peer.act(ranks as u32, |next| flying.push((piece.peer, next)));
    }
    let expected: Vec<u32> =
        (0..count).map(|at| inputs.iter().map(|it| it[at]).sum::<u32>() / ranks as u32).collect();
    assert!(all.iter().all(|rank| rank.run.is_done() && rank.output == expected.as_bytes()));
    sent.into_iter().max().unwrap()
}

proptest! {
    #![proptest_config(crate::testing::seeded(96))]

    #[test]
    fn every_schedule_is_right_in_any_order_of_arrival(
        ranks in 1usize..14,
        count in prop_oneof![0usize..20, 0usize..100_000],
        paths in 1usize..4,
        seed: u64,
    ) {
        average(Schedule::Ring, count, ranks, paths, seed);
        average(Schedule::Doubling, count, ranks, paths, seed);
        let backwards: Vec<usize> = (0..ranks).rev().collect();
        let clusters = backwards.chunks(1 + (seed >> 8) as usize % 5).map(<[_]>::to_vec).collect();
        average(Schedule::hierarchical(clusters).unwrap(), count, ranks, paths, seed);
    }
}

#[test]
fn lanes_are_reused_so_that_scratch_stays_bounded() {
    let count = 7_000_003;
    assert!(Plan::new(Schedule::Ring, 3, count, 4, 1).blocks > 32);
    let sent = average(Schedule::Ring, count, 3, 1, 2);
    assert!(sent.abs_diff(4 * count * 4 / 3) < 16, "the ring sends 2(n-1)/n of the vector");
    average(Schedule::hierarchical(vec![vec![0, 2], vec![1]]).unwrap(), count, 3, 1, 2);
    assert!(Plan::new(Schedule::Ring, 8, 1 << 32, 4, 1).scratch() <= 64 << 20);
}

#[test]
fn small_vectors_take_the_fewest_steps() {
    for ranks in [2, 4, 6, 64] {
        assert_eq!(Schedule::for_size(Bytes::new(8), ranks), Schedule::Doubling);
        assert_eq!(Schedule::for_size(Bytes::mib(1), ranks), Schedule::Ring);
    }
}

#[test]
fn clusters_must_partition_the_ranks() {
    for clusters in [vec![], vec![vec![0], vec![]], vec![vec![0], vec![0]], vec![vec![0], vec![2]]]
    {
        assert_eq!(Schedule::hierarchical(clusters), None);
    }
}

#[test]
fn pieces_go_where_there_is_room() {
    let choices = |spread| {
        let mut paths = Paths::new(spread, 3);
        [[0, 2], [0, 2], [9, 9], [0, 2]].map(|free| paths.choose(|path| free.contains(&path)))
    };
    assert_eq!(choices(Spread::Adaptive), [Some(0), Some(2), None, Some(0)]);
    assert_eq!(choices(Spread::Even), [Some(0), Some(1), Some(2), Some(0)]);
}

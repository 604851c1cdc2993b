use proptest::prelude::*;
use rand::{Rng as _, SeedableRng};
use rand_pcg::Pcg64;

use super::*;

fn residual(threshold: f64) -> Condition {
    Condition { fold: Fold::Sum, threshold, bounds: Some(0.0..=f64::INFINITY) }
}

/// Runs ranks and delivers notes in a random order. Returns each rank's decisions.
fn decisions(
    clusters: &[Vec<usize>],
    condition: &Condition,
    rounds: &[Vec<f64>],
    seed: u64,
) -> Vec<Vec<bool>> {
    let count = clusters.concat().len();
    let mut ranks: Vec<_> = (0..count)
        .map(|rank| Conditional::new(clusters, rank, condition.clone()).unwrap())
        .collect();
    let (mut decided, mut begun) = (vec![Vec::new(); count], vec![0; count]);
    let (mut in_flight, mut random) = (Vec::new(), Pcg64::seed_from_u64(seed));
    for _ in 0..1_000_000 {
        if ranks.iter().all(Conditional::is_closed) {
            assert!(in_flight.is_empty());
            return decided;
        }
        let mut rank = random.random_range(0..count);
        if !in_flight.is_empty() && random.random_bool(0.4) {
            let (from, to, note): (_, usize, Note) =
                in_flight.swap_remove(random.random_range(0..in_flight.len()));
            rank = to;
            ranks[to].receive(from, Note::from_bytes(&note.to_bytes()).unwrap());
        } else if decided[rank].len() == rounds.len() {
            ranks[rank].finish();
        } else if begun[rank] == decided[rank].len() {
            ranks[rank].contribute(rounds[begun[rank]][rank]).unwrap();
            begun[rank] += 1;
        }
        decided[rank].extend(ranks[rank].take_decision());
        in_flight.extend(ranks[rank].take_notes().into_iter().map(|(to, note)| (rank, to, note)));
    }
    panic!("the ranks never finished");
}

#[test]
fn only_an_undecided_cluster_uses_the_long_link() {
    for (value, decision, notes) in [(1.5, Some(true), 0), (0.2, None, 2), (1.0, None, 2)] {
        let mut leader = Conditional::new(&[vec![0], vec![1]], 0, residual(1.0)).unwrap();
        leader.contribute(value).unwrap();
        assert_eq!((leader.take_decision(), leader.take_notes().len()), (decision, notes));
    }
}

#[test]
fn a_leader_runs_only_so_far_ahead() {
    let mut leader = Conditional::new(&[vec![0], vec![1]], 0, residual(1.0)).unwrap();
    let mut round = || {
        leader.contribute(2.0).unwrap();
        leader.take_decision()
    };
    assert_eq!(std::iter::from_fn(&mut round).count() as u64, MAX_LEAD);
    leader.receive(1, Note::Progress { round: 1, subscribed: false });
    assert_eq!(leader.take_decision(), Some(true));
}

#[test]
fn a_series_longer_than_the_lead_ends() {
    let rounds = vec![vec![2.0, 0.5]; 3 * MAX_LEAD as usize];
    let decided = decisions(&[vec![0], vec![1]], &residual(1.0), &rounds, 1);
    assert_eq!(decided, vec![vec![true; rounds.len()]; 2]);
}

#[test]
fn a_broken_promise_is_refused() {
    let mut member = Conditional::new(&[vec![0, 1]], 1, residual(1.0)).unwrap();
    for value in [-1.0, f64::NAN, f64::INFINITY] {
        assert!(member.contribute(value).is_err());
    }
    assert!(Conditional::new(&[vec![0, 1], vec![1]], 0, residual(1.0)).is_err());
}

proptest! {
    #![proptest_config(crate::testing::seeded(300))]

    #[test]
    fn every_decision_is_that_of_a_full_allreduce(
        clusters in prop::sample::select(vec![
            vec![vec![0, 1, 2], vec![3, 4]],
            vec![vec![4], vec![2, 0], vec![1], vec![3]],
            vec![vec![0, 1, 2, 3, 4]],
        ]),
        fold in prop::sample::select(vec![Fold::Sum, Fold::Min, Fold::Max]),
        bounds in prop::sample::select(vec![None, Some(0.0..=0.7), Some(-0.1..=f64::INFINITY)]),
        // Tenths do not add up exactly, so many sums land a rounding error from the threshold.
        tenths in prop::collection::vec(prop::collection::vec(0..7u8, 5), 1..40),
        threshold in 0..20u8,
        seed: u64,
    ) {
        let condition = Condition { fold, threshold: f64::from(threshold) / 10.0, bounds };
        let rounds: Vec<Vec<_>> = tenths.iter().map(|round| round.iter().map(|&n| f64::from(n) / 10.0).collect()).collect();
        let total = |values: &Vec<f64>| fold.over(clusters.iter().map(|ranks| fold.over(ranks.iter().map(|&rank| values[rank]))));
        let expected: Vec<_> = rounds.iter().map(|values| total(values) > condition.threshold).collect();
        prop_assert_eq!(decisions(&clusters, &condition, &rounds, seed), vec![expected; 5]);
    }
}

//! Learning what each server can do, after FlexPara (Wang et al., INFOCOM 2019). The model and the
//! procedure are our own: server `i` takes `k_i * share^b`, with one exponent for all.

use super::partition::{afresh, loads, relieved, slowest};
use super::{Layout, Move, VALUE};
use rocecc_core::units::{Bytes, Rate, Span};

/// The weight of the newest iteration in a server's time.
const SMOOTHING: f64 = 0.5;
/// A share must change by about this much to say anything about the exponent.
const TELLING_CHANGE: f64 = 0.1;
/// A smaller predicted gain is within the model's error.
const LEAST_GAIN: f64 = 0.03;
/// A move must repay its transfer within this many iterations.
const HORIZON: usize = 10;

pub(super) struct Planner {
    link_rate: Rate,
    /// Each server's latest share, and its smoothed time for that.
    latest: Vec<Option<(f64, f64)>>,
    /// The sums of a regression of the change in log time on the change in log share.
    products: f64,
    squares: f64,
}

impl Planner {
    pub fn new(servers: usize, link_rate: Rate) -> Self {
        // One slight observation of a linear law, until real ones outweigh it.
        let prior = TELLING_CHANGE * TELLING_CHANGE;
        Self { link_rate, latest: vec![None; servers], products: prior, squares: prior }
    }

    fn exponent(&self) -> f64 {
        (self.products / self.squares).clamp(0.5, 3.0)
    }

    fn predict(&self, server: usize, share: usize) -> f64 {
        self.latest[server]
            .map_or(0.0, |(known, time)| time * (share as f64 / known).powf(self.exponent()))
    }

    /// Takes how long each server took over its share in `layout`.
    pub fn observe(&mut self, layout: &Layout, times: &[Span]) {
        let shares = loads(&layout.sizes(), &layout.owners, layout.servers);
        for (server, (share, time)) in shares.into_iter().zip(times).enumerate() {
            self.learn(server, share, time.max(&Span::nanos(1)).as_secs_f64());
        }
    }

    fn learn(&mut self, server: usize, share: usize, mut time: f64) {
        if let Some((old_share, old_time)) = self.latest[server] {
            let change = (share as f64 / old_share).ln();
            if change.abs() >= TELLING_CHANGE {
                self.products += change * (time / old_time).ln();
                self.squares += change * change;
            } else {
                time = SMOOTHING * time + (1.0 - SMOOTHING) * self.predict(server, share);
            }
        }
        self.latest[server] = Some((share as f64, time));
    }

    /// The moves that pay within the `iterations` left to gain from them.
    pub fn moves(&self, layout: &Layout, iterations: usize) -> Vec<Move> {
        let (sizes, servers) = (layout.sizes(), layout.servers);
        let time = |server, share| self.predict(server, share);
        let finish = |owners: &[usize]| slowest(&loads(&sizes, owners, servers), &time).1;
        let now = finish(&layout.owners);
        let appraise = |owners: Vec<usize>| {
            let saving = now - finish(&owners);
            let moves: Vec<_> = owners
                .into_iter()
                .enumerate()
                .filter(|&(block, server)| layout.owners[block] != server)
                .collect();
            let bytes = moves.iter().map(|&(block, _)| (sizes[block] * VALUE) as u64).sum();
            let profit = saving * iterations.min(HORIZON) as f64
                - (Bytes::new(bytes) / self.link_rate).as_secs_f64();
            (saving > LEAST_GAIN * now && profit > 0.0).then_some((profit, moves))
        };
        let candidates = [
            relieved(&sizes, layout.owners.clone(), servers, &time),
            afresh(&sizes, servers, &time),
        ];
        let best = candidates.into_iter().filter_map(appraise).max_by(|a, b| a.0.total_cmp(&b.0));
        best.map(|(_, moves)| moves).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponent_is_learnt_from_one_move() {
        let mut planner = Planner::new(2, Rate::gbps(100.0));
        for (server, share) in [(0, 45), (1, 45), (0, 72), (1, 18)] {
            planner.learn(server, share, [1.0, 4.0][server] * (share * share) as f64);
        }
        assert!((planner.exponent() - 2.0).abs() < 0.02);
        assert!((planner.predict(0, 60) / 3600.0 - 1.0).abs() < 0.01);
        assert!((planner.predict(1, 30) / 3600.0 - 1.0).abs() < 0.01);
    }
}

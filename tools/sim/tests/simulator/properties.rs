//! What must hold on any fabric, under any algorithm and endpoint.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rocecc_core::cc::Name;
use rocecc_core::units::{Bytes, Rate};
use rocecc_model::scenario::Scenario;
use rocecc_model::workload::Workload;
use rocecc_sim::{Observer, Sample, simulate};

#[derive(Default)]
struct Audit {
    acknowledged: Bytes,
    sampled: Bytes,
    rates: Vec<Rate>,
    smallest_window: Option<Bytes>,
}

impl Observer for Audit {
    fn progress(&mut self, bytes: Bytes) {
        self.acknowledged += bytes;
    }

    fn wants_flows(&self) -> bool {
        true
    }

    fn flow(&mut self, sample: &Sample) {
        self.sampled += sample.bytes;
        self.rates.push(sample.limits.rate);
        self.smallest_window =
            Some(sample.limits.window.min(self.smallest_window.unwrap_or(Bytes::MAX)));
    }
}

fn pick(choices: &'static [&'static str]) -> impl Strategy<Value = &'static str> {
    prop::sample::select(choices)
}

prop_compose! {
    fn fabric()(
        shape in pick(&["topology = 'star'", "topology = 'dumbbell'", "topology = 'clos'\ntors = 4\nspines = 2"]),
        rates in (1..=800u32, 1..=800u32),
        delay in 0..5_000u32,
        mtu in pick(&["256", "1024", "4096"]),
        buffer in 64..4_096u32,
        losses in pick(&["pfc = true", "pfc = true", "pfc = false", "loss = 0.01"]),
    ) -> String {
        format!(
            "[fabric]\nhosts = 8\n{shape}\nlink_rate = '{}G'\ntrunk_rate = '{}G'\nlink_delay = '{delay}ns'\n\
             mtu = {mtu}\nbuffer = '{buffer}KiB'\n{losses}\n",
            rates.0, rates.1
        )
    }
}

prop_compose! {
    fn control()(
        endpoint in pick(&["userspace", "userspace", "nic"]),
        transport in pick(&["hardware", "rxe"]),
        signals in pick(&["all", "hardware"]),
        delay in pick(&["0us", "1us", "100us"]),
        chunk in 1..100u32,
    ) -> String {
        format!(
            "[control]\nendpoint = '{endpoint}'\ntransport = '{transport}'\nsignals = '{signals}'\n\
             loop_delay = '{delay}'\nchunk = '{chunk}KiB'\n"
        )
    }
}

prop_compose! {
    /// Sizes are such that the payload of each kind is known exactly.
    fn job()(kind in 0..4, units in 1..3_000u32, qps in 1..4, paced in prop::bool::weighted(0.9)) -> String {
        let size = units * 224;
        let keys = match kind {
            0 => format!("kind = 'incast'\nfrom = '1-7'\nto = 0\nsize = {size}\nqps = {qps}"),
            1 => format!("kind = 'alltoall'\nhosts = '0-7'\nsize = {size}\nqps = {qps}\niterations = 2"),
            2 => format!("kind = 'allreduce'\nhosts = [0, 4, 1, 7]\nsize = {size}\nqps = {qps}\niterations = 2"),
            _ => "kind = 'flows'\ndistribution = 'FbHdp'\nload = 0.3\nduration = '30us'".to_owned(),
        };
        format!("{keys}\npaced = {paced}\n")
    }
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(4791), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_flow_ends_with_its_bytes_and_within_its_limits(
        fabric in fabric(),
        control in control(),
        jobs in [job(), job()],
        cc in prop::sample::select(Name::ALL),
        seed: u64,
    ) {
        let text = format!("{fabric}{control}[[job]]\nname = 'a'\n{}[[job]]\nname = 'b'\n{}", jobs[0], jobs[1]);
        let scenario = Scenario::from_text("random.toml", &text, &[]).unwrap();
        let mut audit = Audit::default();
        let run = simulate(&scenario, cc, seed, &mut audit).unwrap();

        let payload: Bytes = Workload::all(&scenario, seed).iter().map(Workload::total_bytes).sum();
        prop_assert_eq!((audit.acknowledged, audit.sampled), (payload, payload));
        if scenario.fabric.pfc && scenario.fabric.loss == 0.0 {
            prop_assert_eq!((run.drops, run.retransmits), (Some(0), Some(0)));
        }
        let may_be_unlimited = cc == Name::None || scenario.jobs.iter().any(|job| !job.paced);
        for rate in audit.rates {
            let is_bounded = rate <= scenario.fabric.link_rate || (may_be_unlimited && rate == Rate::UNLIMITED);
            prop_assert!(rate > Rate::ZERO && is_bounded, "{}", rate);
        }
        prop_assert!(audit.smallest_window > Some(Bytes::ZERO));
    }
}

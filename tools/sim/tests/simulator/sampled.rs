//! A run with its flows' samples, for tests of who gets what and when.

use rocecc_core::units::{Bytes, Span};
use rocecc_model::report::Run;
use rocecc_model::scenario::Scenario;
use rocecc_sim::{Observer, Sample, simulate_sending};
use std::ops::Range;

/// Two jobs fill one port for 11 ms, with Soft-RoCE's window.
pub const TWO_SENDERS: &str = "
    fabric = { hosts = 3, link_rate = '25G' }
    control = { transport = 'rxe' }
    job = [{ name = 'a', kind = 'incast', from = [1], to = 0, size = '16MiB' },
           { name = 'b', kind = 'incast', from = [2], to = 0, size = '16MiB' }]";

#[derive(Default)]
pub struct Samples(Vec<Sample>);

impl Observer for Samples {
    fn wants_flows(&self) -> bool {
        true
    }

    fn flow(&mut self, sample: &Sample) {
        self.0.push(*sample);
    }
}

impl Samples {
    pub fn during(&self, micros: Range<u64>) -> impl Iterator<Item = &Sample> {
        let times = Span::micros(micros.start)..Span::micros(micros.end);
        self.0.iter().filter(move |sample| times.contains(&sample.at.since_zero()))
    }

    /// The first job's share of all that was delivered.
    pub fn share(&self, micros: Range<u64>) -> f64 {
        let all: Bytes = self.during(micros.clone()).map(|sample| sample.bytes).sum();
        self.during(micros).filter(|it| it.job == 0).map(|it| it.bytes).sum::<Bytes>() / all
    }

    pub fn longest_rtt(&self, micros: Range<u64>) -> Span {
        self.during(micros).map(|sample| sample.rtt).max().unwrap()
    }
}

pub fn run(text: &str, settings: &[&str], send_sizes: &[Bytes]) -> (Run, Samples) {
    let overrides: Vec<_> = settings.iter().map(|text| text.parse().unwrap()).collect();
    let scenario = Scenario::from_text("swift.toml", text, &overrides).unwrap();
    let mut samples = Samples::default();
    let run =
        simulate_sending(&scenario, send_sizes, scenario.control.cc, 1, &mut samples).unwrap();
    (run.with_ideal_times(&scenario), samples)
}

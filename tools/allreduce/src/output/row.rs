//! One result, in the columns of nccl-tests.

use crate::args::Args;
use crate::benchmark::{Iterations, Measurement};
use rocecc::communicator::Reduction;
use rocecc_core::collective::Schedule;
use serde::Serialize;
use std::time::{SystemTime, UNIX_EPOCH};

#[derive(Debug, Serialize)]
pub struct Row {
    size: usize,
    count: usize,
    #[serde(rename = "type")]
    data: &'static str,
    redop: &'static str,
    algorithm: &'static str,
    pub out_of_place: Figures,
    pub in_place: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    unix_time: Option<u64>,
}

/// Bandwidths are in GB/s.
#[derive(Debug, Serialize)]
pub struct Figures {
    time_us: f64,
    algbw: f64,
    pub busbw: f64,
    /// Summed over the ranks; `None` if nothing was checked.
    pub wrong: Option<u64>,
    /// As rank 0 saw them.
    #[serde(flatten)]
    iterations: Option<Iterations>,
}

impl Row {
    /// `ranks` is not empty. They reduce in groups of `group_size`.
    pub fn new(
        args: &Args,
        reduction: &Reduction,
        schedule: &Schedule,
        ranks: &[[Measurement; 2]],
        group_size: usize,
    ) -> Self {
        let (size, count) = (reduction.count * reduction.data.size(), ranks.len() as f64);
        let figures = |place: usize| {
            let times = ranks.iter().map(|rank| rank[place].time_us);
            let time_us = match args.average {
                0 => ranks[0][place].time_us,
                1 => times.sum::<f64>() / count,
                2 => times.fold(f64::INFINITY, f64::min),
                _ => times.fold(0.0, f64::max),
            };
            let algbw = if time_us > 0.0 { size as f64 / time_us / 1e3 } else { 0.0 };
            let wrong = (args.check > 0).then(|| ranks.iter().map(|rank| rank[place].wrong).sum());
            let busbw = algbw * 2.0 * (group_size as f64 - 1.0) / group_size as f64;
            Figures { time_us, algbw, busbw, wrong, iterations: ranks[0][place].iterations }
        };
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self {
            size,
            count: reduction.count,
            data: reduction.data.name(),
            redop: reduction.operation.name(),
            algorithm: schedule.name(),
            out_of_place: figures(0),
            in_place: figures(1),
            unix_time: args.report_timestamps.then_some(now.as_secs()),
        }
    }

    /// The mean of out of place and in place.
    pub fn busbw(&self) -> f64 {
        (self.out_of_place.busbw + self.in_place.busbw) / 2.0
    }

    /// The lines above the results. Optional columns come last, so that the others keep their place.
    pub fn headings(args: &Args) -> String {
        let mut lines = [
            format!("#{:51}{:^33}{:^33}", "", "out-of-place", "in-place"),
            format!(
                "#       size         count      type   redop    root{0}{0}",
                "     time   algbw   busbw  #wrong"
            ),
            format!(
                "#        (B)    (elements){:26}{1}{1}",
                "", "     (us)  (GB/s)  (GB/s)        "
            ),
        ];
        if args.per_iter_timing {
            lines[0] += &format!("{:^35}{:^35}", "out-of-place", "in-place");
            lines[1] += &"      min      max      p99      cv".repeat(2);
            lines[2] += &"     (us)     (us)     (us)     (%)".repeat(2);
        }
        if args.report_timestamps {
            lines[1] += "   timestamp";
        }
        lines.map(|line| line.trim_end().to_owned()).join("\n")
    }

    pub fn line(&self) -> String {
        let Self { size, count, data, redop, .. } = self;
        let mut fields = vec![format!("{size:12}  {count:12}  {data:>8}  {redop:>6}  {:6}", -1)];
        let both = [&self.out_of_place, &self.in_place];
        for it in both {
            let wrong = it.wrong.map_or("N/A".to_owned(), |wrong| wrong.to_string());
            fields.extend([
                fitted(it.time_us, 7),
                fitted(it.algbw, 6),
                fitted(it.busbw, 6),
                format!("{wrong:>6}"),
            ]);
        }
        for it in both.iter().filter_map(|it| it.iterations) {
            fields.extend([it.min_us, it.max_us, it.p99_us].map(|time| fitted(time, 7)));
            fields.push(fitted(100.0 * it.cv, 6));
        }
        fields.extend(self.unix_time.map(|time| time.to_string()));
        fields.join("  ")
    }
}

/// With two decimals, or as many as fit.
fn fitted(value: f64, width: usize) -> String {
    let with = |decimals: usize| format!("{value:width$.decimals$}");
    [2, 1].map(with).into_iter().find(|text| text.len() <= width).unwrap_or_else(|| with(0))
}

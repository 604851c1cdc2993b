//! Each reference case, replayed, beside what ns-3 made of it.

use crate::{change, file, print_header, print_row};
use anyhow::Context;
use rayon::prelude::*;
use rocecc_core::cc::Name;
use rocecc_sim::Replay;

const ALGORITHMS: [Name; 6] =
    [Name::Dcqcn, Name::Dctcp, Name::Timely, Name::Hpcc, Name::HpccPint, Name::None];

pub fn print() -> anyhow::Result<()> {
    print_header(&[
        "case",
        "algorithm",
        "mean FCT, us",
        "median slowdown",
        "p99 slowdown",
        "pauses, ours / ns-3",
    ]);
    for case in ["incast8", "stagger4", "websearch32"] {
        let folder = file("reference").join(case);
        let replay = Replay::load(&folder.join("topology.txt"), &folder.join("flow.txt"), None)?;
        let expected: serde_json::Value =
            std::fs::read_to_string(folder.join("expected.json"))?.parse()?;
        let outcomes: Vec<_> =
            ALGORITHMS.par_iter().map(|&cc| replay.run(cc, 1, &mut ())).collect();
        for outcome in outcomes {
            let run = outcome?.run;
            let (flows, theirs) = (run.flows.context("no flow ended")?, &expected[run.cc.as_str()]);
            let cell = |ours: f64, key: &str| {
                format!("{ours:.2} ({})", change(ours, theirs[key].as_f64().unwrap_or(f64::NAN)))
            };
            print_row(&[
                case.to_owned(),
                format!("`{}`", run.cc),
                cell(flows.fct_mean_us, "fct_mean_us"),
                cell(flows.slowdown_p50, "slowdown_p50"),
                cell(flows.slowdown_p99, "slowdown_p99"),
                format!("{} / {}", run.pfc_pauses.unwrap_or(0), theirs["pfc_pauses"]),
            ]);
        }
    }
    Ok(())
}

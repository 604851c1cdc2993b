//! Replays each reference case, and prints it beside what ns-3 made of it, as a Markdown table.

use anyhow::Context;
use rayon::prelude::*;
use rocecc_core::cc::Name;
use rocecc_sim::Replay;
use std::path::Path;

const ALGORITHMS: [Name; 6] =
    [Name::Dcqcn, Name::Dctcp, Name::Timely, Name::Hpcc, Name::HpccPint, Name::None];

fn main() -> anyhow::Result<()> {
    println!(
        "| case | algorithm | mean FCT, us | median slowdown | p99 slowdown | pauses, ours / ns-3 |"
    );
    println!("|---|---|--:|--:|--:|--:|");
    for case in ["incast8", "stagger4", "websearch32"] {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("reference").join(case);
        let replay = Replay::load(&folder.join("topology.txt"), &folder.join("flow.txt"), None)?;
        let expected: serde_json::Value =
            std::fs::read_to_string(folder.join("expected.json"))?.parse()?;
        let outcomes: Vec<_> =
            ALGORITHMS.par_iter().map(|&cc| replay.run(cc, 1, &mut ())).collect();
        for outcome in outcomes {
            let run = outcome?.run;
            let (flows, theirs) = (run.flows.context("no flow ended")?, &expected[run.cc.as_str()]);
            let cell = |ours: f64, key: &str| {
                let change = ours / theirs[key].as_f64().unwrap_or(f64::NAN) - 1.0;
                // Adding zero turns -0.0 into 0.0.
                format!("{ours:.2} ({:+.1}%)", (change * 1e3).round() / 10.0 + 0.0)
            };
            println!(
                "| {case} | `{}` | {} | {} | {} | {} / {} |",
                run.cc,
                cell(flows.fct_mean_us, "fct_mean_us"),
                cell(flows.slowdown_p50, "slowdown_p50"),
                cell(flows.slowdown_p99, "slowdown_p99"),
                run.pfc_pauses.unwrap_or(0),
                theirs["pfc_pauses"],
            );
        }
    }
    Ok(())
}

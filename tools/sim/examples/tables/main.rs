//! Prints the comparisons that `docs/simulator.md` names, as Markdown:
//! `cargo run --release -p rocecc-sim --example tables -- ns3|facc|delay`.

mod delay;
mod facc;
mod ns3;

use clap::{Parser, ValueEnum};
use rocecc_model::scenario::{Override, Scenario};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, ValueEnum)]
enum Table {
    /// Replays beside ns-3's results
    Ns3,
    /// FACC beside DCQCN, TIMELY and HPCC
    Facc,
    /// What loop delay and chunk size cost
    Delay,
}

#[derive(Parser)]
struct Arguments {
    table: Table,
}

fn main() -> anyhow::Result<()> {
    match Arguments::parse().table {
        Table::Ns3 => ns3::print(),
        Table::Facc => facc::print(),
        Table::Delay => delay::print(),
    }
}

/// A file of this package.
fn file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn scenario(path: &str, settings: &[String]) -> anyhow::Result<Scenario> {
    let parse = |text: &String| text.parse::<Override>().map_err(anyhow::Error::msg);
    let overrides: Vec<_> = settings.iter().map(parse).collect::<Result<_, _>>()?;
    Ok(Scenario::load(&file(path), &overrides)?)
}

fn print_header(columns: &[impl AsRef<str>]) {
    print_row(columns);
    println!("|{}", "---|".repeat(columns.len()));
}

fn print_row(cells: &[impl AsRef<str>]) {
    let cells: Vec<&str> = cells.iter().map(AsRef::as_ref).collect();
    println!("| {} |", cells.join(" | "));
}

/// How `ours` differs from `theirs`.
fn change(ours: f64, theirs: f64) -> String {
    // Adding zero turns -0.0 into 0.0.
    format!("{:+.1}%", ((ours / theirs - 1.0) * 1e3).round() / 10.0 + 0.0)
}

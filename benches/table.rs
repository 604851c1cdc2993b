//! Prints the rows that the benchmarks wrote as one table, and saves them as JSON.
//!
//! Usage: `table ROWS [JSON]`, where `ROWS` holds a [`Row`] on each line.

use rocecc_core::bench::Row;
use std::error::Error;

/// Four significant digits, or all before the point.
fn figure(value: f64) -> String {
    let decimals = 3 - value.abs().max(1e-3).log10().floor().min(3.0) as i32;
    format!("{value:.*}", decimals as usize)
}

fn main() -> Result<(), Box<dyn Error>> {
    // Cargo adds a flag of its own.
    let mut paths = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let lines = std::fs::read_to_string(paths.next().ok_or("run this through `make bench`")?)?;
    let rows: Vec<Row> = lines.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;

    println!("| what | ours | peer | unit | ratio | spread | target | holds |");
    println!("|---|--:|--:|---|--:|--:|---|---|");
    for row in &rows {
        let ratio =
            row.peer.filter(|peer| *peer != 0.0).map(|peer| format!("{:.3}", row.ours / peer));
        println!(
            "| {} | {} | {} | {} | {} | {:.1}% | {} | {} |",
            row.name,
            figure(row.ours),
            row.peer.map(figure).unwrap_or_default(),
            row.unit,
            ratio.unwrap_or_default(),
            row.spread * 100.0,
            row.target,
            if row.holds { "yes" } else { "NO" },
        );
    }
    println!("\n{} of {} rows hold.", rows.iter().filter(|row| row.holds).count(), rows.len());

    if let Some(path) = paths.next().filter(|path| !path.is_empty()) {
        let json = serde_json::to_string_pretty(&serde_json::json!({ "rows": rows }))?;
        std::fs::write(&path, json + "\n")
            .map_err(|error| format!("cannot write {path}: {error}"))?;
    }
    Ok(())
}

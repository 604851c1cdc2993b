//! `rocecc-allreduce` and the communicator.

mod failures;
mod library;
mod results;
mod setup;

use crate::harness::{Background, Lab, Output};

/// The fields of each result line.
fn rows(stdout: &str) -> Vec<Vec<&str>> {
    let complete = stdout.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let results = complete.filter(|line| !line.starts_with('#'));
    results.map(|line| line.split_whitespace().collect()).collect()
}

/// Asserts that a run printed `count` results, and checked them all.
#[track_caller]
fn assert_right(stdout: &str, count: usize) {
    let rows = rows(stdout);
    assert_eq!(rows.len(), count, "{stdout}");
    assert!(rows.iter().all(|row| row.len() == 13 && row[8] == "0" && row[12] == "0"), "{stdout}");
    assert_says(stdout, &["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : "]);
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

#[track_caller]
fn assert_fails(output: Output, status: i32, parts: &[&str]) {
    assert_eq!(output.status, status, "{output:?}");
    assert_says(&output.stderr, parts);
}

/// Starts a rank on the host of the same number, as torchrun would.
fn rank(lab: &Lab, rank: usize, ranks: usize, flags: &str) -> Background {
    lab.spawn(&format!(
        "RANK={rank} WORLD_SIZE={ranks} LOCAL_RANK={rank} MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 \
         exec rocecc-allreduce {flags}"
    ))
}

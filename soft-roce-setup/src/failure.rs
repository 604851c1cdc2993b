//! Exit statuses: 2 for bad input, 1 for anything else that fails.

use std::fmt::{self, Display};

/// An error that the user can mend by changing a flag or a file.
#[derive(Debug)]
pub struct BadInput(String);

impl Display for BadInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadInput {}

pub fn bad_input(message: impl Display) -> anyhow::Error {
    BadInput(message.to_string()).into()
}

/// Prints the error, if there is one, and gives the exit status.
pub fn status(outcome: anyhow::Result<u8>) -> u8 {
    outcome.unwrap_or_else(|error| {
        eprintln!("rocecc-lab: {error:#}");
        if error.is::<BadInput>() { 2 } else { 1 }
    })
}

pub fn cannot_write(path: &std::path::Path, error: std::io::Error) -> anyhow::Error {
    bad_input(format!("cannot write {}: {error}", path.display()))
}

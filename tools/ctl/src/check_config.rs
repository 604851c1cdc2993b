//! `rocecc check-config`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use rocecc::client::config::{Config, DEFAULT_PATH};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "FILE", default_value = DEFAULT_PATH)]
    file: PathBuf,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let settings = Config::load(&args.file)?.settings();
    writeln!(std::io::stdout(), "{} is valid: {settings}", args.file.display())?;
    Ok(ExitCode::SUCCESS)
}

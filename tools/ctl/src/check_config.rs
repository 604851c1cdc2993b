//! `rocecc check-config`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use rocecc_client::config::{Config, DEFAULT_PATH};

#[derive(clap::Args)]
pub struct Args {
    /// Read with the drop-ins in FILE.d, as the daemon reads it
    #[arg(value_name = "FILE", default_value = DEFAULT_PATH)]
    file: PathBuf,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let config = Config::load(&args.file)?;
    for warning in roceccd::warnings(&config) {
        writeln!(std::io::stderr(), "rocecc: warning: {warning}")?;
    }
    let settings = config.settings();
    writeln!(std::io::stdout(), "{} is valid: {settings}", args.file.display())?;
    Ok(ExitCode::SUCCESS)
}

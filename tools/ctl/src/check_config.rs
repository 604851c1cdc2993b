//! `rocecc check-config`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use rocecc_client::config::{DEFAULT_PATH, FullConfig};

#[derive(clap::Args)]
pub struct Args {
    /// Read with the drop-ins in FILE.d, as the daemon reads it
    #[arg(value_name = "FILE", default_value = DEFAULT_PATH)]
    file: PathBuf,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let config = FullConfig::load(&args.file)?;
    for warning in roceccd::warnings(&config) {
        writeln!(std::io::stderr(), "rocecc: warning: {warning}")?;
    }
    let settings = config.settings();
    let job_rules: String = config.job_rules.iter().map(|rule| format!("; {rule}")).collect();
    writeln!(std::io::stdout(), "{} is valid: {settings}{job_rules}", args.file.display())?;
    Ok(ExitCode::SUCCESS)
}

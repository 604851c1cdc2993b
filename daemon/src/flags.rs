//! The command line, which overrides the config file.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use rocecc_client::config::{Config, DEFAULT_PATH, listening_address};
use rocecc_core::cc;
use rocecc_core::document::Error;

/// Decides the rate and window of every paced RoCE flow on this host.
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "roceccd", version)]
pub struct Flags {
    /// The config file, read before the drop-ins in FILE.d [default: /etc/rocecc/roceccd.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve only this device; may be repeated [default: every RoCE device]
    #[arg(long, visible_alias = "ib-dev", value_name = "DEVICE", value_delimiter = ',')]
    device: Vec<String>,
    /// The algorithm [default: swift]
    #[arg(long, value_name = "NAME")]
    cc: Option<cc::Name>,
    /// Where to serve /metrics [default: 127.0.0.1:14791]
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = listening_address)]
    metrics: Option<SocketAddr>,
    /// Also log each connection
    #[arg(short, long)]
    pub(crate) verbose: bool,
}

impl Flags {
    pub(crate) fn load_config(&self) -> Result<Config, Error> {
        let mut config = match &self.config {
            Some(path) => Config::load(path)?,
            None => Config::load_optional(Path::new(DEFAULT_PATH))?,
        };
        if let Some(cc) = self.cc {
            config.check_cc(cc).map_err(|reason| Error::new("--cc", reason))?;
            config.cc = cc;
        }
        if !self.device.is_empty() {
            config.devices.clone_from(&self.device);
        }
        config.metrics = self.metrics.unwrap_or(config.metrics);
        Ok(config)
    }
}

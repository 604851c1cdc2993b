//! Which devices a command is for.

use std::path::Path;
use std::process::ExitCode;

use anyhow::bail;
use rocecc_client::status::DeviceStatus;
use rocecc_client::{admin, run_dir};

use crate::BadInput;

#[derive(Clone, Debug, clap::Args)]
pub struct Devices {
    /// Only this device; may be repeated [default: every device that a daemon serves]
    #[arg(long, visible_alias = "ib-dev", value_name = "DEVICE", value_delimiter = ',')]
    pub device: Vec<String>,
}

impl Devices {
    pub fn includes(&self, device: &String) -> bool {
        self.device.is_empty() || self.device.contains(device)
    }

    /// The chosen devices, all of which have a socket.
    pub fn names(&self) -> anyhow::Result<Vec<String>> {
        let served = admin::devices(&run_dir());
        if served.is_empty() {
            bail!(
                "no socket in {}: roceccd is not running, or has found no RoCE device; try `systemctl status roceccd`",
                run_dir().display()
            );
        }
        if let Some(unknown) = self.device.iter().find(|name| !served.contains(name)) {
            bail!(BadInput(format!(
                "--device: no daemon serves {unknown}; allowed: {}",
                served.join(", ")
            )));
        }
        Ok(if self.device.is_empty() { served } else { self.device.clone() })
    }

    /// Asks every device, even when one fails. Returns the answers, and the exit status.
    pub fn ask_each(
        &self,
        ask: impl Fn(&Path, &str) -> Result<DeviceStatus, admin::Error>,
    ) -> anyhow::Result<(Vec<DeviceStatus>, ExitCode)> {
        let (mut answers, mut exit) = (Vec::new(), ExitCode::SUCCESS);
        for device in self.names()? {
            match ask(&run_dir(), &device) {
                Ok(status) => answers.push(status),
                Err(admin::Error::Refused(reason)) => {
                    exit = crate::report(&BadInput(format!("{device}: {reason}")).into());
                }
                Err(error) => exit = crate::report(&anyhow::anyhow!("{device}: {error}")),
            }
        }
        Ok((answers, exit))
    }
}

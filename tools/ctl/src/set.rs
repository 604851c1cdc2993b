//! `rocecc set`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::bail;
use clap::builder::BoolishValueParser;
use clap::{ArgAction, ArgGroup};
use rocecc::cc;
use rocecc::client::admin;
use rocecc::client::settings::{Cap, Change, Rule, Weight};

use crate::BadInput;
use crate::daemons::Devices;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true)))]
#[command(group(ArgGroup::new("selector").multiple(true).conflicts_with_all(["cc", "observe_only"])))]
pub struct Args {
    #[command(flatten)]
    devices: Devices,
    /// The algorithm, for present and future flows
    #[arg(long, value_name = "NAME", group = "change")]
    cc: Option<cc::Name>,
    /// Caps the payload of a device's flows, or of the selected ones: 10Gbps, or none
    #[arg(long, value_name = "RATE", group = "change")]
    max_rate: Option<Cap>,
    /// Decide and report as usual, but delay nothing
    #[arg(long, value_name = "BOOL", group = "change", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    observe_only: Option<bool>,
    /// The selected flows' share, against flows of weight 1
    #[arg(long, value_name = "NUMBER", group = "change", requires = "selector")]
    weight: Option<Weight>,
    /// First drops every earlier change, and so returns to the config file
    #[arg(long, group = "change")]
    reset: bool,
    /// Selects a job by name; `train*` selects all that start so
    #[arg(long, value_name = "NAME", group = "selector")]
    job: Option<String>,
    /// Selects a user's flows, by name or number
    #[arg(long, value_name = "USER", group = "selector")]
    user: Option<String>,
    /// Selects a traffic class: the whole TOS byte, such as 106
    #[arg(long, visible_alias = "tclass", value_name = "CLASS", group = "selector")]
    traffic_class: Option<u8>,
}

impl Args {
    fn change(&self) -> anyhow::Result<Change> {
        let Self { cc, max_rate, observe_only, weight, reset, traffic_class, .. } = *self;
        let rule = Rule {
            job: self.job.clone(),
            user: self.user.clone(),
            traffic_class,
            weight,
            max_rate,
        };
        if rule.selects_the_same_as(&Rule::default()) {
            return Ok(Change { reset, cc, max_rate, observe_only, policy: Vec::new() });
        }
        if let Err(problem) = rule.check() {
            bail!(BadInput(problem.into()));
        }
        Ok(Change { reset, policy: vec![rule], ..Change::default() })
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let change = args.change()?;
    let (changed, exit) =
        args.devices.ask_each(|run_dir, device| admin::set(run_dir, device, &change))?;
    for status in changed {
        writeln!(std::io::stdout(), "{}: {}", status.device, status.settings)?;
    }
    Ok(exit)
}

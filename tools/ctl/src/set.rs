//! `rocecc set`.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, ArgGroup};
use rocecc_client::admin;
use rocecc_client::settings::{Cap, Change, DefaultClass, Priority, Rule, Weight};
use rocecc_core::cc;

use crate::BadInput;
use crate::daemons::Devices;
use crate::status::hours_and_minutes;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("change").required(true).multiple(true)))]
#[command(group(ArgGroup::new("selector").multiple(true).conflicts_with_all(["default_traffic_class", "paths"])))]
pub struct Args {
    #[command(flatten)]
    devices: Devices,
    /// The algorithm, for present and future flows of the device, or of the selected jobs
    #[arg(long, value_name = "NAME", group = "change")]
    cc: Option<cc::Name>,
    /// Caps the payload of a device's flows, or of the selected ones: 10Gbps, or none
    #[arg(long, value_name = "RATE", group = "change")]
    max_rate: Option<Cap>,
    /// Measure and report, but delay nothing of the device, or of the selected jobs
    #[arg(long, value_name = "BOOL", group = "change", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    observe_only: Option<bool>,
    /// The class for QPs that choose none, from their next connection: a TOS byte such as 106, or none
    #[arg(long, value_name = "CLASS", group = "change")]
    default_traffic_class: Option<DefaultClass>,
    /// move spreads large requests over several paths, for the device or the selected jobs; off does not
    #[arg(long, value_name = "MODE", group = "change")]
    paths: Option<rocecc_core::paths::Mode>,
    /// The class for all QPs that the selected jobs connect from now on: a TOS byte, or none
    #[arg(long, value_name = "CLASS", group = "change", requires = "selector")]
    class: Option<DefaultClass>,
    /// Each selected job's claim at a receiver's port, against jobs of share 1, however many flows it has
    #[arg(long, value_name = "NUMBER", group = "change", requires = "selector")]
    share: Option<Weight>,
    /// normal; background takes what others leave; latency has others keep the queue short
    #[arg(long, value_name = "NAME", group = "change", requires = "selector")]
    priority: Option<Priority>,
    /// Each selected flow's claim, against flows of weight 1
    #[arg(long, value_name = "NUMBER", group = "change", requires = "selector")]
    weight: Option<Weight>,
    /// Switches the job between enforcing and observing for this long, and keeps what is faster; see `rocecc trial`
    #[arg(long, value_name = "TIME", value_parser = duration, group = "change", requires = "job", conflicts_with_all = ["user", "traffic_class", "observe_only", "remove", "lasts"])]
    trial: Option<Duration>,
    /// First drops every earlier change, and so returns to the config file
    #[arg(long, group = "change")]
    reset: bool,
    /// Drops the rule that was set for exactly the selected flows, and the job's trial
    #[arg(long, group = "change", requires = "selector", conflicts_with_all = ["weight", "max_rate", "share", "priority", "cc", "class", "paths", "observe_only", "reset", "lasts"])]
    remove: bool,
    /// The daemon takes the change back after this time: 90s, 10m, 2h or 1d
    #[arg(long = "for", value_name = "TIME", value_parser = duration)]
    lasts: Option<Duration>,
    /// Selects a job by name, in which `*` stands for any text
    #[arg(long, value_name = "NAME", group = "selector")]
    job: Option<String>,
    /// Selects a user's flows, by name or number
    #[arg(long, value_name = "USER", group = "selector")]
    user: Option<String>,
    /// Selects a traffic class: the whole TOS byte, such as 106
    #[arg(long, visible_alias = "tclass", value_name = "CLASS", group = "selector")]
    traffic_class: Option<u8>,
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[number.len()..] {
        "s" | "sec" | "secs" | "second" | "seconds" => Some(1.0),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60.0),
        "h" | "hr" | "hrs" | "hour" | "hours" => Some(3_600.0),
        "d" | "day" | "days" => Some(86_400.0),
        _ => None,
    };
    let seconds = unit.zip(number.trim().parse::<f64>().ok()).map(|(unit, count)| unit * count);
    (seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()))
        .filter(|duration| Change::DURATIONS.contains(duration))
        .ok_or_else(|| "write one number and its unit, from 1s to 30d, such as 90s or 10m".into())
}

impl Args {
    fn change(&self) -> anyhow::Result<Change> {
        let Self {
            cc, max_rate, observe_only, weight, share, priority, class, traffic_class, ..
        } = *self;
        let Self { reset, default_traffic_class, paths, lasts, .. } = *self;
        let (job, user) = (self.job.clone(), self.user.clone());
        let rule = Rule {
            job,
            user,
            traffic_class,
            weight,
            max_rate,
            share,
            priority,
            cc,
            class,
            observe_only,
            paths,
        };
        let trial = self.job.clone().zip(self.trial);
        let change = Change { reset, default_traffic_class, lasts, trial, ..Change::default() };
        change.check_trial().map_err(|problem| BadInput(format!("--trial: {problem}")))?;
        Ok(if self.remove {
            Change { remove: Some(rule), ..change }
        } else if self.trial.is_some() && !rule.has_effect() {
            change
        } else if rule.selects_the_same_as(&Rule::default()) {
            Change { cc, max_rate, observe_only, paths, ..change }
        } else {
            rule.check().map_err(|problem| BadInput(problem.into()))?;
            Change { policy: vec![rule], ..change }
        })
    }
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let change = args.change()?;
    let (changed, exit) =
        args.devices.ask_each(|run_dir, device| admin::set(run_dir, device, &change))?;
    for status in changed {
        let class = status.default_traffic_class.get();
        let class = class.map(|class| format!("; default traffic class {class}"));
        let lasts = args.lasts.map(|lasts| format!("; for {}", hours_and_minutes(lasts.as_secs())));
        let paths =
            (status.paths != Default::default()).then(|| format!("; paths {}", status.paths));
        let trial =
            args.trial.map(|it| format!("; a trial of {}", hours_and_minutes(it.as_secs())));
        let remarks: String = [class, paths, lasts, trial].into_iter().flatten().collect();
        writeln!(std::io::stdout(), "{}: {}{remarks}", status.device, status.settings)?;
        status.warnings.iter().for_each(|it| eprintln!("rocecc: warning: {}: {it}", status.device));
    }
    Ok(exit)
}

#[test]
fn a_duration_needs_its_unit() {
    let seconds = |text| duration(text).map(|duration| duration.as_secs()).ok();
    assert_eq!(["10m", " 10 Min", "600s"].map(seconds), [Some(600); 3]);
    assert_eq!(["1.5h", "30d"].map(seconds), [Some(5_400), Some(2_592_000)]);
    assert_eq!(["10", "10ms", "31d", "-1h", "1h30m", "", "1e999s"].map(seconds), [None; 7]);
}

//! From a process to a rank that has its device and has met the others.

use crate::{args::Args, local, site::Site};
use rocecc::communicator::{Error, Group, Launch, Meeting, Options, Variables};
use rocecc_client::verbs::Device;
use std::collections::BTreeMap;
use std::time::Duration;

/// How long a rank that cannot take part stays to tell the others why.
const TIME_TO_TELL: Duration = Duration::from_secs(3);

/// One rank, ready to connect.
pub struct Host {
    pub group: Group,
    pub device: Device,
    pub options: Options,
    /// Who gave the rank its number.
    pub launcher: &'static str,
    /// Where each device setting came from, if it is not the automatic one.
    pub sources: BTreeMap<String, String>,
    /// About flags and variables that were not taken as the user may expect.
    pub warnings: Vec<String>,
}

impl Host {
    /// Ranks whose `settings` differ do not start.
    pub fn join(
        args: &Args,
        launch: &Launch,
        variables: &Variables,
        settings: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Result<Self, Error> {
        let mut meeting = Meeting::of(launch, variables)?;
        meeting.port = args.port.unwrap_or(meeting.port);
        meeting.timeout = match args.timeout {
            0 => Duration::MAX,
            seconds => Duration::from_secs(seconds.into()),
        };
        if args.jobs.rank_per_member {
            // The usual token holds the job's name, and these ranks are of several jobs.
            meeting.token = "members of a scenario".into();
        }
        local::adopt(&mut meeting, args, variables);
        let opened = Site::read(args, variables, launch.local_rank)
            .and_then(|site| Ok((site.open(launch.local_rank)?, site)));
        let (device, site) = match opened {
            Ok(opened) => opened,
            Err(error) => return Err(withdraw(meeting, error)),
        };
        meeting.place += &format!(", {}", device.port());
        let settings = settings.into_iter().chain([("--qp", site.options.qps.to_string())]);
        meeting.settings.extend(settings.map(|(name, value)| (name.to_owned(), value)));
        let Site { options, sources, warnings, .. } = site;
        Ok(Self {
            group: Group::meet(meeting)?,
            device,
            options,
            launcher: launch.source,
            sources,
            warnings,
        })
    }
}

/// Ends the job with `error` if its ranks can be reached soon, and fails with it regardless.
fn withdraw(mut meeting: Meeting, error: Error) -> Error {
    let message = format!("rank {} ({}): {error}", meeting.rank, meeting.place);
    meeting.timeout = meeting.timeout.min(TIME_TO_TELL);
    meeting.withdraw(&error);
    if error.is_bad_input() { Error::Usage(message) } else { Error::Failed(message) }
}

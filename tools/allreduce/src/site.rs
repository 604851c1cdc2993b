//! Device settings, from a flag, then `ROCECC_*`, then `NCCL_*`, then NCCL's files.

use crate::args::Args;
use rocecc::communicator::{Error, MAX_QPS, Options, Variables};
use rocecc::verbs::{Device, DeviceFilter, GidPreference, Retry, Sysfs, TrafficClass};
use std::collections::BTreeMap;
use std::{fmt::Display, ops::RangeInclusive, path::PathBuf};

/// Variables that matter to NCCL, and that a user may expect to matter here.
const UNUSED: [&str; 3] = [
    "NCCL_IB_FIFO_TC",
    "NCCL_SOCKET_IFNAME",
    "NCCL_SOCKET_FAMILY",
];

/// What the user and the site have asked of the device.
pub struct Site {
    pub options: Options,
    /// Where each setting came from, if it is not the automatic one.
    pub sources: BTreeMap<String, String>,
    pub ignored: Vec<String>,
    filter: DeviceFilter,
    port: Option<u8>,
    gid: GidPreference,
}

impl Site {
    pub fn read(args: &Args, variables: &Variables, local_rank: usize) -> Result<Self, Error> {
        let mut from = Sources::new(variables);
        let listed = local_rank
            .checked_rem(args.devices.len())
            .map(|it| ("--devices", &args.devices[it]));
        let filter = match listed.or(args.ib_dev.as_ref().map(|name| ("--ib-dev", name))) {
            Some((flag, name)) => {
                from.used.insert("device".into(), flag.into());
                exact_filter(flag, name)?
            }
            None => from
                .parsed("device", "IB_HCA", str::parse)?
                .unwrap_or_default(),
        };
        from.number("RoCE version", "IB_ROCE_VERSION_NUM", 2..=2, None)?;
        let gid = GidPreference {
            prefers_ipv6: from
                .parsed("family", "IB_ADDR_FAMILY", is_ipv6)?
                .unwrap_or(false),
            range: from.parsed("range", "IB_ADDR_RANGE", str::parse)?,
            index: from.number("--gid-index", "IB_GID_INDEX", 0..=255, args.gid_index)?,
        };
        let usual = Options::default();
        let class = from.number("--tclass", "IB_TC", 0..=255, args.tclass)?;
        let qps = from.number("--qp", "IB_QPS_PER_CONNECTION", 1..=MAX_QPS as u8, args.qp)?;
        let timeout = from.number("--qp-timeout", "IB_TIMEOUT", 0..=31, args.qp_timeout)?;
        let retries = from.number("retries", "IB_RETRY_CNT", 0..=7, None)?;
        let options = Options {
            qps: qps.map_or(usual.qps, usize::from),
            spread: args.spread,
            seed: args.seed,
            flow_label: args.flow_label,
            traffic_class: class.map_or(usual.traffic_class, TrafficClass),
            service_level: from.number("--sl", "IB_SL", 0..=15, args.sl)?.unwrap_or(0),
            mtu: args.mtu,
            retry: Retry {
                timeout: timeout.unwrap_or(usual.retry.timeout),
                count: retries.unwrap_or(usual.retry.count),
                ..usual.retry
            },
            paced: !args.unpaced,
            wait: args.wait,
            ..usual
        };
        let ignored = UNUSED
            .iter()
            .filter_map(|name| Some(from.lookup(name)?.1))
            .collect();
        Ok(Self {
            options,
            sources: from.used,
            ignored,
            filter,
            port: args.ib_port,
            gid,
        })
    }

    /// Local ranks take the allowed ports in turn.
    pub fn open(&self, local_rank: usize) -> Result<Device, Error> {
        let mut ports = Sysfs::from_env().usable_ports(&self.filter)?;
        if let Some(number) = self.port {
            let usable: Vec<_> = ports.iter().map(ToString::to_string).collect();
            ports.retain(|port| port.number == number);
            if ports.is_empty() {
                let usable = usable.join(", ");
                return Err(Error::Usage(format!(
                    "--ib-port {number} is not among {usable}"
                )));
            }
        }
        Ok(Device::open(&ports[local_rank % ports.len()], &self.gid)?)
    }
}

fn exact_filter(flag: &str, name: &str) -> Result<DeviceFilter, Error> {
    let filter = match name.trim() {
        "" => Err("a device's name is empty".to_owned()),
        name => format!("={name}").parse(),
    };
    filter.map_err(|problem| Error::Usage(format!("{flag}: {problem}")))
}

fn is_ipv6(family: &str) -> Result<bool, &'static str> {
    match family.to_uppercase().as_str() {
        "AF_INET" => Ok(false),
        "AF_INET6" => Ok(true),
        _ => Err("choose AF_INET or AF_INET6"),
    }
}

struct Sources<'a> {
    variables: &'a Variables,
    /// The first to set a variable wins.
    files: Vec<(PathBuf, String)>,
    used: BTreeMap<String, String>,
}

impl<'a> Sources<'a> {
    fn new(variables: &'a Variables) -> Self {
        let home = variables
            .get("HOME")
            .map(|home| PathBuf::from(home).join(".nccl.conf"));
        let own = variables.get("NCCL_CONF_FILE").map(PathBuf::from).or(home);
        let read = |path: PathBuf| {
            let text = String::from_utf8_lossy(&std::fs::read(&path).ok()?).into_owned();
            Some((path, text))
        };
        let files = own
            .into_iter()
            .chain(["/etc/nccl.conf".into()])
            .filter_map(read)
            .collect();
        Self {
            variables,
            files,
            used: BTreeMap::new(),
        }
    }

    /// A variable's value, and where it stands.
    fn lookup(&self, name: &str) -> Option<(&str, String)> {
        if let Some(value) = self.variables.get(name) {
            return Some((value, name.to_owned()));
        }
        self.files.iter().find_map(|(path, text)| {
            let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
            lines.into_iter().find_map(|(line, number)| {
                let (key, value) = line.split('#').next()?.split_once('=')?;
                let value = value.trim().trim_matches(['"', '\'']);
                (key.trim().eq_ignore_ascii_case(name) && !value.is_empty()).then(|| {
                    (
                        value,
                        format!("{name} in {}, line {number}", path.display()),
                    )
                })
            })
        })
    }

    fn parsed<T, E: Display>(
        &mut self,
        setting: &str,
        suffix: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Error> {
        let found = ["ROCECC", "NCCL"]
            .iter()
            .find_map(|it| self.lookup(&format!("{it}_{suffix}")));
        // To NCCL, -1 means automatic.
        let Some((text, source)) = found.filter(|(text, _)| *text != "-1") else {
            return Ok(None);
        };
        let value =
            parse(text).map_err(|why| Error::Usage(format!("{source} is {text:?}: {why}")))?;
        self.used.insert(setting.to_owned(), source);
        Ok(Some(value))
    }

    fn number(
        &mut self,
        setting: &str,
        suffix: &str,
        allowed: RangeInclusive<u8>,
        flag: Option<u8>,
    ) -> Result<Option<u8>, Error> {
        if flag.is_some() {
            self.used.insert(setting.to_owned(), setting.to_owned());
            return Ok(flag);
        }
        self.parsed(setting, suffix, |text| {
            let hex = text
                .to_lowercase()
                .strip_prefix("0x")
                .map(|it| u8::from_str_radix(it, 16));
            let number = hex.unwrap_or_else(|| text.parse()).ok();
            number
                .filter(|number| allowed.contains(number))
                .ok_or_else(|| match (allowed.start(), allowed.end()) {
                    (least, most) if least == most => format!("only {least} is supported"),
                    (least, most) => format!("give a number from {least} to {most}"),
                })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    fn site(flags: &str, variables: &[(&str, &str)], file: &str) -> Result<Site, Error> {
        let conf = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&conf, file).unwrap();
        let pairs = variables
            .iter()
            .copied()
            .chain([("NCCL_CONF_FILE", conf.path().to_str().unwrap())]);
        let variables = pairs
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        Site::read(
            &Args::parse_from(format!("x {flags}").split_whitespace()),
            &variables,
            0,
        )
    }

    #[test]
    fn a_flag_beats_our_variable_beats_nccls_beats_its_file() {
        let file = "\u{feff}# site\r\n\r\nNCCL_IB_TC = 0x2a # lossless\r\n";
        let both = [("ROCECC_IB_TC", "2"), ("NCCL_IB_TC", "6")];
        for (flags, variables, class, source) in [
            ("--tclass 10", &both[..], 10, "--tclass"),
            ("", &both[..], 2, "ROCECC_IB_TC"),
            ("", &both[1..], 6, "NCCL_IB_TC"),
            ("", &[], 42, "line 3"),
        ] {
            let site = site(flags, variables, file).unwrap();
            assert_eq!(site.options.traffic_class.0, class);
            assert!(site.sources["--tclass"].ends_with(source));
        }
    }

    #[test]
    fn a_bad_value_names_its_key_its_line_and_what_is_allowed() {
        let error = site("", &[], "\nNCCL_IB_SL=16").err().unwrap().to_string();
        assert!(
            error.starts_with("NCCL_IB_SL in") && error.contains("line 2 is \"16\""),
            "{error}"
        );
        assert!(error.ends_with("from 0 to 15"), "{error}");
        assert_eq!(
            site("", &[("NCCL_IB_GID_INDEX", "-1")], "")
                .unwrap()
                .gid
                .index,
            None
        );
    }
}

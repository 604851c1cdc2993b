//! The device's settings, and where each came from.

use crate::args::Args;
use rocecc::communicator::{Error, MAX_QPS, Options, Sources, Variables};
use rocecc::verbs::{Device, DeviceFilter, GidPreference, Retry, Sysfs};
use std::collections::BTreeMap;

/// Variables that matter to NCCL, and that a user may expect to matter here.
const UNUSED: [&str; 3] = ["NCCL_IB_FIFO_TC", "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY"];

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
        let listed =
            local_rank.checked_rem(args.devices.len()).map(|it| ("--devices", &args.devices[it]));
        let filter = match listed.or(args.ib_dev.as_ref().map(|name| ("--ib-dev", name))) {
            Some((flag, name)) => {
                from.used.insert("device".into(), flag.into());
                exact_filter(flag, name)?
            }
            None => from.filter()?,
        };
        let gid = from.gid(args.gid_index)?;
        let usual = Options::default();
        let qps = from.number("--qp", "IB_QPS_PER_CONNECTION", 1..=MAX_QPS as u8, args.qp)?;
        let timeout = from.number("--qp-timeout", "IB_TIMEOUT", 0..=31, args.qp_timeout)?;
        let retries = from.number("retries", "IB_RETRY_CNT", 0..=7, None)?;
        let options = Options {
            qps: qps.map_or(usual.qps, usize::from),
            spread: args.spread,
            seed: args.seed,
            flow_label: args.flow_label,
            traffic_class: from.traffic_class(args.tclass)?,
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
        let ignored = UNUSED.iter().filter_map(|name| Some(from.lookup(name)?.1)).collect();
        Ok(Self { options, sources: from.used, ignored, filter, port: args.ib_port, gid })
    }

    /// Local ranks take the allowed ports in turn.
    pub fn open(&self, local_rank: usize) -> Result<Device, Error> {
        let mut ports = Sysfs::from_env().usable_ports(&self.filter)?;
        if let Some(number) = self.port {
            let usable: Vec<_> = ports.iter().map(ToString::to_string).collect();
            ports.retain(|port| port.number == number);
            if ports.is_empty() {
                let usable = usable.join(", ");
                return Err(Error::Usage(format!("--ib-port {number} is not among {usable}")));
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

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    fn site(flags: &str, variables: &[(&str, &str)], file: &str) -> Result<Site, Error> {
        let conf = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&conf, file).unwrap();
        let pairs =
            variables.iter().copied().chain([("NCCL_CONF_FILE", conf.path().to_str().unwrap())]);
        let variables = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        Site::read(&Args::parse_from(format!("x {flags}").split_whitespace()), &variables, 0)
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
        assert_eq!(site("", &[("NCCL_IB_GID_INDEX", "-1")], "").unwrap().gid.index, None);
    }
}

//! The device's settings, and where each came from.

use crate::args::Args;
use rocecc::communicator::{Error, MAX_QPS, Options, Sources, Variables};
use rocecc_client::verbs::{self, Device, DeviceFilter, GidPreference, Retry, Sysfs};
use std::collections::BTreeMap;

/// Variables that matter to NCCL, and that a user may expect to matter here.
const UNUSED: [&str; 4] =
    ["NCCL_IB_FIFO_TC", "NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY", "NCCL_TESTS_DEVICE"];
/// What a QP's two fields hold. NCCL takes larger values too, and sites export them.
const MAX_TIMEOUT: u64 = 31;
const MAX_RETRIES: u64 = 7;

/// What the user and the site have asked of the device.
pub struct Site {
    pub options: Options,
    /// Where each setting came from, if it is not the automatic one.
    pub sources: BTreeMap<String, String>,
    pub warnings: Vec<String>,
    /// Says what `-x` was taken for.
    gid_note: Option<String>,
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
        let gid = from.gid(args.gid_index.or(args.short_gid_index))?;
        let gid_note = args.short_gid_index.map(|index| {
            format!("-x {index} is taken as --gid-index, as in perftest, and not as nccl-tests' --cta_policy")
        });
        let mut warnings = args.gpu.warnings();
        warnings.extend(gid_note.clone());
        let usual = Options::default();
        let qps = from.number("--qp", "IB_QPS_PER_CONNECTION", 1..=MAX_QPS as u8, args.qp)?;
        let retry = retry(&mut from, args.qp_timeout, &mut warnings)?;
        let options = Options {
            qps: qps.map_or(usual.qps, usize::from),
            spread: args.spread,
            seed: args.seed,
            flow_label: args.flow_label,
            traffic_class: from.traffic_class(args.tclass)?,
            service_level: from.number("--sl", "IB_SL", 0..=15, args.sl)?.unwrap_or(0),
            mtu: args.mtu,
            retry,
            paced: !args.unpaced,
            wait: args.wait,
            ..usual
        };
        let unused = UNUSED.iter().filter_map(|name| Some(from.lookup(name)?.1));
        warnings.extend(unused.map(|name| format!("{name} is set, and has no effect here")));
        Ok(Self {
            options,
            sources: from.used,
            warnings,
            gid_note,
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
                return Err(Error::Usage(format!("--ib-port {number} is not among {usable}")));
            }
        }
        Device::open(&ports[local_rank % ports.len()], &self.gid).map_err(|error| {
            match (&error, &self.gid_note) {
                (verbs::Error::Gid { .. }, Some(note)) => Error::Usage(format!("{error}\n{note}")),
                _ => error.into(),
            }
        })
    }
}

fn retry(from: &mut Sources, flag: Option<u8>, warnings: &mut Vec<String>) -> Result<Retry, Error> {
    let mut retry = Retry::default();
    if let Some(timeout) = flag {
        from.used.insert("--qp-timeout".into(), "--qp-timeout".into());
        retry.timeout = timeout;
    } else if let Some(timeout) = from.any_number("--qp-timeout", "IB_TIMEOUT")? {
        retry.timeout = if timeout > MAX_TIMEOUT { 0 } else { timeout as u8 };
        warnings.extend((timeout > MAX_TIMEOUT).then(|| {
            format!(
                "{} is {timeout}, above {MAX_TIMEOUT}. As NCCL documents, a QP then never times out; \
                 --timeout still ends a stalled run",
                from.used["--qp-timeout"]
            )
        }));
    }
    if let Some(count) = from.any_number("retries", "IB_RETRY_CNT")? {
        retry.count = count.min(MAX_RETRIES) as u8;
        warnings.extend((count > MAX_RETRIES).then(|| {
            format!(
                "{} is {count}; taking {MAX_RETRIES}, the most that a QP has",
                from.used["retries"]
            )
        }));
    }
    Ok(retry)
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
    fn retry_settings_beyond_a_qps_fields_are_taken_with_a_warning() {
        let beyond = site("", &[("NCCL_IB_RETRY_CNT", "13")], "NCCL_IB_TIMEOUT=1000").unwrap();
        assert_eq!((beyond.options.retry.timeout, beyond.options.retry.count), (0, 7));
        assert!(beyond.warnings[0].contains("line 1 is 1000"), "{:?}", beyond.warnings);
        assert!(beyond.warnings[1].starts_with("NCCL_IB_RETRY_CNT is 13; taking 7"));
        let within = site("", &[("NCCL_IB_RETRY_CNT", "3")], "NCCL_IB_TIMEOUT=31").unwrap();
        assert_eq!((within.options.retry.timeout, within.options.retry.count), (31, 3));
        assert_eq!(within.warnings, [""; 0]);
    }

    #[test]
    fn flags_that_mean_something_else_to_nccl_tests_are_named() {
        let pasted =
            site("-G 10 -R 1 -p 1 -r all -C 1 -y 1 -u 4 -M 1 -D 0 -V 16 -x 3", &[], "").unwrap();
        let flags: Vec<_> = pasted.warnings.iter().map(|warning| &warning[..2]).collect();
        assert_eq!(flags, ["-G", "-R", "-p", "-r", "-C", "-y", "-u", "-M", "-V", "-x"]);
        assert_eq!(pasted.gid.index, Some(3));
        let plain = site("-G 0 -x 1 --gid-index 3", &[], "").unwrap();
        assert_eq!((plain.gid.index, plain.warnings.len()), (Some(3), 0));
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

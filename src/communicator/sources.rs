//! Device settings, from a flag, then `ROCECC_*`, then `NCCL_*`, then NCCL's files.

use super::{Error, Variables};
use rocecc_client::verbs::{DeviceFilter, GidPreference, TrafficClass};
use std::collections::BTreeMap;
use std::{fmt::Display, ops::RangeInclusive, path::PathBuf};

/// Reads settings, and remembers where each came from.
pub struct Sources<'a> {
    variables: &'a Variables,
    /// The first to set a variable wins.
    files: Vec<(PathBuf, String)>,
    /// The source of each setting that has one.
    pub used: BTreeMap<String, String>,
}

impl<'a> Sources<'a> {
    pub fn new(variables: &'a Variables) -> Self {
        let home = variables.get("HOME").map(|home| PathBuf::from(home).join(".nccl.conf"));
        let own = variables.get("NCCL_CONF_FILE").map(PathBuf::from).or(home);
        let read = |path: PathBuf| {
            let text = String::from_utf8_lossy(&std::fs::read(&path).ok()?).into_owned();
            Some((path, text))
        };
        let files = own.into_iter().chain(["/etc/nccl.conf".into()]).filter_map(read).collect();
        Self::with_files(variables, files)
    }

    /// With these paths and texts in place of NCCL's files.
    pub fn with_files(variables: &'a Variables, files: Vec<(PathBuf, String)>) -> Self {
        Self { variables, files, used: BTreeMap::new() }
    }

    pub fn filter(&mut self) -> Result<DeviceFilter, Error> {
        Ok(self.parsed("device", "IB_HCA", str::parse)?.unwrap_or_default())
    }

    pub fn gid(&mut self, index: Option<u8>) -> Result<GidPreference, Error> {
        self.number("RoCE version", "IB_ROCE_VERSION_NUM", 2..=2, None)?;
        Ok(GidPreference {
            prefers_ipv6: self.parsed("family", "IB_ADDR_FAMILY", is_ipv6)?.unwrap_or(false),
            range: self.parsed("range", "IB_ADDR_RANGE", str::parse)?,
            index: self.number("--gid-index", "IB_GID_INDEX", 0..=255, index)?,
        })
    }

    pub fn traffic_class(&mut self, flag: Option<u8>) -> Result<TrafficClass, Error> {
        Ok(self
            .number("--tclass", "IB_TC", 0..=255, flag)?
            .map_or(TrafficClass::DATA, TrafficClass))
    }

    /// A variable's value, and where it stands.
    pub fn lookup(&self, name: &str) -> Option<(&str, String)> {
        if let Some(value) = self.variables.get(name) {
            return Some((value, name.to_owned()));
        }
        self.files.iter().find_map(|(path, text)| {
            let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
            lines.into_iter().find_map(|(line, number)| {
                let (key, value) = line.split('#').next()?.split_once('=')?;
                let value = value.trim().trim_matches(['"', '\'']);
                (key.trim().eq_ignore_ascii_case(name) && !value.is_empty())
                    .then(|| (value, format!("{name} in {}, line {number}", path.display())))
            })
        })
    }

    fn parsed<T, E: Display>(
        &mut self,
        setting: &str,
        suffix: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Error> {
        let found = ["ROCECC", "NCCL"].iter().find_map(|it| self.lookup(&format!("{it}_{suffix}")));
        // To NCCL, -1 means automatic.
        let Some((text, source)) = found.filter(|(text, _)| *text != "-1") else {
            return Ok(None);
        };
        let value =
            parse(text).map_err(|why| Error::Usage(format!("{source} is {text:?}: {why}")))?;
        self.used.insert(setting.to_owned(), source);
        Ok(Some(value))
    }

    /// The flag's value, else that of the variables that end in `suffix`.
    pub fn number(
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
            let number = whole_number(text).and_then(|number| u8::try_from(number).ok());
            number.filter(|number| allowed.contains(number)).ok_or_else(|| {
                match (allowed.start(), allowed.end()) {
                    (least, most) if least == most => format!("only {least} is supported"),
                    (least, most) => format!("give a number from {least} to {most}"),
                }
            })
        })
    }

    /// The value of the variables that end in `suffix`, for those that NCCL does not bound.
    pub fn any_number(&mut self, setting: &str, suffix: &str) -> Result<Option<u64>, Error> {
        self.parsed(setting, suffix, |text| whole_number(text).ok_or("give a whole number"))
    }
}

fn whole_number(text: &str) -> Option<u64> {
    let hex = text.to_lowercase().strip_prefix("0x").map(|it| u64::from_str_radix(it, 16));
    hex.unwrap_or_else(|| text.parse()).ok()
}

fn is_ipv6(family: &str) -> Result<bool, &'static str> {
    match family.to_uppercase().as_str() {
        "AF_INET" => Ok(false),
        "AF_INET6" => Ok(true),
        _ => Err("choose AF_INET or AF_INET6"),
    }
}

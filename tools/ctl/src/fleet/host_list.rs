//! The value of `--hosts`: addresses or names, a Slurm host list, or `@FILE`.

use std::collections::HashSet;
use std::net::{Ipv6Addr, SocketAddr};

use rocecc_core::wire::{CONTROL_PORT, PRIVILEGED_PORTS};

/// Each is asked by a thread of its own.
const MAX_HOSTS: usize = 4_096;
/// The longest that DNS allows, and a port.
const MAX_ENTRY_LEN: usize = 260;
const FORMS: &str = "write names or addresses, as in gpu[001-064],10.0.0.7:14791, or @FILE";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// As the user wrote it.
    pub name: String,
    /// `HOST:PORT`, as a URL has it.
    pub authority: String,
}

/// The hosts of all `lists` in order, each once.
pub fn parse(lists: &[String]) -> Result<Vec<Host>, String> {
    let (mut hosts, mut seen) = (Vec::new(), HashSet::new());
    for list in lists {
        let file = list.trim().strip_prefix('@');
        let text = match file {
            Some(file) => read(file).map_err(|error| format!("cannot read {file}: {error}"))?,
            None => list.clone(),
        };
        for entry in text.lines().flat_map(entries) {
            let entry = if file.is_some() { without_slots(entry) } else { entry };
            let bad = |problem| format!("{entry:?} {problem}; {FORMS}");
            for name in expand(entry).map_err(bad)? {
                let authority = authority(&name).map_err(bad)?;
                if seen.insert(authority.clone()) {
                    hosts.push(Host { name, authority });
                }
            }
            if hosts.len() > MAX_HOSTS {
                return Err(format!("at most {MAX_HOSTS} hosts can be asked at once"));
            }
        }
    }
    if hosts.is_empty() { Err(format!("no host is named; {FORMS}")) } else { Ok(hosts) }
}

fn read(file: &str) -> std::io::Result<String> {
    Ok(std::fs::read_to_string(file)?.replace('\u{feff}', ""))
}

/// Splits a line at commas and spaces outside brackets. Comments and an MPI host file's
/// `slots=8` are left out.
fn entries(line: &str) -> impl Iterator<Item = &str> {
    let mut is_in_brackets = false;
    let is_separator = move |c: char| {
        is_in_brackets = c == '[' || is_in_brackets && c != ']';
        !is_in_brackets && (c == ',' || c.is_whitespace())
    };
    let uncommented = line.split('#').next().unwrap_or_default();
    uncommented.split(is_separator).filter(|entry| !entry.is_empty() && !entry.contains('='))
}

/// MPICH's host files give the slots after a colon, as in `gpu1:8`. No host has as many as the
/// lowest port that the daemon's user can bind.
fn without_slots(entry: &str) -> &str {
    match entry.split_once(':') {
        Some((host, slots)) if slots.parse().is_ok_and(|it| PRIVILEGED_PORTS.contains(&it)) => host,
        _ => entry,
    }
}

/// Every name that an entry such as `rack[1-2]-gpu[01,03-05]` stands for.
fn expand(entry: &str) -> Result<Vec<String>, &'static str> {
    if entry.len() > MAX_ENTRY_LEN && !entry.contains(',') {
        return Err("is too long");
    }
    if entry.starts_with('[') && entry.split(']').next().is_some_and(|it| it.contains(':')) {
        return Ok(vec![entry.into()]);
    }
    let (mut names, mut rest) = (vec![String::new()], entry);
    while let Some((fixed, opened)) = rest.split_once('[') {
        let (ranges, after) = opened.split_once(']').ok_or("lacks a closing bracket")?;
        let numbers = numbers(ranges, MAX_HOSTS / names.len())?;
        let numbered = |name| numbers.iter().map(move |number| format!("{name}{fixed}{number}"));
        (names, rest) = (names.iter().flat_map(numbered).collect(), after);
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

/// A range's first number says how many digits all of them have.
fn numbers(ranges: &str, most: usize) -> Result<Vec<String>, &'static str> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, ends) =
            (first.trim().len(), [first, last].map(|end| end.trim().parse::<u32>()));
        let ([Ok(first), Ok(last)], ..=MAX_ENTRY_LEN) = (ends, width) else {
            return Err("has something other than numbers and ranges in its brackets");
        };
        let further = last.checked_sub(first).ok_or("has a range that runs backwards")?;
        if numbers.len() + further as usize >= most {
            return Err("names more than 4096 hosts");
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

fn authority(name: &str) -> Result<String, &'static str> {
    if let Ok(address) = name.parse::<SocketAddr>() {
        return Ok(address.to_string());
    }
    if let Ok(address) = name.trim_matches(['[', ']']).parse::<Ipv6Addr>() {
        return Ok(SocketAddr::from((address, CONTROL_PORT)).to_string());
    }
    let (host, port) = match name.split_once(':') {
        Some((host, port)) => (host, port.parse().or(Err("has no port number after its colon"))?),
        None => (name, CONTROL_PORT),
    };
    if host.is_empty() || !host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
        return Err("is no host name");
    }
    Ok(format!("{}:{port}", host.to_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn authorities(list: &str) -> Result<String, String> {
        let hosts = parse(&[list.into()])?.into_iter().map(|host| host.authority);
        Ok(Vec::from_iter(hosts).join(" ").replace(":14791", ""))
    }

    #[test]
    fn lists_are_read_as_slurm_and_people_write_them() {
        for (list, expected) in [
            ("gpu[008-010,12],login1", "gpu008 gpu009 gpu010 gpu12 login1"),
            ("r[1-2]n[9-10]-ib", "r1n9-ib r1n10-ib r2n9-ib r2n10-ib"),
            (" a, B ,,b\ta[1, 2]", "a b a1 a2"),
            ("10.0.0.[1-2]:9100", "10.0.0.1:9100 10.0.0.2:9100"),
            ("::1,[fd00::2]:9100,[fd00::3]", "[::1] [fd00::2]:9100 [fd00::3]"),
        ] {
            assert_eq!(authorities(list).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn a_file_may_be_an_mpi_host_file_saved_on_windows() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}# rack 1\r\na slots=8\r\n\r\nb[1-2]  # new\r\na").unwrap();
        assert_eq!(authorities(&format!("@{}", file.path().display())).unwrap(), "a b1 b2");
    }

    #[test]
    fn a_small_number_after_a_colon_in_a_file_is_mpichs_slots() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "a:8\n10.0.0.1:128 binding=rr\nb:9100\n[::1]:80\nfd00::8").unwrap();
        let hosts = authorities(&format!("@{}", file.path().display())).unwrap();
        assert_eq!(hosts, "a 10.0.0.1 b:9100 [::1]:80 [fd00::8]");
    }

    #[test]
    fn a_bad_list_is_refused_with_its_cause_before_it_is_expanded() {
        for (list, cause) in [
            ("gpu[1-4", "closing bracket"),
            ("gpu[4-1]", "backwards"),
            ("gpu[a-c]", "other than numbers"),
            ("gpu[0-4294967295]", "more than 4096"),
            ("r[1-100]n[1-100]", "more than 4096"),
            ("a[1-4096],b", "at most 4096"),
            ("http://gpu1", "port number"),
            ("me@gpu1", "no host name"),
            (" , ", "no host is named"),
            ("@", "cannot read"),
        ] {
            let error = authorities(list).unwrap_err();
            assert!(error.contains(cause), "{list}: {error}");
        }
    }
}

//! PFC pauses, which only an interface's ethtool statistics count.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

const GET_STRING_SET_INFO: u32 = 0x37;
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const STATISTICS_SET: u32 = 1;
const NAME_LEN: usize = 32;
/// Older kernels write as many statistics as the driver has now, whatever room was offered, and a
/// change of queues adds some. No driver comes near this many, and untouched pages cost nothing.
const ROOM: usize = 1 << 16;

/// What comes before and after the priority, less `rx_` or `tx_`: mlx5, bnxt_en, then ice.
const NAMES: [(&str, &str); 3] =
    [("prio", "_pause"), ("pfc_ena_frames_pri", ""), ("priority_", "_xoff.nic")];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pauses {
    pub received: bool,
    pub priority: u8,
    pub frames: u64,
}

/// A statistic of PFC in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PauseCount {
    pub received: bool,
    /// `None` for all of them together.
    pub priority: Option<u8>,
    pub amount: Amount,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    Frames(u64),
    Time(Duration),
}

/// The frames of each priority. Empty for an interface whose driver does not count them so.
pub fn read(interface: &str) -> Vec<Pauses> {
    let by_priority = |count| match count {
        PauseCount { received, priority: Some(priority), amount: Amount::Frames(frames) } => {
            Some(Pauses { received, priority, frames })
        }
        _ => None,
    };
    counts(interface).into_iter().filter_map(by_priority).collect()
}

pub fn counts(interface: &str) -> Vec<PauseCount> {
    let statistics = statistics(interface).unwrap_or_default();
    statistics.iter().filter_map(|(name, value)| recognise(name, *value)).collect()
}

pub(super) fn recognise(name: &str, value: u64) -> Option<PauseCount> {
    let (received, frames) = (name.contains("rx_"), Amount::Frames(value));
    // ionic has one count for all priorities.
    if matches!(name, "frames_rx_pripause" | "frames_tx_pripause") {
        return Some(PauseCount { received, priority: None, amount: frames });
    }
    let name = name.strip_prefix(if received { "rx_" } else { "tx_" })?;
    let (name, amount) = match name.strip_suffix("_duration") {
        Some(name) => (name, Amount::Time(Duration::from_micros(value))),
        None => (name, frames),
    };
    let priority = NAMES
        .iter()
        .find_map(|(before, after)| name.strip_prefix(before)?.strip_suffix(after)?.parse().ok())?;
    Some(PauseCount { received, priority: Some(priority), amount })
}

/// What `ethtool -S` prints.
pub fn statistics(interface: &str) -> io::Result<Vec<(String, u64)>> {
    let mask = (1u64 << STATISTICS_SET).to_ne_bytes();
    let info = ethtool(interface, &[GET_STRING_SET_INFO.to_ne_bytes(), [0; 4]], &mask, (1, 4))?;
    let count = *info[16..].first_chunk().ok_or(io::ErrorKind::InvalidData)?;
    let len = u32::from_ne_bytes(count) as usize;
    if len > ROOM / 2 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let head = [GET_STRINGS.to_ne_bytes(), STATISTICS_SET.to_ne_bytes(), count];
    let names = ethtool(interface, &head, &[], (len, NAME_LEN))?;
    let values = ethtool(interface, &[GET_STATISTICS.to_ne_bytes(), count], &[], (len, 8))?;
    let names = names[12..]
        .chunks(NAME_LEN)
        .map(|name| String::from_utf8_lossy(name).trim_end_matches('\0').to_owned());
    let values = values[8..].as_chunks().0.iter().map(|value| u64::from_ne_bytes(*value));
    Ok(names.zip(values).collect())
}

/// Runs the command that `head` and `tail` spell, and returns it with the answer's first `items`.
fn ethtool(
    interface: &str,
    head: &[[u8; 4]],
    tail: &[u8],
    (items, item_len): (usize, usize),
) -> io::Result<Vec<u8>> {
    let mut buffer = [head.as_flattened(), tail].concat();
    // Zeroing all the room would leave megabytes resident in each thread's malloc arena.
    buffer.reserve_exact(ROOM * item_len);
    buffer.resize(buffer.len() + items * item_len, 0);
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: buffer.as_mut_ptr().cast() },
    };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = from as libc::c_char;
    }
    let socket = UnixDatagram::unbound()?;
    // SAFETY: the name ends in a zero, and the buffer's capacity holds all that the kernel writes.
    let result = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(buffer) }
}

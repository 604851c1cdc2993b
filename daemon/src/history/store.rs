//! The two files that hold a device's history. When the newer is full, it replaces the older.
//!
//! An entry is its tick, the lengths of its two parts, a summary in JSON, and a compressed status.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::PathBuf;

use miniz_oxide::deflate::compress_to_vec;
use miniz_oxide::inflate::decompress_to_vec_with_limit;
use rocecc_client::status::DeviceStatus;

use super::Summary;

/// Of each file.
pub const MAX_LEN: u64 = 8 << 20;
const HEAD_LEN: usize = 16;
const COMPRESSION: u8 = 3;

pub struct Store {
    /// The older first.
    files: [PathBuf; 2],
    max_len: u64,
    /// How much of the newer is whole entries, once that is known.
    len: Option<u64>,
}

impl Store {
    pub fn new(files: [PathBuf; 2], max_len: u64) -> Self {
        Self { files, max_len, len: None }
    }

    pub fn append(
        &mut self,
        tick: u64,
        summary: &Summary,
        status: &DeviceStatus,
    ) -> io::Result<()> {
        let (summary, status) = (serde_json::to_vec(summary)?, serde_json::to_vec(status)?);
        let status = compress_to_vec(&status, COMPRESSION);
        let lens = [&summary, &status].map(|part| (part.len() as u32).to_le_bytes());
        let entry = [&tick.to_le_bytes(), lens.as_flattened(), &summary, &status].concat();
        let [older, newer] = &self.files;
        let mut len = self.len.take().unwrap_or_else(|| walk(newer, |_| false, |_, _, _| {}));
        if len > 0 && len + entry.len() as u64 > self.max_len {
            fs::rename(newer, older)?;
            len = 0;
        }
        newer.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = File::options().create(true).append(true).open(newer)?;
        // A crash or a full disk may have left a part of an entry.
        file.set_len(len)?;
        file.write_all(&entry)?;
        self.len = Some(len + entry.len() as u64);
        Ok(())
    }

    /// From the oldest. Damaged entries are left out.
    pub fn summaries(&self, from_tick: u64) -> Vec<(u64, Summary)> {
        let mut found = Vec::new();
        for file in &self.files {
            walk(
                file,
                |tick| tick >= from_tick,
                |tick, summary, _| {
                    found.extend(
                        serde_json::from_slice(summary).ok().map(|summary| (tick, summary)),
                    );
                },
            );
        }
        found
    }

    pub fn status_at(&self, wanted: u64) -> Option<DeviceStatus> {
        let mut json = None;
        for file in &self.files {
            walk(
                file,
                |tick| tick == wanted,
                |_, _, status| {
                    json = decompress_to_vec_with_limit(status, MAX_LEN as usize).ok();
                },
            );
        }
        serde_json::from_slice(&json?).ok()
    }
}

/// Visits the wanted entries, and returns the length of all whole ones.
fn walk(
    file: &PathBuf,
    is_wanted: impl Fn(u64) -> bool,
    mut visit: impl FnMut(u64, &[u8], &[u8]),
) -> u64 {
    let Ok((file_len, file)) = File::open(file).and_then(|it| Ok((it.metadata()?.len(), it)))
    else {
        return 0;
    };
    let (mut reader, mut len, mut head) = (BufReader::new(file), 0, [0; HEAD_LEN]);
    while reader.read_exact(&mut head).is_ok() {
        let head = u128::from_le_bytes(head);
        let (tick, summary_len) = (head as u64, (head >> 64) as u32 as usize);
        let body_len = summary_len as u64 + (head >> 96) as u64;
        if summary_len == 0 || len + HEAD_LEN as u64 + body_len > file_len.min(MAX_LEN) {
            break;
        }
        let mut body = vec![0; if is_wanted(tick) { body_len as usize } else { 0 }];
        match body.is_empty() {
            true if reader.seek_relative(body_len as i64).is_ok() => {}
            false if reader.read_exact(&mut body).is_ok() => {
                visit(tick, &body[..summary_len], &body[summary_len..])
            }
            _ => break,
        }
        len += HEAD_LEN as u64 + body_len;
    }
    len
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    fn status(pid: u32) -> DeviceStatus {
        let settings = serde_json::json!({"cc": "swift", "max_rate": "none", "observe_only": false, "policy": []});
        let status = serde_json::json!({
            "device": "nic0", "daemon_version": "0", "daemon_pid": pid, "link_rate_bps": 1e9, "settings": settings,
            "configured": settings, "signals": {}, "missing_signals": {}, "algorithms": [], "firmware": "", "jobs": [],
            "hidden_flows": 0,
        });
        serde_json::from_value(status).unwrap()
    }

    #[test]
    fn it_stays_bounded_and_goes_on_after_any_damage() {
        let folder = tempfile::tempdir().unwrap();
        let files = ["older", "newer"].map(|name| folder.path().join(name));
        let mut random = rand_pcg::Pcg32::seed_from_u64(1);
        for round in 0..100 {
            // As after a restart.
            let mut store = Store::new(files.clone(), 4_096);
            let ticks = round * 5..round * 5 + 5;
            ticks.clone().for_each(|tick| {
                store.append(tick, &Summary::default(), &status(tick as u32)).unwrap()
            });
            assert!(
                ticks.clone().all(|tick| store.status_at(tick) == Some(status(tick as u32))),
                "{round}"
            );
            assert!(store.summaries(ticks.start).len() >= 5);
            let mut bytes = fs::read(&files[1]).unwrap();
            assert!(bytes.len() <= 4_096 && fs::read_dir(folder.path()).unwrap().count() <= 2);
            let place = random.random_range(0..bytes.len());
            if round % 2 == 0 {
                bytes.truncate(place)
            } else {
                bytes[place] = random.random()
            }
            fs::write(&files[1], bytes).unwrap();
        }
    }
}

//! How much more memory this process can have.

use nix::sys::resource::{Resource, getrlimit};
use rocecc_core::units::Bytes;
use std::fs::read_to_string;
use std::path::Path;

/// The address space that a thread's stack and allocator reserve, whether or not they use it.
pub const THREAD_RESERVE: Bytes = Bytes::mib(66);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Headroom {
    pub bytes: Bytes,
    /// Completes "only so much is ...".
    pub limit: &'static str,
}

impl Headroom {
    /// Under the tightest of the machine, the control groups and `ulimit`.
    pub fn now() -> Self {
        let free = kilobytes("/proc/meminfo", "MemAvailable:")
            .map(|free| free + kilobytes("/proc/meminfo", "SwapFree:").unwrap_or_default());
        let limits = [
            (free, "free on this machine"),
            (of_control_groups(), "allowed to this job or container (memory.max)"),
            (under(Resource::RLIMIT_AS, "VmSize:"), "left under ulimit -v"),
            (under(Resource::RLIMIT_DATA, "VmData:"), "left under ulimit -d"),
        ];
        let known =
            |(bytes, limit): (Option<Bytes>, _)| Self { bytes: bytes.unwrap_or(Bytes::MAX), limit };
        limits.map(known).into_iter().min().expect("there are four")
    }

    /// How many runs of these `needs` may go at a time, whichever they are. At least one.
    pub fn runs_at_once(self, needs: impl Iterator<Item = Bytes>) -> usize {
        let mut needs: Vec<_> = needs.collect();
        needs.sort_unstable();
        let mut total = Bytes::ZERO;
        let fits = |need: &&Bytes| {
            total += **need + THREAD_RESERVE;
            total <= self.bytes
        };
        needs.iter().rev().take_while(fits).count().max(1)
    }
}

fn under(resource: Resource, used: &str) -> Option<Bytes> {
    Some(Bytes::new(getrlimit(resource).ok()?.0) - kilobytes("/proc/self/status", used)?)
}

/// Slurm and systemd set the limit on a group above the process's own.
fn of_control_groups() -> Option<Bytes> {
    let groups = read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limit = |group: &Path| {
        let file = Path::new("/sys/fs/cgroup").join(group).join("memory.max");
        read_to_string(file).ok()?.parse::<Bytes>().ok()
    };
    Some(
        Path::new(own).ancestors().filter_map(limit).min()?
            - kilobytes("/proc/self/status", "VmRSS:")?,
    )
}

fn kilobytes(file: &str, key: &str) -> Option<Bytes> {
    let text = read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    Some(Bytes::kib(value.split_whitespace().next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_runs_decide_how_many_go_at_a_time() {
        let runs = |mebibytes| {
            let needs = [10, 900, 10, 1000].into_iter().map(Bytes::mib);
            Headroom { bytes: Bytes::mib(mebibytes), limit: "" }.runs_at_once(needs)
        };
        assert_eq!([1000, 2000, 2050, 4000].map(runs), [1, 1, 2, 4]);
    }
}

//! Checks of this process, whose limits and CPUs a job started the same way would have too.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::{Pid, SysconfVar, sysconf};
use rocecc_client::verbs::{Port, Sysfs};
use rocecc_core::units::Bytes;

use super::Finding;

/// Less than this does not hold the buffers of even a small job.
const LEAST_MEMLOCK: Bytes = Bytes::mib(64);
const CAP_IPC_LOCK: u32 = 14;

pub fn memlock() -> Finding {
    const FIX: &str = "`ulimit -l unlimited` in a shell (`* - memlock unlimited` in limits.conf), \
        LimitMEMLOCK=infinity in a unit (slurmd's too, with PropagateResourceLimitsExcept=MEMLOCK), \
        `--ulimit memlock=-1` in Docker";
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft);
    if limit == RLIM_INFINITY {
        return Finding::ok("memlock", "unlimited");
    }
    let limit = Bytes::new(limit);
    let seen = format!("this process may lock {limit:.1}");
    if has_capability(CAP_IPC_LOCK) {
        let seen = format!("{limit:.1}, which binds other users but not this one (CAP_IPC_LOCK)");
        Finding::note("memlock", seen)
    } else if limit < LEAST_MEMLOCK {
        let seen = format!("{seen}, and even a small job needs {LEAST_MEMLOCK}");
        Finding::fail("memlock", seen, FIX)
    } else {
        let seen = format!("{seen}, and a job locks every buffer that it registers");
        Finding::warn("memlock", seen, FIX)
    }
}

fn has_capability(number: u32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let mask = effective.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> number & 1 == 1)
}

pub fn pinning() -> Option<Finding> {
    let online = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok()??;
    Some(match allowed_cpus()[..] {
        [cpu] if online > 1 => Finding::warn(
            "cpus",
            format!("this process may run on CPU {cpu} alone, of {online}; pacing needs a second"),
            "Start ranks with `mpirun --bind-to none` or `srun --cpus-per-task=2`",
        ),
        ref cpus => Finding::ok("cpus", format!("may run on {} of {online}", cpus.len())),
    })
}

/// Whether this process may run on the port's NUMA node, on a host that has such nodes.
pub fn placement(sysfs: &Sysfs, port: &Port) -> Option<Finding> {
    let node = port.numa_node?;
    let list = sysfs.node_cpus(node)?;
    let holds = |range: &str, cpu: usize| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        matches!((first.parse(), last.parse()), (Ok(first), Ok(last)) if (first..=last).contains(&cpu))
    };
    let is_near = |cpu: usize| list.split(',').any(|range| holds(range, cpu));
    let seen = format!("the device is on node {node}, with CPUs {list}");
    Some(if allowed_cpus().into_iter().any(is_near) {
        Finding::ok("numa", seen)
    } else {
        Finding::warn(
            "numa",
            format!("{seen}, and this process may run on none of them"),
            format!("Start its ranks under `numactl --cpunodebind={node}`, or use a nearer device"),
        )
    })
}

fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let is_allowed = |&cpu: &usize| allowed.is_set(cpu).unwrap_or(false);
    (0..CpuSet::count()).filter(is_allowed).collect()
}

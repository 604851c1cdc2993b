//! Errors that say what was seen, what is needed, and what to do next.

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::io;

use rocecc_core::units::Bytes;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this host has no RDMA device. Load the NIC's RDMA driver (`rdma link` lists devices); in \
         a container, pass /dev/infiniband in. Without RDMA hardware, try `rocecc-lab shell`"
    )]
    NoDevice,
    #[error("no RDMA port matches {wanted}. This host has: {ports}")]
    NoMatch { wanted: String, ports: String },
    #[error(
        "port {port} is {state}, and must be ACTIVE. Check its cable and `ip link`, or choose \
         another. Active RoCE ports: {active}"
    )]
    PortDown { port: String, state: String, active: String },
    #[error("port {port} is {kind}, and rocecc needs RoCE. Active RoCE ports: {active}")]
    NotRoce { port: String, kind: &'static str, active: String },
    #[error("port {port}: {problem}. Its GID table:{table}")]
    Gid { port: String, problem: String, table: String },
    #[error(
        "the kernel has {device}, but libibverbs cannot use it: {cause}. Install the provider \
         (`apt install ibverbs-providers`), load ib_uverbs, and in a container pass \
         /dev/infiniband in"
    )]
    NoProvider { device: String, cause: String },
    #[error(
        "{device} cannot be opened: {cause}. This user needs to read and write \
         /dev/infiniband/uverbs*: check their mode, and the unit's DeviceAllow="
    )]
    NoAccess { device: String, cause: io::Error },
    #[error(
        "port {port}: cannot lock {needed:.1} more memory, as this process may lock {limit:.1} in \
         all. Raise the limit: `ulimit -l unlimited` in a shell, LimitMEMLOCK=infinity in a unit \
         (slurmd's too, with PropagateResourceLimitsExcept=MEMLOCK), `--ulimit memlock=-1` in Docker"
    )]
    Memlock { port: String, needed: Bytes, limit: Bytes },
    #[error(
        "port {port}: no way from {from} to {to}: {cause}. Check `ping -I {from} {to}`, and that \
         both ends chose GIDs of one address family on routed subnets"
    )]
    Unreachable { port: String, from: super::Gid, to: super::Gid, cause: io::Error },
    #[error("port {port}: {call} failed: {cause}")]
    Call { port: String, call: &'static str, cause: io::Error },
}

impl Error {
    /// The user named a device or GID that this host does not have.
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Self::NoMatch { .. } | Self::NotRoce { .. } | Self::Gid { .. })
    }

    /// Blames the limit on locked memory where there is one, since that is what ENOMEM means here.
    pub(super) fn registering(port: String, needed: Bytes, cause: io::Error) -> Self {
        let refused = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
        match getrlimit(Resource::RLIMIT_MEMLOCK) {
            Ok((limit, _)) if refused && limit != RLIM_INFINITY => {
                Self::Memlock { port, needed, limit: Bytes::new(limit) }
            }
            _ => Self::Call { port, call: "ibv_reg_mr", cause },
        }
    }
}

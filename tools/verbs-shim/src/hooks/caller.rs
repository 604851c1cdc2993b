//! Who has called. NCCL is one library among many in a process, so what is safe for its QPs is
//! decided by who makes their CQ, and not for the whole process.

use crate::notes;
use crate::provider::Object;
use crate::queue::Immediates;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

/// NCCL's codes for 2.29.2, from which its immediates are big-endian, and for 2.29.7, from which
/// they may be ids, and it reads `byte_len`.
const FIRST_BIG_ENDIAN: c_int = 22902;
const FIRST_WITH_IDS: c_int = 22907;
/// Any of these makes NCCL match by id. It copies `nccl.conf` into the environment as it starts.
const ID_VARIABLES: [&str; 3] =
    ["NCCL_IB_RECEIVER_SIDE_MATCHING_SCHEME", "NCCL_IB_OOO_RQ", "NCCL_IB_RESILIENCY_PORT_FAILOVER"];
/// The versions of NCCL's plug-in interface in which NVIDIA's plug-in is known to send sizes.
const LAST_KNOWN_PLUGIN: u32 = 11;

/// `libnccl` for `/opt/libnccl.so.2`, and for a Python wheel's `libnccl-5f3e1c2a.so.2`.
pub fn library_name(path: &str) -> &str {
    let file = path.rsplit('/').next().unwrap_or(path);
    let name = file.split_once(".so").map_or("", |(name, _)| name);
    match name.rsplit_once('-') {
        Some((name, hash)) if hash.bytes().all(|digit| digit.is_ascii_hexdigit()) => name,
        _ => name,
    }
}

/// What the code at `address` does with immediates.
pub fn immediates(address: *const c_void) -> Immediates {
    let ask = |object: Object| match library_name(object.path.to_str().ok()?) {
        "libnccl" | "librccl" => Some(of_nccl(nccl_version(&object)?, may_match_by_id())),
        name if name.starts_with("libnccl-net") && is_nvidias_plugin(&object) => {
            Some(Immediates::Sizes { is_big_endian: false })
        }
        _ => None,
    };
    let otherwise =
        || if notes::splits_immediate() { Immediates::Split } else { Immediates::Whole };
    Object::containing(address).and_then(ask).unwrap_or_else(otherwise)
}

fn of_nccl(version: c_int, may_match_by_id: bool) -> Immediates {
    match version {
        FIRST_WITH_IDS.. if may_match_by_id => Immediates::Whole,
        _ => Immediates::Sizes { is_big_endian: version >= FIRST_BIG_ENDIAN },
    }
}

fn may_match_by_id() -> bool {
    let values = ID_VARIABLES.into_iter().filter_map(std::env::var_os);
    // -2 is NCCL's value for "not set".
    values.into_iter().any(|value| !matches!(value.to_string_lossy().trim(), "" | "0" | "-2"))
}

fn nccl_version(nccl: &Object) -> Option<c_int> {
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_int;
    let (function, mut version) = (nccl.symbol(c"ncclGetVersion")?, 0);
    // SAFETY: every NCCL and RCCL has the function with this signature, and it needs no set-up.
    let result = unsafe { std::mem::transmute::<*mut c_void, GetVersion>(function)(&mut version) };
    (result == 0).then_some(version)
}

/// A plug-in has no version to ask for, but its newest table of functions begins with its name.
fn is_nvidias_plugin(plugin: &Object) -> bool {
    let table = |version: u32| {
        let symbol = CString::new(format!("ncclNetPlugin_v{version}")).ok()?;
        Some((version, plugin.symbol(&symbol)?))
    };
    let Some((..=LAST_KNOWN_PLUGIN, table)) = (0..=2 * LAST_KNOWN_PLUGIN).rev().find_map(table)
    else {
        return false;
    };
    // SAFETY: in every version of the interface, the table begins with a pointer to a string.
    unsafe {
        let name = *table.cast::<*const c_char>();
        !name.is_null() && CStr::from_ptr(name).to_bytes().starts_with(b"IBext")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_known_under_any_path_version_or_hash() {
        for (path, name) in [
            ("libibverbs.so", "libibverbs"),
            ("/opt/rdma.so/lib/libibverbs.so.1.14.44.0", "libibverbs"),
            ("nixl.libs/libmlx5-0a1b2c3d.so.1.24", "libmlx5"),
            ("libmlx5-rdmav34.so", "libmlx5-rdmav34"),
            ("libnccl-net-ofi.so", "libnccl-net-ofi"),
            ("/usr/bin/libnccl", ""),
        ] {
            assert_eq!(library_name(path), name);
        }
    }
}

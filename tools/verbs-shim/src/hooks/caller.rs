//! Who has called. NCCL is one library among many in a process, so what is safe for its QPs is
//! decided by who makes their CQ, and not for the whole process.

use crate::notes;
use crate::provider::Object;
use crate::queue::Immediates;
use std::ffi::c_void;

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
    let path = Object::containing(address).and_then(|object| object.path.to_str().ok());
    match library_name(path.unwrap_or_default()) {
        "libnccl" | "librccl" => Immediates::NcclSizes,
        _ if notes::splits_immediate() => Immediates::Split,
        name if name.starts_with("libnccl-net") || name.starts_with("librccl-net") => {
            Immediates::Plugin
        }
        _ => Immediates::Whole,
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

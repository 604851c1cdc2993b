//! Who is on the other end of a socket, and what they may do.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, PoisonError};

use nix::unistd::{Gid, Uid};
use tokio::net::UnixStream;

/// The kernel's limit on a process's supplementary groups.
const MAX_GROUPS: usize = 65_536;

#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: u32,
    pub pid: Option<i32>,
    gid: u32,
}

impl Caller {
    /// As the kernel recorded it when the caller connected.
    pub fn of(stream: &UnixStream) -> io::Result<Self> {
        let credentials = stream.peer_cred()?;
        Ok(Self { uid: credentials.uid(), pid: credentials.pid(), gid: credentials.gid() })
    }

    /// Root, the admin group, and the daemon's own user, who could kill it anyway.
    pub fn is_operator(&self, stream: &UnixStream, admin_group: Option<Gid>) -> bool {
        let uid = Uid::from_raw(self.uid);
        let is_member = |group: Gid| {
            self.gid == group.as_raw() || supplementary_groups(stream).contains(&group.as_raw())
        };
        uid.is_root() || uid == Uid::effective() || admin_group.is_some_and(is_member)
    }
}

fn supplementary_groups(stream: &UnixStream) -> Vec<libc::gid_t> {
    let mut groups = vec![0; MAX_GROUPS];
    let mut len = size_of_val(groups.as_slice()) as libc::socklen_t;
    // SAFETY: `len` is the size of the buffer, and the kernel writes no more than that.
    let result = unsafe {
        let (socket, buffer) = (stream.as_raw_fd(), groups.as_mut_ptr().cast());
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &mut len)
    };
    groups.truncate(if result == 0 { len as usize / size_of::<libc::gid_t>() } else { 0 });
    groups
}

/// How much of something each user holds.
#[derive(Clone, Debug, Default)]
pub struct Quota(Arc<Mutex<HashMap<u32, usize>>>);

/// One unit of a [`Quota`], given back when dropped.
#[derive(Debug)]
pub struct Share {
    quota: Quota,
    uid: u32,
}

impl Quota {
    /// `None` if the user holds `limit` already.
    pub fn take(&self, uid: u32, limit: usize) -> Option<Share> {
        let mut held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let count = held.entry(uid).or_default();
        (*count < limit).then(|| {
            *count += 1;
            Share { quota: self.clone(), uid }
        })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut held = self.quota.0.lock().unwrap_or_else(PoisonError::into_inner);
        match held.get_mut(&self.uid) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(held.remove(&self.uid)),
        }
    }
}

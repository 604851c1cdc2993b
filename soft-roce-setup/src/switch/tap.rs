//! A TAP device: the cable between one host and the switch.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

/// The device exists until the last clone is dropped.
#[derive(Clone)]
pub struct Tap(Arc<File>);

impl Tap {
    pub fn create(name: &str) -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun")?;
        let mut ifr_name = [0; libc::IFNAMSIZ];
        for (slot, byte) in ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *slot = byte as libc::c_char;
        }
        let ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_TUN_EXCL) as libc::c_short;
        let mut request =
            libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
        // SAFETY: TUNSETIFF reads and writes one `ifreq`, and `request` is one, with a terminated name.
        nix::errno::Errno::result(unsafe {
            libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request)
        })?;
        Ok(Self(Arc::new(file)))
    }

    /// The next frame that the host has sent, if there is one.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = (&*self.0).read(buffer).ok()?;
        buffer.get(..length)
    }

    /// Hands the host a frame. While its link is down, the frame is lost.
    pub fn send(&self, frame: &[u8]) {
        let _ = (&*self.0).write(frame);
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

//! A daemon that polls, grants limits that are never reached, and reads every report.

use nix::sys::eventfd::EventFd;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use rocecc_client::memory::DaemonMemory;
use rocecc_client::protocol::{Answer, line};
use rocecc_core::host::ProcessLimits;
use rocecc_core::pacer::Grant;
use rocecc_core::units::{Bytes, Rate, Time};
use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Finite, so that all of the pacer's arithmetic is done.
pub const GRANT: Grant = Grant {
    rate: Rate::gbps(100_000.0),
    window: Bytes::mib(1),
    chunk: Bytes::kib(32),
    link_rate: Rate::gbps(100_000.0),
    not_before: Time::ZERO,
    keeps_lane: false,
};

/// Returns how many bytes were reported as acknowledged.
pub fn serve(listener: &UnixListener, is_done: &AtomicBool) -> Bytes {
    let (stream, _) = listener.accept().unwrap();
    let ((mut memory, file), doorbell) = (DaemonMemory::create().unwrap(), EventFd::new().unwrap());
    memory.set_limits(&ProcessLimits { starting_grant: GRANT, ..ProcessLimits::NONE });
    memory.beat(1);
    let welcome = line(&Answer::Welcome { cc: "swift".parse().unwrap(), observe_only: false });
    let descriptors = [file.as_raw_fd(), doorbell.as_raw_fd()];
    let (text, rights) = ([IoSlice::new(&welcome)], [ControlMessage::ScmRights(&descriptors)]);
    sendmsg::<()>(stream.as_raw_fd(), &text, &rights, MsgFlags::empty(), None).unwrap();
    let (mut acked, mut beats, start) = (Bytes::ZERO, 1, std::time::Instant::now());
    while !is_done.load(Relaxed) {
        while let Some((flow, progress)) = memory.next_report() {
            if acked.is_zero() {
                memory.set_grant(flow, GRANT);
            }
            acked = progress.acked;
        }
        if start.elapsed() > rocecc_client::HEARTBEAT_INTERVAL * beats {
            beats += 1;
            memory.beat(beats.into());
        }
        std::thread::yield_now();
    }
    acked
}

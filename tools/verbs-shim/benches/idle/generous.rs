//! A daemon that polls, grants limits that are never reached, reads every report and relays offers.

use nix::sys::eventfd::EventFd;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use rocecc_client::memory::DaemonMemory;
use rocecc_client::protocol::{Answer, Relayed, Update, line};
use rocecc_client::{FlowId, Registration};
use rocecc_core::host::ProcessLimits;
use rocecc_core::pacer::Grant;
use rocecc_core::paths::Paths;
use rocecc_core::units::{Bytes, Rate, Time};
use std::io::{BufRead, BufReader, IoSlice, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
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

/// What the default law grants on an idle link of 400 Gb/s.
pub const IDLE_LINK: Grant =
    Grant { window: Bytes::mib(1), chunk: Bytes::kib(256), ..Grant::unlimited(Rate::gbps(400.0)) };

pub struct Totals {
    pub acked: Bytes,
    pub lanes: u32,
}

pub fn serve(listener: &UnixListener, grant: Grant, paths: Paths, is_done: &AtomicBool) -> Totals {
    let (stream, _) = listener.accept().unwrap();
    let ((mut memory, file), doorbell) = (DaemonMemory::create().unwrap(), EventFd::new().unwrap());
    memory.set_limits(&ProcessLimits { starting_grant: grant, paths, ..ProcessLimits::NONE });
    memory.beat(1);
    let welcome = line(&Answer::Welcome { cc: "swift".parse().unwrap(), observe_only: false });
    let descriptors = [file.as_raw_fd(), doorbell.as_raw_fd()];
    let (text, rights) = ([IoSlice::new(&welcome)], [ControlMessage::ScmRights(&descriptors)]);
    sendmsg::<()>(stream.as_raw_fd(), &text, &rights, MsgFlags::empty(), None).unwrap();
    let relay = std::thread::spawn(move || relay_offers(&stream));
    let (mut acked, mut beats, start) = (Bytes::ZERO, 1, std::time::Instant::now());
    while !is_done.load(Relaxed) {
        while let Some((flow, progress)) = memory.next_report() {
            if memory.grant(flow).is_none() {
                memory.set_grant(flow, grant);
            }
            acked = acked.max(progress.acked);
        }
        if start.elapsed() > rocecc_client::HEARTBEAT_INTERVAL * beats {
            beats += 1;
            memory.beat(beats.into());
        }
        std::thread::yield_now();
    }
    let flows = relay.join().unwrap();
    Totals { acked, lanes: flows.iter().map(|it| u32::from(memory.traits(it.0).lanes)).sum() }
}

/// Both ends of every connection are in the one process. Returns its flows.
fn relay_offers(mut stream: &UnixStream) -> Vec<(FlowId, Registration)> {
    let mut flows: Vec<(FlowId, Registration)> = Vec::new();
    // The first line is the greeting.
    for text in BufReader::new(stream).lines().map_while(Result::ok).skip(1) {
        match serde_json::from_str(&text).unwrap() {
            Update::Register(flow, qp) => flows.push((flow, qp)),
            Update::Offer(Relayed(from, offer)) => {
                let sender = flows.iter().find(|it| it.0 == from).unwrap().1;
                if let Some(&(to, _)) = flows.iter().find(|it| it.1.qpn == sender.peer_qpn) {
                    stream.write_all(&line(&Relayed(to, offer))).unwrap();
                }
            }
            _ => {}
        }
    }
    flows
}

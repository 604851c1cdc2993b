//! `rocecc doctor --listen`: answers probes on a host that runs no daemon.

use std::collections::HashSet;
use std::net::IpAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use rocecc_client::verbs::{Device, GidPreference, Port, Route};
use rocecc_core::wire::{CONTROL_PORT, Check, Message, PRIVILEGED_PORTS, TrafficClass};

use super::sockets::{Sockets, wait};

/// More hosts than this, and they must greet again.
const MAX_GREETED: usize = 65_536;

struct Listener {
    sockets: Sockets,
    mtu: u16,
    /// An answer to any other host could block while its address is resolved.
    greeted: HashSet<IpAddr>,
}

pub fn run(ports: &[Port], gid: &GidPreference) -> anyhow::Result<ExitCode> {
    let mut listeners = Vec::new();
    for port in ports.iter().filter(|port| port.is_roce() && port.is_active()) {
        let device = Device::open(port, gid)?;
        let sockets = Sockets::open(&device, CONTROL_PORT).with_context(|| {
            format!("{port}: cannot listen (a running roceccd answers by itself)")
        })?;
        eprintln!("{port}: answering `rocecc doctor --peer {}`", device.gid());
        listeners.push(Listener {
            sockets,
            mtu: device.mtu().get() as u16,
            greeted: HashSet::new(),
        });
    }
    if listeners.is_empty() {
        bail!("there is no active RoCE port to listen on; `rocecc doctor` says why");
    }
    loop {
        let descriptors = listeners.iter().flat_map(|it| it.sockets.descriptors());
        wait(descriptors, Duration::MAX)?;
        listeners.iter_mut().try_for_each(Listener::answer)?;
    }
}

impl Listener {
    /// An answer that cannot be sent shows at the other end, as a lost one.
    fn answer(&mut self) -> anyhow::Result<()> {
        while let Some((from, hello)) = self.sockets.receive_hello()? {
            // Another host's daemon would take an answer to mean that it can get feedback here.
            let is_daemon = from.port() == CONTROL_PORT || PRIVILEGED_PORTS.contains(&from.port());
            if hello.wants_answer && !is_daemon {
                if self.greeted.len() == MAX_GREETED {
                    self.greeted.clear();
                }
                self.greeted.insert(from.ip());
                let _ = self.sockets.udp.send_to(&self.sockets.hello(false), from);
            }
        }
        let mut answers = Vec::new();
        self.sockets.receive(|datagram, message| {
            if let Message::Check(Check { number, .. }) = message
                && self.greeted.contains(&datagram.from.ip())
            {
                let (class, mtu) = (datagram.class, self.mtu);
                let answer = Message::Checked(Check { number, class, mtu });
                answers.push((datagram.from, datagram.from_qp, answer.to_bytes()));
            }
        })?;
        for (gid, qp, answer) in answers {
            let route = Route::new(gid, TrafficClass::CONTROL);
            let _ = self.sockets.roce.send(&route, qp, &answer);
        }
        Ok(())
    }
}

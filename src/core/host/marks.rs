//! CE marks on incoming data, which only Soft-RoCE shows, and the CNPs and echoes that report them.

use super::{Dropped, Flow, Host, Kind, Transmit};
use crate::cc::{Feedback, Signal};
use crate::control::{FlowId, Notification, Probe, Receiver};
use crate::units::{Bytes, Time};
use crate::wire::{Echo, FlowKey, Message};

#[derive(Debug, Default)]
pub(super) struct Marks {
    /// For what the peer writes or sends, which the peer must slow.
    pub written: Receiver,
    /// For what this end reads, which this end must slow.
    pub read: Receiver,
    /// The last count of marked bytes that the flow heard.
    echoed: Option<Bytes>,
}

impl Flow {
    /// Its marks, if it has any or `probe` subscribes to them.
    pub(super) fn marks_for(&mut self, probe: Probe) -> Option<&mut Marks> {
        if matches!(probe.wants, Signal::Cnp | Signal::Echo) {
            self.marks.get_or_insert_default();
        }
        self.marks.as_deref_mut()
    }
}

impl<T: Copy> Host<T> {
    pub(super) fn on_mark(
        &mut self,
        id: FlowId,
        payload: Bytes,
        is_read_response: bool,
        now: Time,
    ) {
        let flow = &mut self.flows[id];
        flow.marks_received += 1;
        let Some(marks) = &mut flow.marks else { return };
        let due = match is_read_response {
            true => (None, marks.read.on_mark(payload, now)),
            false => (marks.written.on_mark(payload, now), None),
        };
        self.notify(id, due, now);
    }

    /// Sends what had to wait for the gap after the flow's last notification.
    pub(super) fn release_held(&mut self, id: FlowId, now: Time) {
        if let Some(marks) = &mut self.flows[id].marks {
            let due = (marks.written.on_timer(now), marks.read.on_timer(now));
            self.notify(id, due, now);
        }
    }

    fn notify(
        &mut self,
        id: FlowId,
        (peer, own): (Option<Notification>, Option<Notification>),
        now: Time,
    ) {
        let (flow, qp) = (&self.flows[id], self.flows[id].registration);
        match peer {
            Some(Notification::Cnp) => {
                let cnp = Transmit::Cnp { route: flow.control_route(), qpn: qp.peer_qpn };
                self.send(flow.address, Kind::Cnp, cnp);
            }
            Some(Notification::Echo(marked)) => {
                let key = FlowKey { sender_qpn: qp.peer_qpn, receiver_qpn: qp.qpn };
                let echo = Message::Echo(Echo { flow: key, marked });
                self.send_udp(flow.address, Kind::Echo, qp.peer_address(), echo);
            }
            None => {}
        }
        match own {
            Some(Notification::Cnp) => self.signal(id, Feedback::Cnp, now),
            Some(Notification::Echo(marked)) => _ = self.on_echo(id, marked, now),
            None => {}
        }
        if let Some(marks) = &self.flows[id].marks {
            self.held.set(id, marks.written.deadline().min(marks.read.deadline()));
        }
    }

    pub(super) fn on_echo(&mut self, id: FlowId, marked: Bytes, now: Time) -> Result<(), Dropped> {
        let flow = &mut self.flows[id];
        // A lower count is taken on too, because the receiver's daemon may have started anew.
        let news = match flow.marks.get_or_insert_default().echoed.replace(marked) {
            Some(before) if marked < before => return Err(Dropped::Late),
            Some(before) => marked - before,
            // The first echo is of one packet. Any more is from before this daemon started.
            None => marked.min(flow.registration.mtu),
        };
        self.signal(id, Feedback::Marked(news), now);
        Ok(())
    }
}

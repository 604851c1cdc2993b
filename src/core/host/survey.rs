//! Gathers [evidence on paths](crate::links) from the flows, and examines one suspect at a time.

use std::collections::BTreeMap;
use std::mem::replace;
use std::net::IpAddr;
use std::time::Duration;

use rand::SeedableRng;
use rand_pcg::Pcg32;

use super::{AddressId, HEARTBEAT_INTERVAL, Host, Kind, Output, Route};
use crate::cc::Path;
use crate::control::{FlowId, STALL};
use crate::links::{Evidence, Exam, Pace, PathId, Survey, TraceBudget};
use crate::paths::{Label, MAX_LANES, PathReport, Tally};
use crate::units::{Bytes, Span, Time};
use crate::wire::{Message, PathProbe};

pub(super) const HEARTBEATS_PER_HARVEST: u64 = 5;
const PROBE_GAP: Duration = Duration::from_millis(2);
/// How long a switch's CPU or a peer's daemon may take to answer.
const PATIENCE: Duration = Duration::from_millis(150);
const TRACE_GAP: Duration = Duration::from_secs(1);
/// An exam's share of the link. Probes are as long as that allows, since long packets are lost more often.
const LINK_SHARE: f64 = 0.02;
const PROBE_OVERHEAD: Bytes = Bytes::new(110);
/// Answers take so many source ports in turn, so that one faulty link loses only some.
const ANSWER_PORTS: u16 = 16;
/// A library repeats its word on a stall more often than this.
const STALL_REPORT_LASTS: Duration = Duration::from_millis(1_500);

#[derive(Default)]
pub(super) struct Surveyor {
    evidence: Evidence,
    /// The local address by which each peer in `evidence` is reached.
    addresses: BTreeMap<IpAddr, AddressId>,
    /// With its path and its start.
    exam: Option<(Exam, PathId, Time)>,
    exams: u32,
    budget: TraceBudget,
    /// What the share of a core allows.
    pub least_gap: Span,
}

/// One flow's part.
#[derive(Debug, Default)]
pub(super) struct FlowSurvey {
    /// Its totals at the last harvest.
    acked: Bytes,
    busy: Span,
    /// The harvest that last found it moving or without work.
    moved_at: Option<Time>,
    reported_stalled_until: Time,
    pub is_stalled: bool,
    /// Its samples wait for one harvest, since its lanes may have begun before their daemon heard.
    held: Tally,
}

impl Surveyor {
    #[inline]
    pub fn deadline(&self) -> Time {
        self.exam.as_ref().map_or(Time::NEVER, |(exam, ..)| exam.deadline())
    }
}

impl<T: Copy> Host<T> {
    pub fn survey(&self, now: Time) -> Survey {
        self.surveyor.evidence.survey(self.settings.control.link_rate, now)
    }

    /// What the flow's library has seen of its lanes.
    pub fn on_path_report(
        &mut self,
        id: FlowId,
        PathReport { mut tallies, is_stalled }: PathReport,
        now: Time,
    ) {
        let lasts =
            if is_stalled { self.settings.to_fabric(STALL_REPORT_LASTS) } else { Span::ZERO };
        let flow = &mut self.flows[id];
        flow.survey.reported_stalled_until = now + lasts;
        tallies.truncate(MAX_LANES + 1);
        for (port, _) in tallies.iter_mut().filter(|(port, _)| *port == 0) {
            *port = flow.data_route().source_port;
        }
        self.add_evidence(id, &tallies, now);
    }

    fn add_evidence(&mut self, id: FlowId, tallies: &[(u16, Tally)], now: Time) {
        let (flow, (own, peer)) = (&self.flows[id], self.flows[id].ends());
        // A READ's data takes the peer's source port.
        if let Some(at) =
            flow.address.filter(|_| own != peer && !flow.traits.reads && !tallies.is_empty())
        {
            let base_rtt =
                self.controller.status(id).and_then(|it| it.base_rtt).unwrap_or_default();
            let surveyor = &mut self.surveyor;
            surveyor.evidence.dilation = self.settings.dilation;
            let (link_rate, mtu) = (self.settings.control.link_rate, flow.registration.mtu);
            surveyor.evidence.add(
                peer,
                tallies,
                &Path { link_rate, base_rtt, mtu, chunk: mtu },
                now,
            );
            surveyor.addresses.insert(peer, at);
        }
    }

    /// Reads every flow's totals. The QPs without lanes to one peer are compared as lanes are.
    pub(super) fn harvest(&mut self, now: Time) {
        let mut by_peer = BTreeMap::<IpAddr, (FlowId, Vec<(u16, Tally)>, Bytes, Span)>::new();
        let stall = self.settings.to_fabric(STALL - HEARTBEAT_INTERVAL);
        for id in self.flows.ids() {
            let (totals, flow) = (self.flows.totals[id], &mut self.flows[id]);
            let busy = self.controller.waits(id, now).unwrap_or_default().busy;
            let (tally, is_held_up) = self.controller.take_tally(id);
            let state = &mut flow.survey;
            let mut tally = replace(&mut state.held, tally);
            // A flow with lanes has its times from its library.
            tally.posts *= u32::from(flow.traits.lanes == 0);
            let bytes = totals.acked - replace(&mut state.acked, totals.acked);
            let busy = busy - replace(&mut state.busy, busy);
            state.moved_at = state.moved_at.filter(|_| bytes.is_zero() && is_held_up).or(Some(now));
            let is_stalled = state.moved_at.is_some_and(|at| now - at >= stall)
                || now < state.reported_stalled_until;
            if replace(&mut state.is_stalled, is_stalled) != is_stalled {
                self.outputs.push_back(Output::Stalled(id, is_stalled));
            }
            tally.is_silent = is_stalled && flow.moves == 0;
            if !(bytes.is_zero() && tally.is_empty()) {
                let sums = by_peer.entry(flow.ends().1).or_insert((
                    id,
                    Vec::new(),
                    Bytes::ZERO,
                    Span::ZERO,
                ));
                sums.1.extend((!tally.is_empty()).then(|| (flow.data_route().source_port, tally)));
                (sums.2, sums.3) = (sums.2 + bytes, sums.3.max(busy));
            }
        }
        for (peer, (id, tallies, bytes, busy)) in by_peer {
            self.add_evidence(id, &tallies, now);
            self.surveyor.evidence.add_load(peer, bytes, busy);
        }
        let Surveyor { evidence, addresses, exam, .. } = &mut self.surveyor;
        evidence.expire(now);
        addresses.retain(|&peer, _| evidence.knows(peer));
        if exam.is_none()
            && let Some(path) = evidence.worst_suspect(now)
        {
            self.begin_exam(path, now);
        }
    }

    fn begin_exam(&mut self, path: PathId, now: Time) {
        let (settings, surveyor) = (&self.settings, &mut self.surveyor);
        let on_link = PROBE_OVERHEAD / (settings.control.link_rate * LINK_SHARE);
        let probe_gap = settings.to_fabric(PROBE_GAP).max(on_link).max(surveyor.least_gap);
        let pace = Pace {
            probe_gap,
            patience: settings.to_fabric(PATIENCE),
            trace_gap: settings.to_fabric(TRACE_GAP),
        };
        surveyor.exams = surveyor.exams.wrapping_add(1);
        let id = surveyor.exams ^ (settings.control.seed as u32).rotate_left(16);
        surveyor.exam = Some((Exam::new(id, pace, now), path, now));
    }

    pub(super) fn run_exam(&mut self, now: Time) {
        while let Surveyor { exam: Some((exam, (peer, source_port), _)), budget, addresses, .. } =
            &mut self.surveyor
            && let Some((probe, hop_limit)) = exam.pop_probe(budget, now)
        {
            let route = Route { source_port: *source_port, hop_limit, ..Route::control(*peer) };
            let len = self.settings.control.link_rate * LINK_SHARE * exam.pace().probe_gap
                - PROBE_OVERHEAD;
            if let Some(&at) = addresses.get(peer)
                && let Some(qpn) = self.daemon_at(at, route.peer, now)
            {
                let len = len.min(Bytes::new(self.address(at).map_or(0, |it| it.mtu).into()));
                self.send_datagram(
                    at,
                    Kind::PathProbe,
                    (route, qpn),
                    len,
                    Message::PathProbe(probe),
                );
            }
        }
        let Surveyor { exam, evidence, exams, .. } = &mut self.surveyor;
        if let Some((exam, path, began)) = exam.take_if(|(exam, ..)| exam.deadline() == Time::NEVER)
        {
            evidence.record(path, began, exam.finish());
            let mut random =
                Pcg32::seed_from_u64(self.settings.control.seed ^ u64::from(*exams) << 32);
            let reference = evidence.reference(path.0, Label::draw(&mut random).source_port(), now);
            // What is left waits for the next job, so that an idle daemon comes to rest.
            let suspect = || {
                evidence
                    .worst_suspect(now)
                    .filter(|&it| !self.processes.is_empty() || evidence.is_unexamined(it))
            };
            if let Some(next) = reference.or_else(suspect) {
                self.begin_exam(next, now);
            }
        }
    }

    pub(super) fn on_path_probe(
        &mut self,
        at: AddressId,
        (from, qpn): (IpAddr, u32),
        probe: PathProbe,
    ) -> Kind {
        if let Some(answer) = self.count_path_probe(at, from, probe) {
            // Each of two answers may meet the faulty link.
            for turn in [0, 1] {
                let port = (self.counters.sent[Kind::PathAnswer as usize] % u64::from(ANSWER_PORTS))
                    as u16;
                let route = Route { source_port: 0xc001 + port, ..Route::control(from) };
                if turn == 0 || probe.hop > 0 {
                    self.send_datagram(
                        at,
                        Kind::PathAnswer,
                        (route, qpn),
                        Bytes::ZERO,
                        Message::PathAnswer(answer),
                    );
                }
            }
        }
        Kind::PathProbe
    }

    pub(super) fn on_path_answer(
        &mut self,
        at: AddressId,
        from: IpAddr,
        answer: PathProbe,
        now: Time,
    ) -> Kind {
        self.note_answer(at, from);
        if let Some((exam, ..)) = self.surveyor.exam.as_mut().filter(|(_, path, _)| path.0 == from)
        {
            exam.on_answer(answer, now);
        }
        Kind::PathAnswer
    }

    pub(super) fn on_expiry(&mut self, switch: IpAddr, path: PathId, now: Time) {
        if let Some((exam, ..)) = self.surveyor.exam.as_mut().filter(|it| it.1 == path) {
            exam.on_expiry(switch, now);
        }
    }
}

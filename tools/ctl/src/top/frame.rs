//! One update as three tables: devices, jobs and flows.

use std::collections::BTreeMap;

use rocecc_client::status::FlowHealth;
use rocecc_core::units::{Bytes, Rate, Span};
use tabwriter::TabWriter;

use crate::sample::{Device, Flow, Rates, Sample};
use crate::status::or_dash;
use crate::{fleet, harm};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Order {
    Goodput,
    Rtt,
    Queue,
    Signals,
    Throttled,
    Job,
}

impl Order {
    /// Jobs and flows with a greater key come first, and equal ones go by name.
    fn key(self, flows: &[&Flow]) -> f64 {
        match self {
            Self::Goodput => goodput(flows).map_or(0.0, Rate::as_bps),
            Self::Rtt => highest_rtt(flows).unwrap_or(0.0),
            Self::Queue => longest_queue(flows).unwrap_or(0.0),
            Self::Signals => sum(flows, |rates| rates.signals_per_second).unwrap_or(0.0),
            Self::Throttled => throttled(flows).unwrap_or(0.0),
            Self::Job => 0.0,
        }
    }
}

/// Which flows are shown, and in what order.
pub struct Selection {
    pub job: Option<String>,
    pub order: Order,
}

/// Each table's first line is its header.
pub struct Frame {
    pub devices: Vec<String>,
    pub jobs: Vec<String>,
    pub flows: Vec<String>,
    pub remarks: Vec<String>,
}

impl Frame {
    pub fn new(sample: &Sample, Selection { job, order }: &Selection) -> anyhow::Result<Self> {
        let mut by_job = BTreeMap::<&str, Vec<&Flow>>::new();
        let mut by_device = vec![Vec::new(); sample.devices.len()];
        for flow in sample.flows.iter().filter(|flow| job.as_ref().is_none_or(|it| *it == flow.job))
        {
            by_device[flow.device].push(flow);
            by_job.entry(&flow.job).or_default().push(flow);
        }
        let mut jobs = Vec::from_iter(by_job.into_values());
        let mut flows = jobs.concat();
        jobs.sort_by(|a, b| order.key(b).total_cmp(&order.key(a)));
        flows.sort_by(|a, b| order.key(&[b]).total_cmp(&order.key(&[a])));
        let devices = sample.devices.iter().zip(&by_device);
        Ok(Self {
            devices: table(
                DEVICE_HEADER,
                devices.map(|(device, flows)| device_row(device, flows)),
            )?,
            jobs: table(JOB_HEADER, jobs.iter().map(|flows| job_row(flows)))?,
            flows: table(
                FLOW_HEADER,
                flows.iter().map(|flow| flow_row(&sample.devices[flow.device], flow)),
            )?,
            remarks: remarks(sample, &flows),
        })
    }

    pub fn text(&self) -> String {
        let parts = [&self.devices, &self.jobs, &self.flows, &self.remarks];
        let parts = parts.into_iter().filter(|lines| !lines.is_empty());
        Vec::from_iter(parts.map(|lines| lines.join("\n"))).join("\n\n")
    }
}

fn remarks(sample: &Sample, flows: &[&Flow]) -> Vec<String> {
    let mut remarks = fleet::describe(&sample.unanswered);
    let hidden: usize = sample.devices.iter().map(|it| it.status.hidden_flows).sum();
    if hidden > 0 {
        remarks.push(format!(
            "Flows of other users, which only root and the rocecc group see: {hidden}"
        ));
    } else if flows.is_empty() && !sample.devices.is_empty() {
        remarks.push("No paced flows. `rocecc run -- PROGRAM` paces a program.".into());
    }
    if flows.iter().any(|it| it.status.fallback_from.is_some()) {
        remarks.push("* The flow's own algorithm has lost its signal.".into());
    }
    for &condition in FlowHealth::HARMS {
        if flows.iter().any(|flow| flow.health.condition == condition) {
            remarks.push(format!("{condition}: {}.", harm::cause(condition)));
        }
    }
    remarks
}

const DEVICE_HEADER: &str = "DEVICE\tCC\tMODE\tLINK\tCAP\tFLOWS\tGOODPUT\tSIGNALS/s\tMARKS IN/s\tPORT OUT\tPORT IN\tPAUSES IN/s\tPAUSES OUT/s\tRETRANSMITS/s";

fn device_row(Device { name, status: device, port, .. }: &Device, flows: &[&Flow]) -> Vec<String> {
    let observes = device.settings.observe_only;
    let has_exceptions =
        device.settings.policy.iter().any(|rule| rule.observe_only == Some(!observes));
    let mode = match (observes, has_exceptions) {
        (true, false) => "observing",
        (true, true) => "pacing-some",
        (false, _) => "pacing",
    };
    vec![
        name.clone(),
        device.settings.cc.to_string(),
        mode.into(),
        Rate::bps(device.link_rate_bps).to_string(),
        device.settings.max_rate.to_string(),
        (flows.len() + device.hidden_flows).to_string(),
        rate(goodput(flows)),
        whole(sum(flows, |rates| rates.signals_per_second)),
        whole(sum(flows, |rates| rates.marks_per_second)),
        rate(port.sent),
        rate(port.received),
        whole(port.pauses_received_per_second),
        whole(port.pauses_sent_per_second),
        whole(port.retransmits_per_second),
    ]
}

const JOB_HEADER: &str = "JOB\tFLOWS\tGOODPUT\tTOP RTT\tQUEUE\tSIGNALS/s\tTHROTTLED\tSTATE\tPERIOD";

fn job_row(flows: &[&Flow]) -> Vec<String> {
    vec![
        flows[0].job.clone(),
        flows.len().to_string(),
        rate(goodput(flows)),
        time(highest_rtt(flows)),
        time(longest_queue(flows)),
        whole(sum(flows, |rates| rates.signals_per_second)),
        percent(throttled(flows)),
        worst_condition(flows),
        time(flows.iter().find_map(|flow| flow.period_us)),
    ]
}

/// What matters most is on the left, where a narrow terminal still shows it.
const FLOW_HEADER: &str = "JOB\tDEVICE\tPEER\tGOODPUT\tRATE\tWINDOW\tRTT\tSIGNALS/s\tTHROTTLED\tQUEUE\tSTATE\tCC\tBASE RTT\tQP\tPID\tPORT\tMOVES\tLANES";

fn flow_row(device: &Device, flow: &Flow) -> Vec<String> {
    const LONGEST_NAME: usize = 20;
    let (status, rates) = (&flow.status, flow.rates);
    let window = status.window_bytes.map(Bytes::new);
    vec![
        flow.job.chars().take(LONGEST_NAME).collect(),
        device.name.clone(),
        status.peer.to_string(),
        rate(rates.map(|rates| rates.goodput)),
        rate(status.rate_bps.map(Rate::bps)),
        or_dash(window.map(|window| format!("{window:.1}"))),
        time(status.rtt_us),
        whole(rates.map(|rates| rates.signals_per_second)),
        percent(rates.map(|rates| rates.throttled)),
        time(longest_queue(&[flow])),
        flow.health.condition.to_string(),
        format!("{}{}", status.cc, status.fallback_from.map_or("", |_| "*")),
        time(status.base_rtt_us),
        status.qpn.to_string(),
        or_dash(flow.pid),
        or_dash(flow.health.source_port),
        flow.health.moves.to_string(),
        flow.health.lanes_in_words(),
    ]
}

/// Empty if it has no rows.
fn table(header: &str, rows: impl Iterator<Item = Vec<String>>) -> anyhow::Result<Vec<String>> {
    use std::io::Write;
    let mut rows = rows.peekable();
    let mut out = TabWriter::new(Vec::new());
    if rows.peek().is_some() {
        writeln!(out, "{header}")?;
    }
    rows.try_for_each(|row| writeln!(out, "{}", row.join("\t")))?;
    let text = String::from_utf8(out.into_inner()?)?;
    Ok(text.lines().map(String::from).collect())
}

fn sum(flows: &[&Flow], figure: impl Fn(Rates) -> f64) -> Option<f64> {
    let known = flows.iter().filter_map(|flow| flow.rates);
    known.map(figure).reduce(|a, b| a + b)
}

fn goodput(flows: &[&Flow]) -> Option<Rate> {
    sum(flows, |rates| rates.goodput.as_bps()).map(Rate::bps)
}

/// The flow that waits most sets a collective's pace.
fn throttled(flows: &[&Flow]) -> Option<f64> {
    let known = flows.iter().filter_map(|flow| flow.rates);
    known.map(|rates| rates.throttled).reduce(f64::max)
}

fn worst_condition(flows: &[&Flow]) -> String {
    let is_met = |harm: &&_| flows.iter().any(|flow| flow.health.condition == **harm);
    FlowHealth::HARMS.iter().find(is_met).copied().unwrap_or_default().to_string()
}

/// In microseconds.
fn longest_queue(flows: &[&Flow]) -> Option<f64> {
    flows.iter().filter_map(|flow| flow.rates?.queue).max().map(Span::as_micros_f64)
}

fn highest_rtt(flows: &[&Flow]) -> Option<f64> {
    let known = flows.iter().filter_map(|flow| flow.status.rtt_us);
    known.reduce(f64::max)
}

fn rate(rate: Option<Rate>) -> String {
    or_dash(rate.map(|rate| format!("{rate:.1}")))
}

fn time(micros: Option<f64>) -> String {
    or_dash(micros.map(|micros| format!("{:.1}", Span::from_secs_f64(micros / 1e6))))
}

fn whole(value: Option<f64>) -> String {
    or_dash(value.map(|value| format!("{value:.0}")))
}

fn percent(share: Option<f64>) -> String {
    or_dash(share.map(|share| format!("{:.0}%", 100.0 * share)))
}

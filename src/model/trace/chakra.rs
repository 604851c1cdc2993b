//! Chakra execution traces: protobuf messages, each after its length. The first is the metadata, and
//! every other a node. As in ASTRA-sim, a rank has one CPU and one GPU, and only data dependencies count.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use prost::Message;

use super::numbers_in;
use super::recording::{Call, Communicator, Recording, Step, Work};
use crate::graph::Collective;
use crate::scenario::flows::MAX_SIZE;
use rocecc_core::units::{Bytes, Span};

const HOW_TO_RECORD: &str = "Record the host's and the device's trace together, then join them with \
    chakra_trace_link and convert the result with chakra_converter";
const LONGEST: Span = Span::secs(3_600);

// The values of the schema's `NodeType`.
pub(super) const METADATA: i32 = 1;
pub(super) const SEND: i32 = 5;
pub(super) const RECEIVE: i32 = 6;
pub(super) const COLLECTIVE: i32 = 7;

/// These four hold only the fields of the schema that are read here.
#[derive(Message)]
pub(super) struct Metadata {
    #[prost(string, tag = "1")]
    pub version: String,
    #[prost(message, repeated, tag = "2")]
    pub attributes: Vec<Attribute>,
}

#[derive(Message)]
pub(super) struct Node {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(int32, tag = "3")]
    pub kind: i32,
    #[prost(uint64, repeated, tag = "5")]
    pub data_deps: Vec<u64>,
    #[prost(uint64, tag = "7")]
    pub duration_micros: u64,
    #[prost(message, optional, tag = "8")]
    pub inputs: Option<Inputs>,
    #[prost(message, repeated, tag = "10")]
    pub attributes: Vec<Attribute>,
}

#[derive(Message)]
pub(super) struct Inputs {
    #[prost(string, tag = "1")]
    pub values: String,
}

#[derive(Message)]
pub(super) struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(int32, optional, tag = "7")]
    pub int32: Option<i32>,
    #[prost(int64, optional, tag = "9")]
    pub int64: Option<i64>,
    #[prost(uint32, optional, tag = "11")]
    pub uint32: Option<u32>,
    #[prost(uint64, optional, tag = "13")]
    pub uint64: Option<u64>,
    #[prost(bool, optional, tag = "27")]
    pub flag: Option<bool>,
    #[prost(string, optional, tag = "29")]
    pub text: Option<String>,
}

impl Node {
    fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }

    /// Writers differ in which type they give a number.
    fn number(&self, name: &str) -> Option<u64> {
        let it = self.attribute(name)?;
        let signed = it.int64.or(it.int32.map(i64::from)).and_then(|it| it.try_into().ok());
        signed.or(it.uint64).or(it.uint32.map(u64::from)).or(it.flag.map(u64::from))
    }

    fn call(&self) -> Result<Call, String> {
        let peer = |key| self.number(key).map(|rank| rank as usize);
        Ok(Call::Collective(match (self.kind, self.number("comm_type")) {
            (SEND, _) => return Ok(Call::Send(peer("comm_dst"))),
            (RECEIVE, _) => return Ok(Call::Receive(peer("comm_src"))),
            (_, Some(0 | 9)) => Collective::Allreduce,
            (_, Some(1 | 5)) => Collective::Broadcast,
            (_, Some(2 | 3)) => return Ok(Call::AllgatherOfParts),
            (_, Some(6)) => Collective::Alltoall,
            (_, Some(4 | 7 | 8)) => Collective::Reducescatter,
            _ => return Err(format!("node {} has no known `comm_type`. {HOW_TO_RECORD}", self.id)),
        }))
    }
}

pub fn is_likely(mut content: &[u8]) -> bool {
    let is_filled = |it: Metadata| !it.version.is_empty() || !it.attributes.is_empty();
    // Text has no control characters but spaces.
    let has_binary =
        content.iter().take(4096).any(|&byte| byte < b' ' && !byte.is_ascii_whitespace());
    has_binary
        && (content[0] == 0 || Metadata::decode_length_delimited(&mut content).is_ok_and(is_filled))
}

pub fn parse(mut content: &[u8], flops: Option<f64>) -> Result<Recording, String> {
    let damaged = |nodes: usize, error: prost::DecodeError| {
        format!(
            "the Chakra trace is cut short or damaged after {nodes} nodes ({error}). {HOW_TO_RECORD}"
        )
    };
    Metadata::decode_length_delimited(&mut content).map_err(|error| damaged(0, error))?;
    let (mut recording, mut nodes, mut shapes) = (Recording::default(), Vec::new(), HashMap::new());
    while !content.is_empty() {
        let node =
            Node::decode_length_delimited(&mut content).map_err(|it| damaged(nodes.len(), it))?;
        if node.kind == METADATA && node.name.contains("process_group:init") {
            shapes.extend(process_groups(
                &node.inputs.as_ref().map_or("", |it| &it.values).replace('\\', ""),
            ));
        }
        nodes.push((node.id, step(&node, flops, &mut recording)?, node.data_deps));
    }
    if recording.communicators.is_empty() {
        return Err(format!(
            "the Chakra trace has no collective or send with a `comm_size`. {HOW_TO_RECORD}"
        ));
    }
    recording.world = shapes.values().filter_map(|it| Some(it.shape?.0)).max();
    for communicator in &mut recording.communicators {
        *communicator = shapes.get(&communicator.name).unwrap_or(communicator).clone();
    }
    recording.steps = in_order(nodes)?;
    Ok(recording)
}

fn step(node: &Node, flops: Option<f64>, recording: &mut Recording) -> Result<Step, String> {
    let is_on_cpu = node.number("is_cpu_op") == Some(1);
    let time = match (node.duration_micros, node.number("num_ops"), flops) {
        (0, Some(1..), None) => {
            return Err("the trace counts operations and has no times; give the job a GPU's speed in `tflops`".into());
        }
        (0, Some(operations), Some(flops)) => Span::from_secs_f64(operations as f64 / flops),
        (micros, ..) => Span::micros(1) * micros,
    };
    if time > LONGEST {
        return Err(format!("node {} takes {time}; allowed: up to {LONGEST}", node.id));
    }
    let work = match (node.kind, node.number("comm_size").map(Bytes::new)) {
        (SEND | RECEIVE | COLLECTIVE, Some(size)) if size <= MAX_SIZE => {
            let name = node.attribute("pg_name").and_then(|it| it.text.clone()).unwrap_or_default();
            let communicator =
                recording.communicator(Communicator { name, ..Default::default() })?;
            Work::Call { communicator, call: node.call()?, size }
        }
        // The CPU's part of a collective has its type too, and only launches it.
        (SEND | RECEIVE | COLLECTIVE, _) if !is_on_cpu => {
            return Err(format!(
                "node {} communicates, but has no `comm_size` of up to {MAX_SIZE}. {HOW_TO_RECORD}",
                node.id
            ));
        }
        _ => Work::Compute { stream: is_on_cpu.into() },
    };
    Ok(Step { work, time, after: Vec::new() })
}

/// From PyTorch's list of process groups, which is JSON inside the text of a Python list.
fn process_groups(values: &str) -> impl Iterator<Item = (String, Communicator)> {
    values.split('{').filter_map(|entry| {
        let after = |key: &str| Some(entry.split_once(&format!("\"{key}\":"))?.1);
        let text = |key| Some(after(key)?.split('"').nth(1)?.to_owned());
        let ranks = numbers_in(after("ranks")?.split(']').next()?);
        let size = after("group_size").and_then(|rest| numbers_in(rest).first().copied());
        let stride =
            if let [first, second, ..] = ranks[..] { second.abs_diff(first).max(1) } else { 1 };
        let shape = Some((size.unwrap_or(ranks.len()), stride)).filter(|shape| shape.0 > 0);
        let (name, description) = (text("pg_name")?, text("pg_desc").unwrap_or_default());
        Some((name.clone(), Communicator { name, description, shape }))
    })
}

/// Sorts nodes, each with its id and those it depends on, so that none comes before those.
fn in_order(nodes: Vec<(u64, Step, Vec<u64>)>) -> Result<Vec<Step>, String> {
    let places: HashMap<u64, usize> = nodes.iter().map(|node| node.0).zip(0..).collect();
    let mut followers = vec![Vec::new(); nodes.len()];
    let mut awaited = vec![0; nodes.len()];
    for (place, (id, _, dependencies)) in nodes.iter().enumerate() {
        for dependency in dependencies.iter().filter(|&it| it != id) {
            let earlier = places.get(dependency).ok_or_else(|| {
                format!("the Chakra trace is cut short: node {id} depends on node {dependency}, which it lacks. {HOW_TO_RECORD}")
            })?;
            followers[*earlier].push(place);
            awaited[place] += 1;
        }
    }
    // Ranks must agree on the order of a group's collectives, whatever their times, so ids decide.
    let mut ready: BinaryHeap<_> = (0..nodes.len())
        .filter(|&it| awaited[it] == 0)
        .map(|it| Reverse((nodes[it].0, it)))
        .collect();
    let mut nodes: Vec<_> = nodes.into_iter().map(|(id, step, _)| (id, Some(step))).collect();
    let mut steps = Vec::new();
    while let Some(Reverse((_, place))) = ready.pop() {
        for &follower in &followers[place] {
            let (id, step) = &mut nodes[follower];
            step.iter_mut().for_each(|step| step.after.push(steps.len()));
            awaited[follower] -= 1;
            ready.extend((awaited[follower] == 0).then_some(Reverse((*id, follower))));
        }
        steps.extend(nodes[place].1.take());
    }
    match nodes.iter().find(|(_, step)| step.is_some()) {
        Some((id, _)) => {
            Err(format!("node {id} waits for dependencies that form a circle. {HOW_TO_RECORD}"))
        }
        None => Ok(steps),
    }
}

//! The PyTorch profiler's trace of one rank.
//!
//! Of several steps, the one of median length is taken. All that its GPU did besides NCCL's kernels,
//! and the gaps in between, become one stream of compute. See [`order`] for what waits for what.

mod events;
mod order;

use super::numbers_in;
use super::recording::{Call, Communicator, Recording, Work};
use crate::graph::Collective;
use crate::scenario::flows::MAX_SIZE;
use events::{Arguments, Events, File, JobInfo, Kernel};
use order::Nccl;
use rocecc_core::units::{Bytes, Span};

const HOW_TO_RECORD: &str = "Record a few whole steps with PyTorch 2.3 or later: \
    torch.profiler.profile(activities=[CPU, CUDA], record_shapes=True), prof.step() after each, and \
    prof.export_chrome_trace() at the end";
const LONGEST_US: f64 = 3.6e9;

pub fn parse(text: &[u8]) -> Result<Recording, String> {
    let file = match text.trim_ascii_start() {
        [b'[', ..] => {
            serde_json::from_slice(text).map(|events| File { events, job: JobInfo::default() })
        }
        _ => serde_json::from_slice(text),
    };
    let File { events, job } = file.map_err(|error| {
        let problem =
            if error.is_eof() { "is cut short" } else { "is not a profiler's valid JSON" };
        format!("the trace {problem} ({error}). {HOW_TO_RECORD}")
    })?;
    let events = events.ok_or_else(|| {
        format!("this JSON has no `traceEvents`. An execution trace must first become Chakra's protobuf, by chakra_converter. Or else: {HOW_TO_RECORD}")
    })?;
    let (kernels, span) = typical_step(&events)?;
    let mut recording = Recording { rank: job.rank, world: job.world_size, ..Recording::default() };
    recording.length = Some(Span::from_secs_f64((span.1 - span.0) / 1e6));
    let (mut compute, mut calls, mut sizeless) = (Vec::new(), Vec::new(), 0);
    for kernel in kernels {
        let arguments = events.arguments(kernel);
        match arguments.as_ref().map(|it| work(it, &job, &mut recording)).transpose()?.flatten() {
            Some(work) => {
                calls.push(Nccl { kernel, work, group: arguments.unwrap_or_default().group })
            }
            None => {
                sizeless += usize::from(kernel.nccl.is_some());
                compute.push(kernel);
            }
        }
    }
    match (calls.len(), sizeless) {
        (0, 0) => return Err(format!("the step has none of NCCL's kernels, so nothing crosses a fabric. {HOW_TO_RECORD}")),
        (0, _) => return Err(format!("the trace names {sizeless} of NCCL's kernels, but not their sizes. {HOW_TO_RECORD}")),
        (_, 0) => {}
        _ => drop(recording.warnings.insert(format!(
            "{sizeless} of NCCL's kernels have no size, as batched sends do not; they count as compute"
        ))),
    }
    let largest = recording
        .communicators
        .iter()
        .filter_map(|it| it.shape)
        .map(|(size, stride)| size.saturating_mul(stride));
    recording.world = recording.world.or(largest.max());
    recording.steps = order::steps(&events, &compute, calls, span);
    Ok(recording)
}

/// The kernels that one step launched, and when it began and ended on the GPU.
fn typical_step<'a, 'e>(events: &'a Events<'e>) -> Result<(&'a [Kernel<'e>], (f64, f64)), String> {
    let launched = |(from, to): (f64, f64)| {
        let place = |time| events.kernels.partition_point(|kernel| kernel.launch < time);
        &events.kernels[place(from)..place(to)]
    };
    let first_start = |kernels: &[Kernel<'_>]| kernels.iter().map(|it| it.start).reduce(f64::min);
    let whole = [(0.0, f64::INFINITY)];
    let on_cpu = if events.steps.is_empty() { &whole[..] } else { &events.steps };
    let mut steps = Vec::new();
    for (nth, &(from, to)) in on_cpu.iter().enumerate() {
        let next = on_cpu.get(nth + 1);
        let kernels = launched((from, next.map_or(to, |next| next.0)));
        let Some(start) = first_start(kernels) else { continue };
        let last_end = kernels.iter().map(|kernel| kernel.end).fold(start, f64::max);
        let end = next.and_then(|&next| first_start(launched(next)));
        let end = end.or((to - from).is_finite().then_some(start + to - from));
        steps.push((kernels, (start, last_end.max(end.unwrap_or(start)))));
    }
    // The profiler often stops within a step, which then has fewer calls than the others.
    let calls = |kernels: &[Kernel<'_>]| kernels.iter().filter(|it| it.nccl.is_some()).count();
    let mut counts: Vec<_> = steps.iter().map(|step| calls(step.0)).collect();
    counts.sort_unstable();
    steps.retain(|step| calls(step.0) >= counts[counts.len() / 2]);
    steps.sort_by(|(_, a), (_, b)| (a.1 - a.0).total_cmp(&(b.1 - b.0)));
    match steps.get(steps.len().saturating_sub(1) / 2) {
        None => Err(format!("the trace has no kernels on a GPU. {HOW_TO_RECORD}")),
        Some((_, (from, to))) if to - from > LONGEST_US => {
            Err(format!("a step lasts over an hour. {HOW_TO_RECORD}"))
        }
        Some(&step) => Ok(step),
    }
}

/// `None` for a call whose size is not recorded.
fn work(
    arguments: &Arguments,
    job: &JobInfo,
    recording: &mut Recording,
) -> Result<Option<Work>, String> {
    let name = arguments.collective.as_deref().unwrap_or_default().to_lowercase().replace('_', "");
    let mut configured = job.pg_config.as_array().into_iter().flatten();
    let configured = configured.find(|group| group["pg_name"] == arguments.group.as_str());
    let listed = [configured.map(|group| &group["ranks"]), Some(&arguments.ranks)];
    let ranks = listed
        .into_iter()
        .flatten()
        .map(|it| numbers_in(&it.to_string()))
        .find(|it| !it.is_empty());
    let ranks = ranks.unwrap_or_default();
    let stride =
        if let [first, second, ..] = ranks[..] { second.abs_diff(first).max(1) } else { 1 };
    let peer = |place: Option<usize>| {
        Some(ranks.first().unwrap_or(&0).saturating_add(place?.saturating_mul(stride)))
    };
    let has = |word| name.contains(word);
    let call = match () {
        () if has("allreduce") || has("barrier") => Call::Collective(Collective::Allreduce),
        () if has("scatter") => Call::Collective(Collective::Reducescatter),
        () if has("gather") => Call::Collective(Collective::Allgather),
        () if has("alltoall") => Call::Collective(Collective::Alltoall),
        () if has("broadcast") || has("reduce") => Call::Collective(Collective::Broadcast),
        () if name == "send" => Call::Send(peer(arguments.to)),
        () if name == "recv" => Call::Receive(peer(arguments.from)),
        () => return Ok(None),
    };
    let elements = arguments.elements_in.max(arguments.elements_out);
    if elements == 0 && !has("barrier") && !has("alltoall") {
        return Ok(None);
    }
    let size = Bytes::new(element_size(&arguments.dtype)?) * elements;
    if size > MAX_SIZE {
        return Err(format!("a collective has {size:.1}; allowed: up to {MAX_SIZE}"));
    }
    let members = arguments.group_size.or(Some(ranks.len())).filter(|&size| size > 0);
    let communicator = recording.communicator(Communicator {
        // Early versions name no group.
        name: if arguments.group.is_empty() {
            format!("{members:?} {ranks:?}")
        } else {
            arguments.group.clone()
        },
        description: arguments.description.clone(),
        shape: members.map(|size| (size, stride)),
    })?;
    Ok(Some(Work::Call { communicator, call, size }))
}

/// Of one of PyTorch's scalar types.
fn element_size(dtype: &str) -> Result<u64, String> {
    match dtype.to_lowercase().as_str() {
        "byte" | "char" | "bool" => Ok(1),
        name if name.starts_with("float8") || name.starts_with("float4") => Ok(1),
        "half" | "bfloat16" | "short" | "uint16" => Ok(2),
        "float" | "int" | "uint32" | "complexhalf" => Ok(4),
        "double" | "long" | "uint64" | "complexfloat" => Ok(8),
        "complexdouble" => Ok(16),
        _ => Err(format!("a collective has the unknown dtype {dtype:?}. {HOW_TO_RECORD}")),
    }
}

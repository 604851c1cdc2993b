//! Infers what waits for what, which the profiler does not record.
//!
//! A collective is ready when the kernels launched before it have ended. Compute waits for it at the
//! first of these kernels: one that evidently stalled until it ended, the first after a recorded
//! `wait` for it, or the first of the optimizer's step. The stalls are then cut out of the compute.

use std::collections::HashMap;

use super::events::{Events, Kernel};
use crate::trace::recording::{Step, Work};
use rocecc_core::units::Span;

/// A launched kernel starts within so many microseconds of what it waited for.
const START_DELAY: f64 = 30.0;

pub struct Nccl<'a> {
    pub kernel: &'a Kernel<'a>,
    pub work: Work,
    pub group: String,
}

fn span(micros: f64) -> Span {
    Span::from_secs_f64(micros.max(0.0) / 1e6)
}

/// A place at which the stream of compute is cut.
#[derive(Clone, Copy)]
enum Cut {
    /// This call is ready.
    Launch(usize),
    /// Compute waits for this call, which in the recording kept it until that time.
    Wait(usize, f64),
}

/// `compute` and `calls` are in the order of their launches.
pub fn steps(
    events: &Events<'_>,
    compute: &[&Kernel<'_>],
    calls: Vec<Nccl<'_>>,
    (start, end): (f64, f64),
) -> Vec<Step> {
    // By when all kernels before each had ended.
    let mut idle_from = vec![start];
    compute
        .iter()
        .for_each(|kernel| idle_from.push(kernel.end.max(idle_from[idle_from.len() - 1])));
    let launched_after = |time: f64| compute.partition_point(|kernel| kernel.launch < time);
    let waits = recorded_waits(events, &calls);
    let mut cuts = Vec::new();
    for (nth, Nccl { kernel: call, .. }) in calls.iter().enumerate() {
        let next = launched_after(call.launch);
        let ready = idle_from[next].max(call.launch).min(call.start);
        let after_end = next + compute[next..].partition_point(|it| it.start < call.end - 1.0);
        let has_stalled = compute.get(after_end).is_some_and(|kernel| {
            let was_queued = kernel.launch.max(idle_from[after_end]) < call.end - START_DELAY;
            after_end == next || (was_queued && kernel.start < call.end + START_DELAY)
        });
        let optimizer =
            events.optimizers.get(events.optimizers.partition_point(|&it| it < call.launch));
        let by_cpu = [waits[nth], optimizer.copied()].into_iter().flatten().map(launched_after);
        // A kernel that began before the call ended did not wait for it.
        let waiter = by_cpu
            .chain(has_stalled.then_some(after_end))
            .min()
            .unwrap_or(compute.len())
            .max(after_end);
        // A kernel that came late would have left the GPU idle in any case, unless the CPU waited too.
        let launch = compute.get(waiter).map(|it| it.launch).filter(|&launch| launch < call.end);
        let stall = idle_from[waiter].max(launch.unwrap_or(start)).max(ready);
        let resumed = compute.get(waiter).map_or(end, |kernel| kernel.start);
        let stall = if launch.is_none() && resumed > call.end + 10.0 * START_DELAY {
            resumed
        } else {
            stall
        };
        cuts.extend([(ready, nth, Cut::Launch(nth)), (stall, nth, Cut::Wait(nth, call.end))]);
    }
    // Calls keep the order of their launches, on which a group's members agree.
    let mut latest = start;
    for pair in cuts.chunks_mut(2) {
        latest = latest.max(pair[0].0);
        (pair[0].0, pair[1].0) = (latest, pair[1].0.max(latest));
    }
    cuts.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));

    let (mut steps, mut places) = (Vec::new(), vec![0; calls.len()]);
    let mut calls = calls.into_iter();
    let (mut reached, mut awaited) = (start, Vec::new());
    let compute_until = |time: f64, reached: &mut f64, after, steps: &mut Vec<Step>| {
        steps.push(Step { work: Work::Compute { stream: 0 }, time: span(time - *reached), after });
        *reached = reached.max(time);
    };
    for (time, _, cut) in cuts {
        compute_until(time, &mut reached, std::mem::take(&mut awaited), &mut steps);
        match cut {
            Cut::Launch(nth) => {
                let Some(Nccl { kernel, work, .. }) = calls.next() else { continue };
                places[nth] = steps.len();
                steps.push(Step {
                    work,
                    time: span(kernel.end - kernel.start),
                    after: vec![steps.len() - 1],
                });
            }
            Cut::Wait(nth, until) => (awaited, reached) = (vec![places[nth]], reached.max(until)),
        }
    }
    compute_until(end, &mut reached, awaited, &mut steps);
    steps
}

/// For each call, when the CPU asked to wait for it. A `wait` that names no group, or follows several
/// calls of its group, is taken to be for the latest one that nothing has waited for.
fn recorded_waits(events: &Events<'_>, calls: &[Nccl<'_>]) -> Vec<Option<f64>> {
    let (mut waits, mut open) = (vec![None; calls.len()], HashMap::<&str, Vec<usize>>::new());
    let mut unseen = (0..calls.len()).peekable();
    for (time, group) in &events.waits {
        while let Some(nth) = unseen.next_if(|&nth| calls[nth].kernel.launch < *time) {
            open.entry(&calls[nth].group).or_default().push(nth);
        }
        let candidates = open.iter_mut().filter(|(name, _)| group.is_empty() || *name == group);
        let latest = candidates.map(|(_, calls)| calls).max_by_key(|calls| calls.last().copied());
        latest.and_then(Vec::pop).into_iter().for_each(|nth| waits[nth] = Some(*time));
    }
    waits
}

//! The few events and fields of a profiler's trace that a step is built from.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

#[derive(Deserialize)]
pub struct File<'a> {
    #[serde(rename = "traceEvents", borrow)]
    pub events: Option<Events<'a>>,
    #[serde(rename = "distributedInfo", default)]
    pub job: JobInfo,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JobInfo {
    pub rank: Option<usize>,
    pub world_size: Option<usize>,
    /// Its form differs between versions.
    pub pg_config: serde_json::Value,
}

/// Times are in microseconds.
#[derive(Deserialize)]
struct Event<'a> {
    #[serde(default, borrow)]
    cat: Cow<'a, str>,
    #[serde(default, borrow)]
    name: Cow<'a, str>,
    #[serde(default, borrow)]
    ts: Option<&'a RawValue>,
    #[serde(default, borrow)]
    dur: Option<&'a RawValue>,
    #[serde(default, borrow)]
    args: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ids {
    correlation: Option<u64>,
    #[serde(rename = "External id", alias = "external id")]
    external: Option<u64>,
}

/// What PyTorch records of a call to NCCL.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Arguments {
    #[serde(rename = "Collective name")]
    pub collective: Option<String>,
    #[serde(rename = "In msg nelems")]
    pub elements_in: u64,
    #[serde(rename = "Out msg nelems")]
    pub elements_out: u64,
    pub dtype: String,
    #[serde(rename = "Group size")]
    pub group_size: Option<usize>,
    #[serde(rename = "Process Group Name")]
    pub group: String,
    #[serde(rename = "Process Group Description")]
    pub description: String,
    /// A list as text, which is shortened if it is long.
    #[serde(rename = "Process Group Ranks")]
    pub ranks: serde_json::Value,
    /// These two are places in the group.
    #[serde(rename = "Dst Rank")]
    pub to: Option<usize>,
    #[serde(rename = "Src Rank")]
    pub from: Option<usize>,
}

/// Work on the GPU.
pub struct Kernel<'a> {
    pub start: f64,
    pub end: f64,
    /// When the CPU asked for it.
    pub launch: f64,
    /// For one of NCCL's, its arguments as they stand in the file.
    pub nccl: Option<Option<&'a RawValue>>,
    ids: Ids,
}

#[derive(Default)]
pub struct Events<'a> {
    pub kernels: Vec<Kernel<'a>>,
    /// The start and the end of each `ProfilerStep` on the CPU.
    pub steps: Vec<(f64, f64)>,
    /// When the CPU began an optimizer's step.
    pub optimizers: Vec<f64>,
    /// When it made its stream wait for a collective, and of which group if the trace tells.
    pub waits: Vec<(f64, String)>,
    launches: HashMap<u64, f64>,
    calls: HashMap<u64, Arguments>,
}

fn parsed<'a, T: Default + Deserialize<'a>>(raw: Option<&'a RawValue>) -> T {
    raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

impl<'a> Events<'a> {
    /// Returns `None` for an event that matters but has no valid time.
    fn add(&mut self, Event { cat, name, ts, dur, args }: Event<'a>) -> Option<()> {
        let is = |names: &[&str]| names.iter().any(|it| cat.eq_ignore_ascii_case(it));
        let time = |raw: Option<&RawValue>| {
            raw?.get().trim_matches('"').parse().ok().filter(|time| (0.0..1e18).contains(time))
        };
        let interval = || Some((time(ts)?, time(ts)? + time(dur)?));
        if is(&["kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"]) {
            let (start, end) = interval()?;
            let is_nccl = ["nccl", "rccl", "void nccl"].iter().any(|it| name.starts_with(it));
            let nccl = is_nccl.then_some(args);
            self.kernels.push(Kernel { start, end, launch: start, nccl, ids: parsed(args) });
        } else if is(&["cuda_runtime", "cuda_driver", "runtime"]) {
            self.launches.extend(parsed::<Ids>(args).correlation.zip(time(ts)));
        } else if is(&["gpu_user_annotation"]) {
            // These repeat the CPU's annotations.
        } else if name.starts_with("ProfilerStep") {
            self.steps.push(interval()?);
        } else if name.starts_with("Optimizer.step") {
            self.optimizers.push(time(ts)?);
        } else if name == "record_param_comms" {
            let call: Arguments = parsed(args);
            match call.collective.as_deref() {
                Some("wait") => self.waits.push((time(ts)?, call.group)),
                _ => self.calls.extend(parsed::<Ids>(args).external.map(|id| (id, call))),
            }
        }
        Some(())
    }

    /// Gives each kernel its launch, and puts everything in order of its time on the CPU.
    fn finish(mut self) -> Self {
        for kernel in &mut self.kernels {
            let launch = kernel.ids.correlation.and_then(|id| self.launches.get(&id));
            kernel.launch = launch.map_or(kernel.start, |launch| launch.min(kernel.start));
        }
        self.kernels
            .sort_by(|a, b| a.launch.total_cmp(&b.launch).then(a.start.total_cmp(&b.start)));
        self.steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        self.optimizers.sort_by(f64::total_cmp);
        self.waits.sort_by(|a, b| a.0.total_cmp(&b.0));
        self
    }

    /// Those of one of NCCL's kernels, from the kernel itself or from the call that launched it.
    pub fn arguments(&self, kernel: &Kernel<'a>) -> Option<Arguments> {
        let own = Some(parsed::<Arguments>(kernel.nccl?)).filter(|it| it.collective.is_some());
        own.or_else(|| {
            self.calls.get(&kernel.ids.external?).cloned().filter(|it| it.collective.is_some())
        })
    }
}

/// Keeps only what it needs of each event, since a trace has millions.
impl<'de: 'a, 'a> Deserialize<'de> for Events<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Filter;
        impl<'de> Visitor<'de> for Filter {
            type Value = Events<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list of events")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Events<'de>, A::Error> {
                let mut events = Events::default();
                while let Some(event) = items.next_element()? {
                    events.add(event).ok_or_else(|| {
                        serde::de::Error::custom("an event lacks its `ts` or `dur`")
                    })?;
                }
                Ok(events.finish())
            }
        }
        deserializer.deserialize_seq(Filter)
    }
}

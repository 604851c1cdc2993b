//! From what single ranks recorded to the graph of a job.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Target;
use crate::graph::{
    Builder, Collective, Graph, MAX_PROGRAM_NODES, Mark, Op, Program, Role, Transfer,
};
use crate::scenario::Error;
use rocecc_core::units::{Bytes, Span};

/// The streams below this are for compute. Every further one belongs to a group.
pub const COMPUTE_STREAMS: usize = 2;
const MAX_GROUPS: usize = 256;

/// A process group, as one rank's trace knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Communicator {
    /// The same in every member's trace.
    pub name: String,
    pub description: String,
    /// Its size and the distance between its members, if the trace tells.
    pub shape: Option<(usize, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Collective(Collective),
    /// Its size is that of one member's input.
    AllgatherOfParts,
    /// With the peer's rank in the job, if the trace tells.
    Send(Option<usize>),
    Receive(Option<usize>),
}

pub enum Work {
    Compute { stream: usize },
    Call { communicator: usize, call: Call, size: Bytes },
}

pub struct Step {
    pub work: Work,
    /// As recorded.
    pub time: Span,
    /// Earlier steps. It also follows those of its own stream or communicator.
    pub after: Vec<usize>,
}

#[derive(Default)]
pub struct Recording {
    pub rank: Option<usize>,
    /// How many ranks the recorded job had.
    pub world: Option<usize>,
    pub communicators: Vec<Communicator>,
    pub steps: Vec<Step>,
    pub length: Option<Span>,
    pub warnings: BTreeSet<String>,
}

/// What the members of a group have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum GroupName {
    Collectives(String),
    /// The sends of one rank that stands for all.
    Shift(String),
    /// With the sender and the receiver.
    Pair(String, usize, usize),
}

/// The groups of one rank's program, in the order of their streams.
type Groups = Vec<(GroupName, Communicator)>;

impl Recording {
    /// The place of `communicator`, which is added if it is new.
    pub fn communicator(&mut self, communicator: Communicator) -> Result<usize, String> {
        let known = self.communicators.iter().position(|it| it.name == communicator.name);
        if known.is_none() && self.communicators.len() == MAX_GROUPS {
            return Err(format!(
                "a rank is in too many process groups; allowed: up to {MAX_GROUPS}"
            ));
        }
        Ok(known.unwrap_or_else(|| {
            self.communicators.push(communicator);
            self.communicators.len() - 1
        }))
    }

    /// `rank` is `None` if this stands for all. `members` gives the size of a recorded group.
    fn program(
        &mut self,
        rank: Option<usize>,
        members: impl Fn(&Communicator) -> usize,
    ) -> (Arc<Program>, Groups) {
        let (mut builder, mut groups) = (Builder::default(), Groups::new());
        let mut ends: Vec<Mark> = Vec::new();
        for Step { work, time, after } in &self.steps {
            let (stream, op) = match *work {
                Work::Compute { stream } => (stream, Op::Compute(*time)),
                Work::Call { communicator, call, size } => {
                    let communicator = &self.communicators[communicator];
                    let (name, members) = (communicator.name.clone(), members(communicator));
                    let transfer = match (call, rank) {
                        _ if members < 2 => None,
                        (Call::Collective(it), _) => Some((GroupName::Collectives(name), it, size)),
                        (Call::AllgatherOfParts, _) => Some((
                            GroupName::Collectives(name),
                            Collective::Allgather,
                            size * members as u64,
                        )),
                        (Call::Send(_), None) => {
                            Some((GroupName::Shift(name), Collective::Shift, size))
                        }
                        (Call::Send(Some(to)), Some(from))
                        | (Call::Receive(Some(from)), Some(to))
                            if from != to =>
                        {
                            Some((GroupName::Pair(name, from, to), Collective::Send, size))
                        }
                        (_, None) => {
                            self.warnings.insert("its receives keep their recorded times, as one rank stands for all; a folder with every rank's trace pairs them with their sends".into());
                            None
                        }
                        _ => {
                            self.warnings.insert("sends and receives that name no peer keep their recorded times, and send nothing".into());
                            None
                        }
                    };
                    match transfer {
                        None => (COMPUTE_STREAMS - 1, Op::Compute(*time)),
                        Some((name, collective, size)) => {
                            let place =
                                groups.iter().position(|it| it.0 == name).unwrap_or_else(|| {
                                    groups.push((name, communicator.clone()));
                                    groups.len() - 1
                                });
                            (COMPUTE_STREAMS + place, Op::Transfer(Transfer::new(collective, size)))
                        }
                    }
                }
            };
            ends.push(builder.push(stream, op, after.iter().map(|&step| ends[step])));
        }
        (builder.finish(), groups)
    }
}

pub fn graph(
    name: &str,
    mut recordings: Vec<Recording>,
    target: Target<'_>,
) -> Result<Graph, Error> {
    let steps: usize = recordings.iter().map(|it| it.steps.len()).sum();
    let graph = match &mut recordings[..] {
        _ if steps as u64 > MAX_PROGRAM_NODES => Err(format!(
            "it has {steps} operations; allowed: up to {MAX_PROGRAM_NODES}. Record one step"
        )),
        [only] => for_all_ranks(only, target),
        several => rank_by_rank(several, target),
    };
    let mut graph = graph.map_err(|problem| Error::new(name, problem))?;
    let warnings: BTreeSet<_> = recordings.iter().flat_map(|it| &it.warnings).collect();
    graph.warnings = warnings.into_iter().map(|warning| format!("{name}: {warning}")).collect();
    graph.recorded = recordings.iter().filter_map(|it| it.length).max();
    Ok(graph)
}

/// Every rank is in groups of the recorded shapes. On another number of ranks, the groups that reach
/// across the whole job grow or shrink, as data parallelism does.
fn for_all_ranks(recording: &mut Recording, target: Target<'_>) -> Result<Graph, String> {
    let (ranks, world) = (target.ranks, recording.world.unwrap_or(target.ranks));
    let shape = |communicator: &Communicator| communicator.shape.unwrap_or((world, 1));
    let (program, groups) = recording.program(None, |communicator| shape(communicator).0);
    if groups.len() > 1 && groups.iter().any(|(_, it)| it.shape.is_none()) {
        recording.warnings.insert("it does not list the ranks of its process groups, so each is taken to hold all; a folder with every rank's trace would tell".into());
    }
    let mut graph = Graph::new(target.fabric, vec![program.clone(); ranks]);
    for (stream, (_, communicator)) in (COMPUTE_STREAMS..).zip(&groups) {
        let (recorded, stride) = shape(communicator);
        let reach = recorded.saturating_mul(stride);
        let size = if reach >= world { ranks / stride } else { recorded };
        if size < 2 || !ranks.is_multiple_of(size.saturating_mul(stride)) {
            let least = if reach >= world { stride } else { reach };
            return Err(format!(
                "its process group `{}` has {recorded} of {world} ranks, {stride} apart, which the job's {ranks} GPUs cannot form. Give the job a multiple of {least} GPUs, and more than {stride}",
                communicator.name
            ));
        }
        let is_inner = stride == 1 && reach < world;
        graph.tile(role(communicator, &program, stream, is_inner), stream, stride, size);
    }
    Ok(graph)
}

/// A group's members are the ranks whose traces name it.
fn rank_by_rank(recordings: &mut [Recording], target: Target<'_>) -> Result<Graph, String> {
    recordings.sort_by_key(|recording| recording.rank);
    let ranks = recordings.len();
    let mut members = BTreeMap::<String, usize>::new();
    for (place, recording) in recordings.iter().enumerate() {
        if recording.rank.is_some_and(|rank| rank != place)
            || recording.world.is_some_and(|it| it != ranks)
        {
            return Err(format!(
                "its traces are not those of ranks 0 to {} of a job of {ranks}, one each. Add the missing ones, or name one file to stand for all",
                ranks - 1
            ));
        }
        recording
            .communicators
            .iter()
            .for_each(|it| *members.entry(it.name.clone()).or_default() += 1);
    }
    let (mut programs, mut groups) = (Vec::new(), BTreeMap::<_, (Communicator, Vec<_>)>::new());
    for (rank, recording) in recordings.iter_mut().enumerate() {
        let (program, own) =
            recording.program(Some(rank), |communicator| members[&communicator.name]);
        for (stream, (name, communicator)) in (COMPUTE_STREAMS..).zip(own) {
            groups.entry(name).or_insert((communicator, Vec::new())).1.push((rank, stream));
        }
        programs.push(program);
    }
    for (name, (communicator, seats)) in &mut groups {
        if let GroupName::Pair(_, from, _) = name {
            seats.sort_by_key(|(rank, _)| rank != from);
        }
        agree(&mut programs, seats).map_err(|problem| {
            format!(
                "in process group `{}`, {problem}. Record the same steps on every rank",
                communicator.name
            )
        })?;
    }
    let mut graph = Graph::new(target.fabric, programs);
    for (communicator, seats) in groups.into_values() {
        let ((first, stream), last) = (seats[0], seats[seats.len() - 1].0);
        let is_inner = last.abs_diff(first) + 1 == seats.len() && seats.len() < ranks;
        graph.add_group(role(&communicator, &graph.ranks[first].program, stream, is_inner), seats);
    }
    Ok(graph)
}

/// Checks that a group's members have the same transfers, and gives each the largest of their sizes.
fn agree(programs: &mut [Arc<Program>], seats: &[(usize, usize)]) -> Result<(), String> {
    let (first, stream) = seats[0];
    if seats.len() < 2 {
        return Err(format!("no other rank takes part in the transfers of rank {first}"));
    }
    let mut common: Vec<_> = programs[first].transfers(stream).collect();
    for &(rank, stream) in seats {
        let own = || programs[rank].transfers(stream);
        if !own().map(|it| it.collective).eq(common.iter().map(|it| it.collective)) {
            let counts = (common.len(), own().count());
            return Err(format!(
                "the {} transfers of rank {first} are not the {} of rank {rank}",
                counts.0, counts.1
            ));
        }
        common
            .iter_mut()
            .zip(own())
            .for_each(|(common, own)| common.size = common.size.max(own.size));
    }
    for &(rank, stream) in seats {
        let nodes = Arc::make_mut(&mut programs[rank]).streams[stream].iter_mut();
        nodes.zip(&common).for_each(|(node, &transfer)| node.op = Op::Transfer(transfer));
    }
    Ok(())
}

/// By the names that Megatron-LM and PyTorch's device mesh give, or else by what the group does.
/// An inner group has adjacent ranks, and not all of them.
fn role(communicator: &Communicator, program: &Program, stream: usize, is_inner: bool) -> Role {
    let description = communicator.description.to_lowercase();
    let words: Vec<_> = description.split(|c: char| !c.is_alphanumeric()).collect();
    let says = |names: &[&str]| names.iter().any(|name| words.contains(name));
    let does =
        |test: fn(Collective) -> bool| program.transfers(stream).any(|it| test(it.collective));
    match () {
        () if does(Collective::is_point_to_point) => Role::Pipeline,
        () if says(&["data", "dp", "fsdp", "shard", "replicate"]) => Role::Data,
        () if says(&["tensor", "tp"]) => Role::Tensor,
        () if says(&["expert", "ep"]) || does(|it| it == Collective::Alltoall) => Role::Expert,
        () if says(&["pipeline", "pp"]) => Role::Pipeline,
        () if is_inner => Role::Tensor,
        () => Role::Data,
    }
}

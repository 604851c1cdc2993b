use std::io::Write;

use prost::Message;
use serde_json::{Value, json};

use super::chakra::{Attribute, COLLECTIVE, Inputs, METADATA, Metadata, Node, RECEIVE, SEND};
use super::*;
use crate::graph::{Collective, Op, Role};
use crate::mutate::{quick_and_million, survives};
use crate::scenario::Scenario;
use rocecc_core::units::Span;

quick_and_million! { profiler_traces chakra_traces aicb_workloads }

fn on<T>(ranks: usize, read: impl FnOnce(Target<'_>) -> T) -> T {
    let text = format!("fabric = {{ hosts = {ranks}, link_rate = '100G' }}");
    read(Target {
        fabric: &Scenario::from_text("s", &text, &[]).unwrap().fabric,
        ranks,
        flops: None,
    })
}

fn load(content: &[u8], ranks: usize) -> Result<Graph, String> {
    on(ranks, |target| from_bytes("t", content, target)).map_err(|error| error.to_string())
}

fn load_folder(files: &[Vec<u8>], ranks: usize) -> Result<Graph, String> {
    let folder = tempfile::tempdir().unwrap();
    for (rank, content) in files.iter().enumerate() {
        std::fs::write(folder.path().join(format!("trace.{rank}")), content).unwrap();
    }
    on(ranks, |target| read(folder.path(), target)).map_err(|error| error.to_string())
}

fn groups(graph: &Graph) -> Vec<(Role, Vec<usize>)> {
    graph.groups.iter().map(|group| (group.role, group.ranks.clone())).collect()
}

/// Rank 0's time, if each of its transfers takes `transfer`.
fn step_time(graph: &Graph, transfer: Span) -> Span {
    let streams = &graph.ranks[0].program.streams;
    let mut ends = vec![vec![Span::ZERO]; streams.len()];
    for stream in (0..streams.len()).cycle().take(10_000) {
        let Some(node) = streams[stream].get(ends[stream].len() - 1) else { continue };
        let awaited = node.after.iter().map(|it| ends[it.stream as usize].get(it.count as usize));
        if let Some(awaited) = awaited.chain([ends[stream].last()]).collect::<Option<Vec<_>>>() {
            let start = *awaited.into_iter().max().unwrap();
            ends[stream]
                .push(start + if let Op::Compute(time) = node.op { time } else { transfer });
        }
    }
    ends.into_iter().flatten().max().unwrap()
}

/// Rank 0 of 4. In each step of 1,000 us, compute waits for an all-gather between two ranks, overlaps
/// with an allreduce across the job, and then has an optimizer. Both collectives take 100 us.
fn profile(steps: u64, has_sizes: bool) -> Vec<u8> {
    let mut events = Vec::new();
    for step in 0..steps {
        let zero = 5_000 + 1_000 * step;
        let event = |cat: &str, name: &str, at: u64, dur: u64, args: Value| json!({"ph": "X", "cat": cat, "name": name, "ts": zero + at, "dur": dur, "args": args});
        let call = |name: &str, group: &str, ranks: &str| match has_sizes {
            true => {
                json!({"Collective name": name, "In msg nelems": 500, "Out msg nelems": 1000, "dtype": "BFloat16",
                           "Group size": 2, "Process Group Name": group, "Process Group Ranks": ranks})
            }
            false => json!({}),
        };
        let kernels = [
            ("gemm", 0, 200, json!({})),
            ("ncclDevKernel_AllGather", 200, 100, call("_allgather_base", "1", "[0, 1]")),
            ("gemm", 300, 200, json!({})),
            ("ncclDevKernel_AllReduce", 500, 100, call("allreduce", "2", "[0, 2]")),
            ("gemm", 500, 400, json!({})),
            ("adam", 900, 100, json!({})),
        ];
        for (nth, (name, at, dur, mut args)) in (0..).zip(kernels) {
            args["correlation"] = (10 * step + nth).into();
            events.push(event("cuda_runtime", "cudaLaunchKernel", 10 * nth, 5, args.clone()));
            events.push(event("kernel", name, at, dur, args));
        }
        events.push(event("user_annotation", "Optimizer.step#Adam.step", 45, 20, json!({})));
        events.push(event("user_annotation", &format!("ProfilerStep#{step}"), 0, 1_000, json!({})));
    }
    json!({"distributedInfo": {"rank": 0, "world_size": 4}, "traceEvents": events})
        .to_string()
        .into()
}

#[test]
fn a_profile_keeps_what_blocks_and_what_overlaps() {
    let graph = load(&profile(3, true), 4).unwrap();
    assert_eq!(graph.collectives(), (2, Bytes::new(4_000)));
    assert_eq!(graph.recorded, Some(Span::micros(1_000)));
    let step = |micros| step_time(&graph, Span::micros(micros)).as_nanos().div_ceil(1_000);
    // The allreduce shows only once it outlasts the 400 us before the optimizer.
    assert_eq!([0, 100, 400, 500].map(step), [900, 1_000, 1_300, 1_500]);
}

#[test]
fn one_rank_stands_for_all_and_only_the_outer_groups_grow() {
    let graph = load(&profile(1, true), 6).unwrap();
    let inner = [[0, 1], [2, 3], [4, 5]].map(|ranks| (Role::Tensor, ranks.to_vec()));
    let outer = [[0, 2, 4], [1, 3, 5]].map(|ranks| (Role::Data, ranks.to_vec()));
    assert_eq!(groups(&graph), [&inner[..], &outer].concat());
    assert!(load(&profile(1, true), 5).unwrap_err().contains("a multiple of 2 GPUs"));
}

#[test]
fn an_unusable_profile_says_how_to_record_one() {
    let whole = profile(2, true);
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(&whole).unwrap();
    let packed = packed.finish().unwrap();
    assert_eq!(load_folder(std::slice::from_ref(&packed), 4).unwrap().collectives().0, 2);
    for (content, problem, remedy) in [
        (&profile(2, false)[..], "but not their sizes", "record_shapes=True"),
        (&whole[..whole.len() / 2], "cut short", "export_chrome_trace"),
        (&packed[..packed.len() / 2], "cut short", "record it anew"),
        (b"{\"nodes\": []}", "no `traceEvents`", "chakra_converter"),
        (b"hello", "no trace of a known format", "AICB"),
    ] {
        let message = load_folder(&[content.to_vec()], 4).unwrap_err();
        assert!(message.contains(problem) && message.contains(remedy), "{message}");
    }
}

#[test]
fn a_file_past_the_limit_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(3 << 30).unwrap();
    let message = on(2, |target| read(file.path(), target)).unwrap_err().message;
    assert!(message.contains("3.0GiB") && message.contains("up to 2GiB"), "{message}");
}

fn node(id: u64, kind: i32, after: &[u64], numbers: &[(&str, i64)], group: &str) -> Node {
    let number = |&(name, value): &(&str, i64)| Attribute {
        name: name.into(),
        int64: Some(value),
        ..Default::default()
    };
    let group =
        Attribute { name: "pg_name".into(), text: Some(group.into()), ..Default::default() };
    let attributes = numbers.iter().map(number).chain([group]).collect();
    Node {
        id,
        kind,
        data_deps: after.into(),
        duration_micros: 10,
        attributes,
        ..Default::default()
    }
}

fn chakra(nodes: &[Node]) -> Vec<u8> {
    let metadata = Metadata { version: "0.0.4".into(), attributes: Vec::new() };
    let nodes = nodes.iter().flat_map(Message::encode_length_delimited_to_vec);
    metadata.encode_length_delimited_to_vec().into_iter().chain(nodes).collect()
}

/// Its nodes are not in the order of their dependencies.
fn chakra_of_one_rank() -> Vec<Node> {
    let values = r#"['[{"pg_name": "0", "pg_desc": "default_pg", "ranks": [], "group_size": 4}, {"pg_name": "1", "pg_desc": "mesh_tp", "ranks": [0, 1], "group_size": 2}]']"#;
    let (name, inputs) =
        ("## process_group:init ##".into(), Some(Inputs { values: values.into() }));
    vec![
        Node { id: 9, kind: METADATA, name, inputs, ..Default::default() },
        node(3, 4, &[2], &[], ""),
        node(1, 4, &[], &[], ""),
        node(2, COLLECTIVE, &[1], &[("comm_type", 2), ("comm_size", 1_000)], "1"),
        node(4, COLLECTIVE, &[1], &[("comm_type", 0), ("comm_size", 50)], "0"),
    ]
}

#[test]
fn a_chakra_trace_follows_its_dependencies_and_process_groups() {
    let graph = load(&chakra(&chakra_of_one_rank()), 4).unwrap();
    assert_eq!(graph.collectives(), (2, Bytes::new(2_050)), "an all-gather's size is one member's");
    assert_eq!(step_time(&graph, Span::micros(100)), Span::micros(120));
    let expected =
        [(Role::Tensor, vec![0, 1]), (Role::Tensor, vec![2, 3]), (Role::Data, vec![0, 1, 2, 3])];
    assert_eq!(groups(&graph), expected);

    let whole = chakra(&chakra_of_one_rank());
    let sum = [("comm_type", 0), ("comm_size", 8)];
    for (content, problem) in [
        (whole[..whole.len() - 3].to_vec(), "cut short"),
        (chakra(&[node(1, COLLECTIVE, &[7], &sum, "")]), "depends on node 7"),
        (chakra(&[node(1, COLLECTIVE, &[], &sum[..1], "")]), "no `comm_size`"),
        (chakra(&[node(1, COLLECTIVE, &[2], &sum, ""), node(2, 4, &[1], &[], "")]), "circle"),
    ] {
        let message = load(&content, 4).unwrap_err();
        assert!(message.contains(problem) && message.contains("chakra_converter"), "{message}");
    }
}

#[test]
fn a_folder_pairs_its_ranks_sends_and_must_agree() {
    let sum = |id| node(id, COLLECTIVE, &[], &[("comm_type", 0), ("comm_size", 8)], "all");
    let mut files: Vec<_> = (0..11).map(|_| chakra(&[sum(1)])).collect();
    files[10] = chakra(&[sum(1), node(2, SEND, &[], &[("comm_dst", 2), ("comm_size", 9)], "pp")]);
    files[2] =
        chakra(&[sum(1), node(2, RECEIVE, &[], &[("comm_src", 10), ("comm_size", 9)], "pp")]);
    let graph = load_folder(&files, 11).unwrap();
    assert_eq!(groups(&graph), [(Role::Data, (0..11).collect()), (Role::Pipeline, vec![10, 2])]);
    assert!(load_folder(&files, 12).unwrap_err().contains("holds 11 files"));
    files[5] = chakra(&[sum(1), sum(2)]);
    assert!(load_folder(&files, 11).unwrap_err().contains("are not the 2 of rank 5"));
}

const AICB: &str = "HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: 2 ep: 2 pp: 2 vpp: 1 ga: 2 \
    all_gpus: 16 checkpoints: 0 checkpoint_initiates: 0 pp_comm 700\n5\n\
    grads\t-1\t0\tNONE\t0\t0\tNONE\t0\t0\tALLGATHER_DP_EP\t5000\t100\n\
    embedding_layer -1 1000 ALLREDUCE 10 0 NONE 0 0 NONE 0 100\n\
    moe -1 1000 ALLTOALL_EP 300 2000 REDUCESCATTER 0 0 NONE 0 100\n\
    embedding_layer -1 1000 ALLREDUCE 10 0 NONE 0 0 NONE 0 100\n\
    moe -1 1000 ALLTOALL_EP 300 2000 REDUCESCATTER 0 0 NONE 0 100\n";

#[test]
fn an_aicb_workload_becomes_a_pipeline_of_its_microbatches() {
    let saved =
        format!("\u{feff}My model\r\n\r\n{}", AICB.to_lowercase().replace('\n', "\r\n\r\n"));
    for text in [AICB, &saved, &AICB.replace("pp_comm", "pp_comm:")] {
        let graph = load(text.as_bytes(), 16).unwrap();
        assert_eq!((graph.collectives(), graph.warnings.len()), ((5, Bytes::new(5_620)), 0));
        let of_first =
            graph.ranks[0].seats.iter().map(|seat| graph.groups[seat.group].ranks.clone());
        assert_eq!(Vec::from_iter(of_first), [[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]]);
        let sends =
            graph.transfers(graph.groups.len() - 1).map(|it| (it.collective, it.size.get()));
        assert_eq!(Vec::from_iter(sends), [(Collective::Send, 700); 2]);
    }
    let cut = &AICB.as_bytes()[..AICB.rfind("moe").unwrap()];
    assert!(load(cut, 16).unwrap_err().contains("announces 5 layers and holds 4"));
    assert!(load(AICB.as_bytes(), 12).unwrap_err().contains("a multiple of 8 GPUs"));
}

fn loading_survives(count: usize, sample: &[u8]) {
    on(8, |target| {
        survives(count, &[sample], |content| {
            let used = |graph: Graph| (graph.fabric_bytes(), graph.peers(0), graph.collectives());
            from_bytes("t", content, target).map(used).is_ok()
        });
    });
}

fn profiler_traces(count: usize) {
    loading_survives(count, &profile(1, true));
}

fn chakra_traces(count: usize) {
    loading_survives(count, &chakra(&chakra_of_one_rank()));
}

fn aicb_workloads(count: usize) {
    loading_survives(count, AICB.as_bytes());
}

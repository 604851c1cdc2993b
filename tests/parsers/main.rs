//! No input makes a parser panic, nor the code that first uses what it accepted.
//!
//! The daemon's tests cover the wire formats, its protocol and its config, and the simulator's cover
//! the files of a replay.

mod mutate;

use std::fmt::Display;
use std::str::FromStr;

use mutate::{quick_and_million, survives, survives_text};
use rocecc_core::collective::conditional::Note;
use rocecc_core::control::interleave::Interleave;
use rocecc_core::control::{Controller, Settings};
use rocecc_core::units::{Bytes, Rate, Span, Time};
use rocecc_model::scenario::distribution::Distribution;
use rocecc_model::scenario::{Override, Scenario, Sweep, flows};

quick_and_million! {
    sizes rates times scenarios overrides sweeps flow_files distributions announcements notes
}

fn parses_and_prints<T: FromStr<Err: Display> + Display>(text: &str) -> bool {
    let parsed = text.parse::<T>();
    match &parsed {
        Ok(value) => drop(value.to_string()),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
    parsed.is_ok()
}

fn sizes(count: usize) {
    let samples = ["4096", "64K", "1.5 MiB", "12MB", "2gib", "1e6 B"];
    survives_text(count, &samples, parses_and_prints::<Bytes>);
}

fn rates(count: usize) {
    let samples = ["25G", "100 Gbps", "50Mb/s", "2.5gbit/s", "1e9bps"];
    survives_text(count, &samples, parses_and_prints::<Rate>);
}

fn times(count: usize) {
    let samples = ["500ns", "2 us", "0.001ms", "10s", "3µs", "1min"];
    survives_text(count, &samples, parses_and_prints::<Span>);
}

/// Every kind of job and of topology, and the tables that the ready scenarios leave out.
const SCENARIOS: [&str; 7] = [
    include_str!("../../scenarios/checkpoint.toml"),
    include_str!("../../scenarios/collision.toml"),
    include_str!("../../scenarios/skew.toml"),
    include_str!("../../scenarios/two-clusters.toml"),
    include_str!("../../scenarios/two-jobs.toml"),
    "[fabric]\ntopology = 'rail'\nhosts = 4\ngpus = 2\npods = 2\ntors = 4\nlink_rate = '25G'\n\
     [[fault]]\nlink = ['spine1', 'core2']\ndown = true\n\
     [[job]]\nname = 'm'\nkind = 'llm'\nlayers = 2\nhidden = 64\nsequence = 32\ntp = 2\npp = 2\n\
     experts = 4\nep = 2\nzipf = 0.5\nshard = 'full'\ntflops = 1\n\
     [[job]]\nname = 's'\nkind = 'send'\nfrom = [0, 1]\nto = [1, 3]\nsize = 9\n",
    "[fabric]\nhosts = 8\nlink_rate = '25G'\nbuffer = '1MiB'\nloss = 0.01\n\
     [fabric.ecn]\nkmin = '5KB'\nkmax = '200KB'\npmax = 0.2\n\
     [control]\ncc = 'dcqcn'\ninterleave = 'schedule'\nchunk = '16KiB'\n\
     [control.dcqcn]\nform = 'nic'\n\
     [[job]]\nname = 'web'\nkind = 'flows'\nhosts = ['0-3', 5]\ndistribution = 'WebSearch'\n\
     load = 0.3\nduration = '1ms'\n\
     [[job]]\nname = 'a'\nkind = 'alltoall'\nhosts = '0-3,6'\nsize = 4096\nqps = 2\nafter = 'web'\n",
];

fn loads(text: &str, overrides: &[Override]) -> bool {
    let loaded = Scenario::from_text("scenario.toml", text, overrides);
    loaded.map_err(|error| error.to_string()).is_ok()
}

fn scenarios(count: usize) {
    let without_comments = |text: &str| {
        let lines = text.split_inclusive('\n');
        String::from_iter(lines.filter(|line| !line.starts_with('#')))
    };
    survives_text(count, &SCENARIOS.map(without_comments), |text| loads(text, &[]));
}

fn overrides(count: usize) {
    const SCENARIO: &str = "fabric = {hosts = 4, link_rate = '25G'}\njob = [{name = 'a', kind = 'allreduce', size = 8}]";
    let samples = [
        "fabric.pfc=false",
        "fabric.ecn.kmin = 5KB",
        "control.dcqcn.form=nic",
        "job.a.size=8MiB",
        "job.a.hosts=[0, \"2-3\"]",
    ];
    survives_text(count, &samples, |text| {
        text.parse().is_ok_and(|change| loads(SCENARIO, &[change]))
    });
}

fn sweeps(count: usize) {
    let samples = ["control.chunk=4KiB,16KiB", "job.a.hosts=[0,1],\"0,2\",{a=1}"];
    survives_text(count, &samples, |text| text.parse::<Sweep>().is_ok());
}

fn flow_files(count: usize) {
    let samples = [
        "2\n0 1 3 100 1000000 2.0\n2 1 3 100 5 2.000001\n",
        "1\r\n3 0 0 200 1 0 # the first\r\n\r\nsrc dst priority port bytes start",
    ];
    survives_text(count, &samples, |text| flows::parse("flow.txt", text, 4).is_ok());
}

fn distributions(count: usize) {
    let samples = ["0 0\n10000 15\n1e6 70.5\n30000000 100\n", "4096 100"];
    survives_text(count, &samples, |text| {
        let used =
            |sizes: Distribution| [0.0, 0.5, 1.0].map(|at| sizes.quantile(at) + sizes.mean());
        Distribution::parse("sizes.txt", text).map(used).is_ok()
    });
}

fn announcements(count: usize) {
    // Version, kind, class and a spare byte; then job, ready, start and length.
    let samples = [1, 2, 3, 4].map(|kind| {
        let words = [7, -5_000, 20_000, 170_000].map(i64::to_be_bytes);
        [&[1, kind, 106, 0], words.as_flattened()].concat()
    });
    let mut controllers = [Interleave::Priority, Interleave::Schedule].map(|interleave| {
        let mut controller =
            Controller::new(Settings { interleave, ..Settings::new(Rate::gbps(25.0)) });
        controller.join("local", Time::ZERO);
        controller
    });
    let mut now = Time::ZERO;
    survives(count, &samples, |bytes| {
        now += Span::micros(100);
        controllers.iter_mut().all(|controller| {
            let accepted = controller.on_announcement(bytes, now);
            controller.on_timer(now);
            while controller.pop_output().is_some() {}
            accepted
        })
    });
}

fn notes(count: usize) {
    let samples = [0, 1, 2, 3, 4, 5].map(|kind| [kind, 9, 1].map(u64::to_le_bytes).concat());
    survives(count, &samples, |bytes| Note::from_bytes(bytes).is_some());
}

/// What a job reads from its environment.
#[cfg(feature = "communicator")]
mod environment {
    use rocecc::communicator::{Launch, Sources, Variables};
    use rocecc_client::verbs::{AddressRange, DeviceFilter};

    use super::*;

    quick_and_million! { launchers_and_node_lists nccl_files device_filters address_ranges }

    fn variables(lines: &str) -> Variables {
        let pairs = lines.lines().filter_map(|line| line.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    fn launchers_and_node_lists(count: usize) {
        let samples = [
            "SLURM_PROCID=5\nSLURM_STEP_NUM_TASKS=8\nSLURM_STEP_NODELIST=r[1-2]n[007-015,020],b2",
            "OMPI_COMM_WORLD_RANK=3\nOMPI_COMM_WORLD_SIZE=4\nOMPI_COMM_WORLD_LOCAL_RANK=3\n\
             SLURM_JOB_NODELIST=n[08-11],m",
            "RANK=2\nWORLD_SIZE=16\nLOCAL_RANK=2\nMASTER_ADDR=head",
        ];
        survives_text(count, &samples, |text| Launch::detect(&variables(text)).is_ok());
    }

    fn nccl_files(count: usize) {
        let samples = [
            "NCCL_IB_HCA=^=mlx5_1:1,mlx5_4\nNCCL_IB_GID_INDEX=3\nNCCL_IB_TC=0x6a # lossless\n",
            "nccl_ib_addr_family = \"AF_INET6\"\r\nNCCL_IB_ADDR_RANGE='fd00::/8'\r\nNCCL_IB_TC=-1",
        ];
        let unset = variables("");
        survives_text(count, &samples, |text| {
            let mut sources = Sources::with_files(&unset, vec![("nccl.conf".into(), text.into())]);
            sources.filter().is_ok()
                & sources.gid(None).is_ok()
                & sources.traffic_class(None).is_ok()
        });
    }

    fn device_filters(count: usize) {
        let samples = ["mlx5", "^=mlx5_1:1,mlx5_4:2", "=rxe0:1:0, rxe1"];
        survives_text(count, &samples, parses_and_prints::<DeviceFilter>);
    }

    fn address_ranges(count: usize) {
        survives_text(count, &["10.1.0.0/16", "fd00:1::/64"], |text| {
            let used = |range: AddressRange| range.contains([10, 1, 2, 3].into());
            text.parse().map(used).is_ok()
        });
    }
}

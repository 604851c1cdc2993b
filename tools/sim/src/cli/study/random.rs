//! Training clusters drawn at random: a fabric, its hosts, one pattern of training and at most one
//! other load. A cluster's number seeds the draw, and any 35 in a row have every pattern and load.

use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_pcg::Pcg64;
use rocecc_model::report::{Run, Verdict};
use rocecc_model::scenario::{Kind, Scenario};

const PATTERNS: [&str; 5] = ["rails", "scattered", "alltoall", "pipeline", "experts"];
const LOADS: [&str; 7] = ["alone", "alone", "alone", "checkpoint", "storage", "rpc", "slow-trunk"];
const RACKS_AND_HOSTS: [(usize, usize); 8] =
    [(2, 8), (2, 16), (4, 4), (4, 8), (4, 8), (4, 16), (8, 4), (8, 8)];
pub const ITERATIONS: u16 = 8;
/// The iterations are cut into so many parts, of which the first is not measured.
const WARM_UP: usize = 4;
const COMPUTE_US: usize = 300;
/// The most that the sizes of all hosts add up to, which keeps a run short.
const MOST_KIB: usize = 512 << 10;
const OTHER: &str = "other";

fn pick<T: Copy>(random: &mut Pcg64, choices: &[T]) -> T {
    choices[random.random_range(..choices.len())]
}

/// The cluster's name, and its scenario as TOML.
pub fn draw(number: u64, iterations: usize) -> (String, String) {
    let random = &mut Pcg64::seed_from_u64(number);
    let [pattern, load] =
        [&PATTERNS[..], &LOADS].map(|kinds| kinds[(number % kinds.len() as u64) as usize]);
    let (tors, rack) = pick(random, &RACKS_AND_HOSTS);
    let (hosts, spines) = (tors * rack, rack / pick(random, &[1, 1, 1, 2]));
    let gbps = pick(random, &[100, 200, 400, 400, 400, 800]);
    let delay = pick(random, &["500ns", "1us", "1us", "2us"]);
    let buffer = pick(random, &["32MiB", "64MiB"]);
    let poll = pick(random, &["1us", "3us", "8us"]);
    let stall = pick(random, &["10us", "50us", "50us", "200us"]);
    let every = pick(random, &["5ms", "20ms"]);
    let timestamps = pick(random, &[true, false]);
    let mut text = format!(
        "[fabric]\ntopology = 'clos'\nhosts = {hosts}\ntors = {tors}\nspines = {spines}\n\
         link_rate = '{gbps}G'\nlink_delay = '{delay}'\nbuffer = '{buffer}'\n\n\
         [host]\nfirmware = 'dcqcn'\nprogram = 'unmodified'\npoll_interval = '{poll}'\n\
         post_cost = '100ns'\nstall = '{stall}'\nstall_every = '{every}'\ntimestamps = {timestamps}\n\n\
         [control]\nsignals = 'hardware'\n"
    );

    let kib = (pick(random, &[1, 4, 16, 16, 32]) << 10).min(MOST_KIB / hosts);
    let mut shuffled: Vec<_> = (0..hosts).collect();
    shuffled.shuffle(random);
    let by_rail: Vec<_> = (0..rack).flat_map(|rail| (rail..hosts).step_by(rack)).collect();
    let rings = ("allreduce", by_rail.chunks(tors));
    let exchanges = ("alltoall", shuffled.chunks(pick(random, &[8, 16])));
    let training = match pattern {
        "rails" => vec![rings],
        "scattered" => vec![("allreduce", shuffled.chunks(pick(random, &[4, 8])))],
        "alltoall" => vec![exchanges],
        "pipeline" => vec![("alltoall", by_rail.chunks(2))],
        _ => vec![rings, exchanges],
    };
    let jobs = training.into_iter().flat_map(|(kind, groups)| groups.map(move |it| (kind, it)));
    for (nth, (kind, members)) in jobs.enumerate() {
        text += &format!(
            "\n[[job]]\nname = 'train{nth}'\nkind = '{kind}'\nhosts = {members:?}\nsize = '{kib}KiB'\n\
             qps = 2\niterations = {iterations}\ncompute = '{COMPUTE_US}us'\njitter = '10us'\n"
        );
    }

    // The other load lasts about as long as the training.
    let micros = iterations * COMPUTE_US + iterations * kib * 16 / gbps;
    let (to, from) = (shuffled[0], &shuffled[1..=pick(random, &[4, 12])]);
    text += &match load {
        "checkpoint" | "storage" => format!(
            "\n[[job]]\nname = '{OTHER}'\nkind = 'incast'\nfrom = {from:?}\nto = {to}\n\
             size = '{}KiB'\npaced = {}\n",
            micros * gbps / 16 / from.len(),
            load == "checkpoint"
        ),
        "rpc" => format!(
            "\n[[job]]\nname = '{OTHER}'\nkind = 'flows'\ndistribution = 'FbHdp'\nload = 0.1\n\
             duration = '{}us'\n",
            micros.min(iterations * 250)
        ),
        "slow-trunk" => format!("\n[[fault]]\nlink = ['tor0', 'spine1']\nrate = '{}G'\n", gbps / 4),
        _ => String::new(),
    };
    (format!("{number} {pattern}, {load}"), text)
}

/// Adds the slowest group's time for communication in an iteration, and the other load's time.
pub fn with_figures(run: Run, scenario: &Scenario) -> Run {
    let (mut training, mut other) = (0.0, None);
    for (job, result) in scenario.jobs.iter().zip(&run.jobs) {
        match job.kind {
            Kind::Flows(_) => other = run.flows.as_ref().map(|flows| flows.fct_mean_us),
            _ if job.name == OTHER => other = Some(result.mean_us),
            _ => {
                let measured = &result.iterations_us[result.iterations_us.len() / WARM_UP..];
                let mean = measured.iter().sum::<f64>() / measured.len().max(1) as f64;
                training = (mean - job.compute.as_micros_f64()).max(training);
            }
        }
    }
    Verdict::with_headline(run, training, other)
}

#[test]
fn every_draw_is_a_scenario_in_which_all_hosts_train() {
    for number in (0..140).chain([u64::MAX]) {
        let iterations = if number % 3 == 0 { 1_000 } else { ITERATIONS.into() };
        let (name, text) = draw(number, iterations);
        let scenario = Scenario::from_text(&name, &text, &[]).unwrap();
        assert_eq!(scenario.warnings(), [""; 0]);
        let training = scenario.jobs.iter().filter(|job| job.is_collective());
        assert!(training.clone().all(|job| job.iterations == iterations));
        let hosts: std::collections::HashSet<_> = training.flat_map(|job| &job.hosts).collect();
        assert_eq!(hosts.len(), scenario.fabric.hosts, "{name}");
    }
}

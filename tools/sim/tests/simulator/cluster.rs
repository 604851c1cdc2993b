//! The default over firmware DCQCN, on the cluster scenarios: means of three seeds.

use crate::scenarios::load;
use rocecc_core::cc::Name;
use rocecc_model::report::Run;
use rocecc_sim::simulate;

struct Runs(Vec<Run>);

impl Runs {
    fn of(file: &str, settings: &[&str], cc: Name) -> Self {
        let scenario = load(&format!("cluster/{file}.toml"), settings);
        let run =
            |seed| simulate(&scenario, cc, seed, &mut ()).unwrap().with_ideal_times(&scenario);
        Self((1..=3).map(run).collect())
    }

    fn mean(&self, read: impl Fn(&Run) -> f64) -> f64 {
        self.0.iter().map(read).sum::<f64>() / self.0.len() as f64
    }
}

/// Each job's time, and then the pauses, with `swift` over those of the firmware alone.
#[track_caller]
fn assert_at_most(file: &str, settings: &[&str], times: &[f64], pauses: f64) {
    let [firmware, swift] = [Name::None, Name::Swift].map(|cc| Runs::of(file, settings, cc));
    for (job, most) in times.iter().enumerate() {
        let time = |run: &Run| run.jobs[job].mean_us;
        let ratio = swift.mean(time) / firmware.mean(time);
        assert!(ratio <= *most, "{file} {settings:?}, job {job}: {ratio}");
    }
    let [theirs, ours] = [firmware, swift].map(|it| it.mean(|run| run.pfc_pauses.unwrap() as f64));
    assert!(ours <= theirs * pauses, "{file} {settings:?}: {ours} pauses against {theirs}");
}

#[test]
fn an_uncongested_ring_loses_under_four_percent_stalls_included() {
    assert_at_most("ring-alone", &[], &[1.04], 0.0);
}

#[test]
fn an_alltoall_whose_flows_fill_their_own_nics_loses_little() {
    let slower = ["fabric.link_rate=100G", "job.alltoall.size=64MiB"];
    assert_at_most("alltoall-alone", &[], &[1.04], 0.0);
    // Chunks reach a receiver less evenly than packets do, which counts for more on a slower link.
    assert_at_most("alltoall-alone", &slower, &[1.06], 0.0);
    // Each stall outlasts the NIC's window, unless it follows another closely.
    assert_at_most("alltoall-alone", &["host.stall_every=1ms"], &[1.07], 0.0);
}

#[test]
fn an_incast_keeps_its_port_full_even_behind_a_slow_daemon() {
    assert_at_most("incast", &[], &[1.03], 0.0);
    assert_at_most("incast", &["control.loop_delay=30us"], &[1.05], 0.0);
    assert_at_most("incast", &["fabric.link_rate=100G", "job.incast.size=5MiB"], &[1.03], 0.0);
}

#[test]
fn the_receivers_budget_spares_a_wide_incast_its_pauses_and_drops() {
    assert_at_most("wide-incast", &[], &[1.03], 0.02);
    for rate in ["fabric.link_rate=400G", "fabric.link_rate=800G"] {
        for run in Runs::of("lossy", &[rate], Name::Swift).0 {
            assert_eq!(run.drops, Some(0), "{rate}");
            assert!(run.jobs[0].mean_us <= run.ideal_us("incast").unwrap() * 1.1, "{rate}");
        }
    }
}

#[test]
fn a_lasting_incast_is_not_cut_down_by_firmware_that_recovers_slowly() {
    let settings = ["host.firmware=connectx", "job.incast.iterations=40"];
    let scenario = load("cluster/incast-lasting.toml", &settings);
    let run = simulate(&scenario, Name::Swift, 1, &mut ()).unwrap().with_ideal_times(&scenario);
    let slowest = run.jobs[0].p99_us / run.ideal_us("incast").unwrap();
    assert!(slowest <= 1.1, "{slowest}");
}

#[test]
fn a_lasting_job_leaves_a_neighbour_under_slow_firmware_a_seventh_of_the_port() {
    let settings = ["host.firmware=connectx", "job.paced.iterations=150"];
    let scenario = load("cluster/neighbour-lasting.toml", &settings);
    let run = simulate(&scenario, Name::Swift, 1, &mut ()).unwrap().with_ideal_times(&scenario);
    let share = run.ideal_us("neighbour").unwrap() / run.jobs[1].p99_us;
    assert!(share >= 1.0 / 7.0, "{share}");
}

#[test]
fn jobs_beside_an_incast_gain() {
    assert_at_most("victim", &[], &[1.03, 0.7], 0.0);
    assert_at_most("checkpoint", &[], &[0.93, 1.05], 0.0);
}

#[test]
fn an_alltoall_loses_its_pauses_and_no_time() {
    assert_at_most("alltoall", &[], &[1.02], 0.05);
}

#[test]
fn short_flows_tail_is_about_halved() {
    let tail = |cc| Runs::of("rpc", &[], cc).mean(|run| run.flows.as_ref().unwrap().slowdown_p99);
    let ratio = tail(Name::Swift) / tail(Name::None);
    assert!(ratio <= 0.55, "{ratio}");
}

#[test]
fn a_job_keeps_its_share_beside_a_neighbour_that_only_the_firmware_controls() {
    for rate in ["fabric.link_rate=100G", "fabric.link_rate=400G"] {
        assert_at_most("neighbour", &[rate], &[1.1, 1.1], 4.0);
    }
}

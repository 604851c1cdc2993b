//! NCCL's connections, the NICs' firmware and their retransmission.

use rocecc_core::cc::{Name, dcqcn};
use rocecc_core::units::{Bytes, Span};
use rocecc_model::report::Run;
use rocecc_model::scenario::Scenario;
use rocecc_sim::{Observer, simulate};

const PAIR: &str = "[fabric]\nhosts = 3\nlink_rate = '100G'\n[host]\nprogram = 'unmodified'\n\
                    [[job]]\nname = 'a'\nkind = 'alltoall'\nhosts = '0-1'\nsize = '16MiB'\n";
const INCAST: &str = "[fabric]\nhosts = 3\nlink_rate = '100G'\n\
                      [[job]]\nname = 'a'\nkind = 'incast'\nfrom = '1-2'\nto = 0\nsize = '8MiB'\n";

fn scenario(text: &str, settings: &[&str]) -> Scenario {
    let settings: Vec<_> = settings.iter().map(|setting| setting.parse().unwrap()).collect();
    Scenario::from_text("test", text, &settings).unwrap()
}

fn run(text: &str, settings: &[&str]) -> anyhow::Result<Run> {
    simulate(&scenario(text, settings), Name::None, 1, &mut ())
}

fn micros(text: &str, settings: &[&str]) -> f64 {
    run(text, settings).unwrap().jobs[0].total_us
}

#[test]
fn each_connection_has_a_mebibyte_of_an_alltoall_in_flight() {
    for (qps, round_trips) in [("job.a.qps=1", 16.0), ("job.a.qps=4", 4.0)] {
        let taken = micros(PAIR, &["fabric.link_delay=1ms", qps]) / 4_000.0;
        assert!((round_trips..round_trips + 0.5).contains(&taken), "{qps}: {taken}");
    }
}

#[test]
fn a_ring_on_several_connections_fills_its_links() {
    for qps in ["job.a.qps=2", "job.a.qps=3"] {
        let ring = ["job.a.kind=allreduce", "job.a.hosts=0-2", "job.a.iterations=2", qps];
        let bandwidth = run(PAIR, &ring).unwrap().jobs[0].busbw_gbps.unwrap();
        assert!((95.0..100.0).contains(&bandwidth), "{qps}: {bandwidth}");
    }
}

#[test]
fn each_message_is_answered_by_a_clear_to_send_on_the_wire() {
    struct Sent(u64);
    impl Observer for Sent {
        fn progress(&mut self, bytes: Bytes) {
            self.0 += bytes.get();
        }
    }
    let mut sent = Sent(0);
    simulate(&scenario(PAIR, &[]), Name::None, 1, &mut sent).unwrap();
    // Of 128 each way, the last may still be under way when the job ends.
    let answers = (sent.0 - Bytes::mib(32).get()) / 64;
    assert!((254..=256).contains(&answers), "{answers}");
}

#[test]
fn the_table_changes_only_the_keys_that_it_names_under_either_firmware() {
    for (firmware, defaults) in [
        ("host.firmware=dcqcn", dcqcn::Params::default()),
        ("host.firmware=connectx", dcqcn::Params::connectx()),
    ] {
        let host = scenario(INCAST, &[firmware, "host.dcqcn.fast_recovery=5"]).host;
        assert_eq!(host.dcqcn, dcqcn::Params { fast_recovery: 5, ..defaults });
    }
}

#[test]
fn connectx_leaves_a_port_idle_for_longer_unless_its_timer_is_tuned() {
    let [tuned, connectx] =
        ["host.firmware=dcqcn", "host.firmware=connectx"].map(|it| micros(INCAST, &[it]));
    let faster = micros(INCAST, &["host.firmware=connectx", "host.dcqcn.increase_timer=55us"]);
    assert!(connectx > tuned.max(faster) * 1.1, "{tuned}, {connectx}, {faster}");
}

#[test]
fn adaptive_retransmission_ends_an_outage_long_before_the_timeout() {
    let text = format!("{INCAST}[[fault]]\nlink = ['host0', 'tor0']\nloss = 1\nuntil = '2ms'\n");
    assert!(micros(&text, &[]) > Span::millis(67).as_micros_f64());
    // The retry after 1 ms is lost too, and the next comes 2 ms later.
    let adaptive = micros(&text, &["host.adaptive_retransmission=true"]);
    assert!((3_000.0..5_000.0).contains(&adaptive), "{adaptive}");
}

#[test]
fn a_link_that_drops_everything_ends_the_job_after_seven_retries() {
    let text = format!("{INCAST}[[fault]]\nlink = ['host0', 'tor0']\nloss = 1\n");
    let error = run(&text, &["host.qp_timeout=1ms"]).unwrap_err().to_string();
    assert!(error.contains("retry count exceeded at 8.0ms"), "{error}");
}

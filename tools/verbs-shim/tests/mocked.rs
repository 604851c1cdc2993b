//! What rxe cannot show: libmlx5's ways in, a second libibverbs, timestamps, and a signal or a cancel
//! at a chosen moment. The provider is the mock in `mock/`; the library and the daemon are real.

mod mock;
mod support;

use mock::Host;
use std::process::Command;
use support::compile;

/// How many posts the provider had, and what was said on standard error.
#[track_caller]
fn outcome(command: &mut Command) -> (u32, String) {
    let output = command.output().unwrap();
    let [posts, said] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{command:?}: {}\n{said}", output.status);
    (posts.trim().parse().unwrap(), said)
}

/// A write of 1 MiB must have been split, with nothing to say.
#[track_caller]
fn assert_paced(command: &mut Command) {
    let (posts, said) = outcome(command);
    assert!(posts > 1 && said.is_empty(), "{command:?}: {posts} posts\n{said}");
}

fn build_user(host: &Host, name: &str, libraries: &[String]) {
    let mut flags = vec!["-pthread", "-Wl,-rpath,$ORIGIN/wheel"];
    flags.extend(libraries.first().map(|_| "-DLINKED"));
    flags.extend(libraries.iter().map(String::as_str));
    compile("cc", "tests/mock/user.c", &host.folder.join(name), &flags);
}

fn host(name: &str) -> Host {
    let host = Host::start(name, "");
    build_user(&host, "linked", &host.libraries);
    host
}

fn paced(host: &Host, program: &str, arguments: &[&str]) -> Command {
    let mut command = host.command(true, &host.folder.join(program));
    command.args(arguments);
    command
}

#[test]
fn mlx5s_own_ways_in_are_paced_however_the_libraries_are_found() {
    let host = host("ways-in");
    build_user(&host, "loader", &[]);
    let [verbs, mlx5] = &host.libraries;
    for case in ["plain", "vendors_device", "out_of_order"] {
        assert_eq!(outcome(host.command(false, &host.folder.join("linked")).arg(case)).0, 1);
        assert_paced(&mut paced(&host, "linked", &[case]));
        assert_paced(&mut paced(&host, "loader", &[case, "libibverbs.so.1", "libmlx5.so.1"]));
        assert_paced(&mut paced(&host, "loader", &[case, verbs, mlx5]));
    }
}

#[test]
fn a_wheel_keeps_its_own_libibverbs_beside_the_systems() {
    let host = Host::start("wheel", "");
    let wheel = host.folder.join("wheel");
    std::fs::create_dir(&wheel).unwrap();
    let own = mock::build_libraries(&wheel, "-0a1b2c3d");
    build_user(&host, "linked", &own);
    build_user(&host, "loader", &[]);
    for case in ["plain", "out_of_order"] {
        assert_paced(&mut paced(&host, "linked", &[case]));
        // The mock aborts if one copy is given the other's device.
        let mut both = host.command(true, "sh".as_ref());
        let script = r#"LD_PRELOAD="$LD_PRELOAD $0" exec "$@""#;
        both.args(["-c", script, &host.libraries[0]]).arg(host.folder.join("loader"));
        assert_paced(both.arg(case).args(&own));
    }
}

#[test]
fn every_qp_is_paced_on_a_cq_that_cannot_be_resized() {
    assert_paced(&mut paced(&host("crowd"), "linked", &["crowd"]));
}

#[test]
fn what_is_left_alone_is_named_unless_it_never_leaves_the_nic() {
    let host = host("unpaced");
    assert_eq!(outcome(&mut paced(&host, "linked", &["looped"])), (1, String::new()));
    let single_threaded = [("MLX5_SINGLE_THREADED", "1")];
    for (case, variables, expected) in [
        ("vendors_operations", &[][..], "operations of the vendor's own"),
        ("devx_qp", &[], "not paced: traffic of QPs made with DEVX"),
        ("raw_queues", &[], "not paced: traffic written straight to the NIC's queues"),
        ("devx_key", &[], "it connected no RC QP"),
        ("plain", &single_threaded, "not paced: mlx5_0: MLX5_SINGLE_THREADED=1"),
    ] {
        let (posts, said) = outcome(paced(&host, "linked", &[case]).envs(variables.to_vec()));
        assert!(posts <= 1 && said.contains(expected) && said.lines().count() == 1, "{said}");
    }
}

#[test]
fn timestamps_keep_the_samples_of_a_program_that_polls_late() {
    let host = host("timestamps");
    let late_rtt_ms = |stamps: &str, wanted: &str| {
        let mut command = paced(&host, "linked", &["late_polls"]);
        command.envs([("MOCK_GBPS", "400"), ("MOCK_RTT_NS", "100000000")]);
        let status =
            outcome(command.envs([("MOCK_STAMPS", stamps), ("ROCECC_TIMESTAMPS", wanted)])).1;
        let status: serde_json::Value = serde_json::from_str(&status).unwrap();
        let flows = status["devices"][0]["jobs"][0]["flows"].as_array().unwrap();
        let late = flows.iter().find(|flow| flow["peer"] == "127.0.0.3").unwrap();
        late["rtt_us"].as_f64().map(|micros| micros / 1e3)
    };
    assert!(late_rtt_ms("all", "0").is_none_or(|rtt| rtt >= 300.0));
    for stamps in ["all", "no-lid"] {
        let rtt = late_rtt_ms(stamps, "1").unwrap();
        assert!((99.0..150.0).contains(&rtt), "{rtt} ms");
    }
}

#[test]
fn a_provider_that_refuses_qps_with_timestamps_is_paced_without_them() {
    assert_paced(paced(&host("no-stamps"), "linked", &["plain"]).env("MOCK_STAMPS", "no-qp"));
}

#[test]
fn a_cancel_an_exit_or_closed_descriptors_hang_nothing() {
    let host = host("endings");
    assert_paced(&mut paced(&host, "linked", &["pending_cancel"]));
    assert_paced(&mut paced(&host, "linked", &["exit_in_a_handler"]));
    let link = [("MOCK_GBPS", "400"), ("MOCK_RTT_NS", "5000")];
    let (posts, said) = outcome(paced(&host, "linked", &["close_all"]).envs(link));
    assert!(posts > 1 && said.contains("has closed the library's descriptors"), "{said}");
}

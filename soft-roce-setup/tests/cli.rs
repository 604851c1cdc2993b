//! Bad input is refused before any machine starts.

use std::fs;
use std::process::Command;

const FABRIC: &str = "[fabric]\nhosts = 3\nlink_rate = \"25G\"\n";
const JOB: &str =
    "[[job]]\nname = \"j\"\nkind = \"incast\"\nfrom = [1, 2]\nto = 0\nsize = \"1MiB\"\n";

#[track_caller]
fn assert_refused(scenario: &str, arguments: &str, fragments: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("s.toml"), scenario).unwrap();
    fs::write(folder.path().join("earlier.json"), "kept").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_rocecc-lab"));
    // Any attempt to start a machine would create the cache.
    command
        .args(arguments.split(' '))
        .current_dir(&folder)
        .env("XDG_CACHE_HOME", folder.path().join("cache"));
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "{message}");
    assert!(fragments.iter().all(|fragment| message.contains(fragment)), "{message}");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    assert_eq!(fs::read_to_string(folder.path().join("earlier.json")).unwrap(), "kept");
}

#[test]
fn a_bad_scenario_names_its_key_and_line() {
    let scenario = format!("{FABRIC}{JOB}");
    assert_refused(
        &scenario.replace("= 3", "= 17"),
        "run s.toml",
        &["s.toml, line 2", "fabric.hosts", "2 to 16"],
    );
    assert_refused(
        &scenario.replace("25G", "fast"),
        "run s.toml --json earlier.json",
        &["line 3", "link_rate"],
    );
    assert_refused(
        &scenario.replace("hosts", "hots"),
        "exec --scenario s.toml -- true",
        &["line 2", "hots", "hosts"],
    );
    assert_refused(&scenario.replace("1MiB", "9GiB"), "run s.toml", &["job.j.size", "allowed"]);
    assert_refused(FABRIC, "run s.toml", &["[[job]]"]);
}

#[test]
fn a_bad_flag_says_what_is_allowed() {
    let scenario = format!("{FABRIC}{JOB}");
    assert_refused(&scenario, "run s.toml --cc cubic", &["cubic", "swift"]);
    assert_refused(&scenario, "run s.toml --sweep fabric.hosts=4,40", &["fabric.hosts", "2 to 16"]);
    assert_refused(&scenario, "run s.toml --dilation 0", &["from 1 to"]);
    assert_refused(&scenario, "run s.toml missing.toml", &["missing.toml"]);
    assert_refused(&scenario, "run s.toml --json same --html same", &["--json", "--html"]);
    assert_refused(&scenario, "run s.toml --pcap s.toml", &["--pcap", "input"]);
    assert_refused(&scenario, "exec --cpus 0 -- true", &["--cpus"]);
    assert_refused(&scenario, "exec --cpu-model z80 -- true", &["z80", "Haswell"]);
    assert_refused(&scenario, "attach no-such-link", &["no-such-link", "lo"]);
}

#[test]
fn an_output_that_cannot_be_written_is_found_before_the_run() {
    let scenario = format!("{FABRIC}{JOB}");
    for flag in ["--html", "--pcap"] {
        assert_refused(
            &scenario,
            &format!("run s.toml --json earlier.json {flag} no/folder"),
            &["no/folder"],
        );
    }
}

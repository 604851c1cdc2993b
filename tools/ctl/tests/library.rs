//! `rocecc run` as `cargo install` leaves it: the program, and no library.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

#[test]
fn the_program_alone_preloads_its_own_copy() {
    // A link, since a file that was just written may be busy while other threads fork.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = folder.path().join("rocecc");
    fs::hard_link(env!("CARGO_BIN_EXE_rocecc"), &program).unwrap();
    let run = |cache: &Path| {
        let mut command = Command::new(&program);
        command.args(["run", "--", "cat", "/proc/self/maps"]).env("XDG_CACHE_HOME", cache);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let cache = folder.path().join("cache");
    for rank in [(); 8].map(|()| run(&cache)) {
        let output = rank.wait_with_output().unwrap();
        let maps = String::from_utf8_lossy(&output.stdout);
        let is_ours = |line: &str| line.contains("/cache/rocecc/") && line.ends_with("_verbs.so");
        assert!(output.status.success() && maps.lines().any(is_ours), "{output:?}");
    }
    assert_eq!(fs::read_dir(cache.join("rocecc")).unwrap().count(), 1);
}

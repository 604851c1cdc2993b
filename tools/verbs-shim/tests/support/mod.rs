//! Building and running the C programs of the tests and the benchmark.

use std::path::{Path, PathBuf};
use std::process::Command;

/// A product of `cargo build --workspace`, in the profile of this program.
pub fn built(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{} is missing: run make build or make build-checked", path.display());
    path
}

/// An empty folder, which the lab can see too.
pub fn folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

/// What a command that must succeed prints.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}

/// `source` is relative to this package.
pub fn compile(compiler: &str, source: &str, product: &Path, flags: &[&str]) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
    output(
        Command::new(compiler)
            .args(["-O2", "-Wall"])
            .arg(source)
            .arg("-o")
            .arg(product)
            .args(flags),
    );
}

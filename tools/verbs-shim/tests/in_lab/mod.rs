//! Runs the scripts of `guest/`, each in a lab of its own.

use crate::support::{built, compile, folder, output};
use std::path::{Path, PathBuf};
use std::process::Command;

/// A lab that is yet to start, in a folder named after the running test.
pub struct Lab {
    folder: PathBuf,
    command: Command,
}

impl Lab {
    /// `flags` are those of `rocecc-lab exec`.
    pub fn new(flags: &[&str]) -> Self {
        let folder = folder(&std::thread::current().name().unwrap().replace("::", "-"));
        let mut command = Command::new(built("rocecc-lab"));
        command.arg("exec").args(flags).current_dir(&folder).env_remove("LD_LIBRARY_PATH");
        command.env("WHEELS", wheels());
        Self { folder, command }
    }

    /// Puts `programs/NAME.c` on the script's path. It compiles much faster here than in the guest.
    pub fn with_program(self, name: &str, flags: &[&str]) -> Self {
        compile("cc", &format!("tests/programs/{name}.c"), &self.folder.join(name), flags);
        self
    }

    pub fn with_nccl(self) -> Self {
        self.with_nccl_from("nvidia-nccl-cu12")
    }

    pub fn with_nccl_from(self, name: &str) -> Self {
        let libraries = wheel(name).join("nvidia/nccl/lib");
        self.with_program("nccl", &[&format!("-Wl,-rpath,{}", libraries.display())])
    }

    #[track_caller]
    pub fn run(mut self, script: &str, arguments: &[&str]) {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/guest").join(script);
        print!("{}", output(self.command.args(["--", "bash"]).arg(script).args(arguments)));
    }
}

/// Where `scripts/setup.sh` has unpacked the wheel `name`.
pub fn wheel(name: &str) -> PathBuf {
    let folder = wheels().join(name);
    assert!(folder.exists(), "{} is missing: run scripts/setup.sh test-all", folder.display());
    folder
}

fn wheels() -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    let cache = cache.map_or_else(|| std::env::home_dir().unwrap().join(".cache"), PathBuf::from);
    cache.join("rocecc-wheels")
}

//! A host with no RDMA: a mock of libibverbs and libmlx5, and a real `roceccd` on a made-up sysfs.

use crate::support::{built, compile, folder};
use rocecc_client::protocol::RUN_DIR_VARIABLE;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub const DEVICE: &str = "mlx5_0";

/// Builds one copy of the two libraries, and returns their paths. A wheel's have a `hash` in their names.
pub fn build_libraries(folder: &Path, hash: &str) -> [String; 2] {
    let [verbs, mlx5] = ["libibverbs", "libmlx5"].map(|name| format!("{name}{hash}.so.1"));
    let [verbs_path, mlx5_path] =
        [&verbs, &mlx5].map(|name| folder.join(name).display().to_string());
    let build = |source: &str, soname: &str, more: &[&str]| {
        let versions = format!("{}/tests/mock/{source}.map", env!("CARGO_MANIFEST_DIR"));
        let link = format!("-Wl,-soname,{soname},--version-script={versions},--no-as-needed");
        let flags = ["-shared", "-fPIC", &format!("-DCOPY={}", hash.len()), &link];
        compile(
            "cc",
            &format!("tests/mock/{source}.c"),
            &folder.join(soname),
            &[&flags, more].concat(),
        );
    };
    build("verbs", &verbs, &[&format!("-DPROVIDER=\"{mlx5_path}\"")]);
    build("mlx5", &mlx5, &[&verbs_path, "-Wl,-rpath,$ORIGIN"]);
    [verbs_path, mlx5_path]
}

pub struct Host {
    pub folder: PathBuf,
    pub libraries: [String; 2],
    run_dir: tempfile::TempDir,
    daemon: Child,
}

impl Host {
    /// Its link has 400 Gb/s.
    pub fn start(name: &str, config: &str) -> Self {
        let (folder, run_dir) = (folder(name), tempfile::tempdir().unwrap());
        let libraries = build_libraries(&folder, "");
        let port = format!("infiniband/{DEVICE}/ports/1");
        for (path, text) in [
            (format!("{port}/state"), "4: ACTIVE"),
            (format!("{port}/link_layer"), "Ethernet"),
            (format!("{port}/rate"), "400 Gb/sec (4X NDR)"),
            ("infiniband_verbs/uverbs0/ibdev".into(), DEVICE),
        ] {
            let path = folder.join("sys/class").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        fs::write(folder.join("roceccd.toml"), config).unwrap();
        let daemon = Command::new(built("roceccd"))
            .args(["--metrics", "127.0.0.1:0", "--config"])
            .arg(folder.join("roceccd.toml"))
            .env(RUN_DIR_VARIABLE, run_dir.path())
            .env("ROCECC_SYSFS", folder.join("sys"))
            .env_remove("STATE_DIRECTORY")
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let host = Self { libraries, folder, run_dir, daemon };
        let answers = |_| {
            std::thread::sleep(Duration::from_millis(10));
            rocecc_client::admin::status(host.run_dir.path(), DEVICE).is_ok()
        };
        assert!((0..3000).any(answers), "roceccd does not serve {DEVICE}");
        host
    }

    /// It finds the mock by name, and is ended if it hangs.
    pub fn command(&self, is_paced: bool, program: &Path) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--signal=KILL", "60"]);
        if is_paced {
            // `rocecc` itself needs the system's libibverbs.
            command.arg(built("rocecc")).args(["run", "--"]);
        }
        command.arg("env").arg(format!("LD_LIBRARY_PATH={}", self.folder.display())).arg(program);
        command.env(RUN_DIR_VARIABLE, self.run_dir.path()).env("ROCECC", built("rocecc"));
        command
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.daemon.kill().and_then(|()| self.daemon.wait());
    }
}

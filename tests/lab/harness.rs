//! What the tests share. Times here are on the guest's clock, which skips idle time.

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use rocecc_model::report::Report;
use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// How long a script may run, unless its test says otherwise.
const TIMEOUT: Duration = Duration::from_secs(1_200);
const POLL: Duration = Duration::from_millis(20);

/// The lab, for one test at a time.
pub struct Lab {
    dilation: String,
    scratch: tempfile::TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Lab {
    /// Resets the lab with the flags of `rocecc-lab up`: a fresh switch and fresh daemons.
    pub fn up(flags: &str) -> Self {
        let mut lab = Self::take();
        let exported = lab.ok(&format!("rocecc-lab up {flags}"));
        lab.dilation = exported.trim().rsplit('=').next().unwrap().into();
        lab
    }

    /// The lab as the last test left it, for a test that resets it by other means.
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let is_guest = nix::unistd::gethostname().is_ok_and(|name| name == "rocecc-lab");
        assert!(is_guest, "this test needs the lab: run scripts/test-lab.sh");
        Self { dilation: "1".into(), scratch: tempfile::tempdir_in("/run").unwrap(), _turn }
    }

    /// Runs `rocecc-lab run` with these arguments, and returns its results.
    pub fn run(arguments: &str) -> Report {
        let lab = Self::take();
        let mut run =
            lab.spawn(&format!("rocecc-lab run {arguments} --json \"$SCRATCH/result.json\""));
        print!("{}", run.wait_for(Duration::MAX).ok());
        Report::from_json(&std::fs::read_to_string(lab.file("result.json")).unwrap()).unwrap()
    }

    /// A path in this test's own folder, which scripts know as `$SCRATCH`.
    pub fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Starts a shell script in the repository's root. Begin it with `exec` to get the program's own pid.
    pub fn spawn(&self, script: &str) -> Background {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile_in("/run").unwrap());
        let mut command = Command::new("sh");
        command
            .args(["-c", script])
            .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")))
            .process_group(0);
        command.env("ROCECC_DILATION", &self.dilation).env("SCRATCH", self.scratch.path());
        // Cargo's list of folders would be searched, over 9p, for every library of every program.
        command.env_remove("LD_LIBRARY_PATH");
        command
            .stdin(Stdio::null())
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap());
        Background { script: script.into(), child: command.spawn().unwrap(), stdout, stderr }
    }

    /// Runs a script to its end.
    pub fn sh(&self, script: &str) -> Output {
        self.spawn(script).wait()
    }

    /// Runs a script that must succeed, and returns its standard output.
    #[track_caller]
    pub fn ok(&self, script: &str) -> String {
        self.sh(script).ok()
    }

    /// The switch's counters, as `rocecc-lab counters` prints them.
    pub fn counters(&self) -> serde_json::Value {
        serde_json::from_str(&self.ok("rocecc-lab counters")).unwrap()
    }

    /// One of them, by JSON pointer: `/queue_p99_bytes`, `/hosts/1/sent/payload_bytes`.
    #[track_caller]
    pub fn counter(&self, pointer: &str) -> f64 {
        self.counters().pointer(pointer).and_then(|value| value.as_f64()).expect("no such counter")
    }

    /// `pid`, `start`, `stop`, `kill`, `restart`, `freeze` or `thaw`.
    #[track_caller]
    pub fn daemon(&self, host: usize, action: &str) -> String {
        self.ok(&format!("rocecc-lab daemon {host} {action}")).trim().into()
    }

    pub fn log(&self, host: usize) -> String {
        std::fs::read_to_string(format!("/run/rocecc-lab/rxe{host}.log")).unwrap()
    }

    /// The text of a host's `/metrics`.
    pub fn metrics(&self, host: usize) -> String {
        let mut stream = TcpStream::connect(format!("10.77.0.{}:14791", host + 1)).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response.split_once("\r\n\r\n").unwrap().1.into()
    }

    /// The sum of a metric's series on a host. `labels` must all occur in a series for it to count.
    pub fn metric(&self, host: usize, name: &str, labels: &[&str]) -> f64 {
        let is_wanted = |line: &&str| {
            line.strip_prefix(name).is_some_and(|rest| rest.starts_with([' ', '{']))
                && labels.iter().all(|label| line.contains(label))
        };
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
        self.metrics(host).lines().filter(is_wanted).map(value).sum()
    }
}

/// A running script. Dropping it kills the script and all that it started.
pub struct Background {
    script: String,
    child: Child,
    stdout: File,
    stderr: File,
}

impl Background {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Signals the script and all that it started.
    pub fn signal(&self, signal: Signal) {
        let _ = killpg(Pid::from_raw(self.pid() as i32), signal);
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        text_of(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        text_of(&self.stderr)
    }

    #[track_caller]
    pub fn wait(&mut self) -> Output {
        self.wait_for(TIMEOUT)
    }

    #[track_caller]
    pub fn wait_for(&mut self, timeout: Duration) -> Output {
        let ended = holds_within(timeout, |_| POLL, || !self.is_running());
        assert!(
            ended,
            "`{}` still runs after {timeout:?}:\n{}{}",
            self.script,
            self.stdout(),
            self.stderr()
        );
        let status = self.child.wait().unwrap();
        let status = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap();
        Output { script: self.script.clone(), status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Output {
    script: String,
    /// As a shell reports it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The standard output of a script that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        let Self { script, status, stdout, stderr } = self;
        assert!(status == 0, "`{script}` exited with {status}:\n{stdout}{stderr}");
        stdout
    }
}

/// Waits for `condition`, and fails the test if it does not come.
#[track_caller]
pub fn eventually(what: &str, timeout: Duration, condition: impl FnMut() -> bool) {
    // A condition may start programs, which is dear in the guest, so ask ever more rarely.
    assert!(
        holds_within(timeout, |waited| POLL.max(waited / 5), condition),
        "not within {timeout:?}: {what}"
    );
}

fn holds_within(
    timeout: Duration,
    pause: fn(Duration) -> Duration,
    mut condition: impl FnMut() -> bool,
) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > timeout {
            return false;
        }
        std::thread::sleep(pause(start.elapsed()));
    }
    true
}

fn text_of(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into()
}

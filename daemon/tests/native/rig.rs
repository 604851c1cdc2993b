//! A real `roceccd` on a made-up sysfs. Its device cannot be opened, so it has completions alone.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rocecc_client::clock::Clock;
use rocecc_client::status::DeviceStatus;
use rocecc_client::{Client, Options, Registration, admin};
use rocecc_core::units::Bytes;
use tempfile::TempDir;

pub const DEVICE: &str = "nic0";

pub struct Rig {
    folder: TempDir,
    pub daemon: Child,
}

impl Rig {
    pub fn start(config: &str) -> Self {
        Self::with_devices(config, 1)
    }

    /// They are called `nic0`, `nic1` and so on.
    pub fn with_devices(config: &str, count: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        put(&folder.path().join("roceccd.toml"), config);
        (0..count).for_each(|index| add_device(folder.path(), &format!("nic{index}")));
        let rig = Self { daemon: command(folder.path()).spawn().unwrap(), folder };
        eventually("every device is served", || admin::devices(&rig.path("run")).len() == count);
        rig.await_daemon();
        rig
    }

    /// Another daemon in the same folders.
    pub fn command(&self) -> Command {
        command(self.folder.path())
    }

    pub fn await_daemon(&self) {
        eventually("the daemon answers", || admin::status(&self.path("run"), DEVICE).is_ok());
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.daemon.id() as i32), signal).unwrap();
    }

    /// Returns once the daemon has stopped.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        let pid = Pid::from_raw(self.daemon.id() as i32);
        nix::sys::wait::waitpid(pid, Some(nix::sys::wait::WaitPidFlag::WUNTRACED)).unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    pub fn status(&self) -> DeviceStatus {
        admin::status(&self.path("run"), DEVICE).unwrap()
    }

    pub fn client(&self, job: &str) -> Client {
        self.connect(Options { job: job.into(), ..Options::new(DEVICE, Clock::REAL) })
    }

    pub fn connect(&self, options: Options) -> Client {
        let clock = options.clock;
        let mut client = Client::connect(Options { run_dir: self.path("run"), ..options });
        eventually("the client is welcomed", || {
            client.service(clock.now());
            matches!(client.state(), rocecc_client::State::Paced { .. })
        });
        client
    }

    pub fn metrics(&self) -> String {
        self.get("/metrics")
    }

    /// The body of one of its pages.
    pub fn get(&self, path: &str) -> String {
        let log = self.log();
        let address = log.rsplit("http://").next().unwrap().split('/').next().unwrap();
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response.split_once("\r\n\r\n").unwrap().1.into()
    }

    /// The sum of the series that start with `name`, if there are any.
    pub fn metric(&self, name: &str) -> Option<f64> {
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
        self.metrics().lines().filter(|line| line.starts_with(name)).map(value).reduce(|a, b| a + b)
    }

    /// Services the client until the daemon holds exactly `count` flows.
    pub fn await_flows(&self, client: &mut Client, count: usize) {
        eventually("the flows are registered", || {
            client.service(client.options().clock.now());
            self.metric("rocecc_flows{") == Some(count as f64)
        });
    }

    pub fn resident_mib(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.daemon.id())).unwrap();
        let kib = status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap();
        kib.parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _ = self.daemon.kill().and_then(|()| self.daemon.wait());
    }
}

fn command(folder: &Path) -> Command {
    let log = File::options().create(true).append(true).open(folder.join("log")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_roceccd"));
    command.args(["--metrics", "127.0.0.1:0", "--config"]).arg(folder.join("roceccd.toml"));
    command.env("ROCECC_RUN_DIR", folder.join("run")).env("ROCECC_SYSFS", folder.join("sys"));
    command.env_remove("STATE_DIRECTORY").stderr(log);
    command
}

/// A 100 Gb/s RoCE device with no address.
pub fn add_device(folder: &Path, name: &str) {
    let port = folder.join(format!("sys/class/infiniband/{name}/ports/1"));
    put(&port.join("state"), "4: ACTIVE");
    put(&port.join("link_layer"), "Ethernet");
    put(&port.join("rate"), "100 Gb/sec (4X EDR)");
    put(&folder.join(format!("sys/class/infiniband_verbs/uverbs-{name}/ibdev")), name);
}

/// Replaces a file in one step.
pub fn put(path: &Path, content: &str) {
    let draft = path.with_extension("draft");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&draft, content).and_then(|()| fs::rename(draft, path)).unwrap();
}

/// A QP to one of 100 peers, at addresses set aside for documentation. Nothing is sent to them.
pub fn qp(qpn: u32) -> Registration {
    let gid = |last: u32| std::net::Ipv4Addr::new(192, 0, 2, last as u8).to_ipv6_mapped().octets();
    let (gid, peer_gid, mtu) = (gid(1), gid(2 + qpn % 100), Bytes::kib(4));
    Registration {
        port: 1,
        gid,
        peer_gid,
        qpn,
        peer_qpn: qpn,
        mtu,
        traffic_class: 106,
        flow_label: 0,
    }
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

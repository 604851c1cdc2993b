//! QEMU. A machine boots once per user and shape; every later start restores a snapshot of it.

use super::kernel;
use crate::failure::bad_input;
use crate::process::{self, Tied, tool};
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread::JoinHandle;
use std::time::Duration;

const QEMU: &str = "qemu-system-x86_64";

/// The quickest to emulate. It has SSE3 and nothing newer.
pub const DEFAULT_CPU_MODEL: &str = "qemu64";

/// Everything after `panic` only makes emulation cheaper. The steady tick also bounds how far
/// counted time leaps while the guest waits for one of the host's files.
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=4 panic=-1 mitigations=off init_on_alloc=0 tsc=reliable \
    clocksource=tsc nowatchdog audit=0 lsm=capability hardened_usercopy=off cryptomgr.notests nokaslr \
    rcupdate.rcu_cpu_stall_suppress=1 randomize_kstack_offset=off transparent_hugepage=never no_timer_check \
    psi=0 cgroup_disable=memory noautogroup norandmaps nohz=off";

const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
const CONSOLE_LINES_KEPT: usize = 40;

/// What a snapshot depends on.
#[derive(Debug, Clone, Hash)]
pub struct Shape {
    pub cpus: u8,
    /// One of QEMU's.
    pub cpu_model: String,
    /// The guest's clock follows the host's, not the count of instructions.
    pub realtime: bool,
}

/// A running QEMU, which ends with this value.
pub struct Machine {
    qemu: Tied,
    monitor: BufReader<UnixStream>,
    console: JoinHandle<String>,
    /// The guest's only way to talk to us.
    pub port: UnixStream,
}

impl Machine {
    /// A machine that waits for the path of its next program. It may write to `folder` only.
    pub fn start(shape: &Shape, folder: Option<&Path>) -> Result<Self> {
        if !cfg!(target_arch = "x86_64") {
            bail!("the lab's virtual machine needs an x86-64 host; elsewhere use `rocecc-lab up`");
        }
        ensure_known_model(&shape.cpu_model)?;
        let cache = cache_folder()?;
        let snapshot = snapshot(&cache, shape)?;
        let mut machine = Self::spawn(&cache, shape, folder, &["-incoming", "defer"])?;
        let restored = machine.migrate("migrate-incoming", &format!("exec:cat {snapshot}"));
        match restored.and_then(|()| machine.ask("cont", json!({}))) {
            Ok(()) => Ok(machine),
            Err(error) => {
                let _ = fs::remove_file(cache.join(snapshot));
                Err(machine
                    .explain(error)
                    .context("the cached snapshot was unusable, and is gone: try again"))
            }
        }
    }

    /// Ends the machine, and adds its last words to `error`.
    pub fn explain(self, error: anyhow::Error) -> anyhow::Error {
        drop(self.qemu);
        let console = self.console.join().unwrap_or_default();
        anyhow::anyhow!("{error:#}; the virtual machine's console ended with:\n{console}")
    }

    fn spawn(cache: &Path, shape: &Shape, folder: Option<&Path>, more: &[&str]) -> Result<Self> {
        let (port, guest_port) = UnixStream::pair()?;
        let (monitor, qemu_monitor) = UnixStream::pair()?;
        let (console, qemu_console) = std::io::pipe()?;
        let mut command = tool(QEMU);
        command.current_dir(cache).args(hardware(shape)).args(shares(folder)).args(more);
        command.args(["-chardev", &format!("socket,id=port,fd={}", guest_port.as_raw_fd())]);
        command.args(["-chardev", &format!("socket,id=monitor,fd={}", qemu_monitor.as_raw_fd())]);
        command.stdin(Stdio::null()).stdout(qemu_console.try_clone()?).stderr(qemu_console);
        process::pass_descriptors(
            &mut command,
            vec![guest_port.as_raw_fd(), qemu_monitor.as_raw_fd()],
        );
        let qemu = Tied::spawn(&mut command)?;
        monitor.set_read_timeout(Some(BOOT_TIMEOUT))?;
        let console = std::thread::spawn(|| last_lines(console));
        Ok(Self { qemu, monitor: BufReader::new(monitor), console, port })
    }

    fn save_when_ready(&mut self, file: &str) -> Result<()> {
        self.port.set_read_timeout(Some(BOOT_TIMEOUT))?;
        self.port.read_exact(&mut [0; b"ready\n".len()]).context("the guest did not boot")?;
        self.migrate("migrate", &format!("exec:cat >{file}"))
    }

    /// Saves or restores the paused machine.
    fn migrate(&mut self, direction: &str, uri: &str) -> Result<()> {
        self.ask("qmp_capabilities", json!({}))?;
        self.ask(
            "migrate-set-capabilities",
            json!({"capabilities": [{"capability": "events", "state": true}]}),
        )?;
        self.ask("stop", json!({}))?;
        self.send(direction, json!({"uri": uri}))?;
        loop {
            match self.receive()?["data"]["status"].as_str() {
                Some("completed") => return Ok(()),
                Some("failed") => bail!("QEMU's `{direction}` failed"),
                _ => {}
            }
        }
    }

    fn ask(&mut self, command: &str, arguments: Value) -> Result<()> {
        self.send(command, arguments)?;
        while self.receive()?["id"] != command {}
        Ok(())
    }

    fn send(&mut self, command: &str, arguments: Value) -> Result<()> {
        let request = json!({"execute": command, "arguments": arguments, "id": command});
        self.monitor.get_mut().write_all(request.to_string().as_bytes()).context("QEMU has ended")
    }

    fn receive(&mut self) -> Result<Value> {
        let mut line = String::new();
        self.monitor.read_line(&mut line).context("QEMU does not answer")?;
        let message: Value = serde_json::from_str(&line).ok().context("QEMU has ended")?;
        match message["error"]["desc"].as_str() {
            Some(error) => bail!("QEMU: {error}"),
            None => Ok(message),
        }
    }
}

fn ensure_known_model(model: &str) -> Result<()> {
    if model == DEFAULT_CPU_MODEL {
        return Ok(());
    }
    let listing = process::output(tool(QEMU).args(["-cpu", "help"]), b"")?;
    let is_listed =
        |row: &str| row.trim_start_matches("x86").split_whitespace().next() == Some(model);
    // `host` needs KVM.
    if model != "host" && String::from_utf8_lossy(&listing).lines().any(is_listed) {
        return Ok(());
    }
    Err(bad_input(format!(
        "QEMU emulates no CPU model {model:?}; try Nehalem, Haswell or max, or see `{QEMU} -cpu help`"
    )))
}

/// The name of the snapshot in `cache`, which is made if need be.
fn snapshot(cache: &Path, shape: &Shape) -> Result<String> {
    let version = process::output(tool(QEMU).arg("-version"), b"")?;
    let name = format!("snapshot-{}", digest((version, hardware(shape))));
    let lock = File::create(cache.join("lock"))?;
    if !cache.join(&name).exists() {
        lock.lock()?;
    }
    if !cache.join(&name).exists() {
        kernel::prepare(cache)?;
        eprintln!(
            "rocecc-lab: booting the guest (once; later starts restore it from {})",
            cache.display()
        );
        let mut machine = Machine::spawn(cache, shape, None, &[])?;
        if let Err(error) = machine.save_when_ready("unfinished") {
            return Err(machine.explain(error));
        }
        // QEMU waits for `cat` before it ends, so the file is whole after that.
        machine.send("quit", json!({}))?;
        machine.qemu.0.wait()?;
        fs::rename(cache.join("unfinished"), cache.join(&name))?;
    }
    Ok(name)
}

fn cache_folder() -> Result<PathBuf> {
    let base =
        std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let base =
        base.or(std::env::home_dir().map(|home| home.join(".cache"))).context("HOME is not set")?;
    let recipe = (std::env::var_os(kernel::KERNEL_VARIABLE), kernel::INIT, kernel::MODULES);
    let folder = base.join("rocecc-lab").join(digest(recipe));
    fs::create_dir_all(&folder)
        .with_context(|| format!("cannot create {}: set XDG_CACHE_HOME", folder.display()))?;
    Ok(folder)
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn hardware(shape: &Shape) -> Vec<String> {
    let clock = if shape.realtime { "" } else { "-icount shift=0,sleep=off" };
    let options = format!(
        "-nodefaults -no-user-config -nic none -display none -no-reboot -accel tcg -cpu {} -m 3G -smp {} {clock} \
         -kernel vmlinuz -initrd initrd -serial stdio -mon chardev=monitor,mode=control \
         -device virtio-serial -device virtserialport,chardev=port,nr=1 -append",
        shape.cpu_model, shape.cpus
    );
    options.split_whitespace().chain([KERNEL_OPTIONS]).map(String::from).collect()
}

fn shares(folder: Option<&Path>) -> [String; 4] {
    let share = |tag: &str, folder: Option<&Path>| {
        let path = match folder {
            Some(folder) => folder.to_string_lossy().replace(',', ",,"),
            None => "/,readonly=on".into(),
        };
        format!("local,security_model=none,multidevs=remap,mount_tag={tag},path={path}")
    };
    ["-virtfs".into(), share("root", None), "-virtfs".into(), share("folder", folder)]
}

fn last_lines(console: impl Read) -> String {
    let mut lines = std::collections::VecDeque::new();
    for line in BufReader::new(console).split(b'\n').map_while(Result::ok) {
        lines.push_back(String::from_utf8_lossy(&line).trim_end().to_owned());
        if lines.len() > CONSOLE_LINES_KEPT {
            lines.pop_front();
        }
    }
    Vec::from(lines).join("\n")
}

//! How the service speaks to an engine.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::unistd::{SysconfVar, sysconf};
use rocecc_client::memory::DaemonMemory;
use rocecc_client::protocol::{Answer, Join, Update};
use rocecc_client::verbs::Sysfs;
use rocecc_core::trial::{Trial, Verdict};
use tokio::sync::{Notify, mpsc, oneshot};

use super::{Available, Engine, Jobs, Selection, Setup, Snapshot};
use crate::history::JobSummary;
use crate::spinning;
use crate::tenants::Caller;

/// A full queue holds sessions back, in order, and so a flood waits in its own socket.
const QUEUE_LEN: usize = 256;
const ANSWER_WAIT: Duration = Duration::from_secs(3);

/// Names a connection, and is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientId(u64);

impl ClientId {
    pub fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A process that asks to be paced.
pub struct Newcomer {
    pub client: ClientId,
    pub caller: Caller,
    pub join: Join,
    pub memory: DaemonMemory,
    /// The client writes to this one, and the daemon to `socket`.
    pub doorbell: OwnedFd,
    pub socket: OwnedFd,
}

pub enum Command {
    Join(Box<Newcomer>, oneshot::Sender<Answer>),
    Update(ClientId, Update),
    Leave(ClientId),
    Configure(Arc<Setup>),
    /// The growth of the port's CNP counter.
    PortCnps(u64),
    /// Opens anew the endpoints that are out of date.
    Mend,
    Ping(oneshot::Sender<()>),
    Signals(oneshot::Sender<Available>),
    /// Each job that has a process, or has lost its last since the previous call.
    Totals(oneshot::Sender<Vec<JobSummary>>),
    Jobs(Selection, oneshot::Sender<Jobs>),
    Snapshot(oneshot::Sender<Box<Snapshot>>),
    /// The answer is false if the device has too many.
    StartTrial(String, Duration, oneshot::Sender<bool>),
    ResumeTrials(Vec<Trial>),
    /// Of the jobs that match a pattern. The answer says whether there were any.
    OverruleTrials(String, oneshot::Sender<bool>),
    ShareVerdict(String, Verdict),
    Trials(oneshot::Sender<Vec<Trial>>),
}

/// How an engine wakes the service, which so has no need to poll an idle one.
#[derive(Default)]
pub struct Signs {
    pub trials_changed: Notify,
    pub joined: Notify,
    pub wants_cnps: Notify,
}

/// The engine stops when this is dropped.
pub struct Handle {
    commands: mpsc::Sender<Command>,
    /// After `commands`, so that the engine wakes to a closed queue.
    bell: Bell,
    pub signs: Arc<Signs>,
}

struct Bell(Arc<EventFd>);

impl Bell {
    fn ring(&self) {
        // It cannot fill up in the life of a machine.
        let _ = self.0.write(1);
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        self.ring();
    }
}

pub type Spinners = spinning::Spinners<Box<Engine>>;

/// They never take more than half of the host's CPUs, so with one CPU nothing spins.
pub fn spinners() -> Spinners {
    let online = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1) as usize;
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    Spinners::new(allowed.min(online / 2))
}

pub fn spawn(
    device: &str,
    sysfs: Sysfs,
    setup: Arc<Setup>,
    spinners: Arc<Spinners>,
) -> anyhow::Result<Handle> {
    let (commands, queue) = mpsc::channel(QUEUE_LEN);
    let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
    let engine = Box::new(Engine::new(device, sysfs, setup, queue, &bell)?);
    let signs = engine.signs.clone();
    let host = spinning::Host::new()?;
    // Closing an eventfd takes its last ring away with it.
    let kept_open = bell.clone();
    std::thread::Builder::new().name(format!("cc {device}")).spawn(move || {
        engine.run(&host, &spinners);
        drop(kept_open);
    })?;
    Ok(Handle { commands, bell: Bell(bell), signs })
}

impl Handle {
    pub async fn tell(&self, command: Command) {
        if self.commands.send(command).await.is_ok() {
            self.bell.ring();
        }
    }

    pub async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Result<T, String> {
        let (answer, answered) = oneshot::channel();
        let exchange = async {
            self.tell(command(answer)).await;
            answered.await.ok()
        };
        let answer = tokio::time::timeout(ANSWER_WAIT, exchange).await.ok().flatten();
        answer.ok_or_else(|| "the daemon's control loop does not answer".into())
    }

    pub fn has_stopped(&self) -> bool {
        self.commands.is_closed()
    }
}

//! The faults. Each lasts a random time, and is mended before it returns.

use std::time::Duration;

use nix::sys::signal::Signal;
use rand::Rng;

use super::job::Job;
use super::{HOSTS, Outcome, garbage, status, wait};
use crate::harness::Lab;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    DaemonKilled,
    DaemonStopped,
    DaemonFrozen,
    RankKilled,
    LinkFlap,
    DeviceRemoved,
    Loss,
    SocketGarbage,
    MemoryGarbage,
    FeedbackGarbage,
}

impl Fault {
    pub const ALL: [Self; 10] = [
        Self::DaemonKilled,
        Self::DaemonStopped,
        Self::DaemonFrozen,
        Self::RankKilled,
        Self::LinkFlap,
        Self::DeviceRemoved,
        Self::Loss,
        Self::SocketGarbage,
        Self::MemoryGarbage,
        Self::FeedbackGarbage,
    ];

    pub fn ends_daemon(self) -> bool {
        matches!(self, Self::DaemonKilled | Self::DaemonStopped)
    }

    /// These would end a job without rocecc too.
    pub fn may_end_job(self) -> bool {
        matches!(self, Self::RankKilled | Self::LinkFlap | Self::DeviceRemoved)
    }

    pub fn stage(self, lab: &Lab, job: &mut Job, host: usize, random: &mut impl Rng) -> Outcome {
        // On both sides of the time for which a job keeps a silent daemon's limits.
        let seconds = random.random_range(0.0..2.0);
        let lasting = |begin: String, end: String| {
            lab.ok(&begin);
            std::thread::sleep(Duration::from_secs_f64(seconds));
            lab.ok(&end);
            Ok(())
        };
        let daemon = |action: &str| format!("rocecc-lab daemon {host} {action}");
        let carrier = |state: &str| format!("ip link set h{host} carrier {state}");
        match self {
            Self::DaemonKilled => lasting(daemon("kill"), daemon("start")),
            Self::DaemonStopped => lasting(daemon("stop"), daemon("start")),
            Self::DaemonFrozen => lasting(daemon("freeze"), daemon("thaw")),
            Self::LinkFlap => lasting(carrier("off"), carrier("on")),
            Self::Loss => {
                let share = random.random_range(0.01..0.3);
                lasting(format!("rocecc-lab faults --loss {share}"), "rocecc-lab faults".into())
            }
            Self::RankKilled => kill_rank(job, host),
            Self::DeviceRemoved => remove_device(lab, job, host),
            Self::SocketGarbage => garbage::on_socket(host, random),
            Self::MemoryGarbage => garbage::in_memory(job.ranks[host].pid(), random),
            Self::FeedbackGarbage => garbage::as_feedback(host, random),
        }
    }
}

/// The others must end by themselves, and say which rank it was.
fn kill_rank(job: &mut Job, victim: usize) -> Outcome {
    job.ranks[victim].signal(Signal::SIGKILL);
    wait("every rank ends", || job.ranks.iter_mut().all(|rank| !rank.is_running()))?;
    let names_it = |rank: usize| job.ranks[rank].stderr().contains(&format!("rank {victim}"));
    match (0..HOSTS).all(|rank| rank == victim || names_it(rank)) {
        true => Ok(()),
        false => Err(format!("not every rank names rank {victim}:\n{}", job.errors())),
    }
}

/// The kernel removes a Soft-RoCE device only when its last user has closed it. A job that works on
/// is ended, as an operator would end it; the daemon must let go by itself.
fn remove_device(lab: &Lab, job: &mut Job, host: usize) -> Outcome {
    let mut removal = lab.spawn(&format!("exec rdma link delete rxe{host}"));
    std::thread::sleep(Duration::from_millis(500));
    let carried_on = job.carries_on();
    job.ranks[host].signal(Signal::SIGKILL);
    wait("the daemon lets go of the device", || !removal.is_running())?;
    lab.ok(&format!("rdma link add rxe{host} type rxe netdev h{host}"));
    carried_on?;
    wait("the daemon serves the new device", || {
        status(host).is_ok_and(|it| it.missing_signals.is_empty())
    })
}

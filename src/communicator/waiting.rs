//! Spinning, or sleeping on completions, a deadline, the daemon and the job's end together.

use super::{Error, Group};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sched::{CpuSet, sched_getaffinity};
use rocecc_client::Client;
use rocecc_client::clock::Clock;
use rocecc_client::verbs::CompletionQueue;
use rocecc_core::units::{Span, Time};
use std::{fmt, os::fd::AsFd, str::FromStr, time::Duration};

/// What a rank does while it has nothing to do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Wait {
    /// Spins briefly, then sleeps. It only sleeps where ranks share cores or time is dilated.
    #[default]
    Adaptive,
    Sleep,
    Spin,
}

/// An adaptive rank spins for this long after a completion. A wake-up costs about a hundredth of it.
pub(super) const SPIN: Span = Span::micros(1000);

/// How late a sleeping thread may be woken.
pub(super) const WAKE_LATENESS: Duration = Duration::from_micros(20);

/// The CPUs that this thread may run on.
pub fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap_or_default();
    (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect()
}

/// Whether no more ranks are confined to this rank's CPUs than there are of those.
pub(super) fn has_own_core(group: &mut Group) -> Result<bool, Error> {
    let (host, cpus) = (nix::unistd::gethostname().unwrap_or_default(), allowed_cpus());
    let own = (crc32fast::hash(host.as_encoded_bytes()), cpus.first().copied());
    let all = group.all_gather(&own)?;
    let shares = |(host, first): &&(u32, Option<usize>)| {
        *host == own.0 && first.is_none_or(|first| cpus.contains(&first))
    };
    Ok(all.iter().filter(shares).count() <= cpus.len())
}

/// Sleeps until something happens. `is_throttled` has the daemon ring when limits change.
pub(super) fn sleep(
    until: Time,
    is_throttled: bool,
    clock: Clock,
    completions: &mut CompletionQueue,
    mut client: Option<&mut Client>,
    group: &Group,
) {
    thread_local! {
        // By default the kernel adds up to 50 us to every sleep, which is many chunks' time.
        static IS_PUNCTUAL: bool = nix::sys::prctl::set_timerslack(1).is_ok();
    }
    IS_PUNCTUAL.with(|_| ());
    if client.as_mut().is_some_and(|client| !client.sleep(is_throttled)) {
        return;
    }
    let until = client.as_ref().map_or(until, |client| until.min(client.deadline()));
    let daemon = client.as_ref().and_then(|client| client.fd());
    let mut sources = [completions.as_fd(), group.ended(), daemon.unwrap_or(group.ended())]
        .map(|source| PollFd::new(source, PollFlags::POLLIN));
    let timeout = clock.to_wall(until - clock.now()).into();
    // An interrupted sleep is only a short one.
    let _ = group.while_waiting(|| ppoll(&mut sources, Some(timeout), None));
    let [has_completed, _, has_rung] = sources.map(|source| source.any() == Some(true));
    if has_completed {
        completions.acknowledge();
    }
    if let Some(client) = client {
        client.wake(clock.now(), has_rung);
    }
}

impl FromStr for Wait {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |wait: &Self| wait.to_string().eq_ignore_ascii_case(text.trim());
        [Self::Adaptive, Self::Sleep, Self::Spin]
            .into_iter()
            .find(named)
            .ok_or("choose adaptive, sleep or spin")
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["adaptive", "sleep", "spin"][*self as usize])
    }
}

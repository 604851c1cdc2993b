//! The daemon's life: devices that come and go, reloads, and systemd's watchdog.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rocecc_client::config::Config;
use rocecc_client::run_dir;
use rocecc_client::verbs::Sysfs;
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tracing::{error, info, warn};

use crate::device::{Device, saved_settings};
use crate::engine::{self, Command, Spinners};
use crate::hardware::devices::{self, AddressWatch, Fingerprint};
use crate::listener::Claim;
use crate::{Flags, metrics, session};

const RESCAN_INTERVAL: Duration = Duration::from_secs(2);

/// The devices being served, for the metrics and the watchdog.
pub type Roster = watch::Receiver<Vec<Arc<Device>>>;

/// A device that sysfs lists, and its service if it is a RoCE device.
struct Known {
    fingerprint: Fingerprint,
    served: Option<Served>,
}

/// Dropping it ends the device's sessions, and with the last of them its engine.
struct Served {
    device: Arc<Device>,
    _tasks: JoinSet<()>,
    _claim: Claim,
}

struct Service {
    config: Arc<Config>,
    sysfs: Sysfs,
    spinners: Arc<Spinners>,
    addresses: AddressWatch,
    known: BTreeMap<String, Known>,
    roster: watch::Sender<Vec<Arc<Device>>>,
}

pub async fn run(flags: Flags, config: Config) -> anyhow::Result<()> {
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    // Each paced process takes three descriptors.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let listener = (TcpListener::bind(config.metrics).await)
        .with_context(|| format!("cannot serve metrics at {}", config.metrics))?;
    info!("serving metrics at http://{}/metrics", listener.local_addr()?);
    let (roster, devices) = watch::channel(Vec::new());
    let mut service = Service {
        config: config.into(),
        sysfs: Sysfs::from_env(),
        spinners: engine::spinners().into(),
        addresses: AddressWatch::new().context("cannot watch the host's addresses")?,
        known: BTreeMap::new(),
        roster,
    };
    service.rescan().await?;
    service.say_what_is_missing();
    tokio::spawn(metrics::serve(listener, devices.clone()));
    tokio::spawn(feed_watchdog(devices));
    notify(NotifyState::Ready);

    let mut rescans = interval(RESCAN_INTERVAL);
    rescans.set_missed_tick_behavior(MissedTickBehavior::Delay);
    rescans.reset();
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => service.reload(&flags).await,
            _ = rescans.tick() => service.rescan().await.unwrap_or_else(|error| error!("{error:#}")),
        }
        if let Some(device) = service.devices().find(|device| device.engine.has_stopped()) {
            bail!("{}: the control loop has stopped", device.name);
        }
    }
    notify(NotifyState::Stopping);
    info!("stopping; running jobs keep their limits for a second, and then lose them gradually");
    Ok(())
}

impl Service {
    fn devices(&self) -> impl Iterator<Item = &Arc<Device>> {
        self.known.values().filter_map(|known| Some(&known.served.as_ref()?.device))
    }

    /// Starts and stops devices to match sysfs. A device that fails to start is tried again when
    /// it changes, or at a reload.
    async fn rescan(&mut self) -> anyhow::Result<()> {
        let sysfs = self.sysfs.clone();
        let mut present = spawn_blocking(move || devices::scan(&sysfs)).await?;
        let wanted = &self.config.devices;
        present.retain(|name, _| wanted.is_empty() || wanted.contains(name));
        let mut renamed = Vec::new();
        self.known.retain(|name, known| {
            let is_same = |(_, now): &(_, &Fingerprint)| now.instance == known.fingerprint.instance;
            if let (Some(served), Some((new, _))) = (&known.served, present.iter().find(is_same))
                && new != name
            {
                info!("{name}: renamed to {new}, which keeps its settings");
                served.device.saved.move_to(&saved_settings(&self.config, new));
                renamed.push(new.clone());
            }
            let stays =
                present.get(name).is_some_and(|now| now.instance == known.fingerprint.instance);
            if !stays && known.served.is_some() {
                info!("{name}: no longer served");
            }
            stays
        });
        // These wait for the next scan, by when their old engines have let go of their UDP ports.
        present.retain(|name, _| !renamed.contains(name));
        let mut outcome = Ok(());
        let readdressed = self.addresses.has_changed();
        for (name, fingerprint) in present {
            let is_stale = |known: &Known| {
                known.fingerprint != fingerprint || readdressed && known.served.is_some()
            };
            if self.known.get(&name).is_none_or(is_stale) {
                let served = self.known.remove(&name).and_then(|known| known.served);
                let served = self.refresh(&name, served).await.unwrap_or_else(|error| {
                    outcome = Err(error);
                    None
                });
                self.known.insert(name, Known { fingerprint, served });
            }
        }
        self.roster.send_replace(self.devices().cloned().collect());
        outcome
    }

    async fn refresh(&self, name: &str, served: Option<Served>) -> anyhow::Result<Option<Served>> {
        let (sysfs, device) = (self.sysfs.clone(), name.to_owned());
        let ports = spawn_blocking(move || devices::roce_ports(&sysfs, &device)).await?;
        if let Some(served) = served {
            if ports != served.device.setup().ports {
                served.device.reconfigure(self.config.clone(), Some(ports)).await;
            } else {
                // An MTU may have changed.
                served.device.engine.tell(Command::Mend).await;
            }
            return Ok(Some(served));
        }
        if ports.is_empty() {
            info!("{name}: not a RoCE device");
            return Ok(None);
        }
        let claim = Claim::take(&run_dir(), name)?;
        let (config, sysfs) = (self.config.clone(), self.sysfs.clone());
        let device = Device::start(name, config, sysfs, ports, self.spinners.clone()).await?;
        let mut tasks = JoinSet::new();
        tasks.spawn(session::serve(claim.listen()?, device.clone()));
        tasks.spawn(crate::cnp_counter::follow(device.clone()));
        tasks.spawn(crate::history::record(device.clone()));
        tasks.spawn(crate::trials::follow(device.clone()));
        tasks.spawn(device.clone().revert_when_due());
        Ok(Some(Served { device, _tasks: tasks, _claim: claim }))
    }

    fn say_what_is_missing(&self) {
        for name in self.config.devices.iter().filter(|name| !self.known.contains_key(*name)) {
            warn!("{name}: no such device yet; waiting for it");
        }
        if self.config.devices.is_empty() && self.devices().next().is_none() {
            warn!("no RoCE device yet; waiting for one");
        }
    }

    async fn reload(&mut self, flags: &Flags) {
        let mut config = match flags.load_config() {
            Ok(config) => config,
            Err(error) => return error!("keeping the old config: {error}"),
        };
        keep(&mut config.metrics, &self.config.metrics, "metrics");
        keep(&mut config.dilation, &self.config.dilation, "dilation");
        keep(&mut config.signals, &self.config.signals, "signals");
        keep(&mut config.state_dir, &self.config.state_dir, "state_dir");
        self.config = config.into();
        for device in self.devices() {
            device.reconfigure(self.config.clone(), None).await;
        }
        self.known.retain(|_, known| known.served.is_some());
        self.rescan().await.unwrap_or_else(|error| error!("{error:#}"));
        self.say_what_is_missing();
        info!("reloaded the config");
    }
}

fn keep<T: Clone + PartialEq>(new: &mut T, old: &T, key: &str) {
    if new != old {
        warn!("the new value of `{key}` takes effect at the next restart");
        new.clone_from(old);
    }
}

/// Reports health only while every control loop answers, so that a hung one gets a restart.
async fn feed_watchdog(roster: Roster) {
    let mut micros = 0;
    if !sd_notify::watchdog_enabled(false, &mut micros) {
        return;
    }
    loop {
        let devices = roster.borrow().clone();
        let mut healthy = true;
        for device in devices {
            healthy &= device.engine.ask(Command::Ping).await.is_ok();
        }
        if healthy {
            notify(NotifyState::Watchdog);
        }
        sleep(Duration::from_micros(micros) / 3).await;
    }
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        warn!("cannot reach systemd: {error}");
    }
}

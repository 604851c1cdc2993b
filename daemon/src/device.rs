//! One served device, as the service sees it: its settings, its tenants and its engine.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::unistd::{Gid, Group};
use rocecc::cc;
use rocecc::client::config::Config;
use rocecc::client::run_dir;
use rocecc::client::settings::{Change, MAX_RULES};
use rocecc::client::status::DeviceStatus;
use rocecc::units::Rate;
use rocecc::verbs::{Port, Sysfs};
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;
use tracing::{debug, info, warn};

use crate::engine::{self, Command, Setup};
use crate::hardware::firmware;
use crate::policy::Policy;
use crate::saved::SavedChange;
use crate::tenants::{Caller, Quota, Share};

/// Assumed while no port says how fast it is, as when all are down.
const UNKNOWN_LINK_RATE: Rate = Rate::gbps(100.0);
/// A status takes the control loop's time, so ordinary users get one at a time, this far apart.
const USER_STATUS_GAP: Duration = Duration::from_millis(50);

pub struct Device {
    pub name: String,
    pub sysfs: Sysfs,
    pub engine: engine::Handle,
    /// What the engine was last told.
    pub setup: watch::Sender<Arc<Setup>>,
    /// What `rocecc set` changed. Whoever makes a new setup holds it.
    change: Mutex<Change>,
    saved: SavedChange,
    connections: Quota,
    user_status: Mutex<()>,
    refusals: AtomicU64,
}

impl Device {
    pub async fn start(
        name: &str,
        config: Arc<Config>,
        sysfs: Sysfs,
        ports: Vec<Port>,
    ) -> anyhow::Result<Arc<Self>> {
        let from_systemd = std::env::var_os("STATE_DIRECTORY").map(PathBuf::from);
        let state_dir = config.state_dir.clone().or(from_systemd).unwrap_or_else(run_dir);
        let saved = SavedChange::new(&state_dir, name);
        let change = saved.load();
        let setup = make_setup(name, config, ports, &change).await;
        let engine = engine::spawn(name, sysfs.clone(), setup.clone())?;
        // The socket appears only when the engine can answer it.
        let _ = engine.ask(Command::Ping).await;
        info!("{name}: serving at {}, {}", setup.link_rate, setup.settings);
        Ok(Arc::new(Self {
            name: name.to_owned(),
            sysfs,
            engine,
            setup: watch::Sender::new(setup),
            change: Mutex::new(change),
            saved,
            connections: Quota::default(),
            user_status: Mutex::default(),
            refusals: AtomicU64::default(),
        }))
    }

    pub fn setup(&self) -> Arc<Setup> {
        self.setup.borrow().clone()
    }

    pub fn config(&self) -> Arc<Config> {
        self.setup().config.clone()
    }

    pub fn admin_group(&self) -> Option<Gid> {
        self.setup().admin_group
    }

    /// Counts a connection against its user. Root always gets in, to mend things.
    pub fn admit(&self, caller: Caller) -> Result<Share, String> {
        let limit = self.config().max_connections_per_user;
        let share =
            self.connections.take(caller.uid, if caller.uid == 0 { usize::MAX } else { limit });
        share.ok_or_else(|| self.refuse(format!("a user may have {limit} connections to a device")))
    }

    /// Counts a refusal. Any user can cause one, so it is not logged unless asked for.
    pub fn refuse(&self, reason: String) -> String {
        self.refusals.fetch_add(1, Relaxed);
        debug!("{}: refused: {reason:?}", self.name);
        reason
    }

    pub fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }

    /// With `only`, the details are those of that user's jobs alone.
    pub async fn status(&self, only: Option<u32>) -> Result<DeviceStatus, String> {
        if only.is_some() {
            let _turn = self.user_status.lock().await;
            tokio::time::sleep(USER_STATUS_GAP).await;
        }
        let signals = self.engine.ask(Command::Signals).await?;
        let (jobs, hidden_flows) = self.engine.ask(|answer| Command::Jobs(only, answer)).await?;
        let (setup, sysfs) = (self.setup(), self.sysfs.clone());
        let port = setup.main_port().cloned();
        let firmware = spawn_blocking(move || Some(firmware::describe(&sysfs, &port?))).await;
        Ok(DeviceStatus {
            device: self.name.clone(),
            daemon_version: env!("CARGO_PKG_VERSION").into(),
            daemon_pid: std::process::id(),
            link_rate_bps: setup.link_rate.as_bps(),
            settings: setup.settings.clone(),
            configured: setup.config.settings(),
            algorithms: (cc::Name::ALL.iter().copied())
                .filter(|&name| signals.allow(name).is_ok())
                .collect(),
            signals: signals.present,
            missing_signals: signals.missing,
            firmware: firmware.ok().flatten().unwrap_or_else(|| "unknown".into()),
            jobs,
            hidden_flows,
        })
    }

    /// Either all of `request` is saved and in force, or none of it.
    pub async fn set(&self, request: Change, caller: Caller) -> Result<DeviceStatus, String> {
        let mut change = self.change.lock().await;
        let wanted = change.followed_by(&request);
        self.check(&request, &wanted).await.map_err(|reason| self.refuse(reason))?;
        let (saved, to_save) = (self.saved.clone(), wanted.clone());
        let stored = spawn_blocking(move || saved.store(&to_save)).await;
        (stored.unwrap_or_else(|error| Err(error.into())))
            .map_err(|error| format!("cannot save to {}: {error}", self.saved.path().display()))?;
        *change = wanted;
        self.apply(self.config(), self.setup().ports.clone(), &change).await;
        info!("{}: user {} set {}", self.name, caller.uid, self.setup().settings);
        self.status(None).await
    }

    async fn check(&self, request: &Change, wanted: &Change) -> Result<(), String> {
        if let Some(name) = request.cc {
            self.engine.ask(Command::Signals).await?.allow(name)?;
        }
        if wanted.policy.len() > MAX_RULES {
            return Err(format!("a device may have {MAX_RULES} rules; --reset drops them"));
        }
        request.policy.iter().try_for_each(|rule| rule.check())?;
        let rules = request.policy.clone();
        let problems = spawn_blocking(move || Policy::resolve(&rules).1).await.unwrap_or_default();
        problems.into_iter().next().map_or(Ok(()), Err)
    }

    /// Takes a new config, and the ports too if they changed.
    pub async fn reconfigure(&self, config: Arc<Config>, ports: Option<Vec<Port>>) {
        let change = self.change.lock().await;
        self.apply(config, ports.unwrap_or_else(|| self.setup().ports.clone()), &change).await;
    }

    async fn apply(&self, config: Arc<Config>, ports: Vec<Port>, change: &Change) {
        let setup = make_setup(&self.name, config, ports, change).await;
        self.setup.send_replace(setup.clone());
        self.engine.tell(Command::Configure(setup)).await;
    }
}

async fn make_setup(
    name: &str,
    config: Arc<Config>,
    ports: Vec<Port>,
    change: &Change,
) -> Arc<Setup> {
    let mut settings = change.applied_to(&config.settings());
    if let Err(reason) = config.check_cc(settings.cc) {
        warn!("{name}: running {} in place of the saved choice: {reason}", config.cc);
        settings.cc = config.cc;
    }
    // Names may be looked up over the network.
    let (rules, group) = (settings.policy.clone(), config.admin_group.clone());
    let look_up = move || (Policy::resolve(&rules), Group::from_name(&group).ok().flatten());
    let ((policy, problems), group) = spawn_blocking(look_up).await.unwrap_or_default();
    for problem in problems {
        warn!("{name}: ignoring a rule: {problem}");
    }
    let fastest = ports.iter().filter(|port| port.is_active()).filter_map(|port| port.rate);
    let link_rate = config.link_rate.or(fastest.reduce(Rate::max)).unwrap_or(UNKNOWN_LINK_RATE);
    let admin_group = group.map(|group| group.gid);
    Arc::new(Setup { config, settings, policy, ports, link_rate, admin_group })
}

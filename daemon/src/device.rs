//! One served device, as the service sees it: its settings, its tenants and its engine.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use nix::unistd::{Gid, Group};
use rocecc_client::config::Config;
use rocecc_client::run_dir;
use rocecc_client::settings::{Change, Rule};
use rocecc_client::status::{DeviceStatus, PortTotals};
use rocecc_client::topic::Topic;
use rocecc_client::verbs::{Port, Sysfs};
use rocecc_core::control::rule;
use rocecc_core::units::Rate;
use rocecc_core::{cc, trial};
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::{debug, info, warn};

use crate::engine::{self, Command, Jobs, Selection, Setup, Spinners};
use crate::exposure::{as_past, without_flows};
use crate::hardware::{firmware, identity};
use crate::history::History;
use crate::overrides::Overrides;
use crate::port_readings::{self, PortCounters, Reading};
use crate::saved_settings::SavedSettings;
use crate::tenants::{Caller, Quota, Share};
use crate::{policy, trials};

/// Assumed while no port says how fast it is, as when all are down.
const UNKNOWN_LINK_RATE: Rate = Rate::gbps(100.0);
/// A status takes the control loop's time, so ordinary users get one at a time, this far apart.
const USER_STATUS_GAP: Duration = Duration::from_millis(50);
/// A status goes without the ports' counters if their driver takes longer than this.
const COUNTER_WAIT: Duration = Duration::from_millis(500);
/// The calendar may be stepped, so the end of a temporary change is checked at least this often.
const EXPIRY_CHECK_GAP: Duration = Duration::from_secs(10);

pub struct Device {
    pub name: String,
    pub sysfs: Sysfs,
    pub engine: engine::Handle,
    /// What the engine was last told.
    pub setup: watch::Sender<Arc<Setup>>,
    /// What `rocecc set` changed. Whoever makes a new setup holds it.
    overrides: Mutex<Overrides>,
    pub saved: SavedSettings,
    pub history: History,
    /// Why the settings in force are not those that a reboot would bring back.
    save_error: watch::Sender<Option<String>>,
    port_counters: Arc<Mutex<PortCounters>>,
    connections: Quota,
    user_status: Mutex<()>,
    pub saving_trials: Mutex<()>,
    refusals: AtomicU64,
}

impl Device {
    pub async fn start(
        name: &str,
        config: Arc<Config>,
        sysfs: Sysfs,
        ports: Vec<Port>,
        spinners: Arc<Spinners>,
    ) -> anyhow::Result<Arc<Self>> {
        let saved = saved_settings(&config, name);
        let overrides = saved.load();
        let save_error = saved.is_behind().then(|| saved.store(&overrides).err()).flatten();
        let setup = make_setup(name, config, ports, &overrides).await;
        let engine = engine::spawn(name, sysfs.clone(), setup.clone(), spinners)?;
        engine.tell(Command::ResumeTrials(trials::load(&saved))).await;
        // The socket appears only when the engine can answer it.
        let _ = engine.ask(Command::Ping).await;
        info!("{name}: serving at {}, {}", setup.link_rate, setup.settings);
        Ok(Arc::new(Self {
            name: name.to_owned(),
            sysfs,
            engine,
            setup: watch::Sender::new(setup),
            overrides: Mutex::new(overrides),
            history: History::new(&saved),
            saved,
            save_error: watch::Sender::new(save_error),
            port_counters: Arc::default(),
            connections: Quota::default(),
            user_status: Mutex::default(),
            saving_trials: Mutex::default(),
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

    pub async fn read_ports(&self) -> Vec<Reading> {
        let (setup, sysfs) = (self.setup(), self.sysfs.clone());
        let mut counters = self.port_counters.clone().lock_owned().await;
        let read = move || setup.ports.iter().map(|port| counters.read(&sysfs, port)).collect();
        spawn_blocking(read).await.unwrap_or_default()
    }

    /// With `only`, the details are those of that user's jobs alone.
    pub async fn status(&self, only: Option<u32>) -> Result<DeviceStatus, String> {
        if only.is_some() {
            let _one_at_a_time = self.user_status.lock().await;
            tokio::time::sleep(USER_STATUS_GAP).await;
        }
        self.describe(Selection { only, most_flows: usize::MAX }).await
    }

    pub async fn describe(&self, selection: Selection) -> Result<DeviceStatus, String> {
        let signals = self.engine.ask(Command::Signals).await?;
        let Jobs { jobs, hidden_flows, health, only_places, trials, survey, mtu, taken_at } =
            self.engine.ask(|answer| Command::Jobs(selection, answer)).await?;
        let readings = timeout(COUNTER_WAIT, self.read_ports()).await;
        let (setup, sysfs) = (self.setup(), self.sysfs.clone());
        let port = setup.main_port().cloned();
        let describe =
            move || port.map(|it| (firmware::describe(&sysfs, &it), identity::identify(&it)));
        let (firmware, nic) = spawn_blocking(describe).await.ok().flatten().unzip();
        let gids = setup.ports.iter().flat_map(|port| &port.gids).filter(|entry| entry.is_v2);
        let unsaved =
            |error| format!("the last change is in force, but a reboot loses it: {error}");
        let unsaved = self.save_error.borrow().as_ref().map(unsaved);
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
            firmware: firmware.unwrap_or_else(|| "unknown".into()),
            jobs,
            hidden_flows,
            default_traffic_class: setup.default_traffic_class,
            configured_default_traffic_class: setup.config.default_traffic_class,
            paths: setup.paths.mode,
            configured_paths: setup.config.paths.mode,
            only_places,
            overrides: setup.overrides.clone(),
            reverts_in_s: setup.reverts_at.map(|at| time_until(at).as_secs_f64().ceil() as u64),
            warnings: setup.warnings.iter().cloned().chain(unsaved).collect(),
            health,
            addresses: gids.map(|entry| entry.gid.ip()).collect(),
            clock_us: Some(taken_at.since_zero().as_micros_f64()),
            port: readings.map_or(PortTotals::default(), |it| port_readings::totals(&it)),
            nic: nic.unwrap_or_default(),
            mtu,
            // It tells whom other users' jobs talk to.
            survey: Some(survey).filter(|_| selection.only.is_none()),
            trials,
            trial: None,
            timeline: None,
            earlier: None,
        })
    }

    /// The status, and what is known of `topic`.
    pub async fn read(
        &self,
        only: Option<u32>,
        topic: Option<Topic>,
    ) -> Result<DeviceStatus, String> {
        let mut status = self.status(only).await?;
        match topic {
            None => {}
            Some(Topic::Trial { job }) => {
                let mut trials = self.engine.ask(Command::Trials).await?.into_iter();
                let trial = trials.find(|trial| Topic::key_of(&trial.job) == job);
                let is_shown =
                    |trial: &trial::Trial| only.zip(trial.uid).is_none_or(|(a, b)| a == b);
                status.trial = trial.filter(is_shown).map(|trial| trial.results);
            }
            Some(Topic::Timeline { job, since_s }) => {
                status.timeline =
                    Some(self.history.timeline(job, Duration::from_secs(since_s), only).await);
                without_flows(&mut status);
            }
            Some(Topic::Moment { job, from, to }) => {
                // It had no job then.
                without_flows(&mut status);
                let past =
                    async |tick| Some(as_past(self.history.status_at(tick).await?, job, only));
                status = past(to).await.unwrap_or(status);
                status.earlier = past(from).await.map(Box::new);
            }
        }
        Ok(status)
    }

    /// Either all of `request` is in force, or none of it. One that cannot be saved is refused,
    /// unless it lifts limits. A caller that `has_left` was
    /// told that its request failed, so it must not take effect.
    pub async fn set(
        &self,
        request: Change,
        caller: Caller,
        has_left: impl Fn() -> bool,
    ) -> Result<DeviceStatus, String> {
        let mut overrides = self.overrides.lock().await;
        self.check(&request).await.map_err(|reason| self.refuse(reason))?;
        let wanted = match (overrides.after(&request, SystemTime::now()), &request.remove) {
            // There may be only a trial to remove.
            (Err(_), Some(Rule { job: Some(job), .. })) if self.has_trial(job).await? => {
                overrides.clone()
            }
            (wanted, _) => wanted.map_err(|reason| self.refuse(reason))?,
        };
        let gave_up = || self.refuse("the caller stopped waiting for its change".into());
        if has_left() {
            return Err(gave_up());
        }
        self.save(&wanted, request.lifts_limits()).await?;
        // A disk can take longer than the caller's patience.
        if has_left() {
            self.save(&overrides, true).await?;
            return Err(gave_up());
        }
        *overrides = wanted;
        self.apply(self.config(), self.setup().ports.clone(), &overrides).await;
        self.change_trials(&request, caller).await?;
        info!("{}: user {} set {}", self.name, caller.uid, self.setup().settings);
        self.status(None).await.map_err(|reason| format!("the change is saved, but {reason}"))
    }

    async fn has_trial(&self, pattern: &str) -> Result<bool, String> {
        let selection = Selection { only: None, most_flows: 0 };
        let Jobs { trials, .. } =
            self.engine.ask(|answer| Command::Jobs(selection, answer)).await?;
        Ok(trials.iter().any(|trial| rule::matches(pattern, &trial.job)))
    }

    async fn change_trials(&self, request: &Change, caller: Caller) -> Result<(), String> {
        let mut has_changed = request.trial.is_some();
        for pattern in request.overruled_trials() {
            has_changed |=
                self.engine.ask(|answer| Command::OverruleTrials(pattern.into(), answer)).await?;
        }
        if let Some((job, lasts)) = &request.trial {
            if !self.engine.ask(|answer| Command::StartTrial(job.clone(), *lasts, answer)).await? {
                return Err(self.refuse(format!(
                    "the rest is set, but a device may have {} trials; `rocecc set --job \
                         NAME --remove` ends one",
                    trial::MAX_TRIALS
                )));
            }
            info!("{}: user {} began a trial of job {job:?}, for {lasts:?}", self.name, caller.uid);
        }
        if has_changed {
            trials::save(self).await;
        }
        Ok(())
    }

    async fn check(&self, change: &Change) -> Result<(), String> {
        change.check_trial()?;
        // Asked even with no algorithm to check, so that a hung loop refuses the change.
        let signals = self.engine.ask(Command::Signals).await?;
        let mut algorithms = change.policy.iter().filter_map(|rule| rule.cc).chain(change.cc);
        algorithms.try_for_each(|name| signals.allow(name))?;
        change.policy.iter().try_for_each(|rule| rule.check())?;
        let rules = change.policy.clone();
        let problems = spawn_blocking(move || policy::resolve(&rules).1).await.unwrap_or_default();
        problems.into_iter().next().map_or(Ok(()), Err)
    }

    /// With `must_hold`, a failure becomes a warning in the status.
    async fn save(&self, overrides: &Overrides, must_hold: bool) -> Result<(), String> {
        let (saved, overrides) = (self.saved.clone(), overrides.clone());
        let store = move || {
            let error = saved.store(&overrides).err();
            if error.is_some() && must_hold {
                saved.store_until_reboot(&overrides);
            }
            error
        };
        let error = spawn_blocking(store).await.unwrap_or_else(|error| Some(error.to_string()));
        match &error {
            Some(error) if !must_hold => return Err(error.clone()),
            Some(error) => warn!("{}: {error}", self.name),
            None => {}
        }
        self.save_error.send_replace(error);
        Ok(())
    }

    /// Takes each temporary change back when its time is up.
    pub async fn revert_when_due(self: Arc<Self>) {
        let mut setups = self.setup.subscribe();
        loop {
            let reverts_at = setups.borrow_and_update().reverts_at;
            match reverts_at.map(time_until) {
                None => drop(setups.changed().await),
                Some(Duration::ZERO) => self.revert().await,
                Some(left) => drop(timeout(left.min(EXPIRY_CHECK_GAP), setups.changed()).await),
            }
        }
    }

    async fn revert(&self) {
        let mut overrides = self.overrides.lock().await;
        overrides.expire(SystemTime::now());
        self.apply(self.config(), self.setup().ports.clone(), &overrides).await;
        info!("{}: a temporary change has ended; now {}", self.name, self.setup().settings);
        let _ = self.save(&overrides, true).await;
    }

    /// Takes a new config, and the ports too if they changed.
    pub async fn reconfigure(&self, config: Arc<Config>, ports: Option<Vec<Port>>) {
        let overrides = self.overrides.lock().await;
        self.apply(config, ports.unwrap_or_else(|| self.setup().ports.clone()), &overrides).await;
    }

    async fn apply(&self, config: Arc<Config>, ports: Vec<Port>, overrides: &Overrides) {
        let setup = make_setup(&self.name, config, ports, overrides).await;
        self.setup.send_replace(setup.clone());
        self.engine.tell(Command::Configure(setup)).await;
    }
}

pub fn saved_settings(config: &Config, device: &str) -> SavedSettings {
    let from_systemd = std::env::var_os("STATE_DIRECTORY").map(PathBuf::from);
    let state_dir = config.state_dir.clone().or(from_systemd).unwrap_or_else(run_dir);
    SavedSettings::new(&state_dir, &run_dir(), device)
}

fn time_until(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::now()).unwrap_or_default()
}

async fn make_setup(
    name: &str,
    config: Arc<Config>,
    ports: Vec<Port>,
    overrides: &Overrides,
) -> Arc<Setup> {
    let set = overrides.in_force();
    let mut settings = set.applied_to(&config.settings());
    if let Err(reason) = config.check_cc(settings.cc) {
        warn!("{name}: running {} in place of the saved choice: {reason}", config.cc);
        settings.cc = config.cc;
    }
    // Names may be looked up over the network.
    let (named, in_force) = (config.clone(), settings.clone());
    let look_up = move || {
        let group = Group::from_name(&named.admin_group).ok().flatten();
        let (rules, problems) = policy::resolve(&in_force.policy);
        (rules, policy::describe(&named, &in_force, problems), group)
    };
    let (rules, warnings, group) = spawn_blocking(look_up).await.unwrap_or_default();
    warnings.iter().for_each(|warning| warn!("{name}: {warning}"));
    let fastest = ports.iter().filter(|port| port.is_active()).filter_map(|port| port.rate);
    let link_rate = config.link_rate.or(fastest.reduce(Rate::max)).unwrap_or(UNKNOWN_LINK_RATE);
    let admin_group = group.map(|group| group.gid);
    let mut paths = config.paths;
    paths.mode = set.paths.unwrap_or(paths.mode);
    Arc::new(Setup {
        paths,
        default_traffic_class: set.default_traffic_class.unwrap_or(config.default_traffic_class),
        overrides: overrides.against(&config),
        reverts_at: overrides.next_expiry(),
        config,
        settings,
        warnings,
        rules,
        ports,
        link_rate,
        admin_group,
    })
}

//! What a host runs with.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::control::{self, rule::Rules};
use crate::paths::Paths;
use crate::units::{Rate, Span};

/// How often a daemon shows that it is alive and sends its claims, on the wall clock.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
pub const DEFAULT_PROBE_CPU: f64 = 0.01;
/// Until it is measured: an interrupt, three system calls and a post.
pub const ASSUMED_PROBE_COST: Duration = Duration::from_micros(5);

#[derive(Debug, Clone)]
pub struct Settings {
    pub control: control::Settings,
    pub rules: Rules,
    pub paths: Paths,
    /// The class for all QPs, and the one for those that choose none.
    pub traffic_class: Option<u8>,
    pub default_traffic_class: Option<u8>,
    /// Switches that may send notices, and daemons that exchange announcements with this one.
    pub switches: Arc<[IpAddr]>,
    pub peers: Arc<[IpAddr]>,
    /// The share of one core that probes may take.
    pub probe_cpu: f64,
    pub max_flows_per_user: usize,
    /// How many times slower than the wall clock the fabric runs.
    pub dilation: f64,
}

impl Settings {
    /// The defaults for a link.
    pub fn new(link_rate: Rate) -> Self {
        Self {
            control: control::Settings::new(link_rate),
            rules: Rules::default(),
            paths: Paths::default(),
            traffic_class: None,
            default_traffic_class: None,
            switches: Arc::default(),
            peers: Arc::default(),
            probe_cpu: DEFAULT_PROBE_CPU,
            max_flows_per_user: usize::MAX,
            dilation: 1.0,
        }
    }

    pub fn to_fabric(&self, wall: Duration) -> Span {
        Span::from(wall).scale(self.dilation.recip())
    }
}

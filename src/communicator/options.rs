use super::Wait;
use rocecc_client::clock::Clock;
use rocecc_client::verbs::{Mtu, Retry, TrafficClass};
use rocecc_core::cc;
use rocecc_core::collective::{Schedule, Spread};
use rocecc_core::units::Bytes;

/// The most connections to one peer.
pub const MAX_QPS: usize = 128;

/// How a communicator connects. `schedules` and `qps` must be the same on every rank.
#[derive(Debug, Clone)]
pub struct Options {
    /// The schedules to connect for. Where an allreduce names none, its size chooses between ring
    /// and doubling if both are here, and otherwise it takes the first.
    pub schedules: Vec<Schedule>,
    /// Further ranks to exchange messages with. Each must name this rank in turn.
    pub peers: Vec<usize>,
    /// Connections to each peer, each with its own path and congestion state.
    pub qps: usize,
    pub spread: Spread,
    /// Decides the connections' flow labels, and so their ECMP paths.
    pub seed: u64,
    /// The first connection's flow label, in place of the seed's; the others count up from it.
    pub flow_label: Option<u32>,
    /// The daemon may choose another.
    pub traffic_class: TrafficClass,
    pub service_level: u8,
    /// Lowers the MTU from the port's.
    pub mtu: Option<Mtu>,
    /// In fabric time.
    pub retry: Retry,
    /// Whether to send a small and a full packet over each connection first, so that a broken path
    /// is told apart from a slow peer.
    pub checks_paths: bool,
    /// False bypasses the daemon.
    pub paced: bool,
    /// The job's name at the daemon, in place of the one that the environment gives.
    pub job: Option<String>,
    /// An algorithm in place of the device's.
    pub cc: Option<cc::Name>,
    /// The chunk at line rate, in place of the daemon's.
    pub chunk: Option<Bytes>,
    pub wait: Wait,
    /// In place of [`Clock::from_env`].
    pub clock: Option<Clock>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            schedules: vec![Schedule::Ring, Schedule::Doubling],
            peers: Vec::new(),
            qps: 1,
            spread: Spread::default(),
            seed: 1,
            flow_label: None,
            traffic_class: TrafficClass::DATA,
            service_level: 0,
            mtu: None,
            retry: Retry::default(),
            checks_paths: true,
            paced: true,
            job: None,
            cc: None,
            chunk: None,
            wait: Wait::default(),
            clock: None,
        }
    }
}

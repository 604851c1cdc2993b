//! The daemon as a process, without RDMA. Real traffic is tested in the lab.

mod clients;
mod exposure;
mod metrics;
mod rig;
mod service;
mod settings;
mod stored;
mod waiting;

//! The daemon's presence on the fabric: sockets and a UD queue pair for each local address in use.

mod addresses;
mod endpoint;
mod expiries;
mod packet_socket;

pub use addresses::Addresses;
pub use endpoint::{Endpoint, Source, control_socket};

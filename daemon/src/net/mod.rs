//! The daemon's presence on the fabric: sockets and a UD queue pair for each local address in use.

mod endpoint;
mod packet_socket;
mod sites;
mod tracer;

pub use endpoint::{Arrival, Endpoint, Path, Source, control_socket};
pub use sites::{SiteId, Sites};

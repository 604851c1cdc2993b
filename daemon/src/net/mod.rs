//! The daemon's presence on the fabric: sockets and a UD queue pair for each local address in use.

mod endpoint;
mod packet_socket;
mod sites;

pub use endpoint::{Arrival, Endpoint, Path, Source};
pub use sites::{SiteId, Sites};

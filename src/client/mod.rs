//! The daemon's protocol.

//! A device's flows and their limits.

//! Unmodified programs under `rocecc run`.

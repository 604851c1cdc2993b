//! `roceccd` and `rocecc`.

//! Collectives over verbs.

//! Collective schedules and reduction.

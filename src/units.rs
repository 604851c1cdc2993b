//! Rates, sizes and times.

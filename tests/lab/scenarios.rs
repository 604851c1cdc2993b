//! The figures of the shipped scenarios.

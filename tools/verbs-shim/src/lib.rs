//! Pacing for unmodified verbs programs.

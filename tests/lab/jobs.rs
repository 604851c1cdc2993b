//! Scenario jobs on real verbs.

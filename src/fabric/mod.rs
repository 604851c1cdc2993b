//! The switch model.

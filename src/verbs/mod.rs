//! A safe wrapper around libibverbs.

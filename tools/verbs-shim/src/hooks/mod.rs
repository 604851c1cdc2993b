//! The C entry points. Each has the contract of the function that it stands in for, and does no
//! more than find the device and translate.
//!
//! Those that make, change or destroy something defer `pthread_cancel` throughout. Where a device
//! cannot be entered, as from a signal handler, the call goes straight to the provider.
#![allow(unsafe_code)]

mod async_event;
mod caller;
mod channel;
mod context;
mod cq;
mod cq_ex;
#[cfg(not(test))]
mod exports;
mod mlx5;
mod post;
mod process;
mod qp;
mod qp_ex;
mod stand_in;
mod threads;

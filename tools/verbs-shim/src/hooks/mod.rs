//! The C entry points. Each has the contract of the function that it stands in for, and does no
//! more than find the device and translate.
#![allow(unsafe_code)]

mod channel;
mod context;
mod cq;
mod cq_ex;
#[cfg(not(test))]
mod direct;
#[cfg(not(test))]
mod exports;
mod qp;
mod qp_ex;

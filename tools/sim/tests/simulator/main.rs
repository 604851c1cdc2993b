//! The simulator's tests, in one program so that it is linked once.

mod cluster;
mod command;
mod hosts;
mod paths;
mod policy;
mod properties;
mod reference;
mod sampled;
mod scenarios;
mod swift;
mod training;

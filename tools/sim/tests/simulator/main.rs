//! The simulator's tests, in one program so that it is linked once.

mod command;
mod properties;
mod reference;
mod scenarios;

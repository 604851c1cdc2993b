//! The congestion-control daemon.
//!
//! tokio runs the `service`: config, signals, each device's socket and the metrics. Each `device`
//! has an `engine`, a plain thread that gives a `Host` its shared memory and its
//! sockets (`net`). Engines that are busy share a thread that is `spinning`.

mod cnp_counter;
mod device;
mod engine;
mod exposure;
mod flags;
pub mod hardware;
mod history;
mod listener;
mod logging;
mod metrics;
mod net;
mod overrides;
mod policy;
mod port_readings;
mod saved_settings;
mod service;
mod session;
mod spinning;
mod tenants;
mod trials;

use std::process::ExitCode;

pub use flags::Flags;
pub use net::control_socket;
pub use policy::warnings;

const BAD_INPUT: u8 = 2;

/// Runs until a signal says to stop.
pub fn run(flags: Flags) -> ExitCode {
    let config = match flags.load_config() {
        Ok(config) => config,
        Err(error) => {
            eprintln!("roceccd: {error}");
            return ExitCode::from(BAD_INPUT);
        }
    };
    logging::start(flags.verbose);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(service::run(flags, config));
        // A read of a counter may be stuck in the driver.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

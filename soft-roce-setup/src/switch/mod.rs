//! The switch: a real-time thread that drives the library's fabric with the hosts' frames.

mod capture;
mod engine;
mod faults;
mod figures;
mod firmware;
mod observer;
mod packet;
mod tap;

pub use capture::{create as create_capture, trim as trim_capture};
pub use faults::Faults;
pub use figures::{Counters, History};
pub use tap::Tap;

use crate::process;
use crate::setup::Setup;
use anyhow::Result;
use capture::Capture;
use engine::Engine;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use rocecc_client::clock::Clock;
use rocecc_model::scenario::Scenario;
use std::io::PipeWriter;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

/// Above the daemons: a late switch would distort every figure.
const PRIORITY: i32 = 50;

const TIMER: u64 = u64::MAX;
const STOP: u64 = u64::MAX - 1;

/// Runs until it is dropped.
pub struct Switch {
    engine: Arc<Mutex<Engine>>,
    /// The thread ends when the pipe closes.
    thread: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Switch {
    pub fn start(
        scenario: &Scenario,
        setup: &Setup,
        taps: &[Tap],
        capture: Option<&Path>,
    ) -> Result<Self> {
        let clock = Clock::dilated(setup.dilation)?;
        let capture = capture.map(Capture::append_to).transpose()?;
        let engine = Arc::new(Mutex::new(Engine::new(scenario, setup, clock, taps, capture)?));
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        let (stopped, running) = std::io::pipe()?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, TIMER))?;
        epoll.add(&stopped, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
        for (host, tap) in taps.iter().enumerate() {
            // Edge-triggered, since a TAP device that someone has deleted is ready for ever.
            epoll.add(
                tap,
                EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, host as u64),
            )?;
        }
        let shared = Arc::clone(&engine);
        let thread = std::thread::Builder::new().name("switch".into()).spawn(move || {
            // Without the privilege it runs late, and its counters say so.
            let _ = process::run_in_real_time(PRIORITY);
            if let Err(error) = forward(&shared, &epoll, &timer, clock) {
                eprintln!("rocecc-lab: the switch has stopped: {error}");
            }
            drop(stopped);
        })?;
        Ok(Self { engine, thread: Some((running, thread)) })
    }

    pub fn counters(&self) -> Counters {
        lock(&self.engine).counters()
    }

    pub fn history(&self) -> History {
        lock(&self.engine).history()
    }

    pub fn stage(&self, faults: Faults) {
        lock(&self.engine).faults = faults;
    }

    pub fn end_capture(&self) -> Result<()> {
        let capture = lock(&self.engine).capture.take();
        capture.map_or(Ok(()), Capture::finish)
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.thread.take() {
            drop(running);
            let _ = thread.join();
        }
        let _ = self.end_capture();
    }
}

fn lock(engine: &Mutex<Engine>) -> MutexGuard<'_, Engine> {
    engine.lock().unwrap_or_else(PoisonError::into_inner)
}

fn forward(
    engine: &Mutex<Engine>,
    epoll: &Epoll,
    timer: &TimerFd,
    clock: Clock,
) -> nix::Result<()> {
    let mut events = [EpollEvent::empty(); crate::lab::network::MAX_HOSTS + 2];
    let mut armed = None;
    loop {
        let ready = match epoll.wait(&mut events, EpollTimeout::NONE) {
            Err(nix::Error::EINTR) => continue,
            count => &events[..count?],
        };
        let mut engine = lock(engine);
        engine.advance();
        for event in ready {
            match event.data() {
                STOP => return Ok(()),
                TIMER => armed = None,
                host => engine.take_frames(host as usize),
            }
        }
        if let Some(deadline) = engine.next_deadline().filter(|&deadline| armed != Some(deadline)) {
            let expiry = Expiration::OneShot(clock.reading_at(deadline).into());
            timer.set(expiry, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
            armed = Some(deadline);
        }
    }
}

//! One turn of the loop: reports, timers, then whatever woke it.

use std::time::Duration;

use nix::sys::epoll::EpollEvent;
use rocecc::client::HEARTBEAT_INTERVAL;
use rocecc::client::config::Poll;
use rocecc::clock::monotonic;
use rocecc::units::{Span, Time};
use tokio::sync::mpsc::error::TryRecvError;

use super::waiting::MAX_EVENTS;
use super::{Command, Engine, Token};
use crate::net::{SiteId, Source};

/// Commands per turn, so that a flood of registrations leaves time for running flows.
const COMMAND_BATCH: usize = 64;
/// How often a spinning loop makes the system call that looks at sockets and commands.
const BUSY_LOOK_GAP: Duration = Duration::from_micros(10);
/// A look at the rings is far quicker than the clock, during which a report would wait.
const LOOKS_PER_READING: usize = 64;
/// Heartbeats between two checks of the endpoints.
const BEATS_PER_MENDING: u64 = 10;

struct Stop;

impl Engine {
    pub(super) fn run(mut self) {
        self.configure(self.setup.clone());
        let mut events = [EpollEvent::empty(); MAX_EVENTS];
        let mut commands_wait = true;
        loop {
            let idle = self.work();
            let count = self.waiter.wait(&mut events, idle && !commands_wait);
            for event in &events[..count] {
                match event.data().into() {
                    Token::Commands => commands_wait = true,
                    Token::Timer => self.note_timer(),
                    Token::Doorbell(place) => self.clients.wake(place),
                    Token::Site(id, source) => self.receive(id, source),
                }
            }
            if commands_wait {
                let Ok(more) = self.obey_batch() else { return };
                commands_wait = more;
            }
        }
    }

    /// Does what is due. True if the loop may then sleep.
    fn work(&mut self) -> bool {
        if self.setup.config.poll == Poll::Busy && !self.clients.is_empty() {
            self.spin();
            return false;
        }
        let now = self.clock.now();
        self.read_reports(now);
        self.run_timers(now);
        self.publish();
        self.note_doorbell_delays();
        let idle = self.clients.prepare_to_sleep();
        let deadline = self.deadline();
        if idle && deadline != Time::NEVER {
            self.waiter.wake_by(self.clock.reading_at(deadline));
        }
        idle
    }

    /// Watches the rings until it is time to look at the descriptors again.
    fn spin(&mut self) {
        let mut now = self.clock.now();
        let until = now + self.clock.to_fabric(BUSY_LOOK_GAP);
        self.clients.wake_all();
        while now < until {
            self.clients.await_reports(LOOKS_PER_READING);
            self.read_reports(now);
            self.publish();
            now = self.clock.now();
            let deadline = self.deadline();
            if now >= deadline {
                self.stats.loop_delay.observe(self.clock.to_wall(now - deadline).into());
                self.run_timers(now);
            }
        }
        self.publish();
    }

    fn deadline(&mut self) -> Time {
        self.controller.deadline().min(self.held.earliest()).min(self.beat_at)
    }

    fn note_timer(&mut self) {
        if let Some(due) = self.waiter.disarm() {
            self.stats.loop_delay.observe(monotonic().saturating_sub(due).into());
        }
    }

    fn note_doorbell_delays(&mut self) {
        for rung_at in self.clients.take_rings() {
            // The client wrote the time, so it is held to what a late loop could be.
            let delay = Span::from(monotonic().saturating_sub(rung_at));
            if !delay.is_zero() && delay < Span::secs(10) {
                self.stats.loop_delay.observe(delay);
            }
        }
    }

    fn run_timers(&mut self, now: Time) {
        if now >= self.controller.deadline() {
            self.controller.on_timer(now);
        }
        while let Some(id) = self.held.pop_due(now) {
            if let Some(mut sources) = self.sources(self.flows.get(id).and_then(|flow| flow.site)) {
                sources.release_held(id);
            }
        }
        if now >= self.beat_at {
            self.beat(now);
        }
    }

    /// With no client there is no heartbeat, and the thread never wakes.
    fn beat(&mut self, now: Time) {
        self.beats += 1;
        self.clients.beat(self.beats);
        self.mend_memories();
        self.beat_at = match self.clients.is_empty() {
            true => Time::NEVER,
            false => now + self.clock.to_fabric(HEARTBEAT_INTERVAL),
        };
        if self.beats.is_multiple_of(BEATS_PER_MENDING) {
            self.mend_sites();
        }
    }

    fn receive(&mut self, site: SiteId, source: Source) {
        let mut arrivals = std::mem::take(&mut self.arrivals);
        if let Some(mut sources) = self.sources(Some(site)) {
            let outcome = sources.endpoint.receive(source, &mut arrivals);
            arrivals.drain(..).for_each(|arrival| sources.receive(&arrival));
            if let Err(error) = outcome {
                self.sites.close(site, error.to_string());
            }
        }
        self.arrivals = arrivals;
    }

    /// True if more commands may wait.
    fn obey_batch(&mut self) -> Result<bool, Stop> {
        for _ in 0..COMMAND_BATCH {
            match self.commands.try_recv() {
                Ok(command) => self.obey(command),
                Err(TryRecvError::Empty) => return Ok(false),
                Err(TryRecvError::Disconnected) => return Err(Stop),
            }
        }
        Ok(true)
    }

    fn obey(&mut self, command: Command) {
        // A caller that has stopped waiting for its answer needs none.
        match command {
            Command::Join(newcomer, answer) => self.join(*newcomer, answer),
            Command::Update(client, update) => self.update(client, update),
            Command::Leave(client) => self.leave(client),
            Command::Configure(setup) => self.configure(setup),
            Command::PortCnps(cnps, answer) => {
                self.controller.on_port_cnps(cnps, self.clock.now());
                let _ = answer.send(self.controller.port_limit().is_some());
            }
            Command::Ping(answer) => drop(answer.send(())),
            Command::Signals(answer) => {
                self.mend_sites();
                let _ = answer.send(self.available());
            }
            Command::Jobs(only, answer) => drop(answer.send(self.jobs(only))),
            Command::Snapshot(answer) => drop(answer.send(Box::new(self.snapshot()))),
        }
        self.publish();
    }
}

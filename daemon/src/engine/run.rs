//! The loop itself: reports, timers, then whatever woke it.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::epoll::EpollEvent;
use rocecc_client::clock::monotonic;
use rocecc_client::config::Poll;
use rocecc_core::host::AddressId;
use rocecc_core::units::{Span, Time};
use tokio::sync::mpsc::error::TryRecvError;

use super::waiting::MAX_EVENTS;
use super::{Command, Engine, Spinners, Token};
use crate::net::Source;
use crate::spinning::{Host, Loop, Need};

/// Commands at a time, so that a flood of registrations leaves time for running flows.
const COMMAND_BATCH: usize = 64;
/// Heartbeats between two checks of the endpoints.
const BEATS_PER_MENDING: u64 = 10;

impl Loop for Box<Engine> {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.waiter.poller.0.as_fd()
    }

    fn serve_events(&mut self) {
        self.await_events(false);
        self.publish();
        self.note_doorbell_delays();
        self.due = self.host.deadline();
    }

    #[inline]
    fn has_reports(&self) -> bool {
        self.clients.have_reports()
    }

    #[inline]
    fn poll(&mut self, reading: Duration, since_last: Duration) {
        let now = self.clock.at(reading);
        if self.has_reports() {
            self.read_reports(now);
            self.write_outputs(now);
            self.note_delay(since_last.into());
            self.due = self.host.deadline();
        }
        if now >= self.due {
            self.run_timers(now);
            self.publish();
            self.due = self.host.deadline();
        }
        if self.commands_wait {
            self.serve_events();
        }
    }

    #[inline]
    fn end_round(&mut self) {
        self.stats.client_wakeups += self.clients.ring_doorbells();
    }

    fn review(&mut self, elapsed: Duration) -> Need {
        self.stats.spun += elapsed;
        self.share_delay();
        let is_sustained = self.demand.is_sustained(elapsed);
        if self.is_stopped || self.is_reconfigured {
            Need::Leaving
        } else if is_sustained || self.must_spin() {
            Need::Spinning
        } else {
            Need::Nothing
        }
    }
}

impl Engine {
    pub(super) fn run(mut self: Box<Self>, host: &Host, spinners: &Spinners) -> Option<()> {
        self.configure(self.setup.clone());
        let (mut priority, mut may_spin) = (0, false);
        while !self.is_stopped {
            if std::mem::take(&mut self.is_reconfigured) {
                priority = self.set_priority(priority);
                may_spin = self.may_spin();
            }
            let now = self.clock.now();
            self.read_reports(now);
            self.run_timers(now);
            self.publish();
            self.note_doorbell_delays();
            self.due = self.host.deadline();
            if self.must_spin() {
                self = host.spin_alone(self);
            } else if may_spin && self.demand.is_high(monotonic()) && spinners.are_available() {
                self = spinners.spin(host, self)?;
            } else {
                self.sleep();
            }
        }
        Some(())
    }

    fn must_spin(&self) -> bool {
        self.setup.config.poll == Poll::Busy && !self.clients.is_empty()
    }

    /// Returns at once if there is more to do.
    fn sleep(&mut self) {
        let nap =
            self.batch_polling.nap_until(monotonic()).inspect(|&until| self.waiter.wake_by(until));
        let has_read_all = match nap {
            Some(_) => !self.clients.have_reports(),
            None => self.clients.prepare_to_sleep(),
        };
        let is_idle = has_read_all && !self.commands_wait;
        if is_idle && self.due != Time::NEVER {
            self.waiter.wake_by(self.clock.reading_at(self.due));
        }
        self.await_events(is_idle);
    }

    fn await_events(&mut self, block: bool) {
        let mut events = [EpollEvent::empty(); MAX_EVENTS];
        let count = self.waiter.wait(&mut events, block);
        for event in &events[..count] {
            match event.data().into() {
                Token::Commands => self.commands_wait = true,
                Token::Timer => self.note_timer(),
                Token::Doorbell(key) => self.clients.wake(key),
                Token::Address(id, source) => self.receive(id, source),
            }
        }
        if self.commands_wait {
            self.commands_wait = self.execute_batch();
        }
    }

    fn note_timer(&mut self) {
        if let Some(due) = self.waiter.disarm() {
            self.stats.loop_delay.observe(monotonic().saturating_sub(due).into());
        }
    }

    fn note_doorbell_delays(&mut self) {
        while let Some(rung_at) = self.clients.pop_ring() {
            // The client wrote the time, so it is held to what a late loop could be.
            let delay = Span::from(monotonic().saturating_sub(rung_at));
            if !delay.is_zero() && delay < Span::secs(10) {
                self.note_delay(delay);
                self.share_delay();
            }
        }
    }

    #[inline]
    fn note_delay(&mut self, delay: Span) {
        self.stats.loop_delay.observe(delay);
        self.typical_delay.observe(delay);
    }

    /// Tells the algorithms how late their decisions take effect.
    fn share_delay(&mut self) {
        self.stats.typical_delay = self.typical_delay.get();
        self.host.set_loop_delay(self.clock.to_fabric(self.stats.typical_delay.into()));
    }

    /// With no client there is no heartbeat, and the thread never wakes.
    fn run_timers(&mut self, now: Time) {
        self.host.on_timer(now);
        if std::mem::replace(&mut self.heartbeats, self.host.heartbeats()) != self.heartbeats {
            self.clients.beat(self.heartbeats);
            self.mend_memories();
            if self.heartbeats.is_multiple_of(BEATS_PER_MENDING) {
                self.reopen_endpoints();
                self.read_calendar();
            }
        }
    }

    fn receive(&mut self, at: AddressId, source: Source) {
        match source {
            Source::Datagrams | Source::DataDatagrams => {
                self.probing(|engine| engine.take_arrivals(at, source));
            }
            Source::Control | Source::Packets | Source::Expiries => self.take_arrivals(at, source),
        }
    }

    fn take_arrivals(&mut self, at: AddressId, source: Source) {
        let Some(endpoint) = self.addresses.get(at) else { return };
        let outcome = endpoint.receive(source, self.clock, &mut self.arrivals);
        for (from, arrival) in self.arrivals.drain(..) {
            self.host.receive(at, from, arrival, self.clock.now());
        }
        if let Err(error) = outcome {
            self.addresses.close(at, error.to_string());
            self.addresses.tell(&mut self.host);
        }
    }

    /// True if more commands may wait.
    fn execute_batch(&mut self) -> bool {
        for _ in 0..COMMAND_BATCH {
            match self.commands.try_recv() {
                Ok(command) => self.execute(command),
                Err(error) => {
                    self.is_stopped = error == TryRecvError::Disconnected;
                    return false;
                }
            }
        }
        true
    }

    fn execute(&mut self, command: Command) {
        // A caller that has stopped waiting for its answer needs none.
        match command {
            Command::Join(newcomer, answer) => self.join(*newcomer, answer),
            Command::Update(client, update) => self.update(client, update),
            Command::Leave(client) => self.leave(client),
            Command::Configure(setup) => self.configure(setup),
            Command::PortCnps(cnps) => self.host.on_port_cnps(cnps, self.clock.now()),
            Command::Mend => self.reopen_endpoints(),
            Command::Ping(answer) => drop(answer.send(())),
            Command::Signals(answer) => {
                self.reopen_endpoints();
                let _ = answer.send(self.available());
            }
            Command::Totals(answer) => drop(answer.send(self.totals())),
            Command::Jobs(selection, answer) => drop(answer.send(self.jobs(selection))),
            Command::Snapshot(answer) => drop(answer.send(Box::new(self.snapshot()))),
            Command::StartTrial(job, lasts, answer) => {
                let _ = answer.send(self.start_trial(&job, lasts));
            }
            Command::ResumeTrials(trials) => self.resume_trials(trials),
            Command::OverruleTrials(pattern, answer) => {
                let _ = answer.send(self.host.overrule_trials(&pattern, self.clock.now()));
            }
            Command::ShareVerdict(job, verdict) => {
                self.host.share_verdict(&job, verdict, self.clock.now())
            }
            Command::Trials(answer) => drop(answer.send(self.host.trials().cloned().collect())),
        }
        self.publish();
    }
}

//! Sleeping on doorbells, packets and a deadline at once.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use rocecc_core::host::AddressId;

use crate::net::Source;

pub const MAX_EVENTS: usize = 32;

/// What woke the loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Commands,
    Timer,
    /// By the client's key.
    Doorbell(usize),
    Address(AddressId, Source),
}

impl From<Token> for u64 {
    fn from(token: Token) -> u64 {
        let (kind, index) = match token {
            Token::Commands => (0, 0),
            Token::Timer => (1, 0),
            Token::Doorbell(key) => (2, key),
            Token::Address(id, Source::Control) => (3, id),
            Token::Address(id, Source::Datagrams) => (4, id),
            Token::Address(id, Source::DataDatagrams) => (5, id),
            Token::Address(id, Source::Packets) => (6, id),
            Token::Address(id, Source::Expiries) => (7, id),
        };
        (index as u64) << 8 | kind
    }
}

impl From<u64> for Token {
    fn from(word: u64) -> Self {
        let index = (word >> 8) as usize;
        match word as u8 {
            0 => Self::Commands,
            1 => Self::Timer,
            2 => Self::Doorbell(index),
            3 => Self::Address(index, Source::Control),
            4 => Self::Address(index, Source::Datagrams),
            5 => Self::Address(index, Source::DataDatagrams),
            6 => Self::Address(index, Source::Packets),
            _ => Self::Address(index, Source::Expiries),
        }
    }
}

pub struct Waiter {
    pub poller: Epoll,
    timer: TimerFd,
    /// When the timer will fire, on the monotonic clock.
    armed: Option<Duration>,
}

impl Waiter {
    pub fn new(commands: impl AsFd) -> io::Result<Self> {
        let waiter = Self {
            poller: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            timer: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
            armed: None,
        };
        waiter.watch_bell(commands, Token::Commands)?;
        waiter.watch_bell(&waiter.timer, Token::Timer)?;
        Ok(waiter)
    }

    /// Each ring wakes the loop once. A bell is never read, so a client that shares it and makes
    /// it blocking cannot hold the loop up.
    pub fn watch_bell(&self, bell: impl AsFd, token: Token) -> io::Result<()> {
        let edge = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
        Ok(self.poller.add(bell, EpollEvent::new(edge, token.into()))?)
    }

    /// Makes sure of a wake-up by `deadline`. An earlier one is left as it is: that costs at most
    /// one idle pass, where moving it would cost a system call at every event.
    pub fn wake_by(&mut self, deadline: Duration) {
        if self.armed.is_none_or(|armed| deadline < armed) {
            // A time of zero would stop the timer.
            let at = Expiration::OneShot(deadline.max(Duration::from_nanos(1)).into());
            let set = self.timer.set(at, TimerSetTimeFlags::TFD_TIMER_ABSTIME);
            self.armed = set.ok().map(|()| deadline);
        }
    }

    /// The timer has fired. Returns when it was due.
    pub fn disarm(&mut self) -> Option<Duration> {
        self.armed.take()
    }

    /// Fills `events`, and returns how many there are.
    pub fn wait(&self, events: &mut [EpollEvent], block: bool) -> usize {
        let timeout = if block { EpollTimeout::NONE } else { EpollTimeout::ZERO };
        // The only error is an interruption, as after SIGCONT.
        self.poller.wait(events, timeout).unwrap_or(0)
    }
}

//! One process's connection to the hub, shared by its groups.

use super::super::Error;
use super::protocol::{self, FromHub, ROLL_CALL, ToHub, Verdict};
use nix::sys::eventfd::{EfdFlags, EventFd};
use serde_json::Value;
use std::collections::HashMap;
use std::io::{self, BufReader};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Says goodbye when it is dropped. On rank 0 it then waits for the others to do so.
pub struct Session {
    pub state: Arc<State>,
    hub: Option<JoinHandle<()>>,
}

pub struct State {
    stream: Mutex<TcpStream>,
    inbox: Mutex<Inbox>,
    changed: Condvar,
    verdict: OnceLock<Verdict>,
    /// Readable for good once there is a verdict.
    pub ended: EventFd,
    /// How many threads are waiting for other ranks.
    pub waiting: AtomicUsize,
    /// How to name rank 0, who cannot speak for itself once it is gone.
    master: String,
}

#[derive(Default)]
pub struct Inbox {
    pub is_welcome: bool,
    pub posts: HashMap<(usize, String), Value>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    pub fn start(
        stream: TcpStream,
        master: String,
        hub: Option<JoinHandle<()>>,
    ) -> io::Result<Self> {
        protocol::configure(&stream)?;
        let reading = stream.try_clone()?;
        let state = Arc::new(State {
            stream: Mutex::new(stream),
            inbox: Mutex::default(),
            changed: Condvar::new(),
            verdict: OnceLock::new(),
            ended: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            waiting: AtomicUsize::new(0),
            master,
        });
        let shared = Arc::clone(&state);
        thread::Builder::new().name("rendezvous".into()).spawn(move || shared.listen(reading))?;
        Ok(Self { state, hub })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.state.send(&ToHub::Goodbye);
        }
        let _ = locked(&self.state.stream).shutdown(Shutdown::Both);
        if let Some(hub) = self.hub.take() {
            let _ = hub.join();
        }
    }
}

impl State {
    fn listen(&self, stream: TcpStream) {
        let messages = serde_json::Deserializer::from_reader(BufReader::new(stream)).into_iter();
        for message in messages.map_while(Result::ok) {
            match message {
                FromHub::Welcome => locked(&self.inbox).is_welcome = true,
                FromHub::Post { from, key, value } => {
                    locked(&self.inbox).posts.insert((from, key), value);
                }
                FromHub::RollCall => {
                    self.send(&ToHub::Here { is_waiting: self.waiting.load(Relaxed) > 0 });
                }
                FromHub::Verdict(verdict) => drop(self.end(verdict)),
            }
            self.changed.notify_all();
        }
        let what = match locked(&self.inbox).is_welcome {
            true => "has died",
            false => "hung up before the job began: it has died, or that port is another program's",
        };
        self.end(Verdict::failed(format!("{} {what}", self.master)));
    }

    /// A broken connection shows at its reading end.
    pub fn send(&self, message: &ToHub) {
        let _ = protocol::send(&locked(&self.stream), message);
    }

    /// The first verdict stands.
    fn end(&self, verdict: Verdict) -> Error {
        let error = self.verdict.get_or_init(|| verdict).error();
        let _ = self.ended.write(1);
        drop(locked(&self.inbox));
        self.changed.notify_all();
        error
    }

    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        self.verdict.get().map_or(Ok(()), |verdict| Err(verdict.error()))
    }

    /// Waits until `find` finds something; `None` if the time runs out.
    pub fn wait<T>(
        &self,
        timeout: Duration,
        mut find: impl FnMut(&mut Inbox) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let mut found = None;
        self.waiting.fetch_add(1, Relaxed);
        drop(self.changed.wait_timeout_while(locked(&self.inbox), timeout, |inbox| {
            found = find(inbox);
            found.is_none() && self.verdict.get().is_none()
        }));
        self.waiting.fetch_sub(1, Relaxed);
        if found.is_none() {
            self.check()?;
        }
        Ok(found)
    }

    /// Reports trouble, and returns the hub's verdict on it.
    pub fn appeal(&self, trouble: &ToHub) -> Error {
        self.send(trouble);
        let _ = self.wait(2 * ROLL_CALL, |_| None::<()>);
        self.give_up_on_master()
    }

    pub fn give_up_on_master(&self) -> Error {
        let master = &self.master;
        self.end(Verdict::failed(format!(
            "{master} does not answer: it is stopped, or its host is down"
        )))
    }
}

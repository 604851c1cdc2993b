//! Rank 0's thread that admits ranks, passes their posts on, and decides who is to blame.

use super::protocol::{self, FromHub, Hello, ROLL_CALL, ToHub, Verdict};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

/// The longest line from a stranger, and from a rank.
const MAX_HELLO: usize = 64 << 10;
const MAX_LINE: usize = 1 << 30;

/// Connections beyond the ranks' that may be open before the oldest silent one is closed.
const MAX_STRANGERS: usize = 256;

const LISTENER: u64 = 0;

pub struct Hub {
    own: Hello,
    address: String,
    /// Until every rank has arrived.
    listener: Option<TcpListener>,
    poller: Epoll,
    connections: BTreeMap<u64, Connection>,
    last_id: u64,
    members: BTreeMap<usize, Member>,
    /// The end of the wait for arrivals, of a roll call, or of the wait for goodbyes.
    deadline: Option<Instant>,
    timeout: Duration,
    suspicion: Option<String>,
    strangers_refused: usize,
}

struct Connection {
    stream: TcpStream,
    unread: Vec<u8>,
    rank: Option<usize>,
}

struct Member {
    hello: Hello,
    connection: u64,
    has_left: bool,
    /// Its answer to the roll call.
    is_waiting: Option<bool>,
}

impl Hub {
    pub fn new(
        listener: TcpListener,
        own: Hello,
        address: String,
        timeout: Duration,
    ) -> io::Result<Self> {
        let poller = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        listener.set_nonblocking(true)?;
        poller.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        Ok(Self {
            own,
            address,
            listener: Some(listener),
            poller,
            connections: BTreeMap::new(),
            last_id: LISTENER,
            members: BTreeMap::new(),
            deadline: Instant::now().checked_add(timeout),
            timeout,
            suspicion: None,
            strangers_refused: 0,
        })
    }

    /// Returns when every rank has left, or has been told why the job ends.
    pub fn run(mut self) {
        if let Err(verdict) = self.serve() {
            self.tell(0..self.own.ranks, &FromHub::Verdict(verdict));
        }
    }

    fn serve(&mut self) -> Result<(), Verdict> {
        let mut events = [EpollEvent::empty(); 64];
        while self.listener.is_some() || self.members.values().any(|member| !member.has_left) {
            let timeout = match self.deadline.map(|it| it.checked_duration_since(Instant::now())) {
                Some(None) => return Err(self.blame()),
                Some(Some(left)) => EpollTimeout::from(left.as_millis().min(60_000) as u16 + 1),
                None => EpollTimeout::NONE,
            };
            let count = self.poller.wait(&mut events, timeout).unwrap_or(0);
            for event in &events[..count] {
                match event.data() {
                    LISTENER => self.accept()?,
                    id => self.read(id)?,
                }
            }
        }
        Ok(())
    }

    fn accept(&mut self) -> Result<(), Verdict> {
        let stream = match self.listener.as_ref().map(TcpListener::accept) {
            Some(Ok((stream, _))) => stream,
            Some(Err(error)) if error.raw_os_error() == Some(libc::EMFILE) => {
                let ranks = self.own.ranks;
                return Err(Verdict::failed(format!(
                    "rank 0 needs a descriptor for each of {ranks} ranks: raise its `ulimit -n`"
                )));
            }
            _ => return Ok(()),
        };
        self.last_id += 1;
        let event = EpollEvent::new(EpollFlags::EPOLLIN, self.last_id);
        if protocol::configure(&stream).is_ok() && self.poller.add(&stream, event).is_ok() {
            self.connections
                .insert(self.last_id, Connection { stream, unread: vec![], rank: None });
        }
        if self.connections.len() > self.own.ranks + MAX_STRANGERS
            && let Some((&oldest, _)) = self.connections.iter().find(|(_, it)| it.rank.is_none())
        {
            self.connections.remove(&oldest);
        }
        Ok(())
    }

    fn read(&mut self, id: u64) -> Result<(), Verdict> {
        let Some(connection) = self.connections.get_mut(&id) else {
            return Ok(());
        };
        let mut bytes = [0; 16 << 10];
        let limit = if connection.rank.is_some() { MAX_LINE } else { MAX_HELLO };
        let count = match connection.stream.read(&mut bytes) {
            Ok(count @ 1..) if connection.unread.len() < limit => count,
            _ => return self.hang_up(id),
        };
        for part in bytes[..count].split_inclusive(|&byte| byte == b'\n') {
            let Some(connection) = self.connections.get_mut(&id) else {
                break;
            };
            connection.unread.extend_from_slice(part);
            if part.ends_with(b"\n") {
                let line = std::mem::take(&mut connection.unread);
                match (connection.rank, serde_json::from_slice(&line)) {
                    (None, Ok(ToHub::Hello(hello))) => self.admit(id, hello)?,
                    (Some(rank), Ok(message)) => self.obey(rank, message)?,
                    _ => self.hang_up(id)?,
                }
            }
        }
        Ok(())
    }

    fn hang_up(&mut self, id: u64) -> Result<(), Verdict> {
        match self.connections.remove(&id).and_then(|connection| connection.rank) {
            Some(rank) if !self.members[&rank].has_left => {
                let died = || Verdict::failed(format!("{} has died", self.name(rank)));
                Err(self.first_fault().unwrap_or_else(died))
            }
            _ => Ok(()),
        }
    }

    fn admit(&mut self, id: u64, hello: Hello) -> Result<(), Verdict> {
        let (rank, address) = (hello.rank, &self.address);
        let refusal = if hello.token != self.own.token {
            self.strangers_refused += 1;
            Some(format!(
                "rank {rank} was refused: {address} belongs to another job. Give every rank of a \
                 job the same ROCECC_JOB and ROCECC_TOKEN, or this job another port"
            ))
        } else if hello.ranks != self.own.ranks || rank >= self.own.ranks {
            let (theirs, ours) = (hello.ranks, self.own.ranks);
            Some(format!("rank {rank} was told of {theirs} ranks, but rank 0 of {ours}"))
        } else {
            let taken = self.members.contains_key(&rank);
            taken.then(|| {
                format!("there already is a {}: give each process its own", self.name(rank))
            })
        };
        if let Some(reason) = refusal {
            if let Some(connection) = self.connections.remove(&id) {
                let verdict = FromHub::Verdict(Verdict::bad_input(reason));
                let _ = protocol::send(&connection.stream, &verdict);
            }
            return Ok(());
        }
        self.connections.entry(id).and_modify(|connection| connection.rank = Some(rank));
        self.members
            .insert(rank, Member { hello, connection: id, has_left: false, is_waiting: None });
        if self.members.len() == self.own.ranks {
            (self.listener, self.deadline) = (None, None);
            self.first_fault().map_or(Ok(()), Err)?;
            self.compare_settings()?;
            self.tell(0..self.own.ranks, &FromHub::Welcome);
        }
        Ok(())
    }

    fn first_fault(&self) -> Option<Verdict> {
        let mut members = self.members.iter();
        members.find_map(|(&rank, member)| Some(self.fault_of(rank, member.hello.fault.clone()?)))
    }

    fn fault_of(&self, rank: usize, fault: Verdict) -> Verdict {
        Verdict { reason: format!("{}: {}", self.name(rank), fault.reason), ..fault }
    }

    fn compare_settings(&self) -> Result<(), Verdict> {
        for (&rank, Member { hello, .. }) in &self.members {
            let keys: BTreeSet<_> = hello.settings.keys().chain(self.own.settings.keys()).collect();
            for key in keys {
                let value = |of: &Hello| of.settings.get(key).cloned().unwrap_or("unset".into());
                let (theirs, ours) = (value(hello), value(&self.own));
                if theirs != ours {
                    return Err(Verdict::bad_input(format!(
                        "ranks differ in {key}: {} has {theirs}, but {} has {ours}. Start them alike",
                        self.name(rank),
                        self.name(0)
                    )));
                }
            }
        }
        Ok(())
    }

    fn obey(&mut self, rank: usize, message: ToHub) -> Result<(), Verdict> {
        match message {
            ToHub::Post { to, key, value } => {
                self.tell(to, &FromHub::Post { from: rank, key, value })
            }
            ToHub::Abort(fault) => return Err(self.fault_of(rank, fault)),
            ToHub::Suspect(reason) if self.suspicion.is_none() => {
                self.suspicion = Some(format!("{}: {reason}", self.name(rank)));
                self.deadline = Some(Instant::now() + ROLL_CALL);
                self.tell(0..self.own.ranks, &FromHub::RollCall);
            }
            ToHub::Here { is_waiting } => {
                self.members.entry(rank).and_modify(|it| it.is_waiting = Some(is_waiting));
            }
            ToHub::Goodbye => {
                self.first_fault().map_or(Ok(()), Err)?;
                self.members.entry(rank).and_modify(|it| it.has_left = true);
                if rank == 0 {
                    self.deadline = self.deadline.or(Instant::now().checked_add(self.timeout));
                }
            }
            ToHub::Suspect(_) | ToHub::Hello(_) => {}
        }
        Ok(())
    }

    /// A rank that cannot be written to is found dead when its connection is next read.
    fn tell(&self, ranks: impl IntoIterator<Item = usize>, message: &FromHub) {
        let Ok(line) = protocol::line(message) else {
            return;
        };
        for member in ranks.into_iter().filter_map(|rank| self.members.get(&rank)) {
            if let Some(Connection { stream, .. }) = self.connections.get(&member.connection)
                && (&*stream).write_all(&line).is_err()
            {
                let _ = stream.shutdown(std::net::Shutdown::Both);
            }
        }
    }

    /// What to say when the deadline has passed.
    fn blame(&self) -> Verdict {
        if self.listener.is_some() {
            return self.first_fault().unwrap_or_else(|| Verdict::failed(self.list_missing()));
        }
        let Some(suspicion) = &self.suspicion else {
            return Verdict::failed(format!("{} has finished and gone", self.name(0)));
        };
        let first = |is: fn(&Member) -> bool| {
            self.members.iter().find(|(_, member)| is(member)).map(|(&rank, _)| self.name(rank))
        };
        Verdict::failed(if let Some(rank) = first(|it| it.is_waiting.is_none() && !it.has_left) {
            format!(
                "{rank} does not answer: it is stopped, or its host is down. Noticed by {suspicion}"
            )
        } else if let Some(rank) = first(|it| it.has_left) {
            format!("{suspicion}. Meanwhile {rank} has finished and gone")
        } else if let Some(rank) = first(|it| it.is_waiting == Some(false)) {
            format!("{suspicion}. Meanwhile {rank} is busy with something else")
        } else {
            suspicion.clone()
        })
    }

    fn list_missing(&self) -> String {
        const SHOWN: usize = 32;
        let missing = (0..self.own.ranks).filter(|rank| !self.members.contains_key(rank));
        let mut list: Vec<String> = missing.map(|rank| rank.to_string()).collect();
        if list.len() > SHOWN {
            let more = format!("and {} more", list.len() - SHOWN);
            list.splice(SHOWN.., [more]);
        }
        let refused = match self.strangers_refused {
            0 => String::new(),
            count => format!(" Refused as belonging to another job: {count}."),
        };
        format!(
            "missing ranks: {} (of {}).{refused} They did not reach {} within {:?}: check that they \
             started, and that they can reach that address by TCP",
            list.join(", "),
            self.own.ranks,
            self.address,
            self.timeout
        )
    }

    fn name(&self, rank: usize) -> String {
        let hello = self.members.get(&rank).map_or(&self.own, |member| &member.hello);
        format!("rank {rank} ({})", hello.place)
    }
}

//! Where and how ranks find rank 0.

use super::super::{Error, Launch, Variables};
use super::hub::Hub;
use super::protocol::{Hello, ROLL_CALL, ToHub, Verdict};
use super::session::Session;
use rocecc_client::job_name;
use socket2::{Domain, Socket, Type};
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};
use std::{io, ops::Range, thread};

/// The most ranks in one job. Rank 0 holds a TCP connection to each.
pub const MAX_RANKS: usize = 4096;

/// Below the range that Linux gives to outgoing connections, and below torchrun's 29400 and 29500.
const PORTS: Range<u32> = 20_000..29_000;

/// What a rank needs to find the others. They may start in any order.
#[derive(Debug)]
pub struct Meeting {
    pub rank: usize,
    pub ranks: usize,
    /// Rank 0's host. It listens on every interface, unless this is a loopback address.
    pub master: String,
    pub port: u16,
    /// For rank 0, a socket that already listens there.
    pub listener: Option<TcpListener>,
    /// A rank with another token is refused.
    pub token: String,
    /// Names this rank in messages: its host, and its device if the caller adds that.
    pub place: String,
    /// What must be the same on every rank, by name.
    pub settings: BTreeMap<String, String>,
    /// How long to wait for a rank that has not arrived, or that makes no progress.
    pub timeout: Duration,
}

impl Meeting {
    /// The meeting of the job that mpirun, srun or torchrun started.
    pub fn from_env() -> Result<Self, Error> {
        let variables = Variables::from_env();
        Self::of(&Launch::detect(&variables)?, &variables)
    }

    /// The port follows from the job's name, so that jobs can share a host.
    pub fn of(launch: &Launch, variables: &Variables) -> Result<Self, Error> {
        let master = launch.master.clone().ok_or_else(|| {
            Error::Usage(format!(
                "{} does not say where rank 0 is: set MASTER_ADDR to its host on every rank \
                 (Open MPI: -x MASTER_ADDR=HOST; MPICH: -genv MASTER_ADDR HOST)",
                launch.source
            ))
        })?;
        let job = format!("{}/{}", job_name(), launch.instance);
        let host = nix::unistd::gethostname().unwrap_or_default();
        Ok(Self {
            rank: launch.rank,
            ranks: launch.ranks,
            master,
            port: (PORTS.start + crc32fast::hash(job.as_bytes()) % PORTS.len() as u32) as u16,
            listener: None,
            token: format!("{job}/{}", variables.get("ROCECC_TOKEN").unwrap_or_default()),
            place: host.to_string_lossy().into_owned(),
            settings: BTreeMap::from([("version".into(), env!("CARGO_PKG_VERSION").into())]),
            timeout: Duration::from_secs(600),
        })
    }

    /// Comes only to tell the other ranks why this one cannot take part.
    pub fn withdraw(self, fault: &Error) {
        let _ = self.attend(Some(fault.into()));
    }

    pub(super) fn attend(mut self, fault: Option<Verdict>) -> Result<Session, Error> {
        let (rank, ranks) = (self.rank, self.ranks);
        if rank >= ranks || ranks > MAX_RANKS {
            return Err(Error::Usage(format!(
                "rank {rank} of {ranks} is not allowed: a job has 1 to {MAX_RANKS} ranks, from 0"
            )));
        }
        let session = if rank == 0 { self.host() } else { self.join() }?;
        session.state.send(&ToHub::Hello(Hello { fault, ..self.hello() }));
        // The hub's wait began before ours, so it has the last word.
        let timeout = self.timeout.saturating_add(ROLL_CALL);
        match session.state.wait(timeout, |inbox| inbox.is_welcome.then_some(()))? {
            Some(()) => Ok(session),
            None => Err(session.state.give_up_on_master()),
        }
    }

    fn hello(&self) -> Hello {
        let (token, place, settings) =
            (self.token.clone(), self.place.clone(), self.settings.clone());
        Hello { token, rank: self.rank, ranks: self.ranks, place, settings, fault: None }
    }

    fn address(&self) -> String {
        format!("{} port {}", self.master, self.port)
    }

    fn start(&self, stream: TcpStream, hub: Option<thread::JoinHandle<()>>) -> io::Result<Session> {
        Session::start(stream, format!("rank 0 ({})", self.address()), hub)
    }

    fn host(&mut self) -> Result<Session, Error> {
        let listener = self.listener.take().map_or_else(|| self.listen(), Ok);
        let start = |listener: TcpListener| {
            let mut own = listener.local_addr()?;
            if own.ip().is_unspecified() {
                own.set_ip(Ipv4Addr::LOCALHOST.into());
            }
            let stream = TcpStream::connect(own)?;
            let hub = Hub::new(listener, self.hello(), self.address(), self.timeout)?;
            self.start(stream, Some(thread::Builder::new().name("hub".into()).spawn(|| hub.run())?))
        };
        listener.and_then(start).map_err(|error| {
            let address = self.address();
            Error::Failed(format!(
                "rank 0 cannot listen on {address}: {error}. Give this job another port, or \
                 another name in ROCECC_JOB"
            ))
        })
    }

    fn listen(&self) -> io::Result<TcpListener> {
        // A lone rank needs no port that others could guess or be using.
        let port = if self.ranks == 1 { 0 } else { self.port };
        let bind = |ip: IpAddr| {
            let address = SocketAddr::new(ip, port);
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            if ip.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.bind(&address.into())?;
            socket.listen(MAX_RANKS as i32)?;
            Ok::<_, io::Error>(socket.into())
        };
        match self.master.parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => bind(ip),
            _ if self.master == "localhost" || self.ranks == 1 => bind(Ipv4Addr::LOCALHOST.into()),
            _ => bind(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind(Ipv4Addr::UNSPECIFIED.into())),
        }
    }

    fn join(&self) -> Result<Session, Error> {
        let addresses = (self.master.as_str(), self.port).to_socket_addrs().map_err(|error| {
            Error::Usage(format!("rank 0's host {:?} has no address: {error}", self.master))
        })?;
        let (start, mut pause) = (Instant::now(), Duration::from_millis(5));
        let mut failures = BTreeMap::new();
        while start.elapsed() < self.timeout {
            for address in addresses.as_slice() {
                let stream = TcpStream::connect_timeout(address, self.timeout.min(ROLL_CALL));
                match stream.and_then(|stream| self.start(stream, None)) {
                    Ok(session) => return Ok(session),
                    Err(error) => failures.insert(address, format!("{address}: {error}")),
                };
            }
            thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(250));
        }
        Err(Error::Failed(format!(
            "rank {} ({}) could not reach rank 0 at {} within {:?} ({}). Check that rank 0 started, \
             and that this is an address of its host which this one can reach",
            self.rank,
            self.place,
            self.address(),
            self.timeout,
            failures.into_values().collect::<Vec<_>>().join("; ")
        )))
    }
}

//! One connection to a device's socket, from its greeting to its end.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use rocecc_client::clean_job_name;
use rocecc_client::memory::DaemonMemory;
use rocecc_client::protocol::{Answer, Greeting, Join, MAX_LINE, Request, line};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::device::Device;
use crate::engine::{ClientId, Command, Newcomer};
use crate::tenants::Caller;

/// For a caller to say what it wants, and again to take the answer.
const PATIENCE: Duration = Duration::from_secs(5);
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

type Stream = BufReader<UnixStream>;

/// Serves the socket. Dropping this future ends every session.
pub async fn serve(listener: UnixListener, device: Arc<Device>) {
    let mut sessions = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(sessions.spawn(session(stream, device.clone()))),
                Err(error) => {
                    warn!("{}: cannot accept a connection: {error}", device.name);
                    sleep(ACCEPT_RETRY).await;
                }
            },
            Some(_) = sessions.join_next() => {}
        }
    }
}

async fn session(stream: UnixStream, device: Arc<Device>) {
    let mut stream = BufReader::with_capacity(MAX_LINE, stream);
    if let Err(error) = converse(&mut stream, &device).await {
        debug!("{}: a connection ended: {error}", device.name);
    }
}

async fn converse(stream: &mut Stream, device: &Device) -> io::Result<()> {
    let caller = Caller::of(stream.get_ref())?;
    let _share = match device.admit(caller) {
        Ok(share) => share,
        Err(reason) => return answer(stream, &Answer::Refused(reason)).await,
    };
    let mut greeting = Vec::new();
    timeout(PATIENCE, read_line(stream, &mut greeting)).await??;
    let socket = stream.get_ref();
    let is_operator = || caller.is_operator(socket, device.admin_group());
    let only = || (!is_operator()).then_some(caller.uid);
    let has_left = || has_hung_up(socket);
    let outcome = match Greeting::read(&greeting) {
        Ok(Request::Join(join)) => return pace(stream, device, caller, join).await,
        Ok(Request::Status) => device.status(only()).await,
        Ok(Request::Read(topic)) => device.read(only(), Some(topic)).await,
        Ok(_) if !is_operator() => Err(device.refuse(format!(
            "only root and the group {} may change settings",
            device.config().admin_group
        ))),
        Ok(Request::Set(change)) => device.set(change, caller, has_left).await,
        Err(reason) => Err(device.refuse(reason)),
    };
    let outcome = outcome.map_or_else(Answer::Refused, |it| Answer::Status(it.into()));
    answer(stream, &outcome).await
}

/// A caller that has only finished writing has not.
fn has_hung_up(socket: &UnixStream) -> bool {
    // With no event asked for, only a hang-up or an error counts.
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

/// Fails at the end of the stream, and at a line that is too long.
async fn read_line(stream: &mut Stream, line: &mut Vec<u8>) -> io::Result<()> {
    line.clear();
    stream.take(MAX_LINE as u64).read_until(b'\n', line).await?;
    if line.ends_with(b"\n") { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

async fn answer(stream: &mut Stream, answer: &Answer) -> io::Result<()> {
    timeout(PATIENCE, stream.get_mut().write_all(&line(answer))).await?
}

async fn pace(stream: &mut Stream, device: &Device, caller: Caller, join: Join) -> io::Result<()> {
    let (memory, memory_file) = DaemonMemory::create()?;
    let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
    let client = ClientId::next();
    let newcomer = Newcomer {
        client,
        caller,
        join: Join { job: clean_job_name(&join.job), ..join },
        memory,
        doorbell: doorbell.as_fd().try_clone_to_owned()?,
        socket: stream.get_ref().as_fd().try_clone_to_owned()?,
    };
    let admitted = device.engine.ask(|answer| Command::Join(Box::new(newcomer), answer)).await;
    let outcome = match admitted {
        Ok(welcome @ Answer::Welcome { .. }) => {
            let sent =
                send_with(stream, &welcome, &[memory_file.as_raw_fd(), doorbell.as_raw_fd()]);
            drop((memory_file, doorbell));
            async {
                sent?;
                relay_updates(stream, device, client).await
            }
            .await
        }
        Ok(Answer::Refused(reason)) | Err(reason) => {
            answer(stream, &Answer::Refused(device.refuse(reason))).await
        }
        Ok(Answer::Status(_)) => Ok(()),
    };
    device.engine.tell(Command::Leave(client)).await;
    outcome
}

/// The first thing written to the socket, so it always fits.
fn send_with(stream: &Stream, answer: &Answer, descriptors: &[RawFd]) -> io::Result<()> {
    let (socket, line) = (stream.get_ref().as_raw_fd(), line(answer));
    let rights = [ControlMessage::ScmRights(descriptors)];
    sendmsg::<()>(socket, &[IoSlice::new(&line)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

async fn relay_updates(stream: &mut Stream, device: &Device, client: ClientId) -> io::Result<()> {
    let mut line = Vec::new();
    loop {
        read_line(stream, &mut line).await?;
        let update = serde_json::from_slice(&line).map_err(|error| {
            io::Error::other(device.refuse(format!("unreadable update: {error}")))
        })?;
        device.engine.tell(Command::Update(client, update)).await;
    }
}

//! Completion queues, and sleeping on them.
#![allow(unsafe_code)]

use super::device::{Handle, checked};
use super::extensions::{Extensions, trial_qp};
use super::timestamp::{Interval, NicClock};
use super::{Device, Error};
use ibverbs_sys::{self as ffi, ibv_wc_flags, ibv_wc_opcode, ibv_wc_status};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rocecc_core::units::{Span, Time};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{ffi::CStr, fmt, io, mem::MaybeUninit, ptr, sync::Arc};

/// The most completions that one poll returns.
const BATCH: usize = 32;

/// How a work request ended. After a failure only `id`, `status` and `qp` mean anything.
#[derive(Debug, Clone, Copy)]
pub struct Completion {
    pub id: u64,
    pub status: Status,
    pub qp: u32,
    pub is_receive: bool,
    /// The bytes received.
    pub len: u32,
    pub immediate: Option<u32>,
    /// The sender of a datagram.
    pub source_qp: u32,
    /// How long before the poll it happened, where the NIC stamps completions.
    pub age: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Status(u32);

impl Status {
    pub fn is_success(self) -> bool {
        self.0 == ibv_wc_status::IBV_WC_SUCCESS
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it returns a static string for any value.
        let name = unsafe { CStr::from_ptr(ffi::ibv_wc_status_str(self.0)) };
        write!(f, "{} (status {})", name.to_string_lossy(), self.0)
    }
}

/// A completion queue with a channel of its own.
///
/// To sleep: [`arm`](Self::arm), poll once more, wait for the descriptor to be readable, then
/// [`acknowledge`](Self::acknowledge).
pub struct CompletionQueue {
    pub(super) shared: Arc<SharedQueue>,
    clock: Option<Stamps>,
    is_armed: bool,
}

/// What dates a queue's completions. Its times count from `origin`.
struct Stamps {
    clock: NicClock,
    origin: Instant,
    polled_at: Time,
}

impl Stamps {
    fn of(device: &Device) -> Option<Self> {
        // SAFETY: a device keeps its context open.
        let clock = unsafe { Extensions::of(device)?.nic_clock(device.context(), 1.0)? };
        Some(Self { clock, origin: Instant::now(), polled_at: Time::ZERO })
    }

    fn now(&self) -> Time {
        Time::ZERO + Span::from(self.origin.elapsed())
    }

    fn age(&mut self, stamp: u64) -> Duration {
        let polls = Interval { earliest: self.polled_at, latest: self.now() };
        (polls.latest - self.clock.date(stamp, polls).latest).into()
    }
}

/// An mlx5 that keeps only real time makes a queue with timestamps, and refuses every QP on it.
fn accepts_qps(device: &Device, queue: &Handle<ffi::ibv_cq>) -> bool {
    // SAFETY: the domain and the queue outlive the QP, which is destroyed at once.
    unsafe {
        let qp = ffi::ibv_create_qp(device.domain(), &mut trial_qp(queue.raw()));
        Handle::new(qp, ffi::ibv_destroy_qp).is_ok()
    }
}

pub(super) struct SharedQueue {
    // Declared in the order in which they must be freed.
    pub queue: Handle<ffi::ibv_cq>,
    channel: Handle<ffi::ibv_comp_channel>,
    pub device: Device,
}

impl CompletionQueue {
    /// Holds at least `capacity` completions; one more is fatal to its queue pairs.
    pub fn new(device: &Device, capacity: u32) -> Result<Self, Error> {
        // SAFETY: the context outlives the channel, by `SharedQueue`'s field order.
        let channel = unsafe {
            let channel = ffi::ibv_create_comp_channel(device.context());
            Handle::new(channel, ffi::ibv_destroy_comp_channel)
        };
        let channel = channel.map_err(device.failed("ibv_create_comp_channel"))?;
        let stamped = Stamps::of(device)
            .and_then(|clock| Some((stamping_queue(device, &channel, capacity)?, Some(clock))))
            .filter(|(queue, _)| accepts_qps(device, queue));
        let (queue, clock) = match stamped {
            Some(stamped) => stamped,
            None => (plain_queue(device, &channel, capacity)?, None),
        };
        let shared = Arc::new(SharedQueue { queue, channel, device: device.clone() });
        let this = Self { shared, clock, is_armed: false };
        fcntl(&this, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
            .map_err(|errno| device.failed("fcntl")(errno.into()))?;
        Ok(this)
    }

    /// Appends the completions that are ready.
    pub fn poll(&mut self, into: &mut Vec<Completion>) -> Result<(), Error> {
        let polled = match &mut self.clock {
            Some(clock) => poll_stamped(&self.shared, clock, into),
            None => poll_plain(&self.shared, into),
        };
        polled.map_err(self.shared.device.failed("ibv_poll_cq"))
    }

    /// Makes the next completion wake the descriptor. It is false if that was already so, and
    /// then no further poll is needed before sleeping.
    pub fn arm(&mut self) -> Result<bool, Error> {
        if self.is_armed {
            return Ok(false);
        }
        let device = &self.shared.device;
        let notify = device.operations().req_notify_cq;
        // SAFETY: the queue is alive and belongs to this context.
        let result = notify.map_or(libc::ENOSYS, |it| unsafe { it(self.shared.queue.raw(), 0) });
        checked(result).map_err(device.failed("ibv_req_notify_cq"))?;
        self.is_armed = true;
        Ok(true)
    }

    /// Takes the wake-up that made the descriptor readable, if there is one.
    pub fn acknowledge(&mut self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and an event names our one queue.
        unsafe {
            if ffi::ibv_get_cq_event(self.shared.channel.raw(), &mut queue, &mut context) == 0 {
                ffi::ibv_ack_cq_events(queue, 1);
                self.is_armed = false;
            }
        }
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open while `self` lives.
        unsafe { BorrowedFd::borrow_raw((*self.shared.channel.raw()).fd) }
    }
}

fn plain_queue(
    device: &Device,
    channel: &Handle<ffi::ibv_comp_channel>,
    capacity: u32,
) -> Result<Handle<ffi::ibv_cq>, Error> {
    let capacity = i32::try_from(capacity).unwrap_or(i32::MAX);
    // SAFETY: the context and the channel outlive the queue.
    let queue = unsafe {
        let queue =
            ffi::ibv_create_cq(device.context(), capacity, ptr::null_mut(), channel.raw(), 0);
        Handle::new(queue, ffi::ibv_destroy_cq)
    };
    queue.map_err(device.failed("ibv_create_cq"))
}

fn stamping_queue(
    device: &Device,
    channel: &Handle<ffi::ibv_comp_channel>,
    capacity: u32,
) -> Option<Handle<ffi::ibv_cq>> {
    let fields = ffi::IBV_WC_EX_WITH_BYTE_LEN
        | ffi::IBV_WC_EX_WITH_IMM
        | ffi::IBV_WC_EX_WITH_QP_NUM
        | ffi::IBV_WC_EX_WITH_SRC_QP
        | ffi::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    let mut wish = ffi::ibv_cq_init_attr_ex {
        cqe: capacity,
        channel: channel.raw(),
        wc_flags: fields.into(),
        ..Default::default()
    };
    let create = Extensions::of(device)?.create_cq_ex?;
    // SAFETY: the context and the channel outlive the queue, which starts with an `ibv_cq`.
    unsafe { Handle::new(create(device.context(), &mut wish).cast(), ffi::ibv_destroy_cq).ok() }
}

fn poll_plain(shared: &SharedQueue, into: &mut Vec<Completion>) -> io::Result<()> {
    let poll = shared.device.operations().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
    let mut batch = [const { MaybeUninit::<ffi::ibv_wc>::zeroed() }; BATCH];
    loop {
        // SAFETY: the queue is alive, and the batch has room for `BATCH` completions.
        let count = unsafe { poll(shared.queue.raw(), BATCH as _, batch.as_mut_ptr().cast()) };
        let count = usize::try_from(count).map_err(|_| io::ErrorKind::InvalidData)?;
        into.extend(batch.iter().take(count).map(|entry| {
            // SAFETY: it holds only integers, and was zeroed before the provider wrote to it.
            let entry = unsafe { entry.assume_init_ref() };
            Completion {
                id: entry.wr_id(),
                status: Status(entry.error().map_or(0, |(status, _)| status)),
                qp: entry.qp_num,
                is_receive: entry.opcode() & ibv_wc_opcode::IBV_WC_RECV != 0,
                len: entry.len() as u32,
                immediate: entry.imm_data().map(u32::from_be),
                source_qp: entry.src_qp,
                age: None,
            }
        }));
        if count < BATCH {
            return Ok(());
        }
    }
}

fn poll_stamped(
    shared: &SharedQueue,
    clock: &mut Stamps,
    into: &mut Vec<Completion>,
) -> io::Result<()> {
    let queue: *mut ffi::ibv_cq_ex = shared.queue.raw().cast();
    // SAFETY: a queue with a clock is an extended one. Its readers are those asked for when it was
    // made, and they are called only between a successful start or next and the end.
    unsafe {
        let (Some(start), Some(next), Some(end)) =
            ((*queue).start_poll, (*queue).next_poll, (*queue).end_poll)
        else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let mut result = start(queue, &mut ffi::ibv_poll_cq_attr::default());
        if result == 0 {
            let field =
                |reader: Option<unsafe extern "C" fn(_) -> u32>| reader.map_or(0, |it| it(queue));
            while result == 0 {
                let flags = field((*queue).read_wc_flags);
                into.push(Completion {
                    id: (*queue).wr_id,
                    status: Status((*queue).status),
                    qp: field((*queue).read_qp_num),
                    is_receive: field((*queue).read_opcode) & ibv_wc_opcode::IBV_WC_RECV != 0,
                    len: field((*queue).read_byte_len),
                    immediate: (flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0)
                        .then(|| u32::from_be(field((*queue).read_imm_data))),
                    source_qp: field((*queue).read_src_qp),
                    age: (*queue).read_completion_ts.map(|stamp| clock.age(stamp(queue))),
                });
                result = next(queue);
            }
            end(queue);
        }
        clock.polled_at = clock.now();
        if result == libc::ENOENT { Ok(()) } else { checked(result) }
    }
}

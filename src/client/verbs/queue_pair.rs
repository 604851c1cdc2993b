//! Queue pairs: what both kinds share, and the reliable connected kind.
#![allow(unsafe_code)]

use super::completion::SharedQueue;
use super::device::{Handle, checked};
use super::{CompletionQueue, Device, Error, Memory, Mtu, Remote, Route};
use ibverbs_sys::{self as ffi, ibv_qp_attr_mask as Mask, ibv_qp_state, ibv_send_flags};
use std::{io, ops::Range, ptr, sync::Arc, time::Duration};

/// Payloads up to this size travel inside the work request, where the device allows it.
const INLINE: u32 = 128;

/// How many work requests go to the provider in one call.
const BATCH: usize = 16;

/// A queue pair of either kind.
pub(super) struct Queues {
    // The queue pair goes before its completion queue.
    handle: Handle<ffi::ibv_qp>,
    completions: Arc<SharedQueue>,
    pub number: u32,
    pub max_inline: u32,
}

impl Queues {
    pub fn new(
        completions: &CompletionQueue,
        kind: ffi::ibv_qp_type::Type,
        sends: u32,
        receives: u32,
    ) -> Result<Self, Error> {
        let completions = Arc::clone(&completions.shared);
        let device = &completions.device;
        let create = |max_inline_data| {
            let mut wish = ffi::ibv_qp_init_attr {
                send_cq: completions.queue.raw(),
                recv_cq: completions.queue.raw(),
                cap: ffi::ibv_qp_cap {
                    max_send_wr: sends,
                    max_recv_wr: receives,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: kind,
                ..Default::default()
            };
            // SAFETY: `completions` keeps the domain and the queue alive for longer.
            let handle = unsafe {
                Handle::new(ffi::ibv_create_qp(device.domain(), &mut wish), ffi::ibv_destroy_qp)
            };
            handle.map(|handle| (handle, max_inline_data))
        };
        // No verb tells the inline limit, other than by refusing.
        let created = create(INLINE).or_else(|_| create(0));
        let (handle, max_inline) = created.map_err(device.failed("ibv_create_qp"))?;
        // SAFETY: the queue pair is alive.
        let number = unsafe { (*handle.raw()).qp_num };
        Ok(Self { handle, completions, number, max_inline })
    }

    pub fn device(&self) -> &Device {
        &self.completions.device
    }

    pub fn modify(&self, mut attributes: ffi::ibv_qp_attr, mask: Mask) -> io::Result<()> {
        let mask = (mask | Mask::IBV_QP_STATE).0 as _;
        // SAFETY: the queue pair is alive, and the attributes hold no pointers.
        checked(unsafe { ffi::ibv_modify_qp(self.handle.raw(), &mut attributes, mask) })
    }

    /// # Safety
    /// Every pointer in the list is valid for the call, as is the memory of inline requests.
    pub unsafe fn post_send(&self, first: *mut ffi::ibv_send_wr) -> Result<(), Error> {
        let post = self.device().operations().post_send;
        // SAFETY: the queue pair is alive, and the caller vouches for the list.
        let result = post.map_or(libc::ENOSYS, |it| unsafe {
            it(self.handle.raw(), first, &mut ptr::null_mut())
        });
        checked(result).map_err(self.device().failed("ibv_post_send"))
    }

    pub fn post_receive(&self, id: u64, mut into: Option<ffi::ibv_sge>) -> Result<(), Error> {
        let mut request = ffi::ibv_recv_wr {
            wr_id: id,
            next: ptr::null_mut(),
            num_sge: into.is_some().into(),
            sg_list: into.as_mut().map_or(ptr::null_mut(), ptr::from_mut),
        };
        let post = self.device().operations().post_recv;
        // SAFETY: the request and its entry outlive the call, and the NIC checks the entry's key.
        let result = post.map_or(libc::ENOSYS, |it| unsafe {
            it(self.handle.raw(), &mut request, &mut ptr::null_mut())
        });
        checked(result).map_err(self.device().failed("ibv_post_recv"))
    }
}

/// When a reliable connection sends again, and when it gives up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Retry {
    /// An acknowledgement may take 4.096 us times two to this power; 0 waits for ever.
    pub timeout: u8,
    /// From 0 to 7.
    pub count: u8,
    /// The code of the pause after a write that found no receive posted.
    pub receiver_pause: u8,
}

impl Retry {
    /// How long a lost packet at the end of a message goes unnoticed.
    pub fn wait(self) -> Duration {
        Duration::from_nanos(4096 << self.timeout.min(31))
    }

    /// The same waits in fabric time, on a fabric that runs `dilation` times slower.
    pub fn dilated(self, dilation: f64) -> Self {
        let doublings = dilation.log2().ceil() as u8;
        Self {
            timeout: if self.timeout == 0 { 0 } else { (self.timeout + doublings).min(31) },
            // The pause doubles with every second code.
            receiver_pause: (self.receiver_pause + 2 * doublings).min(31),
            ..self
        }
    }
}

impl Default for Retry {
    /// perftest's: 67 ms, 7 times, and a pause of 0.64 ms.
    fn default() -> Self {
        Self { timeout: 14, count: 7, receiver_pause: 12 }
    }
}

/// The other end of a reliable connection.
#[derive(Debug, Clone, Copy)]
pub struct Connection {
    pub route: Route,
    pub peer_qp: u32,
    pub mtu: Mtu,
    pub retry: Retry,
}

/// An RDMA WRITE.
pub struct Write<'a> {
    pub id: u64,
    pub from: &'a Memory,
    pub range: Range<usize>,
    pub to: Remote,
    /// Tells the peer once the bytes are there, using up one of its receives.
    pub immediate: Option<u32>,
    pub signalled: bool,
}

/// A reliable connected queue pair.
pub struct QueuePair(Queues);

impl QueuePair {
    /// Both of its queues complete into `completions`.
    pub fn new(completions: &CompletionQueue, sends: u32, receives: u32) -> Result<Self, Error> {
        let queues = Queues::new(completions, ffi::ibv_qp_type::IBV_QPT_RC, sends, receives)?;
        let attributes = ffi::ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_INIT,
            port_num: queues.device().port().number,
            qp_access_flags: ffi::ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0,
            ..Default::default()
        };
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        queues.modify(attributes, mask).map_err(queues.device().failed("ibv_modify_qp to INIT"))?;
        Ok(Self(queues))
    }

    pub fn number(&self) -> u32 {
        self.0.number
    }

    /// Makes it ready to receive and to send.
    pub fn connect(&self, to: &Connection) -> Result<(), Error> {
        let device = self.0.device();
        let mut attributes = ffi::ibv_qp_attr {
            qp_state: ibv_qp_state::IBV_QPS_RTR,
            ah_attr: device.address_vector(&to.route),
            path_mtu: to.mtu.code(),
            dest_qp_num: to.peer_qp,
            min_rnr_timer: to.retry.receiver_pause,
            timeout: to.retry.timeout,
            retry_cnt: to.retry.count,
            // For ever: a receiver that is slow is not dead.
            rnr_retry: 7,
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            ..Default::default()
        };
        let receiving = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.0.modify(attributes, receiving).map_err(device.unreachable(to.route.gid))?;
        attributes.qp_state = ibv_qp_state::IBV_QPS_RTS;
        let sending = Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.0.modify(attributes, sending).map_err(device.failed("ibv_modify_qp to RTS"))
    }

    /// Posts a receive for one write with an immediate.
    pub fn expect_immediate(&self, id: u64) -> Result<(), Error> {
        self.0.post_receive(id, None)
    }

    /// Posts the writes in order, many to a doorbell. The send queue must have room for them.
    pub fn post<'a>(&self, writes: impl IntoIterator<Item = Write<'a>>) -> Result<(), Error> {
        let mut batch = [const { std::mem::MaybeUninit::<Request>::uninit() }; BATCH];
        let mut writes = writes.into_iter().peekable();
        while writes.peek().is_some() {
            let mut first = ptr::null_mut();
            let mut link = &raw mut first;
            for (slot, write) in batch.iter_mut().zip(&mut writes) {
                let request = ptr::from_mut(slot.write(self.request(&write)?));
                // SAFETY: `request` was just written, and `link` points at `first` or into an
                // earlier slot. None of them moves before the post.
                unsafe {
                    (*request).work.sg_list = &raw mut (*request).entry;
                    *link = &raw mut (*request).work;
                    link = &raw mut (*request).work.next;
                }
            }
            // SAFETY: the list lies in `batch`, and each write borrows its memory for `'a`.
            unsafe { self.0.post_send(first)? };
        }
        Ok(())
    }

    fn request(&self, write: &Write) -> Result<Request, Error> {
        let outside = || io::Error::new(io::ErrorKind::InvalidInput, "range outside its buffer");
        let entry = (write.from.entry(&write.range))
            .ok_or_else(|| self.0.device().failed("ibv_post_send")(outside()))?;
        let mut work = ffi::ibv_send_wr {
            wr_id: write.id,
            // To some devices an entry of length 0 means 2 GiB.
            num_sge: (entry.length > 0).into(),
            opcode: ffi::ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            ..Default::default()
        };
        work.wr.rdma.remote_addr = write.to.address;
        work.wr.rdma.rkey = write.to.key;
        if let Some(immediate) = write.immediate {
            work.opcode = ffi::ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
            work.__bindgen_anon_1.imm_data = immediate.to_be();
        }
        if write.signalled {
            work.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        if (1..=self.0.max_inline).contains(&entry.length) {
            work.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        Ok(Request { work, entry })
    }
}

struct Request {
    work: ffi::ibv_send_wr,
    entry: ffi::ibv_sge,
}

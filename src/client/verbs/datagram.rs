//! Unreliable datagrams, used much like a non-blocking UDP socket.
#![allow(unsafe_code)]

use super::device::Handle;
use super::queue_pair::Queues;
use super::{Buffer, Completion, CompletionQueue, Device, Error, Gid, Route, TrafficClass};
use ibverbs_sys::{self as ffi, ibv_qp_attr_mask as Mask, ibv_qp_state};
use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::{io, ops::Range, sync::Arc, time::Duration};

/// Every received datagram starts with this much room for its IP header.
const HEADER: usize = 40;

/// Sets a send's id apart from a receive's, which a failed completion would not.
const SEND: u64 = 1 << 32;

/// More cached address handles than this, and the cache starts afresh.
const MAX_ROUTES: usize = 16_384;

/// A datagram that arrived.
#[derive(Debug)]
pub struct Datagram<'a> {
    pub from: Gid,
    pub from_qp: u32,
    /// As it arrived, so with any CE mark.
    pub class: TrafficClass,
    pub payload: &'a [u8],
    /// How long ago it arrived, where the NIC stamps completions.
    pub age: Option<Duration>,
}

/// A UD queue pair with its buffers. The descriptor is readable when [`receive`](Self::receive)
/// has work to do.
pub struct Datagrams {
    // The queue pair goes before the address handles that its sends name.
    queues: Queues,
    routes: HashMap<Route, Arc<Handle<ffi::ibv_ah>>>,
    sending: Vec<Option<Arc<Handle<ffi::ibv_ah>>>>,
    free: Vec<usize>,
    completions: CompletionQueue,
    polled: Vec<Completion>,
    /// Receive slots, then as many send slots.
    buffer: Buffer,
    slot: usize,
    /// A copy of the datagram that is being handed over.
    arrived: Vec<u8>,
    key: u32,
}

impl Datagrams {
    /// Only datagrams sent with the same `key` arrive. `depth` of them, of up to `max_payload`
    /// bytes, may wait in each direction; more are dropped.
    pub fn new(device: &Device, key: u32, depth: u16, max_payload: usize) -> Result<Self, Error> {
        let (count, slots) = (u32::from(depth), usize::from(depth));
        let completions = CompletionQueue::new(device, 2 * count)?;
        let queues = Queues::new(&completions, ffi::ibv_qp_type::IBV_QPT_UD, count, count)?;
        make_ready(&queues, key).map_err(device.failed("ibv_modify_qp"))?;
        let slot = HEADER + max_payload.min(device.mtu().get());
        let mut this = Self {
            queues,
            routes: HashMap::new(),
            sending: vec![None; slots],
            free: (0..slots).collect(),
            completions,
            polled: Vec::new(),
            buffer: Buffer::new(device, 2 * slots * slot)?,
            slot,
            arrived: Vec::new(),
            key,
        };
        (0..slots).try_for_each(|index| this.expect(index))?;
        this.completions.arm()?;
        Ok(this)
    }

    pub fn number(&self) -> u32 {
        self.queues.number
    }

    /// Is false, and sends nothing, when the send queue is full.
    ///
    /// The first use of a route may block while the kernel resolves the neighbour.
    pub fn send(&mut self, route: &Route, qp: u32, payload: &[u8]) -> Result<bool, Error> {
        if payload.len() > self.slot - HEADER {
            let too_long = io::Error::from_raw_os_error(libc::EMSGSIZE);
            return Err(self.queues.device().failed("ibv_post_send")(too_long));
        }
        let Some(&index) = self.free.last() else {
            return Ok(false);
        };
        let address = self.address(route)?;
        let start = self.range(self.sending.len() + index).start;
        let range = start..start + payload.len();
        self.buffer.view_mut(range.clone()).copy_from(payload);
        let mut entry = self.buffer.memory().entry(&range).unwrap_or_default();
        let mut work = ffi::ibv_send_wr {
            wr_id: SEND | index as u64,
            sg_list: &mut entry,
            num_sge: (!payload.is_empty()).into(),
            opcode: ffi::ibv_wr_opcode::IBV_WR_SEND,
            send_flags: ffi::ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        work.wr.ud.ah = address.raw();
        work.wr.ud.remote_qpn = qp;
        work.wr.ud.remote_qkey = self.key;
        // SAFETY: the entry outlives the call, and `sending` keeps the address until completion.
        unsafe { self.queues.post_send(&mut work)? };
        self.sending[index] = Some(address);
        self.free.pop();
        Ok(true)
    }

    /// Hands over each datagram that has arrived, and rearms the descriptor.
    ///
    /// An error means that the queue pair has failed, and a new one is needed.
    pub fn receive(&mut self, mut each: impl FnMut(Datagram<'_>)) -> Result<(), Error> {
        self.completions.acknowledge();
        self.completions.arm()?;
        self.polled.clear();
        self.completions.poll(&mut self.polled)?;
        for completion in &self.polled {
            if !completion.status.is_success() {
                let cause = io::Error::other(completion.status.to_string());
                return Err(self.queues.device().failed("a datagram")(cause));
            }
            let index = (completion.id & !SEND) as usize;
            if completion.id & SEND != 0 {
                self.sending[index] = None;
                self.free.push(index);
                continue;
            }
            let start = self.range(index).start;
            self.arrived.resize(self.slot.min(completion.len as usize), 0);
            self.buffer.view(start..start + self.arrived.len()).copy_to(&mut self.arrived);
            if let Some((header, payload)) = self.arrived.split_first_chunk() {
                let (from, class) = read_header(header, self.queues.device().gid());
                let (from_qp, age) = (completion.source_qp, completion.age);
                each(Datagram { from, from_qp, class, payload, age });
            }
            self.expect(index)?;
        }
        Ok(())
    }

    fn range(&self, index: usize) -> Range<usize> {
        index * self.slot..(index + 1) * self.slot
    }

    fn expect(&self, index: usize) -> Result<(), Error> {
        self.queues.post_receive(index as u64, self.buffer.memory().entry(&self.range(index)))
    }

    fn address(&mut self, route: &Route) -> Result<Arc<Handle<ffi::ibv_ah>>, Error> {
        if let Some(address) = self.routes.get(route) {
            return Ok(Arc::clone(address));
        }
        let device = self.queues.device();
        let mut vector = device.address_vector(route);
        // SAFETY: `buffer` keeps the domain alive for longer than the handles.
        let address = unsafe {
            Handle::new(ffi::ibv_create_ah(device.domain(), &mut vector), ffi::ibv_destroy_ah)
        };
        let address = Arc::new(address.map_err(device.unreachable(route.gid))?);
        if self.routes.len() >= MAX_ROUTES {
            self.routes.clear();
        }
        self.routes.insert(*route, Arc::clone(&address));
        Ok(address)
    }
}

impl AsFd for Datagrams {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.as_fd()
    }
}

fn make_ready(queues: &Queues, key: u32) -> io::Result<()> {
    let port_num = queues.device().port().number;
    let state = |qp_state| ffi::ibv_qp_attr { qp_state, port_num, qkey: key, ..Default::default() };
    let first = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
    queues.modify(state(ibv_qp_state::IBV_QPS_INIT), first)?;
    queues.modify(state(ibv_qp_state::IBV_QPS_RTR), Mask(0))?;
    queues.modify(state(ibv_qp_state::IBV_QPS_RTS), Mask::IBV_QP_SQ_PSN)
}

/// The source and class of a datagram. An IPv4 header lies in the last 20 bytes, after 20 that may
/// hold anything, so it is known by its version and by being addressed to `local`.
pub(super) fn read_header(header: &[u8; HEADER], local: Gid) -> (Gid, TrafficClass) {
    let to = IpAddr::from([header[36], header[37], header[38], header[39]]);
    if header[20] == 0x45 && to == local.ip() {
        let from = IpAddr::from([header[32], header[33], header[34], header[35]]);
        return (from.into(), TrafficClass(header[21]));
    }
    let from: [u8; 16] = std::array::from_fn(|byte| header[8 + byte]);
    (Gid(Ipv6Addr::from(from)), TrafficClass(header[0] << 4 | header[1] >> 4))
}

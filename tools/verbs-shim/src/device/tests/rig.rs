//! A device with one QP, over a provider that the test steps by hand.
#![allow(unsafe_code)]

use crate::abi::{Posted, SIGNALLED, Sge, Wc, Wr};
use crate::device::qp::Connection;
use crate::device::{Acceptance, Call, Device, Guarded, Qp, QpId, Traits};
use crate::provider::{CommandFile, Operations, RawChannel, RawCq, RawQp, Verbs};
use crate::queue::{Immediates, Promise};
use ibverbs_sys::{self as ffi, ibv_cq, ibv_qp, ibv_send_wr};
use nix::sys::eventfd::EventFd;
use rocecc_client::FlowId;
use rocecc_client::clock::Clock;
use rocecc_core::pacer::Grant;
use rocecc_core::units::{Bytes, Rate};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::null_mut;

pub const QP: QpId = QpId { handle: 3, number: 17 };
pub const CQ: u32 = 2;
pub const DEPTH: u32 = 4;
pub const MTU: Bytes = Bytes::kib(1);

#[derive(Debug, Clone)]
pub struct Post {
    pub wr: Wr,
    pub sges: Vec<Sge>,
}

#[derive(Default)]
pub struct Provider {
    /// All that it was ever given, of which it has carried out the first `done`.
    pub posts: Vec<Post>,
    pub done: usize,
    pub completions: VecDeque<Wc>,
    /// It takes no more posts than this.
    pub limit: Option<usize>,
}

thread_local! {
    pub static PROVIDER: RefCell<Provider> = RefCell::default();
}

unsafe extern "C" fn post_send(
    _: *mut ibv_qp,
    list: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the contract of `ibv_post_send`.
    let list = unsafe { Posted::new(list.cast()) };
    PROVIDER.with_borrow_mut(|provider| {
        for posted in list.into_iter().flat_map(Posted::iter) {
            if provider.limit == Some(provider.posts.len()) {
                // SAFETY: as above.
                unsafe { *bad = std::ptr::from_ref(posted.wr()).cast_mut().cast() };
                return libc::EINVAL;
            }
            provider.posts.push(Post { wr: *posted.wr(), sges: posted.sges().to_vec() });
        }
        0
    })
}

unsafe extern "C" fn poll_cq(_: *mut ibv_cq, room: c_int, into: *mut ffi::ibv_wc) -> c_int {
    PROVIDER.with_borrow_mut(|provider| {
        let count = provider.completions.len().min(room as usize);
        for (index, wc) in provider.completions.drain(..count).enumerate() {
            // SAFETY: the contract of `ibv_poll_cq`.
            unsafe { into.cast::<Wc>().add(index).write(wc) };
        }
        count as c_int
    })
}

extern "C" fn req_notify_cq(_: *mut ibv_cq, _: c_int) -> c_int {
    0
}

pub struct Rig {
    pub device: Guarded,
    _cq: Box<ibv_cq>,
}

impl Rig {
    /// Only the `window` ever holds work back, so no test depends on the time. Chunks are one packet.
    pub fn new(window: Bytes, immediates: Immediates) -> Self {
        Self::with_spare_completions(window, immediates, 1024)
    }

    /// Its provider cannot resize a CQ.
    pub fn with_spare_completions(window: Bytes, immediates: Immediates, spare: u32) -> Self {
        PROVIDER.take();
        let verbs = Box::leak(Box::<Verbs>::default());
        let operations = Operations { verbs, post_send, poll_cq, req_notify_cq };
        let mut cq = Box::new(ibv_cq { cqe: (DEPTH + spare) as i32, ..Default::default() });
        // SAFETY: the provider above reads neither context nor QP, and the CQ outlives the device.
        let (channel, raw_cq, raw_qp) = unsafe {
            (
                RawChannel::new(null_mut(), verbs, EventFd::new().unwrap().into()),
                RawCq::new(&mut *cq, operations, None),
                RawQp::new(null_mut(), operations),
            )
        };
        let (name, commands) = ("test0".into(), CommandFile::new(-1));
        let traits = Traits { name, max_cq_size: 1 << 20, is_software: false, commands };
        let mut device = Device::new(traits, Clock::dilated(1.0).unwrap(), None, channel);
        device.add_cq(CQ, raw_cq, DEPTH, None, immediates);
        let promise = Promise { depth: DEPTH, max_sges: 2, max_inline: 16, signal_all: false };
        device.add_qp(Qp::new(QP, raw_qp, promise, 120, (CQ, None)));
        let flow = FlowId { slot: 0, generation: 1 };
        device.nic.qps[QP.handle].connection =
            Some(Connection::new(flow, MTU, Default::default(), false));
        let (key, now) = (device.begin_pacing(QP.handle, 2).unwrap(), device.now());
        let grant = Grant { window, chunk: MTU, ..Grant::unlimited(Rate::gbps(1e6)) };
        device.scheduler.set_grant(key, grant, now, &mut device.nic);
        Self { device: Guarded::new(device), _cq: cq }
    }

    /// Entry N of the scatter list starts at N million.
    pub fn post(&self, wr: Wr, lengths: &[u32]) -> Result<(), c_int> {
        let entry = |(index, &length)| Sge { addr: 1_000_000 * index, length, lkey: 0 };
        let sges: Vec<Sge> = (0u64..).zip(lengths).map(entry).collect();
        let wr = Wr { sges: sges.as_ptr(), sge_count: sges.len() as i32, ..wr };
        // SAFETY: a list of one, whose data is read only if it is valid and inline, as none is.
        let mut call = Call::new(unsafe { Posted::new(&wr) }, Acceptance::UpToFailure);
        let outcome = self.device.with(|device| device.post(QP, &mut call));
        outcome.unwrap().unwrap().map_err(|rejected| rejected.errno)
    }

    pub fn posts(&self) -> Vec<Post> {
        PROVIDER.with_borrow(|provider| provider.posts.clone())
    }

    /// The provider carries out its next `count` posts.
    pub fn carry_out(&self, count: usize, status: u32) {
        PROVIDER.with_borrow_mut(|provider| {
            for Post { wr, .. } in provider.posts.iter().skip(provider.done).take(count) {
                provider.done += 1;
                if wr.flags & SIGNALLED != 0 || status != 0 {
                    let wc = Wc { id: wr.id, status, qpn: QP.number, ..Wc::default() };
                    provider.completions.push_back(wc);
                }
            }
        });
    }

    pub fn poll(&self) -> Vec<Wc> {
        let (mut into, mut shown) = ([Wc::default(); 8], 0);
        let count = self.device.with(|device| device.poll(CQ, &mut into, &mut shown));
        into[..count.unwrap().unwrap() as usize].to_vec()
    }

    /// Carries out all that is posted and released, and returns what the program sees.
    pub fn finish(&self, status: u32) -> Vec<Wc> {
        let mut seen = self.poll();
        while PROVIDER.with_borrow(|it| it.done < it.posts.len() || !it.completions.is_empty()) {
            self.carry_out(usize::MAX, status);
            seen.extend(self.poll());
        }
        assert!(!self.device.holds_work(), "work is held with nothing in flight");
        seen
    }
}

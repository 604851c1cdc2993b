//! A connection's hidden QPs and its mailbox. They copy the program's QP: its protection domain,
//! its CQ, its peer and its access flags, so they grant no access that it does not.

use super::{RawQp, Verbs};
use crate::abi::{Sge, Wr, key_operand, opcode};
use ffi::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use ibverbs_sys::{self as ffi, ibv_access_flags as Access, ibv_qp_attr, ibv_qp_attr_mask as Mask};
use rocecc_core::paths::{Label, MAX_POSTS, MAX_PROBES, Mailbox, Note, Terms};
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;

/// Each post is two work requests at most.
const LANE_DEPTH: u32 = 2 * MAX_POSTS as u32 + MAX_PROBES as u32 + 1;
/// For the lanes of a QP that only receives: 1 s, and the most retries.
const TIMEOUT_AND_RETRIES: (u8, u8) = (18, 7);

/// Its address is the `qp_context` of every lane.
static LANE: u8 = 0;

pub fn is_lane(qp: &ffi::ibv_qp) -> bool {
    std::ptr::addr_eq(qp.qp_context, &raw const LANE)
}

/// It is freed only by [`RawMailbox::free`], since a program may close its device first.
pub struct RawMailbox {
    memory: *mut AtomicU32,
    words: usize,
    region: ffi::ibv_mr,
    handle: *mut ffi::ibv_mr,
    verbs: &'static Verbs,
}

impl RawMailbox {
    pub fn get(&self) -> Mailbox<'_> {
        // SAFETY: the mapping lasts as long as this does, and is only ever used atomically.
        Mailbox(unsafe { std::slice::from_raw_parts(self.memory, self.words) })
    }

    /// Where the peer finds it.
    pub fn address_and_key(&self) -> (u64, u32) {
        (self.memory.addr() as u64, self.region.rkey)
    }

    /// The WRITE that sends a note to the peer's mailbox.
    pub fn write(&self, note: Note, peer: &Terms) -> (Wr, Sge) {
        let wr = Wr {
            opcode: opcode::IBV_WR_RDMA_WRITE,
            remote_address: peer.address.wrapping_add(note.to as u64),
            operands: [key_operand(peer.key), 0, 0, 0],
            ..Wr::default()
        };
        let addr = (self.memory.addr() + note.from) as u64;
        (wr, Sge { addr, length: note.len as u32, lkey: self.region.lkey })
    }

    pub fn free(self) {
        // SAFETY: both are this one's alone. Memory that stays registered stays mapped.
        unsafe {
            if self.verbs.ibv_dereg_mr(self.handle) == 0 {
                libc::munmap(self.memory.cast(), self.words * 4);
            }
        }
    }
}

impl RawQp {
    /// Whether its receives come from a queue of its own, and how many that holds.
    pub fn receive_depth(&self) -> Option<u32> {
        let (_, init) = self.query()?;
        init.srq.is_null().then_some(init.cap.max_recv_wr)
    }

    pub fn open_mailbox(&self, descriptors: u32) -> Option<RawMailbox> {
        let (words, verbs) = (Mailbox::words(descriptors), self.operations.verbs);
        let access = Access::IBV_ACCESS_LOCAL_WRITE.0
            | Access::IBV_ACCESS_REMOTE_WRITE.0
            | Access::IBV_ACCESS_REMOTE_READ.0;
        // SAFETY: the QP is live, and the pages are new. They hold nothing else, as a child of a
        // fork may not inherit them.
        unsafe {
            let (use_for, kind) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            let memory = libc::mmap(null_mut(), words * 4, use_for, kind, -1, 0);
            if memory == libc::MAP_FAILED {
                return None;
            }
            // A fork must not leave the parent with a copy that the NIC does not write to.
            libc::madvise(memory, words * 4, libc::MADV_DONTFORK);
            let handle = verbs.ibv_reg_mr((*self.qp).pd, memory, words * 4, access as c_int);
            if handle.is_null() {
                libc::munmap(memory, words * 4);
                return None;
            }
            Some(RawMailbox { memory: memory.cast(), words, region: *handle, handle, verbs })
        }
    }

    /// One more lane for this QP, not yet connected.
    pub fn open_lane(&self) -> Option<Self> {
        let (own, init) = self.query()?;
        let (max_send_wr, max_send_sge) = (LANE_DEPTH, init.cap.max_send_sge.max(1));
        // SAFETY: the QP is live, and so are its protection domain and its CQ. The lane is
        // destroyed before it.
        let lane = unsafe {
            let ffi::ibv_qp { pd, send_cq, .. } = *self.qp;
            let mut init = ffi::ibv_qp_init_attr {
                qp_context: (&raw const LANE).cast_mut().cast(),
                send_cq,
                recv_cq: send_cq,
                srq: null_mut(),
                cap: ffi::ibv_qp_cap {
                    max_send_wr,
                    max_send_sge,
                    max_recv_wr: 1,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                qp_type: ffi::ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            let lane = self.operations.verbs.ibv_create_qp(pd, &mut init);
            Self::new(Some(lane).filter(|lane| !lane.is_null())?, self.operations)
        };
        let mask = Mask::IBV_QP_STATE
            | Mask::IBV_QP_PKEY_INDEX
            | Mask::IBV_QP_PORT
            | Mask::IBV_QP_ACCESS_FLAGS;
        if !lane.modify(ibv_qp_attr { qp_state: IBV_QPS_INIT, ..own }, mask) {
            lane.destroy_lane();
            return None;
        }
        Some(lane)
    }

    /// Connects a `lane` of this QP to the peer's QP `number`, along the path that `label` picks.
    pub fn connect_lane(&self, lane: &Self, number: u32, label: Label) -> bool {
        let Some((mut attr, _)) = self.query() else { return false };
        match attr.qp_state {
            IBV_QPS_RTS => {}
            IBV_QPS_RTR => {
                ((attr.timeout, attr.retry_cnt), attr.max_rd_atomic) = (TIMEOUT_AND_RETRIES, 1)
            }
            _ => return false,
        }
        attr.ah_attr.grh.flow_label = label.get().into();
        (attr.dest_qp_num, attr.rq_psn, attr.sq_psn) = (number, 0, 0);
        let to_receive = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let to_send = Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        [(IBV_QPS_RTR, to_receive), (IBV_QPS_RTS, to_send)].into_iter().all(|(qp_state, mask)| {
            lane.modify(ibv_qp_attr { qp_state, ..attr }, mask | Mask::IBV_QP_STATE)
        })
    }

    pub fn set_access(&self, qp_access_flags: u32) -> bool {
        self.modify(
            ibv_qp_attr { qp_access_flags, ..Default::default() },
            Mask::IBV_QP_ACCESS_FLAGS,
        )
    }

    /// Only for what [`RawQp::open_lane`] gave, and its last handle.
    pub fn destroy_lane(self) {
        // SAFETY: the lane is the library's alone.
        unsafe { self.operations.verbs.ibv_destroy_qp(self.qp) };
    }
}

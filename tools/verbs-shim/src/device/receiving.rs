//! Gives the program a split message's completion whole, and only once all of it has landed.

use super::nic::Nic;
use crate::abi::{Extras, Wc};
use ibverbs_sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
use ibverbs_sys::ibv_wc_status::IBV_WC_WR_FLUSH_ERR;
use rocecc_core::paths::TAIL;
use std::collections::VecDeque;

#[derive(Default)]
pub struct Receiving {
    /// In order, each with the marks that it waits for, if it was split.
    withheld: VecDeque<(Wc, Extras, Option<u32>)>,
    landed: u32,
    /// A message never landed in full, so nothing after it may succeed.
    has_failed: bool,
}

impl Nic {
    /// For a receive of a tail's length, any receive of a CQ that withholds, and any failure.
    /// True if the program is to see it now.
    #[inline(never)]
    pub(super) fn receive(&mut self, cq: u32, wc: &mut Wc, extras: &Extras) -> bool {
        let Some(qp) = self.by_number.get(&wc.qpn).and_then(|&handle| self.qps.find(handle)) else {
            return true;
        };
        let is_tail = !wc.failed()
            && wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM
            && u64::from(wc.len) == TAIL.get();
        let nth = qp.connection.as_mut().filter(|_| is_tail).map(|connection| {
            connection.tails = connection.tails.wrapping_add(1);
            connection.tails.wrapping_sub(1)
        });
        let Some(multipath) = &mut qp.multipath else { return true };
        if wc.failed() {
            multipath.close();
        }
        let (mailbox, receiving) = (multipath.mailbox.get(), &mut multipath.receiving);
        let descriptor = nth.and_then(|nth| mailbox.take_descriptor(nth));
        wc.len = descriptor.map_or(wc.len, |it| it.len);
        let marks = descriptor.filter(|_| multipath.withholds).map(|it| it.marks);
        let is_first = receiving.withheld.is_empty() || qp.recv_cq != Some(cq);
        if is_first && marks.is_none_or(|marks| mailbox.has_landed(&mut receiving.landed, marks)) {
            return true;
        }
        if is_first {
            self.cqs[cq].withholding.push(qp.id.handle);
        }
        receiving.withheld.push_back((*wc, *extras, marks));
        false
    }

    /// Moves what has landed since to the CQ's stash. Once its lanes are closed, the rest never will.
    #[inline(never)]
    pub(super) fn release_landed(&mut self, handle: u32) {
        let cq = &mut self.cqs[handle];
        cq.withholding.retain(|&qp| {
            let Some(multipath) = self.qps.find(qp).and_then(|qp| qp.multipath.as_mut()) else {
                return false;
            };
            let (mailbox, receiving) = (multipath.mailbox.get(), &mut multipath.receiving);
            while let Some(&(mut wc, extras, marks)) = receiving.withheld.front() {
                if !marks.is_none_or(|marks| mailbox.has_landed(&mut receiving.landed, marks)) {
                    if !multipath.is_closed {
                        return true;
                    }
                    receiving.has_failed = true;
                }
                if receiving.has_failed && !wc.failed() {
                    wc.status = IBV_WC_WR_FLUSH_ERR;
                }
                cq.stash.push_back((wc, extras));
                receiving.withheld.pop_front();
            }
            false
        });
    }
}

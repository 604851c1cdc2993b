//! Copies of the program's requests, and the lists that are built from them for the provider.

use crate::abi::{FENCE, Posted, SIGNALLED, SOLICITED, Sge, Wr, opcode};
use ibverbs_sys::{ibv_mr, ibv_mw};
use rocecc_core::pacer::Chunk;
use std::ptr;

/// A request that outlives the call that posted it.
#[derive(Debug)]
pub struct Request {
    wr: Wr,
    sges: Sges,
    attachment: Option<Box<Attachment>>,
}

/// Nearly every request has one entry, which then needs no allocation.
#[derive(Debug, Clone)]
enum Sges {
    One([Sge; 1]),
    Many(Vec<Sge>),
}

/// Memory that the provider reads during the post, boxed so that the request can point at it.
#[derive(Debug)]
enum Attachment {
    Inline(Vec<u8>),
    Bind(ibv_mw, Option<ibv_mr>),
}

impl Request {
    #[inline]
    pub fn copy(posted: Posted) -> Self {
        let mut wr = *posted.wr();
        let mut sges = match posted.sges() {
            &[sge] => Sges::One([sge]),
            many => Sges::Many(many.to_vec()),
        };
        let bind = || posted.bound_objects().map(|(mw, mr)| Attachment::Bind(mw, mr));
        let inline = posted.inline_data().map(Attachment::Inline);
        let mut attachment = inline.or_else(bind).map(Box::new);
        match attachment.as_deref_mut() {
            Some(Attachment::Inline(data)) if !data.is_empty() => {
                sges = Sges::One([Sge {
                    addr: data.as_ptr().expose_provenance() as u64,
                    length: data.len() as u32,
                    lkey: 0,
                }]);
            }
            Some(Attachment::Bind(window, region)) => {
                wr.window = window;
                wr.binding.mr = region.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
            }
            _ => {}
        }
        Self { wr, sges, attachment }
    }

    #[inline]
    pub fn wr(&self) -> &Wr {
        &self.wr
    }

    /// A copy, which takes the attachment. Only a request that goes whole has one.
    #[inline]
    pub fn hand_over(&mut self) -> Self {
        Self { wr: self.wr, sges: self.sges.clone(), attachment: self.attachment.take() }
    }

    #[inline]
    pub fn len(&self) -> u64 {
        self.sges().iter().map(|sge| u64::from(sge.length)).sum()
    }

    /// The local addresses that it uses. With several buffers, that is taken to be all of them.
    pub fn span(&self) -> (u64, u64) {
        match self.sges() {
            [sge] => (sge.addr, sge.addr.saturating_add(sge.length.into())),
            _ => (0, u64::MAX),
        }
    }

    #[inline]
    fn sges(&self) -> &[Sge] {
        match &self.sges {
            Sges::One(one) => one,
            Sges::Many(many) => many,
        }
    }
}

/// One list for the provider, so that it rings the NIC once. It owns all that its requests point to,
/// and its buffers are used again.
#[derive(Debug, Default)]
pub struct Batch {
    wrs: Vec<Wr>,
    /// The scatter lists of the chunks, one after another.
    sges: Vec<Sge>,
    #[expect(clippy::vec_box, reason = "requests point into the boxes")]
    attachments: Vec<Box<Attachment>>,
}

impl Batch {
    #[inline]
    pub fn clear(&mut self) {
        self.wrs.clear();
        self.sges.clear();
        self.attachments.clear();
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.wrs.len()
    }

    #[inline]
    pub fn add_chunk(&mut self, request: &mut Request, chunk: Chunk, tag: u64) {
        let wr = self.wrs.push_mut(request.wr);
        let (offset, start) = (chunk.offset.get(), self.sges.len());
        if offset == 0 && chunk.last {
            self.sges.extend(request.sges());
            self.attachments.extend(request.attachment.take());
        } else if let Sges::One([sge]) = request.sges {
            let (addr, length) = (sge.addr.wrapping_add(offset), chunk.len.get() as u32);
            self.sges.push(Sge { addr, length, ..sge });
        } else {
            slice(request.sges(), offset, chunk.len.get()).for_each(|sge| self.sges.push(sge));
        }
        wr.remote_address = request.wr.remote_address.wrapping_add(offset);
        (wr.id, wr.sge_count) = (tag, (self.sges.len() - start) as i32);
        let not_first = if offset > 0 { FENCE } else { 0 };
        let not_last = if chunk.last { 0 } else { SIGNALLED | SOLICITED };
        let signal = if chunk.signalled { SIGNALLED } else { 0 };
        wr.flags = request.wr.flags & !(not_first | not_last) | signal;
        if !chunk.last && request.wr.opcode == opcode::IBV_WR_RDMA_WRITE_WITH_IMM {
            wr.opcode = opcode::IBV_WR_RDMA_WRITE;
        }
    }

    /// Adds a request of the library's own, with one buffer or none.
    #[inline]
    pub fn add(&mut self, wr: Wr, sge: Option<Sge>) {
        self.wrs.push(Wr { sge_count: sge.is_some().into(), ..wr });
        self.sges.extend(sge);
    }

    /// Joins the requests, once their buffers have stopped moving.
    #[inline]
    pub fn link(&mut self) -> &[Wr] {
        let (mut next, mut sges) = (ptr::null(), self.sges.as_ptr_range().end);
        for wr in self.wrs.iter_mut().rev() {
            sges = sges.wrapping_sub(wr.sge_count as usize);
            (wr.sges, wr.next) = (sges, next);
            next = wr;
        }
        &self.wrs
    }
}

/// The entries that cover `len` bytes from `offset`.
fn slice(sges: &[Sge], mut offset: u64, mut len: u64) -> impl Iterator<Item = Sge> {
    sges.iter().filter_map(move |sge| {
        let skipped = offset.min(sge.length.into());
        let taken = len.min(u64::from(sge.length) - skipped);
        (offset, len) = (offset - skipped, len - taken);
        (taken > 0).then_some(Sge {
            addr: sge.addr.wrapping_add(skipped),
            length: taken as u32,
            lkey: sge.lkey,
        })
    })
}

#![allow(unsafe_code)]

use super::*;
use crate::abi::{FENCE, SOLICITED, Sge, Wr};
use ibverbs_sys::ibv_wc_status::*;
use opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND};
use rocecc::units::Rate;

const DEPTH: u32 = 4;
const NOW: Time = Time::ZERO;

/// A queue that splits into 1 KiB, and what it gives the provider.
struct Rig {
    queue: SendQueue,
    batch: Batch,
}

impl Rig {
    fn new(window: Bytes, split_immediate: bool) -> Self {
        let promise = Promise { depth: DEPTH, max_sges: 2, max_inline: 16, signal_all: false };
        let config = pacer::Config { mtu: Bytes::kib(1), slots: 64, wake_slack: Span::secs(1) };
        let mut queue = SendQueue::new(3, promise, config, split_immediate);
        let (rate, chunk) = (Rate::gbps(1.0), Bytes::kib(1));
        queue.set_grant(Grant { rate, window, chunk, ..Grant::unlimited(rate) });
        Self { queue, batch: Batch::default() }
    }

    /// Entry N of the scatter list starts at N million. Returns whether it went at once.
    fn post(&mut self, id: u64, opcode: u32, flags: u32, lengths: &[u32]) -> Result<bool, Errno> {
        let entry =
            |(index, &length): (u64, &u32)| Sge { addr: 1_000_000 * index, length, lkey: 0 };
        let sges: Vec<Sge> = (0..).zip(lengths).map(entry).collect();
        let wr = Wr {
            id,
            opcode,
            flags,
            sges: sges.as_ptr(),
            sge_count: sges.len() as i32,
            ..Wr::default()
        };
        // SAFETY: a list of one, whose data is read only if it is valid and inline, as none is.
        let posted = unsafe { Posted::new(&wr) }.unwrap();
        if self.queue.admit(posted, NOW, &mut Cap::default(), &mut self.batch) {
            return Ok(true);
        }
        self.queue.hold(posted).map(|()| false)
    }

    fn release(&mut self) -> Vec<(Wr, Vec<Sge>)> {
        self.queue.release(NOW, &mut Cap::default(), &mut self.batch);
        let posts = self.batch.lists().collect();
        self.batch.clear();
        posts
    }

    /// What the program sees of the completion of `post`.
    fn complete(&mut self, post: &Wr, status: u32) -> Option<Wc> {
        let mut wc = Wc { id: post.id, status, ..Wc::default() };
        self.queue.complete(&mut wc, NOW, Span::ZERO).0.then_some(wc)
    }
}

#[test]
fn pieces_cover_the_request_with_the_fence_first_and_the_immediate_last() {
    let mut rig = Rig::new(Bytes::MAX, true);
    rig.post(9, IBV_WR_RDMA_WRITE_WITH_IMM, FENCE | SIGNALLED | SOLICITED, &[1500, 600]).unwrap();
    let shape = |(wr, sges): (Wr, Vec<Sge>)| {
        let sges: Vec<_> = sges.iter().map(|sge| (sge.addr, sge.length)).collect();
        (wr.opcode, wr.flags, wr.remote_address, sges)
    };
    let expected = [
        (IBV_WR_RDMA_WRITE, FENCE, 0, vec![(0, 1024)]),
        (IBV_WR_RDMA_WRITE, 0, 1024, vec![(1024, 476), (1_000_000, 548)]),
        (IBV_WR_RDMA_WRITE_WITH_IMM, SIGNALLED | SOLICITED, 2048, vec![(1_000_548, 52)]),
    ];
    assert_eq!(rig.release().into_iter().map(shape).collect::<Vec<_>>(), expected);
}

#[test]
fn sends_and_by_default_writes_with_immediate_go_whole() {
    for opcode in [IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM] {
        assert_eq!(Rig::new(Bytes::MAX, false).post(1, opcode, 0, &[9000]), Ok(true));
    }
}

#[test]
fn a_split_read_completes_once_with_its_whole_length() {
    let mut rig = Rig::new(Bytes::kib(2), false);
    rig.post(9, IBV_WR_RDMA_READ, SIGNALLED, &[5000]).unwrap();
    let mut seen = Vec::new();
    while !rig.queue.is_idle() {
        let posts = rig.release();
        assert!((1..=2).contains(&posts.len()));
        seen.extend(posts.iter().filter_map(|(post, _)| rig.complete(post, IBV_WC_SUCCESS)));
    }
    assert_eq!(seen, [Wc { id: 9, len: 5000, ..Wc::default() }]);
    assert_eq!(rig.queue.hidden(), 0);
}

#[test]
fn held_requests_count_against_the_promised_depth_and_are_checked_at_once() {
    let mut rig = Rig::new(Bytes::kib(2), false);
    assert_eq!(rig.post(0, IBV_WR_RDMA_WRITE, 0, &[9000]), Ok(false));
    assert_eq!(rig.post(1, IBV_WR_SEND, 0, &[1, 1, 1]), Err(Errno::EINVAL));
    assert_eq!(rig.post(1, IBV_WR_SEND, INLINE, &[17]), Err(Errno::EINVAL));
    for _ in 1..DEPTH {
        assert_eq!(rig.post(1, IBV_WR_SEND, 0, &[]), Ok(false));
    }
    assert_eq!(rig.post(1, IBV_WR_SEND, 0, &[]), Err(Errno::ENOMEM));
}

#[test]
fn a_program_that_never_signals_keeps_going_and_sees_nothing() {
    let mut rig = Rig::new(Bytes::MAX, false);
    for id in 0..100 {
        assert_eq!(rig.post(id, IBV_WR_SEND, 0, &[8]), Ok(true));
        for (post, _) in rig.release().iter().filter(|(post, _)| post.flags & SIGNALLED != 0) {
            assert_eq!(rig.complete(post, IBV_WC_SUCCESS), None);
        }
    }
}

#[test]
fn after_a_failed_piece_each_request_completes_once() {
    let mut rig = Rig::new(Bytes::kib(2), false);
    for id in 0..3 {
        rig.post(id, IBV_WR_RDMA_WRITE, 0, &[5000]).unwrap();
    }
    let mut posts = rig.release();
    let mut seen = vec![rig.complete(&posts.remove(0).0, IBV_WC_REM_ACCESS_ERR).unwrap()];
    assert_eq!(rig.queue.room(), DEPTH - 2, "the program may use the failed request's slot");
    posts.extend(rig.release());
    seen.extend(posts.iter().filter_map(|(post, _)| rig.complete(post, IBV_WC_WR_FLUSH_ERR)));
    let seen: Vec<_> = seen.iter().map(|wc| (wc.id, wc.status)).collect();
    assert_eq!(
        seen,
        [(0, IBV_WC_REM_ACCESS_ERR), (1, IBV_WC_WR_FLUSH_ERR), (2, IBV_WC_WR_FLUSH_ERR)]
    );
    assert!(rig.queue.is_idle() && rig.queue.room() == DEPTH);
}

#[test]
fn an_invalid_request_costs_no_credit() {
    let mut rig = Rig::new(Bytes::kib(2), false);
    assert_eq!(rig.post(1, IBV_WR_SEND, 0, &[1 << 29; 3]), Err(Errno::EINVAL));
    assert_eq!(rig.post(1, IBV_WR_RDMA_WRITE, 0, &[u32::MAX]), Ok(true));
    assert_eq!(rig.queue.progress().sent, Bytes::ZERO);
}

#[test]
fn a_refusal_at_the_post_leaves_the_window_open() {
    let mut rig = Rig::new(Bytes::kib(2), false);
    rig.post(1, IBV_WR_SEND, SIGNALLED, &[9000]).unwrap();
    rig.queue.retract(1, NOW);
    assert!(rig.queue.is_idle());
    assert_eq!(rig.post(2, IBV_WR_SEND, SIGNALLED, &[8]), Ok(true));
}

#[test]
fn a_late_refusal_fails_every_request_and_blames_the_refused_one() {
    let mut rig = Rig::new(Bytes::kib(4), false);
    for id in 0..3 {
        rig.post(id, IBV_WR_RDMA_WRITE, 0, &[3000]).unwrap();
    }
    let posts = rig.release();
    let seen: Vec<_> = rig.queue.abandon(1).iter().map(|wc| (wc.id, wc.status)).collect();
    assert_eq!(
        seen,
        [(0, IBV_WC_WR_FLUSH_ERR), (1, IBV_WC_LOC_QP_OP_ERR), (2, IBV_WC_WR_FLUSH_ERR)]
    );
    assert_eq!(rig.complete(&posts[0].0, IBV_WC_WR_FLUSH_ERR), None);
}

/// How many posts of `length` go on credit at 1 Gb/s, with `wake_slack` of lead.
fn posts_on_credit(length: u32, wake_slack: Span, window: Bytes, mut cap: Cap) -> usize {
    let promise = Promise { depth: 1024, max_sges: 1, max_inline: 0, signal_all: false };
    let config = pacer::Config { mtu: Bytes::kib(1), slots: 1024, wake_slack };
    let (mut queue, rate) = (SendQueue::new(3, promise, config, false), Rate::gbps(1.0));
    queue.set_grant(Grant { rate, window, chunk: Bytes::kib(1), ..Grant::unlimited(rate) });
    let sge = Sge { addr: 0, length, lkey: 0 };
    let wr = Wr { id: 7, sges: &sge, sge_count: 1, flags: SIGNALLED, ..Wr::default() };
    // SAFETY: a list of one, which is not inline.
    let posted = unsafe { Posted::new(&wr) }.unwrap();
    queue.renew_credit(NOW, &cap);
    assert!(queue.spend_credit(posted).is_none(), "one post is no hurry");
    queue.renew_credit(NOW, &cap);
    let tags: Vec<u64> = std::iter::from_fn(|| queue.spend_credit(posted)).collect();
    queue.close_credit(&mut cap);
    assert_eq!(queue.progress().sent, Bytes::new(length.into()) * tags.len() as u64);
    for &id in &tags {
        let mut wc = Wc { id, ..Wc::default() };
        assert!(!queue.complete_untimed(&mut Wc { status: IBV_WC_WR_FLUSH_ERR, ..wc }));
        assert!(queue.complete_untimed(&mut wc) && wc.id == 7);
    }
    assert!(queue.is_idle());
    tags.len()
}

#[test]
fn credit_is_a_chunk_or_what_the_limits_allow_anyway() {
    let (free, ample) = (Cap::default, Span::secs(1));
    assert_eq!(posts_on_credit(400, Span::ZERO, Bytes::MAX, free()), 2);
    // 80 us and a packet's time are 11,024 bytes.
    assert_eq!(posts_on_credit(1000, Span::micros(80), Bytes::MAX, free()), 11);
    assert_eq!(posts_on_credit(1000, ample, Bytes::kib(32), free()), 8, "a quarter of the window");
    assert_eq!(posts_on_credit(400, ample, Bytes::MAX, Cap::new(Rate::gbps(1.0))), 2);
    assert_eq!(posts_on_credit(2000, ample, Bytes::MAX, free()), 0, "it must be split");
}

#[test]
fn a_timed_or_failed_completion_is_not_taken_for_an_untimed_one() {
    let mut rig = Rig::new(Bytes::MAX, false);
    rig.post(9, IBV_WR_SEND, SIGNALLED, &[8]).unwrap();
    let id = rig.release()[0].0.id;
    for status in [IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR] {
        assert!(!rig.queue.complete_untimed(&mut Wc { id, status, ..Wc::default() }));
    }
}

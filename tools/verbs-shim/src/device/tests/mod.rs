mod rig;

use super::QpId;
use crate::abi::opcode::*;
use crate::abi::{FENCE, INLINE, SIGNALLED, SOLICITED, Wc, Wr};
use crate::queue::Immediates;
use ibverbs_sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
use ibverbs_sys::ibv_wc_status::*;
use rig::{CQ, DEPTH, PROVIDER, Post, QP, Rig};
use rocecc_core::units::Bytes;
use std::cell::Cell;

thread_local! {
    /// How many calls of [`strike`] pass before one panics.
    static FUSE: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Called wherever the scheduler calls out.
pub fn strike() {
    if FUSE.replace(FUSE.get().and_then(|left| left.checked_sub(1))) == Some(0) {
        std::panic::resume_unwind(Box::new("struck"));
    }
}

fn request(id: u64, opcode: u32, flags: u32) -> Wr {
    Wr { id, opcode, flags, ..Wr::default() }
}

fn outcomes(seen: &[Wc]) -> Vec<(u64, u32)> {
    seen.iter().map(|wc| (wc.id, wc.status)).collect()
}

fn len(post: &Post) -> u32 {
    post.sges.iter().map(|sge| sge.length).sum()
}

#[test]
fn pieces_cover_the_request_with_the_fence_first_and_the_immediate_last() {
    let rig = Rig::new(Bytes::MAX, Immediates::Split);
    let flags = FENCE | SIGNALLED | SOLICITED;
    rig.post(request(9, IBV_WR_RDMA_WRITE_WITH_IMM, flags), &[1500, 600]).unwrap();
    let shape = |Post { wr, sges }| {
        let sges: Vec<_> = sges.iter().map(|sge| (sge.addr, sge.length)).collect();
        (wr.opcode, wr.flags, wr.remote_address, sges)
    };
    let expected = [
        (IBV_WR_RDMA_WRITE, FENCE, 0, vec![(0, 1024)]),
        (IBV_WR_RDMA_WRITE, 0, 1024, vec![(1024, 476), (1_000_000, 548)]),
        (IBV_WR_RDMA_WRITE_WITH_IMM, SIGNALLED | SOLICITED, 2048, vec![(1_000_548, 52)]),
    ];
    assert_eq!(rig.posts().into_iter().map(shape).collect::<Vec<_>>(), expected);
}

#[test]
fn sends_and_an_unknown_programs_writes_with_immediate_go_whole() {
    for opcode in [IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM] {
        let rig = Rig::new(Bytes::MAX, Immediates::Whole);
        rig.post(request(1, opcode, 0), &[9000]).unwrap();
        assert_eq!(rig.posts().iter().map(len).collect::<Vec<_>>(), [9000]);
    }
}

/// Sends a write with `immediate`, and returns how many pieces it had and what the last one was.
fn send(rig: &Rig, immediate: u32, length: u32) -> (usize, Wc) {
    let earlier = rig.posts().len();
    rig.post(Wr { immediate, ..request(1, IBV_WR_RDMA_WRITE_WITH_IMM, SIGNALLED) }, &[length])
        .unwrap();
    rig.finish(IBV_WC_SUCCESS);
    let posts = rig.posts().split_off(earlier);
    let last = posts.last().unwrap();
    let (opcode, immediate) = (IBV_WC_RECV_RDMA_WITH_IMM, last.wr.immediate);
    (posts.len(), Wc { opcode, immediate, len: len(last), ..Wc::default() })
}

/// The immediate and the length that the program is shown of `arrival`.
fn receive(rig: &Rig, arrival: Wc) -> (u32, u32) {
    PROVIDER.with_borrow_mut(|provider| provider.completions.push_back(arrival));
    let seen = rig.poll()[0];
    (seen.immediate, seen.len)
}

#[test]
fn a_size_is_never_changed_in_either_byte_order() {
    for is_big_endian in [false, true] {
        let rig = Rig::new(Bytes::MAX, Immediates::Sizes { is_big_endian });
        for size in [1_u32, 128, 4224, 65_536, 300_000, 1 << 20] {
            let immediate = if is_big_endian { size.to_be() } else { size };
            let (pieces, arrival) = send(&rig, immediate, size);
            assert_eq!((pieces as u32, receive(&rig, arrival).0), (size.div_ceil(1024), immediate));
        }
    }
}

#[test]
fn an_immediate_that_cannot_be_a_size_ends_the_splitting() {
    let rig = Rig::new(Bytes::MAX, Immediates::Sizes { is_big_endian: true });
    let pieces = |immediate: u32, length| send(&rig, immediate.to_be(), length).0;
    assert_eq!([pieces(0, 32), pieces(5000, 5000)], [1, 5], "a list of sizes is no contradiction");
    assert_eq!([pieces(7, 5000), pieces(5000, 5000)], [1, 1]);
}

#[test]
fn a_split_read_completes_once_with_its_whole_length() {
    let rig = Rig::new(Bytes::kib(2), Immediates::Whole);
    rig.post(request(9, IBV_WR_RDMA_READ, SIGNALLED), &[5000]).unwrap();
    assert_eq!(rig.posts().len(), 2);
    assert_eq!(
        rig.finish(IBV_WC_SUCCESS),
        [Wc { id: 9, len: 5000, qpn: QP.number, ..Wc::default() }]
    );
}

#[test]
fn a_window_of_reads_fits_in_the_qps_read_slots() {
    let rig = Rig::new(Bytes::kib(64), Immediates::Whole);
    rig.post(request(9, IBV_WR_RDMA_READ, SIGNALLED), &[1 << 20]).unwrap();
    assert_eq!(rig.posts().iter().map(len).collect::<Vec<_>>(), [32 << 10; 2]);
}

#[test]
fn held_requests_count_against_the_promised_depth_and_are_checked_at_once() {
    let rig = Rig::new(Bytes::kib(2), Immediates::Whole);
    let send = request(1, IBV_WR_SEND, 0);
    rig.post(request(0, IBV_WR_RDMA_WRITE, 0), &[9000]).unwrap();
    assert_eq!(rig.post(send, &[1, 1, 1]), Err(libc::EINVAL));
    assert_eq!(rig.post(Wr { flags: INLINE, ..send }, &[17]), Err(libc::EINVAL));
    (1..DEPTH).for_each(|_| rig.post(send, &[]).unwrap());
    assert_eq!(rig.post(send, &[]), Err(libc::ENOMEM));
    assert_eq!(rig.posts().len(), 2);
}

#[test]
fn a_program_that_never_signals_keeps_going_and_sees_nothing() {
    let rig = Rig::new(Bytes::MAX, Immediates::Whole);
    for id in 0..100 {
        rig.post(request(id, IBV_WR_SEND, 0), &[8]).unwrap();
        rig.carry_out(1, IBV_WC_SUCCESS);
    }
    assert_eq!((rig.finish(IBV_WC_SUCCESS), rig.posts().len()), (vec![], 100));
}

#[test]
fn after_a_failed_piece_each_request_completes_once() {
    let rig = Rig::new(Bytes::kib(2), Immediates::Whole);
    (0..3).for_each(|id| rig.post(request(id, IBV_WR_RDMA_WRITE, 0), &[5000]).unwrap());
    rig.carry_out(1, IBV_WC_REM_ACCESS_ERR);
    assert_eq!(outcomes(&rig.poll()), [(0, IBV_WC_REM_ACCESS_ERR)]);
    // The program may use the failed request's slot.
    (3..5).for_each(|id| rig.post(request(id, IBV_WR_RDMA_WRITE, 0), &[5000]).unwrap());
    let flushed: Vec<_> = (1..5).map(|id| (id, IBV_WC_WR_FLUSH_ERR)).collect();
    assert_eq!(outcomes(&rig.finish(IBV_WC_WR_FLUSH_ERR)), flushed);
}

#[test]
fn a_request_that_fails_or_is_refused_leaves_the_window_open() {
    let rig = Rig::new(Bytes::kib(2), Immediates::Whole);
    rig.post(request(1, IBV_WR_RDMA_WRITE, 0), &[u32::MAX]).unwrap();
    PROVIDER.with_borrow_mut(|provider| provider.limit = Some(1));
    assert_eq!(rig.post(request(2, IBV_WR_SEND, SIGNALLED), &[9000]), Err(libc::EINVAL));
    PROVIDER.with_borrow_mut(|provider| provider.limit = None);
    rig.post(request(3, IBV_WR_SEND, SIGNALLED), &[1000]).unwrap();
    assert_eq!(rig.posts().iter().map(len).collect::<Vec<_>>(), [u32::MAX, 1000]);
    assert_eq!(outcomes(&rig.finish(IBV_WC_SUCCESS)), [(3, IBV_WC_SUCCESS)]);
}

#[test]
fn a_late_refusal_fails_every_request_and_blames_the_refused_one() {
    let rig = Rig::new(Bytes::kib(2), Immediates::Whole);
    PROVIDER.with_borrow_mut(|provider| provider.limit = Some(3));
    (0..3).for_each(|id| rig.post(request(id, IBV_WR_RDMA_WRITE, 0), &[3000]).unwrap());
    assert_eq!(
        outcomes(&rig.finish(IBV_WC_SUCCESS)),
        [(0, IBV_WC_WR_FLUSH_ERR), (1, IBV_WC_LOC_QP_OP_ERR), (2, IBV_WC_WR_FLUSH_ERR)]
    );
}

#[test]
fn a_cq_that_cannot_grow_is_never_overrun() {
    let rig = Rig::with_spare_completions(Bytes::kib(64), Immediates::Whole, 2);
    rig.post(request(9, IBV_WR_RDMA_WRITE, SIGNALLED), &[1 << 20]).unwrap();
    let mut seen = Vec::new();
    for _ in 0..2000 {
        rig.carry_out(usize::MAX, IBV_WC_SUCCESS);
        assert!(PROVIDER.with_borrow(|provider| provider.completions.len()) <= 3);
        seen.extend(rig.poll());
    }
    assert_eq!(outcomes(&seen), [(9, IBV_WC_SUCCESS)]);
}

#[test]
fn another_qp_with_the_same_handle_is_not_taken_for_ours() {
    let rig = Rig::new(Bytes::MAX, Immediates::Whole);
    let other = QpId { number: QP.number + 1, ..QP };
    rig.device.with(|device| {
        assert!(device.describe(other).is_none());
        device.remove_qp(other);
        assert!(device.describe(QP).is_some());
    });
    assert_eq!(rig.device.with(|device| device.ended), Some(None));
}

#[test]
fn a_lost_cq_ends_the_pacing_and_does_not_pass_for_a_strangers_qp() {
    let rig = Rig::new(Bytes::kib(2), Immediates::Whole);
    rig.device.with(|device| drop(device.nic.cqs.remove(CQ)));
    assert_eq!(rig.device.with(|device| device.remove_qp(QP)), None);
    assert_eq!(rig.device.with(|device| device.ended), Some(Some(crate::notes::BUG)));
}

#[test]
fn after_a_panic_anywhere_every_byte_is_sent_and_every_request_completes_once() {
    const LENGTHS: [u32; 4] = [700, 5000, 100, 3000];
    for fuse in 0.. {
        let rig = Rig::new(Bytes::kib(2), Immediates::Whole);
        FUSE.set(Some(fuse));
        let mut start = 0;
        for (id, length) in (0..).zip(LENGTHS) {
            let wr = Wr { remote_address: start, ..request(id, IBV_WR_RDMA_WRITE, SIGNALLED) };
            rig.post(wr, &[length]).unwrap();
            start += u64::from(length);
        }
        let seen = outcomes(&rig.finish(IBV_WC_SUCCESS));
        assert_eq!(seen, [0, 1, 2, 3].map(|id| (id, IBV_WC_SUCCESS)), "fuse {fuse}");
        let end = rig.posts().iter().fold(0, |end, post| {
            assert_eq!(post.wr.remote_address, end, "fuse {fuse}");
            end + u64::from(len(post))
        });
        assert_eq!(end, start, "fuse {fuse}");
        if FUSE.take().is_some() {
            assert!(fuse > 20, "the fuse was hardly used");
            return;
        }
        assert!(rig.device.with(|device| device.ended).unwrap().is_some());
    }
}

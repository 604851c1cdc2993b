//! Giving a connected Soft-RoCE QP another flow label, and so another path.

use ibverbs_sys::ibv_qp_state::IBV_QPS_RTS;
use ibverbs_sys::{ibv_qp_attr, ibv_qp_attr_mask as Mask};
use rocecc_core::paths::Label;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Moved,
    /// The QP has left RTS for reasons of its own.
    Skipped,
    /// The driver cannot move a QP. This one is as it was.
    Unsupported,
}

/// For a QP with nothing in flight. From Linux 6.4, rxe takes a new address vector in RTS if no
/// state is named with it. The standard's way through SQD would hang there: a send queue that is
/// empty, and has gone once round its ring, is never found drained.
/// `query` gives the state and the address vector; `modify` says whether it worked.
pub fn relabel(
    label: Label,
    query: impl Fn() -> Option<ibv_qp_attr>,
    modify: impl Fn(ibv_qp_attr, Mask) -> bool,
) -> Outcome {
    let if_ready = || query().filter(|attr| attr.qp_state == IBV_QPS_RTS);
    let Some(mut attr) = if_ready() else {
        return Outcome::Skipped;
    };
    attr.ah_attr.grh.flow_label = label.get().into();
    if modify(attr, Mask::IBV_QP_AV) {
        return Outcome::Moved;
    }
    if_ready().map_or(Outcome::Skipped, |_| Outcome::Unsupported)
}

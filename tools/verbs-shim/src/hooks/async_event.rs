//! Keeps the asynchronous events of lanes from the program, which does not know those QPs.
//!
//! What fails on a lane is sent again on the program's QP, which then has the event itself.

use crate::provider::{Verbs, is_lane};
use ibverbs_sys::{self as ffi, ibv_async_event, ibv_context};
use std::ffi::c_int;

/// Programs cancel threads that wait here, which unwinds it.
pub unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    // SAFETY: the program's arguments. An event of these kinds names a QP, and keeps it alive
    // until it is acknowledged.
    unsafe {
        let verbs = Verbs::of_context(context);
        loop {
            let result = verbs.ibv_get_async_event(context, event);
            let names_qp = result == 0
                && matches!(
                    (*event).event_type,
                    ffi::IBV_EVENT_QP_FATAL
                        ..=ffi::IBV_EVENT_PATH_MIG_ERR | ffi::IBV_EVENT_QP_LAST_WQE_REACHED
                );
            if !(names_qp && is_lane(&*(*event).element.qp)) {
                return result;
            }
            verbs.ibv_ack_async_event(event);
        }
    }
}

//! libmlx5's own calls. Contexts and QPs that it makes are paced like any other, as long as they
//! post through verbs. What reaches the NIC past verbs cannot be paced, only named.

use super::context::{self, Shared};
use super::cq::Plan;
use super::qp::{self, Extended};
use crate::cancellation::Deferred;
use crate::notes;
use crate::provider::Verbs;
use ibverbs_sys::{self as ffi, ibv_context, ibv_cq_ex, ibv_qp};
use std::ffi::{c_int, c_void};

/// In the mask of `mlx5dv_init_obj`.
const QP_OBJECT: u64 = 1;
/// The firmware's commands that create a QP or a DC target.
const CREATE_COMMANDS: [u16; 2] = [0x500, 0x710];

const HAS_CREATE_FLAGS: u64 = 1 << 0;
const HAS_SEND_OPERATIONS: u64 = 1 << 2;
const SIGNATURE_PIPELINING: u32 = 1 << 6;

/// `struct mlx5dv_qp_init_attr`. A field is there only if `mask` says so.
#[repr(C)]
pub struct VendorsQp {
    mask: u64,
    create_flags: u32,
    _dynamic_connection: [u64; 2],
    send_operations: u64,
}

pub unsafe extern "C" fn mlx5dv_open_device(
    device: *mut ffi::ibv_device,
    attr: *mut c_void,
) -> *mut ibv_context {
    // SAFETY: the program's arguments.
    unsafe { context::open(|| Verbs::of(device).mlx5dv_open_device(device, attr)) }
}

/// Out-of-order placement, for which NCCL and perftest call it, leaves completions in order.
pub unsafe extern "C" fn mlx5dv_create_qp(
    context: *mut ibv_context,
    init: *mut ffi::ibv_qp_init_attr_ex,
    vendors: *mut VendorsQp,
) -> *mut ibv_qp {
    // SAFETY: the program's arguments.
    unsafe {
        let has = |field| !vendors.is_null() && (*vendors).mask & field != 0;
        let posts_past_verbs = (has(HAS_SEND_OPERATIONS) && (*vendors).send_operations != 0)
            || (has(HAS_CREATE_FLAGS) && (*vendors).create_flags & SIGNATURE_PIPELINING != 0);
        let extended = Extended { posts_past_verbs, ..Extended::of(init) };
        let make = || Verbs::of_context(context).mlx5dv_create_qp(context, init, vendors.cast());
        qp::create(Shared::of(context), init.cast(), extended, make)
    }
}

/// The kernel would refuse the descriptor that the program holds for a channel.
pub unsafe extern "C" fn mlx5dv_create_cq(
    context: *mut ibv_context,
    attr: *mut ffi::ibv_cq_init_attr_ex,
    vendors: *mut c_void,
) -> *mut ibv_cq_ex {
    let _deferred = Deferred::new();
    // SAFETY: the program's arguments, with a channel of the same context in place of its own.
    unsafe {
        let (verbs, channel) = (Verbs::of_context(context), (*attr).channel);
        let Some(mut plan) = Plan::new(context, 0, channel).filter(|_| !channel.is_null()) else {
            return verbs.mlx5dv_create_cq(context, attr, vendors);
        };
        (*attr).channel = &mut plan.channel;
        let cq = verbs.mlx5dv_create_cq(context, attr, vendors);
        (*attr).channel = channel;
        plan.attach(cq.cast());
        cq
    }
}

fn report(how: &str) {
    let _deferred = Deferred::new();
    notes::witness();
    notes::unpaced(how, "it bypasses verbs. For UCX, set UCX_TLS=rc_v,ud_v,sm,self");
}

pub unsafe extern "C" fn mlx5dv_devx_obj_create(
    context: *mut ibv_context,
    command: *const u8,
    len: usize,
    answer: *mut c_void,
    room: usize,
) -> *mut c_void {
    // SAFETY: the program's arguments. A command that worked begins with its opcode.
    unsafe {
        let verbs = Verbs::of_context(context);
        let object = verbs.mlx5dv_devx_obj_create(context, command, len, answer, room);
        if !object.is_null() && CREATE_COMMANDS.contains(&u16::from_be_bytes(*command.cast())) {
            report("traffic of QPs made with DEVX");
        }
        object
    }
}

/// Hands out a queue's memory, to the program or to its GPU.
pub unsafe extern "C" fn mlx5dv_init_obj(objects: *mut c_void, mask: u64) -> c_int {
    // SAFETY: the program's arguments. `struct mlx5dv_obj` is a pair of pointers for each bit of
    // the mask, and the first of a pair is a verbs object, which begins with its context.
    let errno = unsafe {
        let pairs = objects.cast::<[[*mut *mut ibv_context; 2]; 8]>();
        let verbs = match (mask as u8).trailing_zeros() as usize {
            first @ ..8 => Verbs::of_context(*(*pairs)[first][0]),
            _ => Verbs::any(|verbs| verbs.mlx5dv_init_obj.is_some()),
        };
        verbs.mlx5dv_init_obj(objects, mask)
    };
    if errno == 0 && mask & QP_OBJECT != 0 {
        report("traffic written straight to the NIC's queues");
    }
    errno
}

//! Queue pairs.

use super::context::Shared;
use super::qp_ex;
use crate::abi::{Posted, Wr, opcode};
use crate::device::{Acceptance, MAX_HANDLE, MIN_SLOTS, QpId, Rejected};
use crate::notes;
use crate::provider::{RawQp, real};
use crate::queue::Promise;
use ffi::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS};
use ffi::ibv_qp_type::IBV_QPT_RC;
use ibverbs_sys::{self as ffi, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_init_attr};
use rocecc::client::Registration;
use rocecc::units::Bytes;
use std::error::Error;
use std::ffi::c_int;
use std::ptr;

/// # Safety
///
/// `qp` is live.
#[inline]
unsafe fn id_of(qp: *mut ibv_qp) -> QpId {
    // SAFETY: the caller's promise.
    let (handle, number) = unsafe { ((*qp).handle, (*qp).qp_num) };
    QpId { handle, number }
}

pub unsafe extern "C" fn ibv_create_qp(
    pd: *mut ffi::ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the program's arguments.
    unsafe { create(Shared::of((*pd).context), init, || real::ibv_create_qp(pd, init), 0) }
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ffi::ibv_context,
    init: *mut ffi::ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the program's arguments. The extended attributes begin as the plain ones do.
    unsafe {
        let shared = Shared::of_hooked(context);
        let make = || shared.create_qp_ex.map_or(ptr::null_mut(), |make| make(context, init));
        let has_operations = (*init).comp_mask & ffi::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
        let operations = if has_operations { (*init).send_ops_flags } else { 0 };
        create(Some(shared), init.cast(), make, operations)
    }
}

/// # Safety
///
/// `make` creates a QP of this context from `init`, with these `ibv_wr_*` operations.
unsafe fn create(
    shared: Option<&'static Shared>,
    init: *mut ibv_qp_init_attr,
    make: impl Fn() -> *mut ibv_qp,
    operations: u64,
) -> *mut ibv_qp {
    // SAFETY: the caller's promise. The hook for destroying the QP takes it out again.
    unsafe {
        let asked = (*init).cap;
        // Made as asked first: only the provider knows what it would have promised.
        let mut qp = make();
        let Some(shared) = shared.filter(|_| !qp.is_null() && (*init).qp_type == IBV_QPT_RC) else {
            return qp;
        };
        let (cap, send_cq) = ((*init).cap, (*(*init).send_cq).handle);
        if let Err(why) = prepare(shared, send_cq, operations) {
            shared.lock().refuse(why);
            return qp;
        }
        let mut depth = cap.max_send_wr;
        if (1..MIN_SLOTS).contains(&depth) {
            (*init).cap = asked;
            (*init).cap.max_send_wr = MIN_SLOTS;
            let deeper = make();
            if !deeper.is_null() {
                real::ibv_destroy_qp(std::mem::replace(&mut qp, deeper));
                depth = (*init).cap.max_send_wr;
            }
            (*init).cap = cap;
        }
        if (*qp).handle < MAX_HANDLE {
            let promise = Promise {
                depth: cap.max_send_wr,
                max_sges: cap.max_send_sge,
                max_inline: cap.max_inline_data,
                signal_all: (*init).sq_sig_all != 0,
            };
            let cqs = (send_cq, (*init).recv_cq.as_ref().map(|cq| cq.handle));
            let raw = RawQp::new(qp, shared.operations);
            shared.lock().add_qp(id_of(qp), raw, promise, depth, cqs);
            qp_ex::hook(qp);
        }
        qp
    }
}

/// Gets ready to pace a new RC QP, or says why it cannot be paced.
fn prepare(shared: &'static Shared, send_cq: u32, operations: u64) -> Result<(), Box<dyn Error>> {
    shared.lock().can_pace(send_cq)?;
    if operations & !qp_ex::OPERATIONS != 0 {
        return Err("they use flush or atomic write, which only the provider can post".into());
    }
    Ok(shared.start()?)
}

pub unsafe extern "C" fn ibv_modify_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the program's arguments, or a copy of its attributes with another class.
    unsafe {
        let state = (mask as u32 & Mask::IBV_QP_STATE.0 != 0).then(|| (*attr).qp_state);
        let connects = state == Some(IBV_QPS_RTR) && (*qp).qp_type == IBV_QPT_RC;
        if connects {
            notes::witness();
        }
        let id = id_of(qp);
        let shared = Shared::of((*qp).context);
        let Some(shared) = shared.filter(|shared| shared.lock().describe(id).is_some()) else {
            if connects && shared.is_none_or(|shared| !shared.lock().has_refused()) {
                notes::unpaced("some QPs", "they were made through a vendor's own library");
            }
            return real::ibv_modify_qp(qp, attr, mask);
        };
        if connects {
            return connect(shared, qp, *attr, mask);
        }
        if state == Some(IBV_QPS_RESET) {
            shared.lock().pause(id, true);
        }
        let errno = real::ibv_modify_qp(qp, attr, mask);
        qp_ex::hook(qp);
        let mut device = shared.lock();
        match (state, errno) {
            (Some(IBV_QPS_RTS), 0) => device.make_ready(id),
            (Some(IBV_QPS_ERR), 0) => device.fail(id),
            (Some(IBV_QPS_RESET), 0) => drop(device.disconnect(id)),
            (Some(IBV_QPS_RESET), _) => device.pause(id, false),
            _ => {}
        }
        errno
    }
}

/// # Safety
///
/// As for `ibv_modify_qp`, which is to move this RC QP of the library's to RTR.
unsafe fn connect(shared: &Shared, qp: *mut ibv_qp, mut attr: ibv_qp_attr, mask: c_int) -> c_int {
    let (port, mut route) = (attr.ah_attr.port_num, attr.ah_attr.grh);
    let own_class = route.traffic_class;
    route.traffic_class = shared.lock().traffic_class(own_class);
    attr.ah_attr.grh = route;
    // SAFETY: the caller's promise. Any 16 bytes are a GID.
    unsafe {
        let errno = real::ibv_modify_qp(qp, &mut attr, mask);
        if errno != 0 {
            return errno;
        }
        qp_ex::hook(qp);
        let mut gid = ffi::ibv_gid::default();
        if attr.ah_attr.is_global == 0
            || ffi::ibv_query_gid((*qp).context, port, route.sgid_index.into(), &mut gid) != 0
        {
            notes::unpaced(&shared.lock().traits().name, "its QPs do not use RoCE");
            return 0;
        }
        let registration = Registration {
            port,
            gid: gid.raw,
            peer_gid: route.dgid.raw,
            qpn: (*qp).qp_num,
            peer_qpn: attr.dest_qp_num,
            mtu: Bytes::new(128 << attr.path_mtu.clamp(1, 5)),
            traffic_class: route.traffic_class,
            flow_label: route.flow_label,
        };
        shared.lock().connect(id_of(qp), registration, own_class);
    }
    0
}

pub unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the program's arguments.
    unsafe {
        let errno = real::ibv_query_qp(qp, attr, mask, init);
        if errno == 0
            && let Some(shared) = Shared::of((*qp).context)
            && let Some((promise, own_class)) = shared.lock().describe(id_of(qp))
        {
            for cap in [&mut (*attr).cap, &mut (*init).cap] {
                cap.max_send_wr = cap.max_send_wr.min(promise.depth);
            }
            let class = &mut (*attr).ah_attr.grh.traffic_class;
            *class = own_class.unwrap_or(*class);
        }
        errno
    }
}

pub unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the program's argument, which is read before it is freed.
    unsafe {
        let Some(shared) = Shared::of((*qp).context) else {
            return real::ibv_destroy_qp(qp);
        };
        let (id, builder) = (id_of(qp), qp_ex::Builder::of(qp));
        shared.lock().pause(id, true);
        // Unlocked: it waits for the program to acknowledge the QP's asynchronous events.
        let errno = real::ibv_destroy_qp(qp);
        if errno == 0 {
            shared.lock().remove_qp(id);
            drop(builder.map(|builder| Box::from_raw(builder.as_ptr())));
        } else {
            shared.lock().pause(id, false);
        }
        errno
    }
}

/// # Safety
///
/// As for `ibv_post_send` on a QP of a hooked context.
#[inline(always)]
pub unsafe fn post(
    qp: *mut ibv_qp,
    list: *mut Wr,
    bad: *mut *mut Wr,
    acceptance: Acceptance,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let shared = Shared::of_hooked((*qp).context);
        let mut device = shared.lock();
        let outcome = match Posted::new(list) {
            Some(list) => device.post(id_of(qp), list, acceptance),
            None => None,
        };
        match outcome {
            Some(Ok(())) => 0,
            Some(Err(Rejected { errno, at })) => {
                if let Some(bad) = bad.as_mut() {
                    *bad = at.map_or(ptr::null_mut(), |at| ptr::from_ref(at.wr()).cast_mut());
                }
                errno
            }
            // Still locked: in a thread domain, this QP shares a doorbell with paced ones.
            None => (shared.operations.post_send)(qp, list.cast(), bad.cast()),
        }
    }
}

pub unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    list: *mut ffi::ibv_send_wr,
    bad: *mut *mut ffi::ibv_send_wr,
) -> c_int {
    // SAFETY: the program's arguments.
    unsafe { post(qp, list.cast(), bad.cast(), Acceptance::UpToFailure) }
}

/// Providers post this bind themselves, which would overtake what is held.
pub unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    window: *mut ffi::ibv_mw,
    bind: *mut ffi::ibv_mw_bind,
) -> c_int {
    // SAFETY: the program's arguments, and a request made of them.
    unsafe {
        let shared = Shared::of_hooked((*qp).context);
        let (binding, key) = ((*bind).bind_info, (*window).rkey);
        let is_zero_based =
            binding.mw_access_flags & ffi::ibv_access_flags::IBV_ACCESS_ZERO_BASED.0 != 0;
        if is_zero_based || shared.lock().describe(id_of(qp)).is_none() {
            return shared.bind_mw.map_or(libc::EOPNOTSUPP, |real| real(qp, window, bind));
        }
        let mut wr = Wr {
            id: (*bind).wr_id,
            opcode: opcode::IBV_WR_BIND_MW,
            flags: (*bind).send_flags,
            window,
            // As `ibv_inc_rkey`.
            window_key: key & !0xff | key.wrapping_add(1) & 0xff,
            binding,
            ..Wr::default()
        };
        let errno = post(qp, &mut wr, &mut ptr::null_mut(), Acceptance::UpToFailure);
        if errno == 0 {
            (*window).rkey = wr.window_key;
        }
        errno
    }
}

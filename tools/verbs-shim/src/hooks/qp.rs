//! Making, connecting and destroying queue pairs.

use super::context::Shared;
use super::qp_ex;
use crate::cancellation::Deferred;
use crate::device::{Asked, MAX_HANDLE, MIN_SLOTS, Qp, QpId};
use crate::notes;
use crate::provider::{RawQp, Verbs};
use crate::queue::Promise;
use ffi::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS};
use ffi::ibv_qp_type::IBV_QPT_RC;
use ibverbs_sys::{self as ffi, ibv_qp, ibv_qp_attr, ibv_qp_attr_mask as Mask, ibv_qp_init_attr};
use rocecc_client::Registration;
use rocecc_core::units::Bytes;
use std::error::Error;
use std::ffi::c_int;
use std::ptr;

/// # Safety
///
/// `qp` is live.
#[inline]
pub unsafe fn id_of(qp: *mut ibv_qp) -> QpId {
    // SAFETY: the caller's promise.
    let (handle, number) = unsafe { ((*qp).handle, (*qp).qp_num) };
    QpId { handle, number }
}

/// What a QP is asked to do beyond `ibv_post_send`.
#[derive(Default, Clone, Copy)]
pub struct Extended {
    /// Its `ibv_wr_*` operations.
    pub operations: u64,
    pub posts_past_verbs: bool,
}

impl Extended {
    /// # Safety
    ///
    /// `init` is valid, as far as its mask says.
    pub unsafe fn of(init: *const ffi::ibv_qp_init_attr_ex) -> Self {
        // SAFETY: the caller's promise.
        let operations = unsafe {
            let has_operations = (*init).comp_mask & ffi::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
            if has_operations { (*init).send_ops_flags } else { 0 }
        };
        Self { operations, posts_past_verbs: false }
    }
}

pub unsafe extern "C" fn ibv_create_qp(
    pd: *mut ffi::ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the program's arguments.
    unsafe {
        let make = || Verbs::of_context((*pd).context).ibv_create_qp(pd, init);
        create(Shared::of((*pd).context), init, Extended::default(), make)
    }
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ffi::ibv_context,
    init: *mut ffi::ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the program's arguments. The extended attributes begin as the plain ones do.
    unsafe {
        let shared = Shared::of_hooked(context);
        let make = || shared.create_qp_ex.map_or(ptr::null_mut(), |make| make(context, init));
        create(Some(shared), init.cast(), Extended::of(init), make)
    }
}

/// # Safety
///
/// `make` creates a QP of this context from `init`.
pub unsafe fn create(
    shared: Option<&'static Shared>,
    init: *mut ibv_qp_init_attr,
    extended: Extended,
    make: impl Fn() -> *mut ibv_qp,
) -> *mut ibv_qp {
    let _deferred = Deferred::new();
    // SAFETY: the caller's promise. The hook for destroying the QP takes it out again.
    unsafe {
        let asked = (*init).cap;
        // Made as asked first: only the provider knows what it would have promised.
        let mut qp = make();
        let Some(shared) = shared.filter(|_| !qp.is_null() && (*init).qp_type == IBV_QPT_RC) else {
            return qp;
        };
        let (cap, send_cq) = ((*init).cap, (*(*init).send_cq).handle);
        if let Err(why) = prepare(shared, send_cq, extended) {
            shared.device.with(|device| device.refuse(&why));
            return qp;
        }
        let (mut depth, verbs) = (cap.max_send_wr, shared.operations.verbs);
        if (1..MIN_SLOTS).contains(&depth) {
            (*init).cap = asked;
            (*init).cap.max_send_wr = MIN_SLOTS;
            let deeper = make();
            if !deeper.is_null() {
                verbs.ibv_destroy_qp(std::mem::replace(&mut qp, deeper));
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
            let ours = Qp::new(id_of(qp), RawQp::new(qp, shared.operations), promise, depth, cqs);
            shared.device.once(|device| device.add_qp(ours));
            qp_ex::hook(qp, verbs);
        }
        qp
    }
}

/// Gets ready to pace a new RC QP, or says why it cannot be paced.
fn prepare(
    shared: &'static Shared,
    send_cq: u32,
    extended: Extended,
) -> Result<(), Box<dyn Error>> {
    shared.device.with(|device| device.can_pace(send_cq)).ok_or(notes::BUG)??;
    if extended.operations & !qp_ex::OPERATIONS != 0 {
        return Err("they use flush or atomic write, which only the provider can post".into());
    }
    if extended.posts_past_verbs {
        return Err("they use operations of the vendor's own, which only it can post".into());
    }
    Ok(shared.start()?)
}

pub unsafe extern "C" fn ibv_modify_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    let _deferred = Deferred::new();
    // SAFETY: the program's arguments.
    unsafe {
        let state = (mask as u32 & Mask::IBV_QP_STATE.0 != 0).then(|| (*attr).qp_state);
        let connects = state == Some(IBV_QPS_RTR) && (*qp).qp_type == IBV_QPT_RC;
        if connects {
            notes::witness();
        }
        let (id, verbs, shared) =
            (id_of(qp), Verbs::of_context((*qp).context), Shared::of((*qp).context));
        let Some(shared) = shared.filter(|shared| shared.owns(id)) else {
            let is_explained = |shared: &Shared| shared.device.with(|device| device.has_refused());
            if connects && shared.and_then(is_explained) == Some(false) {
                notes::unpaced("some QPs", "they were made through a vendor's own library");
            }
            return verbs.ibv_modify_qp(qp, attr, mask);
        };
        if connects {
            return connect(shared, qp, *attr, mask);
        }
        let _still = shared.device.hold_tasks();
        if state == Some(IBV_QPS_RESET) {
            shared.begin_closing(id);
        }
        let errno = verbs.ibv_modify_qp(qp, attr, mask);
        qp_ex::restore_complete(qp, verbs);
        if errno == 0 && mask as u32 & Mask::IBV_QP_ACCESS_FLAGS.0 != 0 {
            shared.device.with(|device| device.share_access(id, (*attr).qp_access_flags));
        }
        shared.device.with(|device| match (state, errno) {
            (Some(IBV_QPS_RTS), 0) => device.make_ready(id, (*attr).max_rd_atomic),
            (Some(IBV_QPS_ERR), 0) => device.fail(id),
            (Some(IBV_QPS_RESET), 0) => device.disconnect(id),
            (Some(IBV_QPS_RESET), _) => device.pause(id, false),
            _ => {}
        });
        errno
    }
}

impl Shared {
    fn begin_closing(&self, id: QpId) {
        let lanes = self.device.once(|device| device.begin_closing(id));
        lanes.into_iter().flatten().for_each(RawQp::destroy_lane);
    }

    pub fn owns(&self, id: QpId) -> bool {
        self.device.with(|device| device.describe(id)).flatten().is_some()
    }
}

/// # Safety
///
/// As for `ibv_modify_qp`, which is to move this RC QP of the library's to RTR.
unsafe fn connect(shared: &Shared, qp: *mut ibv_qp, mut attr: ibv_qp_attr, mask: c_int) -> c_int {
    let (verbs, port, route) = (shared.operations.verbs, attr.ah_attr.port_num, attr.ah_attr.grh);
    let (class, flow_label) = (route.traffic_class, route.flow_label);
    let asked = Asked { class, service_level: attr.ah_attr.sl, flow_label };
    // SAFETY: the caller's promise, and a copy of its attributes. Any 16 bytes are a GID.
    unsafe {
        let (id, mut gid, device) = (id_of(qp), ffi::ibv_gid::default(), &shared.device);
        let is_roce = attr.ah_attr.is_global != 0
            && verbs.ibv_query_gid((*qp).context, port, route.sgid_index.into(), &mut gid) == 0;
        // NCCL flushes through such a QP. Nothing of it reaches the fabric.
        let is_looped = gid.raw == route.dgid.raw && attr.dest_qp_num == id.number;
        let is_new =
            device.with(|device| device.describe(id)).flatten().is_some_and(|it| it.1.is_none());
        let is_paced = is_roce && is_new && !is_looped;
        if is_paced {
            let traffic_class = device.with(|device| device.traffic_class(class)).unwrap_or(class);
            let registration = Registration {
                port,
                gid: gid.raw,
                peer_gid: route.dgid.raw,
                qpn: id.number,
                peer_qpn: attr.dest_qp_num,
                mtu: Bytes::new(128 << attr.path_mtu.clamp(1, 5)),
                traffic_class,
                flow_label,
            };
            device.once(|device| device.connect(id, registration, asked));
            attr.ah_attr.grh.traffic_class = traffic_class;
        }
        let errno = verbs.ibv_modify_qp(qp, &mut attr, mask);
        qp_ex::restore_complete(qp, verbs);
        device.with(|device| match errno {
            0 if is_paced => {}
            _ if is_paced => device.disconnect(id),
            0 if !is_roce => notes::unpaced(&device.traits().name, "its QPs do not use RoCE"),
            _ => {}
        });
        errno
    }
}

pub unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    let _deferred = Deferred::new();
    // SAFETY: the program's arguments.
    unsafe {
        let shared = Shared::of((*qp).context).filter(|shared| shared.owns(id_of(qp)));
        let _still = shared.map(|shared| shared.device.hold_tasks());
        let errno = Verbs::of_context((*qp).context).ibv_query_qp(qp, attr, mask, init);
        if errno == 0
            && let Some(shared) = shared
            && let Some(Some((promise, asked))) =
                shared.device.with(|device| device.describe(id_of(qp)))
        {
            for cap in [&mut (*attr).cap, &mut (*init).cap] {
                cap.max_send_wr = cap.max_send_wr.min(promise.depth);
            }
            if let (Some(asked), route) = (asked, &mut (*attr).ah_attr.grh) {
                (route.traffic_class, route.flow_label) = (asked.class, asked.flow_label);
            }
        }
        errno
    }
}

pub unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    let _deferred = Deferred::new();
    // SAFETY: the program's argument, which is read before it is freed.
    unsafe {
        let verbs = Verbs::of_context((*qp).context);
        let Some(shared) = Shared::to_destroy_in((*qp).context) else {
            return verbs.ibv_destroy_qp(qp);
        };
        let (id, builder) = (id_of(qp), qp_ex::Builder::of(qp, verbs));
        let _still = shared.device.hold_tasks();
        shared.begin_closing(id);
        // Unlocked: it waits for the program to acknowledge the QP's asynchronous events.
        let errno = verbs.ibv_destroy_qp(qp);
        if errno != 0 {
            shared.device.with(|device| device.pause(id, false));
        } else if shared.device.with(|device| device.remove_qp(id)).is_some() {
            drop(builder.map(|builder| Box::from_raw(builder.as_ptr())));
        }
        errno
    }
}

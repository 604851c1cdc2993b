//! Extended CQs, whose completions are read field by field. Only they carry the NIC's timestamps.

use super::caller;
use super::context::Shared;
use super::cq::{Plan, make_way};
use crate::abi::{Extras, Wc};
use crate::cancellation::Deferred;
use crate::device::Device;
use crate::provider::{ExtendedPoll, Verbs};
use ibverbs_sys::{self as ffi, ibv_context, ibv_cq_ex, ibv_cq_init_attr_ex};
use rocecc_client::verbs::extensions::trial_qp;
use std::ffi::c_int;
use std::ptr::{null, null_mut};

const TIMESTAMP: u64 = ffi::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP as u64;
const WALLCLOCK: u64 = ffi::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK as u64;
/// The fields that `ibv_wc` has too.
const STANDARD_FIELDS: u64 = TIMESTAMP - 1;
/// Those of them that mean nothing on Ethernet, and which some providers refuse.
const INFINIBAND_FIELDS: u64 =
    (ffi::IBV_WC_EX_WITH_SLID | ffi::IBV_WC_EX_WITH_SL | ffi::IBV_WC_EX_WITH_DLID_PATH_BITS) as u64;

/// Makes the planned CQ with `fields`. The attributes may be of an older and shorter kind than the
/// bindings', so they are changed in place and put back.
///
/// # Safety
///
/// `attr` is as for `ibv_create_cq_ex` on the plan's context.
unsafe fn create(
    context: *mut ibv_context,
    plan: &mut Plan,
    attr: *mut ibv_cq_init_attr_ex,
    fields: u64,
) -> Option<(*mut ibv_cq_ex, Box<ExtendedPoll>)> {
    // SAFETY: the caller's promise, with a channel of the same context in place of the program's.
    unsafe {
        let make = plan.shared.create_cq_ex?;
        let asked = ((*attr).cqe, (*attr).channel, (*attr).wc_flags);
        ((*attr).cqe, (*attr).channel, (*attr).wc_flags) = (plan.size, &mut plan.channel, fields);
        let cq = make(context, attr);
        ((*attr).cqe, (*attr).channel, (*attr).wc_flags) = asked;
        Some((cq, Box::new(ExtendedPoll { entries: *cq.as_ref()?, fields })))
    }
}

/// `None` if the device does not stamp completions, or will not for this CQ.
///
/// # Safety
///
/// As for [`create`].
pub unsafe fn create_stamped(
    context: *mut ibv_context,
    plan: &mut Plan,
    attr: *mut ibv_cq_init_attr_ex,
) -> Option<(*mut ibv_cq_ex, Box<ExtendedPoll>)> {
    // SAFETY: the caller's promise.
    unsafe {
        let asked = (*attr).wc_flags;
        // Asking for both would change how mlx5 finds the wall clock's time.
        if !plan.is_stamped || asked & WALLCLOCK != 0 {
            return None;
        }
        let shared = plan.shared;
        let mut create = |attr, asked| {
            [STANDARD_FIELDS, STANDARD_FIELDS & !INFINIBAND_FIELDS]
                .into_iter()
                .find_map(|standard| create(context, plan, attr, asked | standard | TIMESTAMP))
        };
        let try_one = || {
            let trial = create(&mut ibv_cq_init_attr_ex::default(), 0);
            trial.is_none_or(|(cq, _)| !refuses_qps(shared.operations.verbs, cq.cast()))
        };
        shared.accepts_stamps.get_or_init(try_one).then(|| create(attr, asked))?
    }
}

/// An mlx5 that keeps only real time makes a CQ with timestamps, and then refuses every QP on it.
/// That is too late for the program's CQ, so a `trial` one is used, and destroyed.
///
/// # Safety
///
/// `trial` is a CQ of `verbs` that nobody else has.
unsafe fn refuses_qps(verbs: &Verbs, trial: *mut ffi::ibv_cq) -> bool {
    // SAFETY: the caller's promise. Each object is destroyed before those that it uses.
    unsafe {
        let (domain, mut is_refused) = (verbs.ibv_alloc_pd((*trial).context), false);
        if !domain.is_null() {
            let qp = verbs.ibv_create_qp(domain, &mut trial_qp(trial));
            is_refused = qp.is_null();
            if !is_refused {
                verbs.ibv_destroy_qp(qp);
            }
            verbs.ibv_dealloc_pd(domain);
        }
        verbs.ibv_destroy_cq(trial);
        is_refused
    }
}

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    let _deferred = Deferred::new();
    // SAFETY: the program's arguments.
    unsafe {
        let Some(mut plan) = Plan::new(context, (*attr).cqe, (*attr).channel) else {
            let make = Shared::of_hooked(context).create_cq_ex;
            return make.map_or(null_mut(), |make| make(context, attr));
        };
        // With more than `ibv_wc` holds, the library must poll field by field, and needs them all.
        let asked = (*attr).wc_flags;
        let fields = asked | if asked & !STANDARD_FIELDS != 0 { STANDARD_FIELDS } else { 0 };
        let made = create_stamped(context, &mut plan, attr)
            .or_else(|| create(context, &mut plan, attr, fields));
        let Some((cq, poll)) = made else {
            plan.size = (*attr).cqe;
            let cq = create(context, &mut plan, attr, asked).map_or(null_mut(), |(cq, _)| cq);
            plan.attach(cq.cast());
            return cq;
        };
        let poll = Some(poll).filter(|poll| poll.fields & !STANDARD_FIELDS != 0);
        if plan.adopt(cq.cast(), poll, caller::immediates(null())) {
            hook(&mut *cq);
        }
        cq
    }
}

/// Defines a reader for each field, and `hook`, which puts them in place.
macro_rules! readers {
    ($($name:ident: $type:ty = $read:expr;)*) => {
        $(unsafe extern "C" fn $name(cq: *mut ibv_cq_ex) -> $type {
            let read: fn(&Wc, &Extras) -> $type = $read;
            // SAFETY: the program's argument.
            unsafe { read_current(cq, read) }.unwrap_or(0)
        })*

        fn hook(cq: &mut ibv_cq_ex) {
            cq.start_poll = Some(start_poll);
            cq.next_poll = Some(next_poll);
            cq.end_poll = Some(end_poll);
            cq.read_tm_info = Some(read_tm_info);
            $(cq.$name = Some($name);)*
        }
    };
}

readers! {
    read_opcode: u32 = |wc, _| wc.opcode;
    read_vendor_err: u32 = |wc, _| wc.vendor_error;
    read_byte_len: u32 = |wc, _| wc.len;
    read_imm_data: u32 = |wc, _| wc.immediate;
    read_qp_num: u32 = |wc, _| wc.qpn;
    read_src_qp: u32 = |wc, _| wc.source_qpn;
    read_wc_flags: u32 = |wc, _| wc.flags;
    read_slid: u32 = |wc, _| wc.source_lid.into();
    read_sl: u8 = |wc, _| wc.service_level;
    read_dlid_path_bits: u8 = |wc, _| wc.path_bits;
    read_completion_ts: u64 = |_, extras| extras.timestamp;
    read_completion_wallclock_ns: u64 = |_, extras| extras.wallclock;
    read_cvlan: u16 = |_, extras| extras.vlan;
    read_flow_tag: u32 = |_, extras| extras.flow_tag;
}

/// # Safety
///
/// `cq` is live, and hooked.
unsafe fn enter<T>(cq: *mut ibv_cq_ex, mut work: impl FnMut(&mut Device, u32) -> T) -> Option<T> {
    // SAFETY: the caller's promise.
    let (shared, handle) = unsafe { (Shared::of_hooked((*cq).context), (*cq).handle) };
    shared.device.with(|device| work(device, handle))
}

/// # Safety
///
/// `cq` is live, and hooked.
unsafe fn read_current<T>(cq: *mut ibv_cq_ex, read: fn(&Wc, &Extras) -> T) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe { enter(cq, |device, handle| device.current(handle).map(|it| read(&it.0, &it.1)))? }
}

unsafe extern "C" fn read_tm_info(cq: *mut ibv_cq_ex, into: *mut ffi::ibv_wc_tm_info) {
    // SAFETY: the program's arguments.
    unsafe { *into = read_current(cq, |_, extras| extras.tag_matching).unwrap_or_default() }
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, _: *mut ffi::ibv_poll_cq_attr) -> c_int {
    // SAFETY: the program's argument.
    unsafe {
        loop {
            // As under the provider's lock, one thread at a time has the CQ until its poll ends.
            let begin = |device: &mut Device, handle| {
                device.current(handle).is_none().then(|| advance(device, cq))
            };
            match enter(cq, begin) {
                Some(Some(0)) => return 0,
                Some(Some(errno)) => {
                    make_way(Shared::of_hooked((*cq).context));
                    return errno;
                }
                Some(None) => std::thread::yield_now(),
                None => return libc::EIO,
            }
        }
    }
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the program's argument.
    unsafe { enter(cq, |device, _| advance(device, cq)).unwrap_or(libc::EIO) }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the program's argument.
    unsafe { enter(cq, Device::end_poll) };
}

/// # Safety
///
/// `cq` is live, and of this device.
unsafe fn advance(device: &mut Device, cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(wc) = device.advance_poll((*cq).handle) else {
            return libc::ENOENT;
        };
        ((*cq).wr_id, (*cq).status) = (wc.id, wc.status);
    }
    0
}

//! Extended CQs, whose completions the program reads field by field.

use super::context::Shared;
use super::cq::{Plan, make_way};
use crate::abi::{Extras, Wc};
use crate::device::Device;
use crate::lock::Guard;
use ibverbs_sys::{self as ffi, ibv_context, ibv_cq_ex};
use std::ffi::c_int;

/// The fields that `ibv_wc` has too.
const STANDARD_FIELDS: u64 = ffi::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP as u64 - 1;

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ffi::ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the program's arguments. Its attributes may be of an older and shorter kind than
    // the bindings', so they are changed in place and put back.
    unsafe {
        let Some(create) = Shared::of_hooked(context).create_cq_ex else {
            return std::ptr::null_mut();
        };
        let asked = ((*attr).cqe, (*attr).channel, (*attr).wc_flags);
        let Some(mut plan) = Plan::new(context, asked.0, asked.1) else {
            return create(context, attr);
        };
        // With more than `ibv_wc` holds, the library must poll field by field, and needs them all.
        let has_extras = asked.2 & !STANDARD_FIELDS != 0;
        let fields = asked.2 | if has_extras { STANDARD_FIELDS } else { 0 };
        ((*attr).cqe, (*attr).channel, (*attr).wc_flags) = (plan.size, &mut plan.channel, fields);
        let mut cq = create(context, attr);
        if cq.is_null() {
            ((*attr).cqe, (*attr).wc_flags) = (asked.0, asked.2);
            cq = create(context, attr);
            plan.attach(cq.cast());
        } else if plan.adopt(cq.cast(), has_extras.then(|| Box::new((*cq, fields)))) {
            hook(&mut *cq);
        }
        ((*attr).cqe, (*attr).channel, (*attr).wc_flags) = asked;
        cq
    }
}

/// Defines a reader for each field, and `hook`, which puts them in place.
macro_rules! readers {
    ($($name:ident: $type:ty = $read:expr;)*) => {
        $(unsafe extern "C" fn $name(cq: *mut ibv_cq_ex) -> $type {
            let read: fn(&Wc, &Extras) -> $type = $read;
            // SAFETY: the program's argument.
            let (mut device, handle) = unsafe { device_of(cq) };
            device.current(handle).map_or(0, |(wc, extras)| read(wc, extras))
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
unsafe fn device_of(cq: *mut ibv_cq_ex) -> (Guard<'static, Device>, u32) {
    // SAFETY: the caller's promise.
    unsafe { (Shared::of_hooked((*cq).context).lock(), (*cq).handle) }
}

unsafe extern "C" fn read_tm_info(cq: *mut ibv_cq_ex, into: *mut ffi::ibv_wc_tm_info) {
    // SAFETY: the program's arguments.
    unsafe {
        let (mut device, handle) = device_of(cq);
        if let Some((_, extras)) = device.current(handle) {
            *into = extras.tag_matching;
        }
    }
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, _: *mut ffi::ibv_poll_cq_attr) -> c_int {
    loop {
        // SAFETY: the program's argument.
        unsafe {
            let (mut device, handle) = device_of(cq);
            // As under the provider's lock, one thread at a time has the CQ until its poll ends.
            if !device.is_being_polled(handle) {
                let errno = advance(&mut device, cq);
                if errno != 0 && device.is_holding() {
                    drop(device);
                    make_way();
                }
                return errno;
            }
        }
        make_way();
    }
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the program's argument.
    unsafe { advance(&mut device_of(cq).0, cq) }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the program's argument.
    let (mut device, handle) = unsafe { device_of(cq) };
    device.end_poll(handle);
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

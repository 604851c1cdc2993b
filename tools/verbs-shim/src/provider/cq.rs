//! Polling the provider.

use super::{Event, Operations};
use crate::abi::{Extras, Wc};
use crate::queue::Arm;
use ibverbs_sys::{self as ffi, ibv_cq, ibv_cq_ex};
use std::ffi::c_int;

/// How to poll a CQ that tells more than `ibv_wc` holds.
pub struct ExtendedPoll {
    /// A copy of the CQ, from before the library's hooks went in.
    pub entries: ibv_cq_ex,
    /// The `wc_flags` that made it.
    pub fields: u64,
}

pub struct RawCq {
    cq: *mut ibv_cq,
    operations: Operations,
    extended: Option<Box<ExtendedPoll>>,
}

impl RawCq {
    /// # Safety
    ///
    /// `cq` is of the provider of `operations`, and is not destroyed while the handle or an event
    /// from it is used. `extended` is of this CQ.
    pub unsafe fn new(
        cq: *mut ibv_cq,
        operations: Operations,
        extended: Option<Box<ExtendedPoll>>,
    ) -> Self {
        Self { cq, operations, extended }
    }

    /// An event that the kernel did not raise.
    pub fn event(&self) -> Event {
        // SAFETY: the promise that made the handle.
        unsafe { Event::new(self.cq, self.operations.verbs) }
    }

    /// Only [`RawCq::drain`] reads all of it, and writes to the fields that a program reads during
    /// an extended poll.
    #[inline(always)]
    pub fn has_extras(&self) -> bool {
        self.extended.is_some()
    }

    pub fn is_stamped(&self) -> bool {
        let stamp = u64::from(ffi::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP);
        self.extended.as_ref().is_some_and(|poll| poll.fields & stamp != 0)
    }

    pub fn size(&self) -> u32 {
        // SAFETY: the CQ is live.
        unsafe { (*self.cq).cqe as u32 }
    }

    pub fn resize(&self, size: u32) -> c_int {
        // SAFETY: the CQ is live.
        unsafe { self.operations.verbs.ibv_resize_cq(self.cq, size as c_int) }
    }

    pub fn arm(&self, arm: Arm) -> c_int {
        // SAFETY: the CQ is live.
        unsafe { (self.operations.req_notify_cq)(self.cq, (arm == Arm::Solicited).into()) }
    }

    /// The count, or the provider's negative answer.
    #[inline(always)]
    pub fn poll(&self, into: &mut [Wc]) -> Result<usize, c_int> {
        let (room, start) = (into.len() as c_int, into.as_mut_ptr().cast());
        // SAFETY: the CQ is live, and the provider writes at most `room` completions.
        let count = unsafe { (self.operations.poll_cq)(self.cq, room, start) };
        usize::try_from(count).or(Err(count))
    }

    /// Takes every completion, with all that the program may ask of it. An error is negative.
    #[inline]
    pub fn drain(&self, into: &mut Vec<(Wc, Extras)>) -> Result<(), c_int> {
        let Some(poll) = self.extended.as_deref() else {
            let mut some = [Wc::default(); 8];
            loop {
                let count = self.poll(&mut some)?;
                into.extend(some[..count].iter().map(|&wc| (wc, Extras::default())));
                if count < some.len() {
                    return Ok(());
                }
            }
        };
        let ibv_cq_ex {
            start_poll: Some(start), next_poll: Some(next), end_poll: Some(end), ..
        } = poll.entries
        else {
            return Err(-libc::EOPNOTSUPP);
        };
        let cq = self.cq.cast();
        // SAFETY: the sequence of ibv_create_cq_ex(3), on a live extended CQ.
        let errno = unsafe {
            let mut errno = start(cq, &mut ffi::ibv_poll_cq_attr::default());
            if errno == 0 {
                while errno == 0 {
                    read_current(cq, poll, into.push_mut(Default::default()));
                    errno = next(cq);
                }
                end(cq);
            }
            errno
        };
        if errno == libc::ENOENT { Ok(()) } else { Err(-errno.abs()) }
    }
}

/// # Safety
///
/// A poll of `cq` is at a completion, and `poll` is its provider's.
#[inline]
unsafe fn read_current(cq: *mut ibv_cq_ex, poll: &ExtendedPoll, (wc, extras): &mut (Wc, Extras)) {
    let ExtendedPoll { entries, fields } = poll;
    // Providers leave null the readers of fields that were not asked for.
    macro_rules! read {
        ($reader:ident) => {
            entries.$reader.map_or(0, |read| read(cq))
        };
    }
    // SAFETY: the caller's promise.
    unsafe {
        (wc.id, wc.status) = ((*cq).wr_id, (*cq).status);
        (wc.vendor_error, wc.qpn) = (read!(read_vendor_err), read!(read_qp_num));
        if wc.failed() {
            return;
        }
        (wc.opcode, wc.flags) = (read!(read_opcode), read!(read_wc_flags));
        wc.len = read!(read_byte_len);
        extras.timestamp = read!(read_completion_ts);
        extras.wallclock = read!(read_completion_wallclock_ns);
        if wc.is_receive() {
            (wc.immediate, wc.source_qpn) = (read!(read_imm_data), read!(read_src_qp));
            (wc.source_lid, wc.service_level) = (read!(read_slid) as u16, read!(read_sl));
            wc.path_bits = read!(read_dlid_path_bits);
            (extras.vlan, extras.flow_tag) = (read!(read_cvlan), read!(read_flow_tag));
            if let Some(read) = entries.read_tm_info
                && fields & u64::from(ffi::IBV_WC_EX_WITH_TM_INFO) != 0
            {
                read(cq, &mut extras.tag_matching);
            }
        }
    }
}

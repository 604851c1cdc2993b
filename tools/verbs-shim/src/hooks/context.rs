//! Opening and closing a device.

use super::{cq, cq_ex, post, process, qp, threads};
use crate::cancellation::Deferred;
use crate::device::{self, Device, Guarded, Traits};
use crate::notes;
use crate::provider::{CommandFile, Operations, RawChannel, Verbs};
use ibverbs_sys::{self as ffi, ibv_context};
use rocecc_client::clock::Clock;
use rocecc_client::verbs::extensions::{CreateCqEx, CreateQpEx, Extensions};
use rocecc_client::{Client, Options};
use std::error::Error;
use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

/// The vendor ids of the kernel's software devices: rxe, as older kernels have it too, and siw.
const SOFTWARE_VENDORS: [u32; 3] = [0xff_ffff, 0, 0x62_6d74];
const MELLANOX: u32 = 0x02c9;

pub type BindMw =
    unsafe extern "C" fn(*mut ffi::ibv_qp, *mut ffi::ibv_mw, *mut ffi::ibv_mw_bind) -> c_int;

/// The library's part of an open context.
pub struct Shared {
    pub operations: Operations,
    pub bind_mw: Option<BindMw>,
    pub create_qp_ex: Option<CreateQpEx>,
    pub create_cq_ex: Option<CreateCqEx>,
    pub is_software: bool,
    pub has_one_cpu: bool,
    /// Whether the provider makes QPs on a CQ with timestamps, once that has been tried.
    pub accepts_stamps: OnceLock<bool>,
    pub device: Guarded,
}

// SAFETY: the device's pointers are to verbs objects, which any thread may use, and to requests
// that it owns. The lock keeps it to one thread at a time.
unsafe impl Sync for Shared {}

/// Marks a context as the library's. libibverbs keeps two entries of its table only so that the
/// others stay in place: one takes this, and the other the address of the [`Shared`].
/// It is a static's address, because the compiler may copy a function and give it several.
fn mark() -> *const () {
    static MARK: u8 = 0;
    (&raw const MARK).cast()
}

type Entry = Option<unsafe extern "C" fn() -> *mut c_void>;

impl Shared {
    /// `None` if the context was opened past the library.
    ///
    /// # Safety
    ///
    /// `context` is open, and stays so while the result is used.
    #[inline]
    pub unsafe fn of(context: *mut ibv_context) -> Option<&'static Self> {
        // SAFETY: the caller's promise; and beside the mark, `adopt` has put a `Shared`.
        unsafe {
            let ops = &raw const (*context).ops;
            let is_marked = (*ops)._compat_async_event? as *const () == mark();
            is_marked.then(|| Self::of_hooked(context))
        }
    }

    /// # Safety
    ///
    /// As above, and the context is the library's, as it is for any hook in its tables.
    #[inline]
    pub unsafe fn of_hooked(context: *mut ibv_context) -> &'static Self {
        // SAFETY: the caller's promise.
        unsafe { &**(&raw const (*context).ops._compat_cq_event).cast::<*const Self>() }
    }

    /// [`Shared::of`] for a call that destroys something. If a signal handler has made it, the
    /// device cannot be told, and so must never be used again.
    ///
    /// # Safety
    ///
    /// As for [`Shared::of`].
    pub unsafe fn to_destroy_in(context: *mut ibv_context) -> Option<&'static Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::of(context) }.inspect(|shared| shared.device.abandon_if_inside())
    }

    /// Reaches the daemon and starts the thread, unless that is done. A context that only asks
    /// about a device, as many do, costs neither.
    pub fn start(&'static self) -> io::Result<()> {
        let options = self.device.with(|device| {
            (!device.has_thread()).then(|| Options::new(&device.traits().name, device.clock()))
        });
        let Some(Some(options)) = options else { return Ok(()) };
        let options = Options { nccl: crate::provider::nccl_version(), ..options };
        let spawn = || threads::spawn_pacer(move || self.serve());
        let started = catch_unwind(|| Client::connect(options))
            .ok()
            .and_then(|client| self.device.once(|device| device.start(client, spawn)));
        started.unwrap_or_else(|| Err(io::Error::other(notes::BUG)))
    }

    /// A closure would borrow only the device, which is not `Sync` by itself.
    fn serve(&self) {
        device::serve(&self.device);
    }
}

pub unsafe extern "C" fn ibv_open_device(device: *mut ffi::ibv_device) -> *mut ibv_context {
    // SAFETY: the program's argument.
    unsafe { open(|| Verbs::of(device).ibv_open_device(device)) }
}

pub unsafe extern "C" fn ibv_import_device(fd: c_int) -> *mut ibv_context {
    // SAFETY: the program's argument.
    unsafe { open(|| Verbs::any(|verbs| verbs.ibv_import_device.is_some()).ibv_import_device(fd)) }
}

pub unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    let _deferred = Deferred::new();
    // SAFETY: the program has done with the context, and so has the thread once it is stopped.
    unsafe {
        if let Some(shared) = Shared::to_destroy_in(context)
            && let Some(thread) = shared.device.with(Device::take_thread)
        {
            thread.into_iter().for_each(device::Thread::stop);
            process::remove(shared);
            drop(Box::from_raw(std::ptr::from_ref(shared).cast_mut()));
            (*context).ops._compat_async_event = None;
        }
        Verbs::of_context(context).ibv_close_device(context)
    }
}

/// # Safety
///
/// `make` returns null, or a newly opened context.
pub unsafe fn open(make: impl FnOnce() -> *mut ibv_context) -> *mut ibv_context {
    let _deferred = Deferred::new();
    let context = make();
    if !context.is_null() {
        // SAFETY: the caller's promise; a device's name ends in NUL.
        unsafe {
            let name = CStr::from_ptr((*(*context).device).name.as_ptr()).to_string_lossy();
            let outcome = catch_unwind(AssertUnwindSafe(|| adopt(context, &name)));
            if let Err(why) = outcome.unwrap_or_else(|_| Err(notes::BUG.into())) {
                notes::unpaced(name, why);
            }
        }
    }
    context
}

/// # Safety
///
/// `context` is newly opened.
unsafe fn adopt(context: *mut ibv_context, name: &str) -> Result<(), Box<dyn Error>> {
    // SAFETY: the caller's promise, so nobody else reads the tables yet. A hook that may unwind
    // has the same C type as one that may not.
    unsafe {
        let (ops, verbs) = ((*context).ops, Verbs::of_context(context));
        let (Some(mut extensions), Some(post_send), Some(poll_cq), Some(req_notify_cq)) =
            (Extensions::locate(context), ops.post_send, ops.poll_cq, ops.req_notify_cq)
        else {
            return Err("its provider is too old".into());
        };
        let (extensions, clock) = (extensions.as_mut(), Clock::from_env()?);
        let traits = traits(context, verbs, name)?;
        let nic_clock = (notes::uses_timestamps() && is_ethernet(context, verbs))
            .then(|| extensions.nic_clock(context, clock.dilation()))
            .flatten();
        let shared: &'static Shared = Box::leak(Box::new(Shared {
            operations: Operations { verbs, post_send, poll_cq, req_notify_cq },
            bind_mw: ops.bind_mw,
            create_qp_ex: extensions.create_qp_ex,
            create_cq_ex: extensions.create_cq_ex,
            is_software: traits.is_software,
            has_one_cpu: libc::sysconf(libc::_SC_NPROCESSORS_ONLN) == 1,
            accepts_stamps: OnceLock::new(),
            device: Guarded::new(Device::new(
                traits,
                clock,
                nic_clock,
                own_channel(context, verbs)?,
            )),
        }));
        process::add(shared);
        let ops = &mut (*context).ops;
        ops._compat_cq_event = std::mem::transmute::<&Shared, Entry>(shared);
        ops._compat_async_event = std::mem::transmute::<*const (), Entry>(mark());
        *(&raw mut ops.post_send).cast::<post::PostSend>() = post::post_send;
        ops.poll_cq = Some(cq::poll_cq);
        ops.req_notify_cq = Some(cq::req_notify_cq);
        ops.bind_mw = ops.bind_mw.and(Some(post::bind_mw));
        extensions.create_qp_ex = extensions.create_qp_ex.and(Some(qp::create_qp_ex));
        extensions.create_cq_ex = extensions.create_cq_ex.and(Some(cq_ex::create_cq_ex));
    }
    Ok(())
}

/// # Safety
///
/// `context` is open, and of `verbs`.
unsafe fn traits(context: *mut ibv_context, verbs: &Verbs, name: &str) -> io::Result<Traits> {
    let mut attr = ffi::ibv_device_attr::default();
    // SAFETY: the caller's promise, and `attr` is valid for writing.
    let (errno, fd) = unsafe { (verbs.ibv_query_device(context, &mut attr), (*context).cmd_fd) };
    if errno != 0 {
        return Err(io::Error::from_raw_os_error(errno));
    }
    if attr.vendor_id == MELLANOX && std::env::var_os("MLX5_SINGLE_THREADED") == Some("1".into()) {
        return Err(io::Error::other(
            "MLX5_SINGLE_THREADED=1 forbids the pacer's thread. Unset it",
        ));
    }
    Ok(Traits {
        name: name.to_owned(),
        max_cq_size: attr.max_cqe as u32,
        is_software: SOFTWARE_VENDORS.contains(&attr.vendor_id),
        commands: CommandFile::new(fd),
    })
}

/// # Safety
///
/// `context` is open, and of `verbs`.
unsafe fn is_ethernet(context: *mut ibv_context, verbs: &Verbs) -> bool {
    let mut port = ffi::ibv_port_attr::default();
    // SAFETY: the caller's promise, and `port` is valid for writing.
    let errno = unsafe { verbs.ibv_query_port(context, 1, &mut port) };
    errno == 0 && u32::from(port.link_layer) == ffi::IBV_LINK_LAYER_ETHERNET
}

/// # Safety
///
/// `context` is open and of `verbs`, and outlives the channel.
unsafe fn own_channel(context: *mut ibv_context, verbs: &'static Verbs) -> io::Result<RawChannel> {
    // SAFETY: libibverbs allocates a channel with malloc, and owns nothing else but its
    // descriptor, which passes to the result.
    unsafe {
        let channel = verbs.ibv_create_comp_channel(context);
        let fd = channel.as_ref().ok_or_else(io::Error::last_os_error)?.fd;
        libc::free(channel.cast());
        libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK);
        Ok(RawChannel::new(context, verbs, OwnedFd::from_raw_fd(fd)))
    }
}

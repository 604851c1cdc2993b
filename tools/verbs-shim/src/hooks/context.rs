//! Opening and closing a device, and forks.

use super::{cq, cq_ex, qp};
use crate::device::{self, Device, Service, Traits};
use crate::lock::{Guard, Lock};
use crate::notes;
use crate::provider::{Operations, RawChannel, real};
use ibverbs_sys::{self as ffi, ibv_context};
use nix::sys::signal::{SigSet, SigmaskHow};
use rocecc::client::{Client, Options};
use rocecc::clock::Clock;
use rocecc::verbs::extensions::{CreateCqEx, CreateQpEx, Extensions};
use std::cell::RefCell;
use std::error::Error;
use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// The vendor ids of the kernel's software devices: rxe, as older kernels have it too, and siw.
const SOFTWARE_VENDORS: [u32; 3] = [0xff_ffff, 0, 0x62_6d74];

pub type BindMw =
    unsafe extern "C" fn(*mut ffi::ibv_qp, *mut ffi::ibv_mw, *mut ffi::ibv_mw_bind) -> c_int;

/// The library's part of an open context.
pub struct Shared {
    pub operations: Operations,
    pub bind_mw: Option<BindMw>,
    pub create_qp_ex: Option<CreateQpEx>,
    pub create_cq_ex: Option<CreateCqEx>,
    device: Lock<Device>,
}

// SAFETY: the device's pointers are to verbs objects, which any thread may use, and to requests
// that it owns. The lock keeps it to one thread at a time.
unsafe impl Sync for Shared {}

/// Every open context, for forks.
static OPEN: Mutex<Vec<&'static Shared>> = Mutex::new(Vec::new());

/// Marks a context as the library's. libibverbs keeps two entries of its table only so that the
/// others stay in place: one takes this, and the other the address of the [`Shared`].
/// It is a static's address, because the compiler may copy a function and give it several.
fn mark() -> *const () {
    (&raw const OPEN).cast()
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

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, Device> {
        self.device.lock()
    }

    /// Reaches the daemon and starts the thread, unless that is done. A context that only looks
    /// at a device, as many do, costs neither.
    pub fn start(&'static self) -> std::io::Result<()> {
        let options = match self.lock() {
            device if device.has_service() => return Ok(()),
            device => Options::new(&device.traits().name, device.clock()),
        };
        let service = Service::new(Client::connect(options))?;
        self.lock().start(service, || {
            // The program's signals are for the program's threads.
            let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
            let builder = std::thread::Builder::new().name("rocecc-pacer".into());
            let thread = builder.spawn(|| device::serve(|| self.lock()));
            let _ = mask.thread_set_mask();
            thread
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub unsafe extern "C" fn ibv_open_device(device: *mut ffi::ibv_device) -> *mut ibv_context {
    // SAFETY: the program's arguments, and then a context that nobody else has yet.
    unsafe { adopt(real::ibv_open_device(device)) }
}

pub unsafe extern "C" fn ibv_import_device(fd: c_int) -> *mut ibv_context {
    // SAFETY: as above.
    unsafe { adopt(real::ibv_import_device(fd)) }
}

pub unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the program has done with the context, and so has the thread once it is stopped.
    unsafe {
        if let Some(shared) = Shared::of(context) {
            let service = shared.lock().take_service();
            service.into_iter().for_each(Service::stop);
            lock(&OPEN).retain(|&open| !std::ptr::eq(open, shared));
            drop(Box::from_raw(std::ptr::from_ref(shared).cast_mut()));
            (*context).ops._compat_async_event = None;
        }
        real::ibv_close_device(context)
    }
}

/// # Safety
///
/// `context` is null, or newly opened.
unsafe fn adopt(context: *mut ibv_context) -> *mut ibv_context {
    if !context.is_null() {
        // SAFETY: the caller's promise; a device's name ends in NUL.
        unsafe {
            let name = CStr::from_ptr((*(*context).device).name.as_ptr()).to_string_lossy();
            if let Err(why) = hook(context, &name) {
                notes::unpaced(name, why);
            }
        }
    }
    context
}

/// # Safety
///
/// `context` is newly opened.
unsafe fn hook(context: *mut ibv_context, name: &str) -> Result<(), Box<dyn Error>> {
    static FORKS: Once = Once::new();
    // SAFETY: the caller's promise, so nobody else reads the tables yet.
    unsafe {
        let ops = (*context).ops;
        let (Some(mut extensions), Some(post_send), Some(poll_cq), Some(req_notify_cq)) =
            (Extensions::locate(context), ops.post_send, ops.poll_cq, ops.req_notify_cq)
        else {
            return Err("its provider is too old".into());
        };
        let clock = Clock::from_env()?;
        let device = Device::new(traits(context, name)?, clock, own_channel(context)?);
        let extensions = extensions.as_mut();
        let shared: &'static Shared = Box::leak(Box::new(Shared {
            operations: Operations { post_send, poll_cq, req_notify_cq },
            bind_mw: ops.bind_mw,
            create_qp_ex: extensions.create_qp_ex,
            create_cq_ex: extensions.create_cq_ex,
            device: Lock::new(device),
        }));
        let ops = &mut (*context).ops;
        ops._compat_cq_event = std::mem::transmute::<&Shared, Entry>(shared);
        ops._compat_async_event = std::mem::transmute::<*const (), Entry>(mark());
        ops.post_send = Some(qp::post_send);
        ops.poll_cq = Some(cq::poll_cq);
        ops.req_notify_cq = Some(cq::req_notify_cq);
        ops.bind_mw = ops.bind_mw.and(Some(qp::bind_mw));
        extensions.create_qp_ex = extensions.create_qp_ex.and(Some(qp::create_qp_ex));
        extensions.create_cq_ex = extensions.create_cq_ex.and(Some(cq_ex::create_cq_ex));
        FORKS.call_once(|| {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        lock(&OPEN).push(shared);
    }
    Ok(())
}

/// # Safety
///
/// `context` is open.
unsafe fn traits(context: *mut ibv_context, name: &str) -> std::io::Result<Traits> {
    let mut attr = ffi::ibv_device_attr::default();
    // SAFETY: the caller's promise, and `attr` is valid for writing.
    match unsafe { ffi::ibv_query_device(context, &mut attr) } {
        0 => Ok(Traits {
            name: name.to_owned(),
            max_cq_size: attr.max_cqe as u32,
            keeps_completions: SOFTWARE_VENDORS.contains(&attr.vendor_id),
        }),
        errno => Err(std::io::Error::from_raw_os_error(errno)),
    }
}

/// # Safety
///
/// `context` is open, and outlives the channel.
unsafe fn own_channel(context: *mut ibv_context) -> std::io::Result<RawChannel> {
    // SAFETY: libibverbs allocates a channel with malloc, and owns nothing else but its
    // descriptor, which passes to the result.
    unsafe {
        let channel = real::ibv_create_comp_channel(context);
        let fd = channel.as_ref().ok_or_else(std::io::Error::last_os_error)?.fd;
        libc::free(channel.cast());
        libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK);
        Ok(RawChannel::new(context, OwnedFd::from_raw_fd(fd)))
    }
}

type Held = (MutexGuard<'static, Vec<&'static Shared>>, Vec<Guard<'static, Device>>);

thread_local! {
    /// Every lock, across a fork, so that the child finds none taken by a thread that it lacks.
    static HELD: RefCell<Option<Held>> = const { RefCell::new(None) };
}

extern "C" fn before_fork() {
    let open = lock(&OPEN);
    let devices = open.iter().map(|shared| shared.lock()).collect();
    let _ = HELD.try_with(|held| held.replace(Some((open, devices))));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(RefCell::take);
}

extern "C" fn in_child() {
    if let Ok(Some((_open, devices))) = HELD.try_with(RefCell::take) {
        for mut device in devices {
            device.forget_sleepers();
            device.inherit();
        }
    }
}

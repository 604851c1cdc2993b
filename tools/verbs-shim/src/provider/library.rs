//! Which libibverbs a call goes on to.
//!
//! A process may hold several: the system's, and a Python wheel's own under another name. Their
//! private structures differ, so this library is linked to none, and asks the device's own provider.

use ffi::{ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_qp, ibv_qp_attr};
use ibverbs_sys as ffi;
use nix::errno::Errno;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

pub type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;

/// The loader's `dlopen`, past this library's own.
pub fn real_dlopen() -> Dlopen {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: the name ends in NUL, and the C library has the function, with this signature.
    unsafe {
        if NEXT.load(Relaxed).is_null() {
            NEXT.store(libc::dlsym(libc::RTLD_NEXT, c"dlopen".as_ptr()), Relaxed);
        }
        std::mem::transmute::<*mut c_void, Dlopen>(NEXT.load(Relaxed))
    }
}

/// A loaded program or library.
pub struct Object {
    pub path: &'static CStr,
    pub base: *const c_void,
}

impl Object {
    /// The one that holds `address`, which must not be unloaded while the result is used.
    pub fn containing(address: *const c_void) -> Option<Self> {
        // SAFETY: the loader only compares the address, and fills `about` with a path that it keeps.
        unsafe {
            let mut about: libc::Dl_info = std::mem::zeroed();
            let is_known = libc::dladdr(address, &mut about) != 0 && !about.dli_fname.is_null();
            is_known.then(|| Self { path: CStr::from_ptr(about.dli_fname), base: about.dli_fbase })
        }
    }

    /// A symbol that a library exports. It stays loaded from then on.
    pub fn symbol(&self, name: &CStr) -> Option<*mut c_void> {
        let Scope(handle) = Scope::loaded(self.path)?;
        // SAFETY: the handle is the loader's, and the name ends in NUL. A lookup that fails must
        // not show in the program's next `dlerror`.
        unsafe {
            let found = libc::dlsym(handle, name.as_ptr());
            libc::dlerror();
            (!found.is_null()).then_some(found)
        }
    }
}

/// The version of the NCCL that the program has loaded, or linked in and exported.
pub fn nccl_version() -> Option<u32> {
    let Scope(handle) = Scope::loaded(c"libnccl.so.2").unwrap_or(Scope(libc::RTLD_DEFAULT));
    let mut version = 0;
    // SAFETY: the handle is the loader's, and the name ends in NUL. NCCL's function has this
    // signature, and only writes a constant. A failed lookup must not show in `dlerror`.
    unsafe {
        let found = libc::dlsym(handle, c"ncclGetVersion".as_ptr());
        libc::dlerror();
        type Get = Option<unsafe extern "C" fn(*mut c_int) -> c_int>;
        std::mem::transmute::<*mut c_void, Get>(found)?(&mut version);
    }
    u32::try_from(version).ok()
}

/// A loaded library and its dependencies, or with `RTLD_NEXT` all that follow this one.
#[derive(Clone, Copy)]
struct Scope(*mut c_void);

impl Scope {
    const NEXT: Self = Self(libc::RTLD_NEXT);

    /// Its reference is kept, so that its functions stay.
    fn loaded(name: &CStr) -> Option<Self> {
        // SAFETY: the name ends in NUL, and nothing new is loaded.
        let handle = unsafe { real_dlopen()(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null()).then_some(Self(handle))
    }

    /// Both end in NUL.
    fn find(self, name: &str, version: &str) -> Option<ptr::NonNull<c_void>> {
        let [name, version] =
            [name, version].map(|text| CStr::from_bytes_with_nul(text.as_bytes()));
        // SAFETY: the handle is the loader's, and the strings end in NUL.
        ptr::NonNull::new(unsafe {
            libc::dlvsym(self.0, name.ok()?.as_ptr(), version.ok()?.as_ptr())
        })
    }
}

/// What a call returns where the library behind lacks it.
trait Unsupported {
    const VALUE: Self;
}

impl Unsupported for () {
    const VALUE: Self = ();
}

impl Unsupported for c_int {
    const VALUE: Self = libc::EOPNOTSUPP;
}

impl<T> Unsupported for *mut T {
    const VALUE: Self = null_mut();
}

macro_rules! functions {
    ($($version:literal fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {
        /// The functions of one libibverbs and one provider, each with the contract of its manual page.
        #[derive(Default)]
        pub struct Verbs {
            /// The address of the provider's table, which tells it from others.
            provider: usize,
            earlier: Option<&'static Verbs>,
            $(pub $name: Option<unsafe extern "C-unwind" fn($($type),*) -> $result>,)*
        }

        impl Verbs {
            /// Takes each function from the first scope that has it.
            fn load(scopes: &[Scope]) -> Self {
                let find = |name, version| scopes.iter().find_map(|scope| scope.find(name, version));
                Self {
                    $($name: find(concat!(stringify!($name), "\0"), concat!($version, "\0")).map(|found| {
                        type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                        // SAFETY: a symbol's version fixes its signature.
                        unsafe { std::mem::transmute::<ptr::NonNull<c_void>, Function>(found) }
                    }),)*
                    ..Self::default()
                }
            }

            $(pub unsafe fn $name(&self, $($arg: $type),*) -> $result {
                let Some(function) = self.$name else {
                    Errno::EOPNOTSUPP.set();
                    return Unsupported::VALUE;
                };
                // SAFETY: the arguments are the caller's promise.
                unsafe { function($($arg),*) }
            })*
        }
    };
}

functions! {
    "IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    "IBVERBS_1.10" fn ibv_import_device(fd: c_int) -> *mut ibv_context;
    "IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> c_int;
    "IBVERBS_1.1" fn ibv_query_device(
        context: *mut ibv_context, attr: *mut ffi::ibv_device_attr
    ) -> c_int;
    "IBVERBS_1.1" fn ibv_query_port(
        context: *mut ibv_context, port: u8, attr: *mut ffi::ibv_port_attr
    ) -> c_int;
    "IBVERBS_1.1" fn ibv_query_gid(
        context: *mut ibv_context, port: u8, index: c_int, gid: *mut ffi::ibv_gid
    ) -> c_int;
    "IBVERBS_1.1" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ffi::ibv_pd;
    "IBVERBS_1.1" fn ibv_dealloc_pd(pd: *mut ffi::ibv_pd) -> c_int;
    "IBVERBS_1.1" fn ibv_reg_mr(
        pd: *mut ffi::ibv_pd, address: *mut c_void, len: usize, access: c_int
    ) -> *mut ffi::ibv_mr;
    "IBVERBS_1.1" fn ibv_dereg_mr(region: *mut ffi::ibv_mr) -> c_int;
    "IBVERBS_1.0" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    "IBVERBS_1.0" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    "IBVERBS_1.1" fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, user: *mut *mut c_void
    ) -> c_int;
    "IBVERBS_1.1" fn ibv_ack_cq_events(cq: *mut ibv_cq, count: u32) -> ();
    "IBVERBS_1.1" fn ibv_get_async_event(
        context: *mut ibv_context, event: *mut ffi::ibv_async_event
    ) -> c_int;
    "IBVERBS_1.1" fn ibv_ack_async_event(event: *mut ffi::ibv_async_event) -> ();
    "IBVERBS_1.1" fn ibv_create_cq(
        context: *mut ibv_context, size: c_int, user: *mut c_void,
        channel: *mut ibv_comp_channel, vector: c_int
    ) -> *mut ibv_cq;
    "IBVERBS_1.1" fn ibv_resize_cq(cq: *mut ibv_cq, size: c_int) -> c_int;
    "IBVERBS_1.1" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
    "IBVERBS_1.1" fn ibv_create_qp(
        pd: *mut ffi::ibv_pd, init: *mut ffi::ibv_qp_init_attr
    ) -> *mut ibv_qp;
    "IBVERBS_1.1" fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int;
    "IBVERBS_1.1" fn ibv_query_qp(
        qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int, init: *mut ffi::ibv_qp_init_attr
    ) -> c_int;
    "IBVERBS_1.1" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    "IBVERBS_1.6" fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ffi::ibv_qp_ex;
    "MLX5_1.17" fn mlx5dv_modify_qp_udp_sport(qp: *mut ibv_qp, port: u16) -> c_int;
    "MLX5_1.7" fn mlx5dv_open_device(device: *mut ibv_device, attr: *mut c_void) -> *mut ibv_context;
    "MLX5_1.3" fn mlx5dv_create_qp(
        context: *mut ibv_context, init: *mut ffi::ibv_qp_init_attr_ex, vendors: *mut c_void
    ) -> *mut ibv_qp;
    "MLX5_1.1" fn mlx5dv_create_cq(
        context: *mut ibv_context, attr: *mut ffi::ibv_cq_init_attr_ex, vendors: *mut c_void
    ) -> *mut ffi::ibv_cq_ex;
    "MLX5_1.2" fn mlx5dv_init_obj(objects: *mut c_void, mask: u64) -> c_int;
    "MLX5_1.7" fn mlx5dv_devx_obj_create(
        context: *mut ibv_context, command: *const u8, len: usize, answer: *mut c_void, room: usize
    ) -> *mut c_void;
}

/// The latest of a list that only grows. It has no lock, which a fork could leave taken.
static KNOWN: AtomicPtr<Verbs> = AtomicPtr::new(null_mut());

fn known() -> impl Iterator<Item = &'static Verbs> {
    // SAFETY: it is null, or a table that was leaked whole.
    std::iter::successors(unsafe { KNOWN.load(Acquire).as_ref() }, |verbs| verbs.earlier)
}

impl Verbs {
    /// # Safety
    ///
    /// `device` is from `ibv_get_device_list`.
    pub unsafe fn of(device: *mut ibv_device) -> &'static Self {
        // SAFETY: in every rdma-core, the address of the provider's table follows the public part.
        let table = unsafe { *device.add(1).cast::<*const c_void>() };
        known().find(|verbs| verbs.provider == table.addr()).unwrap_or_else(|| {
            // Another preloaded library may follow this one, and must not be passed over.
            let list = |scope: Scope| scope.find("ibv_get_device_list\0", "IBVERBS_1.1\0");
            let own = Object::containing(table).and_then(|provider| Scope::loaded(provider.path));
            let verbs = match own.filter(|&own| list(own).is_some()) {
                Some(own) if list(own) == list(Scope::NEXT) => Self::load(&[Scope::NEXT, own]),
                Some(own) => Self::load(&[own]),
                None => Self::by_name(),
            };
            Self { provider: table.addr(), ..verbs }.remember()
        })
    }

    /// # Safety
    ///
    /// `context` is open.
    pub unsafe fn of_context(context: *mut ibv_context) -> &'static Self {
        // SAFETY: an open context keeps its device.
        unsafe { Self::of((*context).device) }
    }

    /// For a call that names no device: any copy that `has` it.
    pub fn any(has: impl Fn(&Self) -> bool) -> &'static Self {
        known().find(|verbs| has(verbs)).unwrap_or_else(|| Self::by_name().remember())
    }

    fn by_name() -> Self {
        let named = [c"libibverbs.so.1", c"libmlx5.so.1"].into_iter().filter_map(Scope::loaded);
        Self::load(&[Scope::NEXT].into_iter().chain(named).collect::<Vec<_>>())
    }

    fn remember(self) -> &'static Self {
        // A lookup that failed must not show in the program's next `dlerror`.
        // SAFETY: it takes nothing, and its result is dropped.
        unsafe { libc::dlerror() };
        let verbs = Box::into_raw(Box::new(self));
        // SAFETY: nobody else has the table until the exchange succeeds, and it is never freed.
        unsafe {
            let _ = KNOWN.fetch_update(AcqRel, Acquire, |earlier| {
                (*verbs).earlier = earlier.as_ref();
                Some(verbs)
            });
            &*verbs
        }
    }
}

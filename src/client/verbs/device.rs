//! An open port.
#![allow(unsafe_code)]

use super::{Error, Gid, GidEntry, GidPreference, Mtu, Port, Route};
use ibverbs_sys as ffi;
use std::ffi::{CStr, c_int};
use std::{io, ptr::NonNull, sync::Arc};

/// One port of an open device, with its GID chosen and a protection domain. Clones share them.
#[derive(Clone)]
pub struct Device(Arc<Open>);

struct Open {
    // Declared in the order in which they must be freed.
    domain: Handle<ffi::ibv_pd>,
    context: Handle<ffi::ibv_context>,
    port: Port,
    gid: GidEntry,
    mtu: Mtu,
}

/// Owns one libibverbs object.
pub(super) struct Handle<T> {
    pointer: NonNull<T>,
    free: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs objects may be used and freed from any thread; providers lock internally.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a call that returns null and sets errno when it fails.
    ///
    /// # Safety
    /// `pointer` is null, or a new object that `free` destroys.
    pub unsafe fn new(
        pointer: *mut T,
        free: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let pointer = NonNull::new(pointer).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { pointer, free })
    }

    pub fn raw(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: `new` paired the object with its destructor, and only this handle owns it.
        unsafe { (self.free)(self.raw()) };
    }
}

/// For the calls that return zero or an errno.
pub(super) fn checked(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        errno => Err(io::Error::from_raw_os_error(errno.abs())),
    }
}

impl Device {
    pub fn open(port: &Port, wish: &GidPreference) -> Result<Self, Error> {
        let gid = port.choose_gid(wish)?.clone();
        let context = open_context(port)?;
        let failed = |call| move |cause| Error::Call { port: port.to_string(), call, cause };
        let mut attributes = ffi::ibv_port_attr::default();
        // SAFETY: the context is open, and the old layout that this symbol fills is a prefix of
        // `ibv_port_attr`.
        let queried = unsafe {
            ffi::ibv_query_port(context.raw(), port.number, (&raw mut attributes).cast())
        };
        checked(queried).map_err(failed("ibv_query_port"))?;
        // SAFETY: the context is open, and `Open` frees the domain first.
        let domain = unsafe { Handle::new(ffi::ibv_alloc_pd(context.raw()), ffi::ibv_dealloc_pd) };
        let domain = domain.map_err(failed("ibv_alloc_pd"))?;
        let mtu = Mtu::from_code(attributes.active_mtu);
        Ok(Self(Arc::new(Open { domain, context, port: port.clone(), gid, mtu })))
    }

    pub fn port(&self) -> &Port {
        &self.0.port
    }

    pub fn gid(&self) -> Gid {
        self.0.gid.gid
    }

    pub fn gid_entry(&self) -> &GidEntry {
        &self.0.gid
    }

    /// The port's MTU when it was opened.
    pub fn mtu(&self) -> Mtu {
        self.0.mtu
    }

    pub(super) fn context(&self) -> *mut ffi::ibv_context {
        self.0.context.raw()
    }

    pub(super) fn domain(&self) -> *mut ffi::ibv_pd {
        self.0.domain.raw()
    }

    /// The provider's data path. It is read for each call, as the inline functions of verbs.h do.
    pub(super) fn operations(&self) -> &ffi::ibv_context_ops {
        // SAFETY: the context lives as long as `self`, and its table is filled in when it opens.
        unsafe { &(*self.context()).ops }
    }

    pub(super) fn failed(&self, call: &'static str) -> impl Fn(io::Error) -> Error {
        move |cause| Error::Call { port: self.port().to_string(), call, cause }
    }

    pub(super) fn unreachable(&self, to: Gid) -> impl Fn(io::Error) -> Error {
        move |cause| Error::Unreachable {
            port: self.port().to_string(),
            from: self.gid(),
            to,
            cause,
        }
    }

    pub(super) fn address_vector(&self, route: &Route) -> ffi::ibv_ah_attr {
        ffi::ibv_ah_attr {
            grh: ffi::ibv_global_route {
                dgid: ffi::ibv_gid { raw: route.gid.0.octets() },
                flow_label: route.flow_label & 0xf_ffff,
                sgid_index: self.0.gid.index,
                hop_limit: route.hop_limit,
                traffic_class: route.class.0,
            },
            sl: route.service_level,
            is_global: 1,
            port_num: self.port().number,
            ..Default::default()
        }
    }
}

fn open_context(port: &Port) -> Result<Handle<ffi::ibv_context>, Error> {
    let (name, file) = (&port.device, port.verbs_file());
    // libibverbs would leave such a device out of its list, or report that it found nothing.
    if let Some(cause) = port.access_error() {
        return Err(Error::NoAccess { device: name.clone(), cause });
    }
    let no_provider = |cause| Error::NoProvider { device: name.to_owned(), cause };
    let mut count = 0;
    // SAFETY: `count` is valid for writing.
    let list = unsafe { ffi::ibv_get_device_list(&mut count) };
    if list.is_null() {
        return Err(no_provider(io::Error::last_os_error().to_string()));
    }
    // SAFETY: the list holds `count` devices, each with a name, until it is freed; a context
    // stays valid after that.
    let opened = unsafe {
        let devices = std::slice::from_raw_parts(list, count.max(0) as usize);
        // The library keeps the name that it first saw, and udev may have changed it since.
        let is_wanted = |device: &&*mut ffi::ibv_device| match &file {
            Some(file) => {
                CStr::from_ptr((***device).dev_name.as_ptr()).to_bytes() == file.as_bytes()
            }
            None => {
                CStr::from_ptr(ffi::ibv_get_device_name(**device)).to_bytes() == name.as_bytes()
            }
        };
        let opened = (devices.iter().find(is_wanted))
            .map(|&device| Handle::new(ffi::ibv_open_device(device), ffi::ibv_close_device));
        ffi::ibv_free_device_list(list);
        opened
    };
    opened
        .ok_or_else(|| no_provider("it is not in the library's list".to_owned()))?
        .map_err(|cause| Error::NoAccess { device: name.to_owned(), cause })
}

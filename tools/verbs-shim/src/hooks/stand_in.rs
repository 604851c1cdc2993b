//! What `dlopen` returns for libibverbs and libmlx5: an empty library that depends on this one and
//! then on the one that was asked for. A search of it finds the hooks first, and then all the rest.

use crate::cancellation::Deferred;
use crate::provider::{Object, real_dlopen};
use nix::sys::memfd::{MFdFlags, memfd_create};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// `None` if the call is not for a library with hooks, or is best left to the loader.
pub fn open(name: &CStr, flags: c_int) -> Option<*mut c_void> {
    if !matches!(super::caller::library_name(name.to_str().ok()?), "libibverbs" | "libmlx5") {
        return None;
    }
    let _deferred = Deferred::new();
    let asked = load(name, flags)?;
    let soname = CString::new(format!("rocecc-stand-in-{asked:p}")).ok()?;
    let flags = flags & !libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
    load(&soname, flags | libc::RTLD_NOLOAD).or_else(|| {
        let own = Object::containing(open as *const c_void)?;
        // SAFETY: the handle is the loader's and is kept, and a library begins with its ELF header.
        let (path, own_header) = unsafe { (path_of(asked)?, *own.base.cast()) };
        let mut file = File::from(memfd_create(&*soname, MFdFlags::MFD_CLOEXEC).ok()?);
        file.write_all(&image(&own_header, &soname, [own.path, path])).ok()?;
        // The loader knows a library by its path for good, while a descriptor's number comes again.
        static OPENED: AtomicUsize = AtomicUsize::new(1);
        let detour = "../fd/".repeat(OPENED.fetch_add(1, Relaxed));
        load(&CString::new(format!("/proc/self/fd/{detour}{}", file.as_raw_fd())).ok()?, flags)
    })
}

fn load(name: &CStr, flags: c_int) -> Option<*mut c_void> {
    // SAFETY: the name ends in NUL, and is of what the program asked for or of its stand-in.
    Some(unsafe { real_dlopen()(name.as_ptr(), flags) }).filter(|handle| !handle.is_null())
}

/// # Safety
///
/// `handle` is from `dlopen`, and is never closed.
unsafe fn path_of(handle: *mut c_void) -> Option<&'static CStr> {
    let mut link_map: *const [*const c_char; 2] = std::ptr::null();
    // SAFETY: the caller's promise. A `link_map` begins with an address and the path.
    unsafe {
        let errno = libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut link_map).cast());
        (errno == 0).then(|| CStr::from_ptr((*link_map)[1]))
    }
}

/// A shared object with no code and no symbols, for the machine of `like`. The layouts are elf(5)'s.
fn image(like: &[u8; 64], soname: &CStr, needed: [&CStr; 2]) -> Vec<u8> {
    const NEEDED: u64 = 1;
    const STRTAB: u64 = 5;
    const SYMTAB: u64 = 6;
    const STRSZ: u64 = 10;
    const SONAME: u64 = 14;
    const HEADER_LEN: u64 = 64;
    const SEGMENT_LEN: u64 = 56;
    const DYNAMIC_AT: u64 = HEADER_LEN + 3 * SEGMENT_LEN;
    const DYNAMIC_LEN: u64 = 7 * 16;
    const SYMBOLS_AT: u64 = DYNAMIC_AT + DYNAMIC_LEN;
    const NULL_SYMBOL: [u8; 24] = [0; 24];
    const STRINGS_AT: u64 = SYMBOLS_AT + NULL_SYMBOL.len() as u64;
    const LARGEST_PAGE: u64 = 1 << 16;

    let mut strings = vec![0];
    let [first, second, soname] = [needed[0], needed[1], soname].map(|name| {
        let at = strings.len() as u64;
        strings.extend(name.to_bytes_with_nul());
        at
    });
    let strings_len = strings.len() as u64;

    // The identification, type, machine and version are this library's own, and so are the flags.
    let mut image = like[..24].to_vec();
    image.extend([0, HEADER_LEN, 0].into_iter().flat_map(u64::to_ne_bytes));
    image.extend(&like[48..52]);
    let counts = [HEADER_LEN as u16, SEGMENT_LEN as u16, 3, 0, 0, 0];
    image.extend(counts.into_iter().flat_map(u16::to_ne_bytes));
    // Without the last of them, the loader would make the stack executable.
    for (kind, at, len, alignment) in [
        (libc::PT_LOAD, 0, STRINGS_AT + strings_len, LARGEST_PAGE),
        (libc::PT_DYNAMIC, DYNAMIC_AT, DYNAMIC_LEN, 8),
        (libc::PT_GNU_STACK, 0, 0, 16),
    ] {
        image.extend([kind, libc::PF_R | libc::PF_W].into_iter().flat_map(u32::to_ne_bytes));
        image.extend([at, at, at, len, len, alignment].into_iter().flat_map(u64::to_ne_bytes));
    }
    let dynamic = [
        [NEEDED, first],
        [NEEDED, second],
        [SONAME, soname],
        [STRTAB, STRINGS_AT],
        [STRSZ, strings_len],
        [SYMTAB, SYMBOLS_AT],
        [0, 0],
    ];
    image.extend(dynamic.into_iter().flatten().flat_map(u64::to_ne_bytes));
    image.extend(NULL_SYMBOL);
    image.extend(strings);
    image
}

//! What Slurm looks for in a plug-in, and what the plug-in calls.
#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_void};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{LIBRARY, preload_list, release_of};

#[cfg(target_arch = "x86_64")]
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
#[cfg(target_arch = "aarch64")]
const LOADER: &str = "/lib/ld-linux-aarch64.so.1";

/// The kernel's limit on one variable.
const MAX_VALUE: usize = 128 * 1024;

type Spank = *mut c_void;

unsafe extern "C" {
    fn spank_getenv(spank: Spank, name: *const c_char, value: *mut c_char, len: c_int) -> c_int;
    fn spank_setenv(spank: Spank, name: *const c_char, value: *const c_char, force: c_int)
    -> c_int;
    fn spank_unsetenv(spank: Spank, name: *const c_char) -> c_int;
}

#[unsafe(no_mangle)]
static plugin_name: [u8; 7] = *b"rocecc\0";
#[unsafe(no_mangle)]
static plugin_type: [u8; 6] = *b"spank\0";
/// Slurm loads only plug-ins that were built for its own release. This one uses only three calls
/// that are alike in all releases, so it names whichever loads it, and one package serves them all.
#[unsafe(no_mangle)]
static plugin_version: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = name_slurms_release;

extern "C" fn name_slurms_release() {
    // SAFETY: the symbol is null or Slurm's `long slurm_api_version(void)`.
    let api_version: Option<extern "C" fn() -> c_long> = unsafe {
        std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"slurm_api_version".as_ptr()))
    };
    if let Some(api_version) = api_version {
        let (year, month) = release_of(api_version() as u32 >> 16 & 0xff);
        plugin_version.store(year << 16 | month << 8, Relaxed);
    }
}

/// Whether the library is there, and finds the glibc and the other libraries that it needs.
fn can_load() -> bool {
    let mut loader = Command::new(LOADER);
    loader.args(["--list", LIBRARY]).env_clear().stdout(Stdio::null()).stderr(Stdio::null());
    loader.status().is_ok_and(|status| status.success())
}

/// Runs as the user, in the task's container if an earlier plug-in has entered one. It never fails.
#[unsafe(no_mangle)]
extern "C" fn slurm_spank_task_init(spank: Spank, _: c_int, _: *mut *mut c_char) -> c_int {
    let (name, mut value) = (c"LD_PRELOAD".as_ptr(), vec![0_u8; MAX_VALUE]);
    // SAFETY: the handle is Slurm's own, and the buffer has the stated length. It stays empty if the
    // variable is unset.
    unsafe { spank_getenv(spank, name, value.as_mut_ptr().cast(), MAX_VALUE as c_int) };
    let Some(inherited) = CStr::from_bytes_until_nul(&value).ok().and_then(|it| it.to_str().ok())
    else {
        return 0;
    };
    let can_load = can_load();
    let list = CString::new(preload_list(inherited, can_load)).unwrap_or_default();
    // SAFETY: the handle is Slurm's own, and Slurm copies the strings.
    unsafe {
        match list.is_empty() {
            true => spank_unsetenv(spank, name),
            false => spank_setenv(spank, name, list.as_ptr(), 1),
        };
        if can_load {
            // It forbids the pacer's thread, so the job would run unpaced.
            spank_unsetenv(spank, c"MLX5_SINGLE_THREADED".as_ptr());
        }
    }
    0
}

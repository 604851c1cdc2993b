//! The library's threads, which must not keep a process alive. One whose main thread has called
//! `pthread_exit` ends with its last thread, and ours would be the last.

use nix::sys::signal::{SigSet, SigmaskHow};
use std::ffi::c_void;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::JoinHandle;
use std::time::Duration;

const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Each pacer thread counts itself while it runs, so their difference is never too high.
static STARTED: AtomicU32 = AtomicU32::new(0);
static ENDED: AtomicU32 = AtomicU32::new(0);
static HAS_MAIN_EXITED: AtomicBool = AtomicBool::new(false);
static IS_WATCHED: AtomicBool = AtomicBool::new(false);

pub fn spawn_pacer(body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    spawn("rocecc-pacer", || {
        STARTED.fetch_add(1, SeqCst);
        watch_if_needed();
        body();
        ENDED.fetch_add(1, SeqCst);
    })
}

/// The program's signals are for the program's threads.
fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new().name(name.into()).spawn(body);
    let _ = mask.thread_set_mask();
    thread
}

/// Call it on the main thread: when the library is loaded, and in the child of a fork.
pub extern "C" fn adopt_main_thread() {
    extern "C" fn on_exit(_: *mut c_void) {
        HAS_MAIN_EXITED.store(true, SeqCst);
        watch_if_needed();
    }
    ENDED.store(STARTED.load(SeqCst), SeqCst);
    HAS_MAIN_EXITED.store(false, SeqCst);
    IS_WATCHED.store(false, SeqCst);
    // A key's destructor runs at `pthread_exit`, and not at `exit`.
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    // SAFETY: `key` is writable, the value is never read, and this library is never unloaded.
    unsafe {
        let mut key = 0;
        let create = || (libc::pthread_key_create(&mut key, Some(on_exit)) == 0).then_some(key);
        if let Some(key) = *KEY.get_or_init(create) {
            libc::pthread_setspecific(key, std::ptr::dangling());
        }
    }
}

fn pacers() -> (u32, u32) {
    (STARTED.load(SeqCst), ENDED.load(SeqCst))
}

fn watch_if_needed() {
    let (started, ended) = pacers();
    if HAS_MAIN_EXITED.load(SeqCst) && started != ended && !IS_WATCHED.swap(true, SeqCst) {
        let _ = spawn("rocecc-exit", exit_after_the_program);
    }
}

/// The pacers go on meanwhile, since exit handlers may still post, or close their devices.
fn exit_after_the_program() {
    loop {
        std::thread::sleep(CHECK_INTERVAL);
        let (before @ (started, ended), threads) = (pacers(), threads_beside_an_exited_main());
        if started == ended {
            IS_WATCHED.store(false, SeqCst);
            return watch_if_needed();
        }
        if threads == Some(started.wrapping_sub(ended).wrapping_add(1)) && pacers() == before {
            break;
        }
    }
    // Exit handlers must be as easy to interrupt as on the program's last thread.
    let _ = SigSet::empty().thread_set_mask();
    std::process::exit(0);
}

/// The fields are those of proc_pid_stat(5), from the third on.
fn threads_beside_an_exited_main() -> Option<u32> {
    let stat = std::fs::read("/proc/self/stat").ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    let is_zombie = fields.next()? == "Z";
    fields.nth(16)?.parse::<u32>().ok()?.checked_sub(1).filter(|_| is_zombie)
}

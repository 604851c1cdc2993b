//! How programs come to call the hooks.
//!
//! One that is linked to libibverbs finds these symbols first, because the library is preloaded.
//! One that opens libibverbs by name, as NCCL does, is handed this library instead. That depends
//! on libibverbs, so a search of it finds the hooks, and then all the rest.

use super::{channel, context, cq, qp};
use std::arch::{global_asm, naked_asm};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

macro_rules! jump {
    () => {
        cfg_select! {
            target_arch = "x86_64" => "jmp",
            target_arch = "aarch64" => "b",
        }
    };
}

/// Exports each hook under the version of libibverbs' own symbol, without which `dlvsym` would
/// pass it over. A version can only be given in the object file that defines the symbol.
macro_rules! export {
    ($($version:literal: $($module:ident::$name:ident),*;)*) => {$($(
        global_asm!(
            ".pushsection .text",
            ".p2align 4",
            concat!(".globl rocecc_", stringify!($name)),
            concat!(".type rocecc_", stringify!($name), ", %function"),
            concat!("rocecc_", stringify!($name), ": ", jump!(), " {}"),
            concat!(".symver rocecc_", stringify!($name), ", ", stringify!($name), "@@", $version),
            ".popsection",
            sym $module::$name,
        );
    )*)*};
}

export! {
    "IBVERBS_1.0": channel::ibv_create_comp_channel, channel::ibv_destroy_comp_channel;
    "IBVERBS_1.1": context::ibv_open_device, context::ibv_close_device, channel::ibv_get_cq_event,
        cq::ibv_create_cq, cq::ibv_resize_cq, cq::ibv_destroy_cq,
        qp::ibv_create_qp, qp::ibv_modify_qp, qp::ibv_query_qp, qp::ibv_destroy_qp;
    "IBVERBS_1.10": context::ibv_import_device;
}

/// Jumps to the real `dlopen`, and does not call it: it finds whose search path to use from its
/// return address, which must stay the program's.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    cfg_select! {
        target_arch = "x86_64" => naked_asm!(
            "push rsi", "call {}", "pop rsi", "mov rdi, rax", "jmp rdx", sym redirect
        ),
        target_arch = "aarch64" => naked_asm!(
            "stp x1, x30, [sp, #-16]!", "bl {}", "mov x16, x1", "ldp x1, x30, [sp], #16", "br x16",
            sym redirect
        ),
    }
}

/// Comes back in two registers.
#[repr(C)]
struct Redirection {
    name: *const c_char,
    dlopen: *mut c_void,
}

unsafe extern "C" fn redirect(mut name: *const c_char) -> Redirection {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    // SAFETY: the names end in NUL, and the loader fills `own` with a path that it keeps.
    unsafe {
        if NEXT.load(Relaxed).is_null() {
            NEXT.store(libc::dlsym(libc::RTLD_NEXT, c"dlopen".as_ptr()), Relaxed);
        }
        let mut own: libc::Dl_info = std::mem::zeroed();
        if !name.is_null()
            && [c"libibverbs.so", c"libibverbs.so.1"].contains(&CStr::from_ptr(name))
            && libc::dladdr(redirect as *const c_void, &mut own) != 0
        {
            name = own.dli_fname;
        }
    }
    let dlopen = NEXT.load(Relaxed);
    Redirection { name, dlopen }
}

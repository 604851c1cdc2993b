//! How programs come to call the hooks.
//!
//! One that is linked to libibverbs or libmlx5 finds these symbols first, because the library is
//! preloaded. One that opens either with `dlopen`, as NCCL does, is handed a [`stand_in`].

use super::{async_event, channel, context, cq, mlx5, process, qp, stand_in};
use crate::provider::{Dlopen, real_dlopen};
use ibverbs_sys::{ibv_comp_channel, ibv_context, ibv_cq};
use std::arch::{global_asm, naked_asm};
use std::ffi::{CStr, c_char, c_int, c_void};

macro_rules! jump {
    () => {
        cfg_select! {
            target_arch = "x86_64" => "jmp",
            target_arch = "aarch64" => "b",
        }
    };
}

/// Exports each hook under the version of the real symbol, without which `dlvsym` would pass it
/// over. A version can only be given in the object file that defines the symbol.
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
        async_event::ibv_get_async_event, self::ibv_create_cq, cq::ibv_resize_cq, cq::ibv_destroy_cq,
        qp::ibv_create_qp, qp::ibv_modify_qp, qp::ibv_query_qp, qp::ibv_destroy_qp;
    "IBVERBS_1.10": context::ibv_import_device;
    "MLX5_1.1": mlx5::mlx5dv_create_cq;
    "MLX5_1.2": mlx5::mlx5dv_init_obj;
    "MLX5_1.3": mlx5::mlx5dv_create_qp;
    "MLX5_1.7": mlx5::mlx5dv_open_device, mlx5::mlx5dv_devx_obj_create;
}

/// Passes on its return address as a sixth argument.
#[unsafe(naked)]
unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    size: c_int,
    user: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    cfg_select! {
        target_arch = "x86_64" => naked_asm!("mov r9, [rsp]", "jmp {}", sym cq::create_for),
        target_arch = "aarch64" => naked_asm!("mov x5, x30", "b {}", sym cq::create_for),
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = process::on_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = process::on_exit;

/// AddressSanitizer refuses to start behind a preloaded library, in case that replaces `malloc`.
/// This one does not.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[unsafe(no_mangle)]
extern "C-unwind" fn exit(status: c_int) -> ! {
    process::exit(status)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cancel(thread: libc::pthread_t) -> c_int {
    // SAFETY: the program's argument.
    unsafe { process::cancel(thread) }
}

/// For any other library it jumps to the real `dlopen`, and does not call it: that finds whose
/// search path to use from its return address, which must stay the program's.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    cfg_select! {
        target_arch = "x86_64" => naked_asm!(
            "push rdi", "push rsi", "push rsi", "call {}", "pop rsi", "pop rsi", "pop rdi",
            "test rax, rax", "jz 2f", "ret", "2:", "jmp rdx",
            sym intercept
        ),
        target_arch = "aarch64" => naked_asm!(
            "stp x0, x1, [sp, #-32]!", "str x30, [sp, #16]", "bl {}",
            "mov x17, x0", "mov x16, x1", "ldr x30, [sp, #16]", "ldp x0, x1, [sp], #32",
            "cbz x17, 2f", "mov x0, x17", "ret", "2:", "br x16",
            sym intercept
        ),
    }
}

/// Comes back in two registers.
#[repr(C)]
struct Interception {
    /// Null if the call is to go on.
    handle: *mut c_void,
    dlopen: Dlopen,
}

unsafe extern "C" fn intercept(name: *const c_char, flags: c_int) -> Interception {
    // SAFETY: the program's argument, which ends in NUL unless it is null.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    let handle = name.and_then(|name| stand_in::open(name, flags));
    Interception { handle: handle.unwrap_or_default(), dlopen: real_dlopen() }
}

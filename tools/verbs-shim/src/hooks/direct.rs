//! libmlx5's calls that reach the NIC past verbs. What goes that way cannot be paced, only named.

use super::cq::Plan;
use crate::notes;
use ibverbs_sys::{ibv_context, ibv_cq_ex, ibv_cq_init_attr_ex};
use nix::errno::Errno;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

/// In the mask of `mlx5dv_init_obj`.
const QP_OBJECT: u64 = 1;
/// The firmware's commands that create a QP or a DC target.
const CREATE_COMMANDS: [u16; 2] = [0x500, 0x710];

/// libmlx5's own function. It is often loaded by a plug-in, out of the reach of `RTLD_NEXT`.
///
/// # Safety
///
/// `F` is the function's type.
unsafe fn next<F>(name: &CStr) -> Option<F> {
    // SAFETY: the names end in NUL, and the caller's promise. The reference that `dlopen` takes
    // is kept, so the function stays.
    unsafe {
        let mut function = libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
        if function.is_null() {
            let library =
                libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
            if !library.is_null() {
                function = libc::dlsym(library, name.as_ptr());
            }
        }
        if function.is_null() {
            Errno::EOPNOTSUPP.set();
        }
        (!function.is_null()).then(|| std::mem::transmute_copy(&function))
    }
}

fn report(how: &str) {
    notes::witness();
    notes::unpaced(how, "it bypasses verbs. For UCX, set UCX_TLS=rc_v,ud_v,sm,self");
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_devx_obj_create(
    context: *mut ibv_context,
    command: *const u8,
    len: usize,
    answer: *mut c_void,
    room: usize,
) -> *mut c_void {
    type Create =
        unsafe extern "C" fn(*mut ibv_context, *const u8, usize, *mut c_void, usize) -> *mut c_void;
    // SAFETY: the program's arguments. A command that worked begins with its opcode.
    unsafe {
        let create = next::<Create>(c"mlx5dv_devx_obj_create");
        let object =
            create.map_or(null_mut(), |create| create(context, command, len, answer, room));
        if !object.is_null() && CREATE_COMMANDS.contains(&u16::from_be_bytes(*command.cast())) {
            report("traffic of QPs made with DEVX");
        }
        object
    }
}

/// Hands out a queue's memory, to the program or to its GPU.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_init_obj(objects: *mut c_void, mask: u64) -> c_int {
    type Init = unsafe extern "C" fn(*mut c_void, u64) -> c_int;
    // SAFETY: the program's arguments.
    let errno = unsafe {
        next::<Init>(c"mlx5dv_init_obj").map_or(libc::EOPNOTSUPP, |init| init(objects, mask))
    };
    if errno == 0 && mask & QP_OBJECT != 0 {
        report("traffic written straight to the NIC's queues");
    }
    errno
}

/// The kernel would refuse the descriptor that the program holds for a channel.
#[unsafe(no_mangle)]
unsafe extern "C" fn mlx5dv_create_cq(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
    vendors: *mut c_void,
) -> *mut ibv_cq_ex {
    type Create = unsafe extern "C" fn(
        *mut ibv_context,
        *mut ibv_cq_init_attr_ex,
        *mut c_void,
    ) -> *mut ibv_cq_ex;
    // SAFETY: the program's arguments, with a channel of the same context in place of its own.
    unsafe {
        let Some(create) = next::<Create>(c"mlx5dv_create_cq") else {
            return null_mut();
        };
        let channel = (*attr).channel;
        let Some(mut plan) = Plan::new(context, 0, channel).filter(|_| !channel.is_null()) else {
            return create(context, attr, vendors);
        };
        (*attr).channel = &mut plan.channel;
        let cq = create(context, attr, vendors);
        (*attr).channel = channel;
        plan.attach(cq.cast());
        cq
    }
}

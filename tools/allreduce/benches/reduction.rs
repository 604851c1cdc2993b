//! The reduction kernels, natively, beside memcpy, a scalar loop and Open MPI.
#![allow(unsafe_code)]

use half::{bf16, f16};
use nix::time::{ClockId, clock_gettime};
use rocecc_core::bench::Row;
use rocecc_core::collective::{DataType, Instructions, Kernel, Operation};
use std::ffi::{CStr, c_int, c_void};
use std::hint::black_box;
use std::time::Duration;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Two vectors of the first size fit in any L2 cache, and of the second in no L3.
const IN_CACHE: usize = 64 << 10;
const OUT_OF_CACHE: usize = 256 << 20;
const REPEATS: usize = 31;
const LEAST_TIME: Duration = Duration::from_millis(4);

type Fold<'a> = &'a dyn Fn(&mut [u8], &[u8]);

fn main() {
    let (mpi, with) = (OpenMpi::load(), Instructions::best());
    let mut vectors = Vectors::new();
    for &data in DataType::ALL {
        let kernel = Kernel::new(with, data, Operation::Sum, 1);
        let ours: Fold = &|out, other| kernel.fold(out, other);
        let mut compare = |size, peer_name: &str, peer: Fold, least: f64| {
            let place = if size == IN_CACHE { "in cache" } else { "out of cache" };
            let name = format!("{data} sum {place}, {with}, beside {peer_name} (native)");
            let [ours, peer] = vectors.race(size, [ours, peer]);
            let target =
                if least > 0.0 { format!("at least {least} times") } else { "none".into() };
            let holds = |ours, peer| ours >= least * peer;
            println!("{}", Row::from_samples(name, "GB/s", (&ours, &peer), &target, holds).line());
        };
        compare(OUT_OF_CACHE, "memcpy of as much traffic", &copy_as_much, 0.9);
        if let Some(peer) = mpi.sum(data) {
            compare(IN_CACHE, "MPI_Reduce_local", &peer, 0.95);
            compare(OUT_OF_CACHE, "MPI_Reduce_local", &peer, 0.95);
        }
        let scalar: Fold = match data {
            DataType::F32 => &|out, other| scalar_sum::<f32>(out, other),
            DataType::F16 => &|out, other| scalar_sum::<f16>(out, other),
            DataType::Bf16 => &|out, other| scalar_sum::<bf16>(out, other),
            _ => continue,
        };
        compare(IN_CACHE, "a scalar loop", scalar, 1.0);
        if data == DataType::F32 {
            compare(IN_CACHE, "memcpy", &|out, other| out.copy_from_slice(other), 0.0);
            compare(OUT_OF_CACHE, "memcpy", &|out, other| out.copy_from_slice(other), 0.0);
        }
    }
}

/// A reduction in place reads two vectors and writes one. A large memcpy reads one and writes one,
/// so one and a half of them move as many bytes.
fn copy_as_much(out: &mut [u8], other: &[u8]) {
    let half = out.len() / 2;
    out.copy_from_slice(other);
    black_box(out)[..half].copy_from_slice(&other[..half]);
}

/// Other programs' time slices are not the kernel's time.
fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap().into()
}

fn scalar_sum<T>(out: &mut [u8], other: &[u8])
where
    T: std::ops::AddAssign + Copy + FromBytes + IntoBytes + Immutable,
{
    let (out, other) = (<[T]>::mut_from_bytes(out).unwrap(), <[T]>::ref_from_bytes(other).unwrap());
    for (out, other) in out.iter_mut().zip(other) {
        // SAFETY: it is a reference. Being volatile keeps the loop from being vectorised.
        *out += unsafe { std::ptr::read_volatile(other) };
    }
}

struct Vectors(Vec<u8>);

impl Vectors {
    /// Every type reads these bytes as an ordinary number: not zero, subnormal or NaN.
    fn new() -> Self {
        Self(vec![0x3c; 2 * OUT_OF_CACHE + 4096])
    }

    /// The result's GB/s in each repeat. The two take turns, so that both meet the same noise.
    fn race(&mut self, size: usize, folds: [Fold; 2]) -> [Vec<f64>; 2] {
        let page = self.0.as_ptr().align_offset(4096);
        let (out, other) = self.0[page..][..2 * size].split_at_mut(size);
        let mut rates = [vec![], vec![]];
        for turn in 0..2 * REPEATS {
            let (start, mut bytes) = (cpu_time(), 0);
            while cpu_time() - start < LEAST_TIME {
                for _ in 0..(16 * IN_CACHE).div_ceil(size) {
                    folds[turn % 2](black_box(out), black_box(other));
                    bytes += size;
                }
            }
            rates[turn % 2].push(bytes as f64 / (cpu_time() - start).as_secs_f64() / 1e9);
        }
        out.fill(0x3c);
        rates
    }
}

/// Loaded at run time, so that building needs no MPI.
struct OpenMpi(*mut c_void);

impl OpenMpi {
    fn load() -> Self {
        // SAFETY: there is one thread, and the signature is that of mpi.h.
        unsafe {
            std::env::set_var("OMPI_MCA_ess_singleton_isolated", "1");
            std::env::set_var("OMPI_MCA_pml", "ob1");
            std::env::set_var("OMPI_MCA_btl", "self");
            let this =
                Self(libc::dlopen(c"libmpi.so.40".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL));
            assert!(!this.0.is_null(), "Open MPI is missing: run scripts/setup.sh test-all");
            let init: extern "C" fn(usize, usize) -> c_int =
                std::mem::transmute(this.symbol(c"MPI_Init"));
            assert_eq!(init(0, 0), 0, "MPI_Init");
            this
        }
    }

    fn symbol(&self, name: &CStr) -> *mut c_void {
        // SAFETY: the library is open.
        let symbol = unsafe { libc::dlsym(self.0, name.as_ptr()) };
        assert!(!symbol.is_null(), "Open MPI has no {name:?}");
        symbol
    }

    /// `None` for the types that MPI lacks.
    fn sum(&self, data: DataType) -> Option<impl Fn(&mut [u8], &[u8])> {
        type ReduceLocal =
            unsafe extern "C" fn(*const u8, *mut u8, c_int, *mut c_void, *mut c_void) -> c_int;
        let kind = self.symbol(match data {
            DataType::I8 => c"ompi_mpi_int8_t",
            DataType::U8 => c"ompi_mpi_uint8_t",
            DataType::I32 => c"ompi_mpi_int32_t",
            DataType::U32 => c"ompi_mpi_uint32_t",
            DataType::I64 => c"ompi_mpi_int64_t",
            DataType::U64 => c"ompi_mpi_uint64_t",
            DataType::F32 => c"ompi_mpi_float",
            DataType::F64 => c"ompi_mpi_double",
            DataType::F16 | DataType::Bf16 => return None,
        });
        let sum = self.symbol(c"ompi_mpi_op_sum");
        // SAFETY: the signature is that of mpi.h.
        let reduce: ReduceLocal = unsafe { std::mem::transmute(self.symbol(c"MPI_Reduce_local")) };
        Some(move |out: &mut [u8], other: &[u8]| {
            let count = (out.len().min(other.len()) / data.size()) as c_int;
            // SAFETY: both vectors hold `count` elements.
            assert_eq!(unsafe { reduce(other.as_ptr(), out.as_mut_ptr(), count, kind, sum) }, 0);
        })
    }
}

//! The types and operations of a reduction.

use half::{bf16, f16};
use std::fmt;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A number that can be reduced.
pub trait Element: Copy + FromBytes + IntoBytes + Immutable {
    const TYPE: DataType;
}

macro_rules! data_types {
    ($($variant:ident $rust:ident $name:literal,)*) => {
        /// The type of a vector's elements. It prints as nccl-tests names it.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum DataType { $($variant),* }

        impl DataType {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// In bytes.
            pub fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$rust>()),* }
            }

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// The name of the Rust type.
            pub fn short_name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($rust)),* }
            }
        }

        $(impl Element for $rust { const TYPE: DataType = DataType::$variant; })*
    };
}

data_types! {
    I8 i8 "int8",
    U8 u8 "uint8",
    I32 i32 "int32",
    U32 u32 "uint32",
    I64 i64 "int64",
    U64 u64 "uint64",
    F16 f16 "half",
    F32 f32 "float",
    F64 f64 "double",
    Bf16 bf16 "bfloat16",
}

/// Integers wrap round. `Min` and `Max` pass over a NaN. `Avg` is the sum, in the element's own
/// type, divided by the number of ranks; for integers it rounds towards zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operation {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
}

impl Operation {
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];

    pub fn name(self) -> &'static str {
        ["sum", "prod", "max", "min", "avg"][self as usize]
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

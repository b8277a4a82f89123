//! Element types, and how one element is read from unaligned bytes.

use bytemuck::{NoUninit, pod_read_unaligned as read};
use half::{bf16, f16};

/// The type of an array's elements. Log-probs and logits are floats; a mask may be any of these.
// The discriminants are the `DType` codes of kernels/common.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    /// `u8`.
    U8,
    /// `i8`.
    I8,
    /// `u16`.
    U16,
    /// `i16`.
    I16,
    /// `u32`.
    U32,
    /// `i32`.
    I32,
    /// `u64`.
    U64,
    /// `i64`.
    I64,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
}

impl DType {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether this is one of the four float types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// For a float type, the binary digits of its precision. It holds every integer up to 2 to that power.
    pub const fn float_digits(self) -> Option<u32> {
        match self {
            Self::BF16 => Some(half::bf16::MANTISSA_DIGITS),
            Self::F16 => Some(half::f16::MANTISSA_DIGITS),
            Self::F32 => Some(f32::MANTISSA_DIGITS),
            Self::F64 => Some(f64::MANTISSA_DIGITS),
            _ => None,
        }
    }

    /// Whether this is an integer type. `Bool` is not one.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, Self::Bool)
    }

    /// The element that `bytes` holds. Exact for floats, and for integers up to 2^53.
    pub(crate) fn number(self, bytes: &[u8]) -> f64 {
        match self {
            Self::F16 => read::<f16>(bytes).to_f64(),
            Self::BF16 => read::<bf16>(bytes).to_f64(),
            Self::F32 => read::<f32>(bytes).into(),
            Self::F64 => read(bytes),
            _ => self.integer(bytes) as f64,
        }
    }

    /// The element that `bytes` holds, for a type that is not a float.
    #[inline(always)]
    pub(crate) fn integer(self, bytes: &[u8]) -> i128 {
        match self {
            Self::I8 => read::<i8>(bytes).into(),
            Self::U16 => read::<u16>(bytes).into(),
            Self::I16 => read::<i16>(bytes).into(),
            Self::U32 => read::<u32>(bytes).into(),
            Self::I32 => read::<i32>(bytes).into(),
            Self::U64 => read::<u64>(bytes).into(),
            Self::I64 => read::<i64>(bytes).into(),
            _ => read::<u8>(bytes).into(),
        }
    }

    /// The bits of the value 1, and the bits that may be set in a 0 (a float's sign).
    pub(crate) const fn mask_bits(self) -> (u64, u64) {
        match self {
            Self::F16 => (0x3c00, 1 << 15),
            Self::BF16 => (0x3f80, 1 << 15),
            Self::F32 => (0x3f80_0000, 1 << 31),
            Self::F64 => (0x3ff0 << 48, 1 << 63),
            _ => (1, 0),
        }
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that an array can hold.
pub trait Element: NoUninit {
    /// Its [`DType`].
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })*
    };
}
elements!(bool => Bool, u8 => U8, i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

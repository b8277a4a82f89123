//! The CPU path's instruction sets, and the loads that its kernels share.

use std::fmt;
use std::str::FromStr;

use fearless_simd::{Level, f32x16, prelude::*, u8x32, u8x64, u16x16, u32x16};

use crate::{DType, Error, Result};

/// An instruction set that this machine has. Holding one proves that.
///
/// ```
/// use frontier_opd::SimdLevel;
///
/// let names: Vec<_> = SimdLevel::available().iter().map(SimdLevel::to_string).collect();
/// assert_eq!(names[0], SimdLevel::best().to_string());
/// assert_eq!(names[0].parse::<SimdLevel>()?.to_string(), names[0]);
/// # Ok::<(), frontier_opd::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct SimdLevel(pub(crate) Level);

impl SimdLevel {
    /// The widest one.
    pub fn best() -> Self {
        Self(Level::new())
    }

    /// All of them, widest first.
    pub fn available() -> Vec<Self> {
        let best = Level::new();
        #[cfg(target_arch = "x86_64")]
        let levels =
            [best.as_avx512().map(Level::Avx512), best.as_avx2().map(Level::Avx2), best.as_sse2().map(Level::Sse2)];
        #[cfg(not(target_arch = "x86_64"))]
        let levels = [Some(best)];
        levels.into_iter().flatten().map(Self).collect()
    }

    /// The one that the environment variable `FRONTIER_OPD_SIMD` names or, without it, the widest.
    pub(crate) fn by_default() -> Result<Self> {
        match std::env::var("FRONTIER_OPD_SIMD") {
            Ok(name) if !name.is_empty() => {
                name.parse().map_err(|error| Error::Argument(format!("FRONTIER_OPD_SIMD: {error}")))
            }
            _ => Ok(Self::best()),
        }
    }

    /// Its place among [`NAMES`].
    pub(crate) fn rank(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(_) => 4,
            #[cfg(target_arch = "x86_64")]
            Level::Avx2(_) => 3,
            #[cfg(target_arch = "x86_64")]
            Level::Sse4_2(_) | Level::Sse2(_) => 2,
            #[cfg(target_arch = "aarch64")]
            Level::Neon(_) => 1,
            _ => 0,
        }
    }
}

const NAMES: [&str; 5] = ["portable", "neon", "sse2", "avx2", "avx512"];

impl FromStr for SimdLevel {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let levels = Self::available();
        levels.iter().copied().find(|level| NAMES[level.rank()] == name).ok_or_else(|| {
            let names: Vec<_> = levels.iter().map(Self::to_string).collect();
            Error::Argument(format!("this machine has no instruction set {name:?}: it has {}", names.join(", ")))
        })
    }
}

impl fmt::Display for SimdLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[self.rank()])
    }
}

/// `dispatch!(level, simd => expression)` compiles the expression for each instruction set, and runs the one for `level`.
///
/// Unlike the macro of `fearless_simd`, it has no copy for SSE4.2, which would only lengthen every build.
macro_rules! dispatch {
    ($level:expr, $simd:ident => $work:expr) => {{
        #[cfg(target_arch = "x86_64")]
        let result = match $level {
            fearless_simd::Level::Avx512($simd) => fearless_simd::Simd::vectorize($simd, #[inline(always)] || $work),
            fearless_simd::Level::Avx2($simd) => fearless_simd::Simd::vectorize($simd, #[inline(always)] || $work),
            level => {
                let $simd = level.as_sse2().expect("every x86-64 CPU has SSE2");
                fearless_simd::Simd::vectorize($simd, #[inline(always)] || $work)
            }
        };
        #[cfg(not(target_arch = "x86_64"))]
        let result = fearless_simd::dispatch!($level, $simd => $work);
        result
    }};
}
pub(crate) use dispatch;

/// Whether `mul_add` rounds once, and not twice.
#[inline(always)]
pub(crate) fn has_fused_multiply_add<S: Simd>() -> bool {
    cfg!(target_arch = "aarch64") || cfg!(target_arch = "x86_64") && S::f32s::LEN >= 8
}

/// Bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// Asks for the cache lines of `memory[offset..][..len]`, which need not lie inside it, in the second-level cache.
#[inline(always)]
pub(crate) fn prefetch(memory: &[u8], offset: usize, len: usize) {
    prefetch_to::<2>(memory, offset, len);
}

/// The same in the first-level cache.
#[inline(always)]
pub(crate) fn prefetch_to_l1(memory: &[u8], offset: usize, len: usize) {
    prefetch_to::<1>(memory, offset, len);
}

/// Asks for `elements[first..][..count]`, which need not lie inside the slice, in the first-level cache.
#[inline(always)]
pub(crate) fn prefetch_elements<T: bytemuck::Pod>(elements: &[T], first: usize, count: usize) {
    prefetch_to::<1>(bytemuck::cast_slice(elements), first * size_of::<T>(), count * size_of::<T>());
}

#[inline(always)]
fn prefetch_to<const LEVEL: u8>(memory: &[u8], offset: usize, len: usize) {
    for line in 0..len.div_ceil(LINE) {
        let _address = memory.as_ptr().wrapping_add(offset + line * LINE);
        // SAFETY: every x86-64 CPU has SSE, and a prefetch of any address is harmless.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
            match LEVEL {
                1 => _mm_prefetch::<_MM_HINT_T0>(_address.cast()),
                _ => _mm_prefetch::<_MM_HINT_T1>(_address.cast()),
            }
        }
    }
}

/// The vector of the machine's own width that starts `bytes`.
#[inline(always)]
pub(crate) fn load_native<S: Simd, V: SimdBase<S>>(simd: S, bytes: &[u8]) -> V {
    V::from_bytes(V::ByteVector::from_slice(simd, &bytes[..V::ByteVector::LEN]))
}

/// The vector of the machine's own width that starts at lane `first` of a 512-bit one. It costs no instruction.
#[inline(always)]
pub(crate) fn native_part<S: Simd, V: SimdBase<S>>(wide: impl SimdBase<S, Element = V::Element>, first: usize) -> V {
    V::from_slice(wide.token(), &wide.as_slice()[first..][..V::LEN])
}

/// The first sixteen f16, bf16 or f32 values of `bytes`.
#[inline(always)]
pub(crate) fn load_floats<S: Simd>(simd: S, dtype: DType, bytes: &[u8]) -> f32x16<S> {
    match dtype {
        DType::BF16 => (widen(load_halves(simd, bytes)) << 16).bitcast(),
        DType::F16 => from_f16(load_halves(simd, bytes)),
        _ => u8x64::from_slice(simd, &bytes[..64]).bitcast(),
    }
}

#[inline(always)]
fn load_halves<S: Simd>(simd: S, bytes: &[u8]) -> u16x16<S> {
    u8x32::from_slice(simd, &bytes[..32]).bitcast()
}

#[inline(always)]
fn widen<S: Simd>(halves: u16x16<S>) -> u32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = halves.simd.level().as_avx512() {
        return x86::widen_avx512(avx512, halves.into()).simd_into(halves.simd);
    }
    let (low, high) = halves.widen();
    low.combine(high)
}

#[inline(always)]
pub(crate) fn from_f16<S: Simd>(halves: u16x16<S>) -> f32x16<S> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = halves.simd.level().as_avx512() {
        return x86::f16_avx512(avx512, halves.into()).simd_into(halves.simd);
    } else if let Some(avx2) = halves.simd.level().as_avx2() {
        let (low, high) = halves.split();
        let low: fearless_simd::f32x8<S> = x86::f16_avx2(avx2, low.into()).simd_into(halves.simd);
        return low.combine(x86::f16_avx2(avx2, high.into()));
    }
    // With no instruction for it: move the exponent to f32's bias, and mend its lowest and highest values.
    let bits = widen(halves);
    let magnitude = bits & 0x7fff;
    let normal = (magnitude << 13) + (112 << 23);
    let subnormal = magnitude.cast_signed().to_float::<f32x16<S>>() * (1.0 / (1 << 24) as f32);
    let finite = magnitude.simd_lt(0x400).select(subnormal.bitcast(), normal);
    (magnitude.simd_lt(0x7c00).select(finite, normal | 0x7f80_0000) | ((bits & 0x8000) << 16)).bitcast()
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::kernel;

    kernel!(
        #[inline(always)]
        pub fn widen_avx512(avx512: Avx512, halves: __m256i) -> __m512i {
            _mm512_cvtepu16_epi32(halves)
        }
    );
    kernel!(
        #[inline(always)]
        pub fn f16_avx512(avx512: Avx512, halves: __m256i) -> __m512 {
            _mm512_cvtph_ps(halves)
        }
    );
    kernel!(
        #[inline(always)]
        pub fn f16_avx2(avx2: Avx2, halves: __m128i) -> __m256 {
            _mm256_cvtph_ps(halves)
        }
    );
}

//! The kernels' argument structs, field for field as in kernels/. Pointers are `u64`.

use super::DeviceView;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Array {
    data: u64,
    bytes: usize,
    pitch: usize,
    dtype: u32,
    size: u32,
}

impl From<DeviceView<'_>> for Array {
    fn from(view: DeviceView) -> Self {
        let (dtype, size) = (view.dtype as u32, view.dtype.size() as u32);
        Self { data: view.memory.address, bytes: view.memory.len, pitch: view.pitch, dtype, size }
    }
}

#[repr(C)]
pub(super) struct Mask {
    array: Array,
    one: u64,
    sign: u64,
}

/// No mask. The kernels then take `one` for every token's mask value, so it must not be 0.
impl Default for Mask {
    fn default() -> Self {
        Self { array: Array::default(), one: 1, sign: 0 }
    }
}

impl From<DeviceView<'_>> for Mask {
    fn from(view: DeviceView) -> Self {
        let (one, sign) = view.dtype.mask_bits();
        Self { array: view.into(), one, sign }
    }
}

/// Bytes in the kernels' `Totals`.
pub(super) const TOTALS_BYTES: usize = 32;

#[repr(C)]
pub(super) struct Score {
    pub student: Array,
    pub teacher: Array,
    pub index: Array,
    pub mask: Mask,
    pub rows: usize,
    pub columns: usize,
    pub responses: usize,
    pub layout: u32,
    pub team_log2: u32,
    pub outputs: [u64; 4],
    pub gaps: u64,
    pub partials: u64,
    pub parts: u32,
    pub gap_size: u32,
}

#[repr(C)]
pub(super) struct Logits {
    pub logits: u64,
    pub response_pitch: usize,
    pub token_pitch: usize,
    pub ids: Array,
    pub mask: Mask,
    pub tokens: usize,
    pub output: u64,
    pub inverse_temperature: f64,
    pub scale: f32,
    pub vocab: u32,
}

#[repr(C)]
pub(super) struct Read {
    pub arrays: [u64; 3],
    pub ends: [usize; 3],
    pub sink: u64,
}

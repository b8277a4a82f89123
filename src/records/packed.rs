//! The tokens of records that have passed the rules, laid end to end for the scorer.

use crate::{Batch, DType, HostBatch, HostView, Result, View};

#[derive(Default)]
pub(crate) struct Packed {
    /// The student's log-probs, and the teacher's.
    sides: [LogProbs; 2],
    /// 0 or 1 for each token. Past the last response's end, it holds the mask of the record being read.
    mask: Vec<u8>,
    /// Each response's start, and then the end.
    offsets: Vec<u64>,
}

/// Floats in the type that they came in, or in f64 if they came in several.
struct LogProbs {
    dtype: DType,
    bytes: Vec<u8>,
}

impl Default for LogProbs {
    fn default() -> Self {
        Self { dtype: DType::F64, bytes: Vec::new() }
    }
}

impl LogProbs {
    fn view(&self) -> HostView<'_> {
        View::row(&self.bytes, self.dtype)
    }

    fn extend(&mut self, values: HostView, count: usize) {
        if self.bytes.is_empty() && values.dtype.is_float() {
            self.dtype = values.dtype;
        }
        if values.dtype == self.dtype {
            return self.bytes.extend_from_slice(values.bytes(0, 0, count));
        }
        if self.dtype != DType::F64 {
            let narrow = std::mem::take(self);
            self.extend_as_f64(narrow.view(), narrow.view().columns);
        }
        self.extend_as_f64(values, count);
    }

    fn extend_as_f64(&mut self, values: HostView, count: usize) {
        self.bytes.extend((0..count).flat_map(|token| values.number(0, token).to_le_bytes()));
    }
}

impl Packed {
    pub fn responses(&self) -> usize {
        self.offsets.len().saturating_sub(1)
    }

    /// Keeps only the first `responses`.
    pub fn truncate(&mut self, responses: usize) {
        self.offsets.resize(responses + 1, 0);
        let end = self.end();
        self.sides.iter_mut().for_each(|side| side.bytes.truncate(end * side.dtype.size()));
        self.mask.truncate(end);
    }

    pub fn batch(&self) -> Result<HostBatch<'_>> {
        let [student, teacher] = self.sides.each_ref().map(LogProbs::view);
        Batch::packed(student, teacher, View::vector(&self.offsets))?.with_mask(View::vector(&self.mask))
    }

    fn end(&self) -> usize {
        self.offsets.last().map_or(0, |&end| end as usize)
    }

    /// Begins a response of `width` tokens. Returns its mask as bytes, with 2 for a value that is neither 0 nor 1.
    pub(super) fn begin(&mut self, mask: Option<HostView>, width: usize) -> &[u8] {
        fn extend<const SIZE: usize>(out: &mut Vec<u8>, mask: HostView) {
            let (one, sign) = mask.dtype.mask_bits();
            out.extend(mask.bytes(0, 0, mask.columns).as_chunks::<SIZE>().0.iter().map(|element| {
                let mut bytes = [0; 8];
                bytes[..SIZE].copy_from_slice(element);
                let bits = u64::from_le_bytes(bytes);
                2 * u8::from(bits & !sign != 0) - u8::from(bits == one)
            }));
        }
        let start = self.end();
        self.mask.truncate(start);
        match mask {
            None => self.mask.resize(start + width, 1),
            Some(mask) => match mask.dtype.size() {
                1 => self.mask.extend(mask.bytes(0, 0, width).iter().map(|&byte| byte.min(2))),
                2 => extend::<2>(&mut self.mask, mask),
                4 => extend::<4>(&mut self.mask, mask),
                _ => extend::<8>(&mut self.mask, mask),
            },
        }
        &self.mask[start..]
    }

    /// Ends the response with the first `length` values of each side.
    pub(super) fn finish(&mut self, sides: [HostView; 2], length: usize) {
        debug_assert!(!self.offsets.is_empty(), "truncate(0) starts a batch");
        let end = self.end() + length;
        self.sides.iter_mut().zip(sides).for_each(|(side, values)| side.extend(values, length));
        self.mask.truncate(end);
        self.offsets.push(end as u64);
    }

    /// The student's and the teacher's log-prob at one token of the response that was finished last.
    pub(super) fn last_values(&self, token: usize) -> [f64; 2] {
        let start = self.offsets[self.responses() - 1] as usize;
        self.sides.each_ref().map(|side| side.view().number(0, start + token))
    }

    /// The mask of the response that was finished last.
    pub(super) fn last_mask(&self) -> &[u8] {
        &self.mask[self.offsets[self.responses() - 1] as usize..]
    }
}

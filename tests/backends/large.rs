//! Offsets past 2^31 and 2^32. The arrays are mostly pages that nothing touches.

use frontier_opd::bench::synthetic::push;
use frontier_opd::cuda::{Buffer, DeviceMemory, Stream};
use frontier_opd::{Batch, DType, Logits, Memory, OnInvalid, Result, Scores, View, token_logprobs};

use crate::backend::{Backend, on_standin, stream};

on_each_backend!(a_batch_past_2_31_elements, a_row_stride_past_2_31, packed_offsets_past_2_31, logits_past_2_32);

/// A bf16 array of `len` elements, with runs of values at some places, and nothing elsewhere.
struct Sparse {
    len: usize,
    runs: Vec<(usize, Vec<f64>)>,
}

impl Sparse {
    fn bytes(&self) -> impl Iterator<Item = (std::ops::Range<usize>, Vec<u8>)> {
        self.runs.iter().map(|(at, values)| {
            let mut bytes = Vec::new();
            values.iter().for_each(|&value| push(&mut bytes, DType::BF16, value));
            (2 * at..2 * at + bytes.len(), bytes)
        })
    }

    fn on_host(&self) -> Vec<u8> {
        let mut memory = vec![0; 2 * self.len];
        self.bytes().for_each(|(range, bytes)| memory[range].copy_from_slice(&bytes));
        memory
    }

    fn on_gpu(&self, stream: &Stream) -> Buffer {
        let buffer = stream.alloc(2 * self.len).unwrap();
        self.bytes().for_each(|(range, bytes)| stream.write(buffer.memory().slice(range), &bytes).unwrap());
        buffer
    }
}

/// Rows and columns, the row stride, and how the index is used.
struct Shape(usize, usize, usize, Index);
enum Index {
    Lengths,
    Offsets,
    Spans,
}

fn batch<M: Memory>(sides: [M; 2], index: M, &Shape(rows, columns, stride, ref kind): &Shape) -> Result<Batch<M>> {
    let view = |memory| View::strided(memory, DType::BF16, rows, columns, stride);
    let (student, teacher) = (view(sides[0])?, view(sides[1])?);
    match kind {
        Index::Lengths => Batch::padded(student, teacher)?.with_lengths(View::row(index, DType::I64)),
        Index::Offsets => Batch::packed(student, teacher, View::row(index, DType::I64)),
        Index::Spans => {
            Batch::padded(student, teacher)?.with_spans(View::strided(index, DType::I64, index.byte_len() / 24, 3, 3)?)
        }
    }
}

/// The student is -1, -2 and so on for 64 tokens at each of `starts`, and the teacher is -0.5 there.
fn score(backend: &Backend, shape: &Shape, starts: &[usize], index: &[i64]) -> Scores {
    let len = (shape.0 - 1) * shape.2 + shape.1;
    let side = |value: fn(f64) -> f64| {
        let runs = starts.iter().zip(1..).map(|(&at, n)| (at, vec![value(f64::from(n)); 64]));
        Sparse { len, runs: runs.collect() }
    };
    let sides = [side(|n| -n), side(|_| -0.5)];
    if let Backend::Host(_) = backend {
        let sides = sides.map(|side| side.on_host());
        return backend.scores(&batch([&sides[0][..], &sides[1]], bytemuck::cast_slice(index), shape).unwrap());
    }
    let stream = stream();
    let (sides, index) = (sides.map(|side| side.on_gpu(&stream)), stream.upload(index).unwrap());
    let batch: Batch<DeviceMemory> = batch([sides[0].memory(), sides[1].memory()], index.memory(), shape).unwrap();
    stream.response_scores(&batch, OnInvalid::Skip).unwrap()
}

fn a_batch_past_2_31_elements(backends: &[Backend]) {
    let (rows, columns) = (1030, 1 << 22);
    let marked = [0, 511, 512, 513, 1024, 1029];
    let lengths: Vec<i64> = (0..rows).map(|row| if marked.contains(&row) { 64 } else { 0 }).collect();
    for backend in backends.iter().chain(&[Backend::reference()]) {
        let shape = Shape(rows, columns, columns, Index::Lengths);
        let scores = score(backend, &shape, &marked.map(|row| row * columns), &lengths);
        assert_eq!(marked.map(|row| scores.disagreement[row]), [-0.5, -1.5, -2.5, -3.5, -4.5, -5.5], "{backend:?}");
    }
}

fn a_row_stride_past_2_31(backends: &[Backend]) {
    let stride = (1 << 31) + 24;
    for backend in backends.iter().chain(&[Backend::reference()]) {
        let scores = score(backend, &Shape(2, 64, stride, Index::Lengths), &[0, stride], &[64, 64]);
        assert_eq!(scores.disagreement, [-0.5, -1.5], "{backend:?}");
    }
}

/// Spans reach far into one row. Offsets must cover every token, which only the fast backends have time for.
fn packed_offsets_past_2_31(backends: &[Backend]) {
    let far = (1 << 31) + (1 << 24);
    for backend in backends.iter().chain(&[Backend::reference()]) {
        let spans = [0, far as i64, far as i64 + 64];
        let scores = score(backend, &Shape(1, far + 64, 0, Index::Spans), &[far], &spans);
        assert_eq!(scores.disagreement, [-0.5], "{backend:?}");
    }
    let fast = if backends[0].is_cuda() { &backends[..if on_standin() { 0 } else { 2 }] } else { &backends[..1] };
    for backend in fast {
        let offsets: Vec<i64> = (0..=far as i64).step_by(1 << 24).chain([far as i64 + 64]).collect();
        let scores = score(backend, &Shape(1, far + 64, 0, Index::Offsets), &[far], &offsets);
        assert_eq!((scores.disagreement[129], scores.tokens[128]), (-0.5, 1 << 24), "{backend:?}");
    }
}

fn logits_past_2_32(backends: &[Backend]) {
    const VOCAB: usize = 151_936;
    const ROWS: usize = 28_270;
    let marked = [14_134, 14_135, 28_268, 28_269];
    let peaked = |peak: f64| (0..VOCAB).map(|id| if id == VOCAB - 1 { peak } else { 0.0 }).collect();
    let runs = marked.iter().zip(10..).map(|(row, peak)| (row * VOCAB, peaked(f64::from(peak))));
    let sparse = Sparse { len: ROWS * VOCAB, runs: runs.collect() };
    let ids: Vec<i32> = vec![VOCAB as i32 - 1; ROWS];
    let mask: Vec<u8> = (0..ROWS).map(|row| u8::from(marked.contains(&row))).collect();
    fn logits<M: Memory>(memory: M, ids: M, mask: M) -> Logits<M> {
        let logits = Logits::strided(memory, DType::BF16, VOCAB, [0, VOCAB], View::row(ids, DType::I32));
        logits.unwrap().with_mask(View::row(mask, DType::U8)).unwrap()
    }
    for backend in backends.iter().chain(&[Backend::reference()]) {
        let found: Vec<f32> = if let Backend::Host(options) = backend {
            token_logprobs(&logits(&sparse.on_host()[..], bytemuck::cast_slice(&ids), &mask), options).unwrap()
        } else {
            let stream = stream();
            let buffers = [sparse.on_gpu(&stream), stream.upload(&ids).unwrap(), stream.upload(&mask).unwrap()];
            let logits = logits(buffers[0].memory(), buffers[1].memory(), buffers[2].memory());
            stream.download(stream.token_logprobs(&logits, OnInvalid::Raise).unwrap().memory()).unwrap()
        };
        for (row, peak) in marked.into_iter().zip(10..) {
            let expected = f64::from(peak) - (f64::from(peak).exp() + (VOCAB - 1) as f64).ln();
            approx::assert_abs_diff_eq!(f64::from(found[row]), expected, epsilon = 1e-5);
        }
    }
}

//! Lays the same responses out in any dtype, layout, stride and alignment.

use fastrand::Rng;
use frontier_opd::bench::synthetic::{Pattern, log_probs, push};
use frontier_opd::{Batch, DType, DType::*, HostBatch, HostView, Memory, View};

pub const FLOATS: [DType; 4] = [F32, BF16, F16, F64];
pub const INTEGERS: [DType; 6] = [I64, I32, U64, U32, I16, U16];
pub const MASKS: [DType; 13] = [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64];
const JUNK: [f64; 5] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 7.0, -9999.0];

/// Student, teacher and mask value.
pub type Token = [f64; 3];
pub type Response = Vec<Token>;

/// Skewed log-probs, with junk wherever the pattern masks a token.
pub fn response(rng: &mut Rng, len: usize, pattern: Pattern) -> Response {
    let token = |active: bool| match (active, log_probs(rng)) {
        (true, (student, teacher)) => [student, teacher, 1.0],
        (false, _) => masked(rng),
    };
    pattern.draw(&mut Rng::with_seed(len as u64), len).into_iter().map(token).collect()
}

pub fn masked(rng: &mut Rng) -> Token {
    [JUNK[rng.usize(..5)], JUNK[rng.usize(..5)], if rng.u8(..16) == 0 { -0.0 } else { 0.0 }]
}

/// An array that starts `skip` bytes past a 64-byte boundary, and ends with its last element.
pub struct Array {
    buffer: Vec<u8>,
    start: usize,
    dtype: DType,
    shape: (usize, usize),
    stride: usize,
}

impl Array {
    /// `spare` elements of `filler` lie between rows.
    pub fn new(rows: &[Vec<f64>], dtype: DType, skip: usize, spare: usize, filler: f64) -> Self {
        let columns = rows.first().map_or(0, Vec::len);
        let mut buffer = Vec::<u8>::with_capacity(64 + skip + rows.len() * (columns + spare) * dtype.size());
        let start = buffer.as_ptr().align_offset(64) + skip;
        buffer.resize(start, 0xff);
        for (index, row) in rows.iter().enumerate() {
            let between = std::iter::repeat_n(&filler, if index == 0 { 0 } else { spare });
            between.chain(row).for_each(|&value| push(&mut buffer, dtype, value));
        }
        Self { buffer, start, dtype, shape: (rows.len(), columns), stride: columns + spare }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    pub fn over<M: Memory>(&self, memory: M) -> View<M> {
        View::strided(memory, self.dtype, self.shape.0, self.shape.1, self.stride).unwrap()
    }

    pub fn view(&self) -> HostView<'_> {
        self.over(self.bytes())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    PadRight,
    PadLeft,
    Lengths,
    Offsets,
    /// Three responses a row, with active junk between them.
    Spans,
}

pub const LAYOUTS: [Layout; 5] = [Layout::PadRight, Layout::PadLeft, Layout::Lengths, Layout::Offsets, Layout::Spans];

#[derive(Clone, Copy, Debug)]
pub struct Arrangement {
    pub layout: Layout,
    pub sides: [DType; 2],
    /// Without one, masked tokens are left out. The two padded layouts need one.
    pub mask: Option<DType>,
    pub index: DType,
    /// Bytes of misalignment: student, teacher, mask, index.
    pub skips: [usize; 4],
    /// Elements between rows: student, teacher, mask.
    pub spares: [usize; 3],
}

impl Arrangement {
    pub fn plain(layout: Layout, dtype: DType) -> Self {
        Self { layout, sides: [dtype; 2], mask: Some(Bool), index: I64, skips: [0; 4], spares: [0; 3] }
    }

    pub fn random(rng: &mut Rng) -> Self {
        let layout = LAYOUTS[rng.usize(..5)];
        let student = FLOATS[rng.usize(..4)];
        let sides = [student, if rng.u8(..4) == 0 { FLOATS[rng.usize(..4)] } else { student }];
        let needs_mask = matches!(layout, Layout::PadRight | Layout::PadLeft);
        let (mask, index) = (MASKS[rng.usize(..13)], INTEGERS[rng.usize(..6)]);
        let by_bytes = rng.u8(..6) == 0;
        let skip = |dtype: DType| rng.usize(..9) * if by_bytes { 1 } else { dtype.size() };
        let skips = [sides[0], sides[1], mask, index].map(skip);
        let mask = (needs_mask || rng.bool()).then_some(mask);
        Self { layout, sides, mask, index, skips, spares: [0; 3].map(|_| rng.usize(..6)) }
    }

    pub fn has_gaps(&self) -> bool {
        self.layout != Layout::Spans
    }

    pub fn of(&self, responses: &[Response]) -> Arranged {
        const ACTIVE_JUNK: Token = [f64::NAN, 7.0, 1.0];
        let kept = |response: &Response| -> Response {
            response.iter().copied().filter(|token| self.mask.is_some() || token[2] != 0.0).collect()
        };
        let responses: Vec<Response> = responses.iter().map(kept).collect();
        let lengths = responses.iter().map(|response| response.len() as f64);
        let (mut rows, index) = match self.layout {
            Layout::Offsets => {
                let ends = lengths.scan(0.0, |end, len| Some(*end + len).inspect(|next| *end = *next));
                (vec![responses.concat()], vec![std::iter::once(0.0).chain(ends).collect()])
            }
            Layout::Spans => {
                let (mut rows, mut spans) = (vec![Vec::new(); responses.len().div_ceil(3)], Vec::new());
                for (number, response) in responses.iter().enumerate() {
                    let row: &mut Response = &mut rows[number / 3];
                    row.extend([ACTIVE_JUNK].repeat(number % 3));
                    spans.push([number / 3, row.len(), row.len() + response.len()].map(|n| n as f64).to_vec());
                    row.extend(response);
                }
                (rows, spans)
            }
            _ => (responses.clone(), vec![lengths.collect()]),
        };
        let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
        for row in &mut rows {
            let len = row.len();
            let by_mask = matches!(self.layout, Layout::PadRight | Layout::PadLeft);
            row.resize(columns, if by_mask { [f64::NAN, f64::NAN, 0.0] } else { ACTIVE_JUNK });
            row.rotate_left(if self.layout == Layout::PadLeft { len } else { 0 });
        }
        let array = |field: usize, dtype, filler| {
            let values: Vec<Vec<f64>> = rows.iter().map(|row| row.iter().map(|token| token[field]).collect()).collect();
            Array::new(&values, dtype, self.skips[field], self.spares[field], filler)
        };
        Arranged {
            layout: self.layout,
            student: array(0, self.sides[0], f64::NAN),
            teacher: array(1, self.sides[1], f64::NAN),
            mask: self.mask.map(|dtype| array(2, dtype, 3.0)),
            index: Array::new(&index, self.index, self.skips[3], 0, 0.0),
        }
    }
}

pub struct Arranged {
    layout: Layout,
    student: Array,
    teacher: Array,
    mask: Option<Array>,
    pub index: Array,
}

impl Arranged {
    pub fn batch(&self) -> HostBatch<'_> {
        let (student, teacher, index) = (self.student.view(), self.teacher.view(), self.index.view());
        let batch = match self.layout {
            Layout::PadRight | Layout::PadLeft => Batch::padded(student, teacher),
            Layout::Lengths => Batch::padded(student, teacher).unwrap().with_lengths(index),
            Layout::Offsets => Batch::packed(student, teacher, index),
            Layout::Spans => Batch::padded(student, teacher).unwrap().with_spans(index),
        };
        self.mask.iter().fold(batch.unwrap(), |batch, mask| batch.with_mask(mask.view()).unwrap())
    }
}

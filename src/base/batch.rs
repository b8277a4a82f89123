//! A batch of responses: both sides' log-probs, and where each response lies in them.

use std::sync::atomic::{AtomicI64, Ordering};

use super::threads;
use crate::{DType, Error, Memory, Result, View};

/// The most tokens that one response may span, masked ones included.
pub const MAX_TOKENS: usize = 1 << 24;

/// Where the responses are.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout<M> {
    Rows,
    Lengths(View<M>),
    Offsets(View<M>),
    Spans(View<M>),
}

/// The columns of one row that make a response.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Span {
    pub row: usize,
    pub start: usize,
    pub len: usize,
}

/// Student and teacher log-probs of the same tokens, borrowed.
///
/// Shapes and types are checked here. The contents of masks, lengths, offsets and spans are
/// checked when the batch is scored, since they may be on a GPU.
///
/// ```
/// use frontier_opd::{Batch, View};
///
/// let student = [-0.5f32, -2.0, -1.0, f32::NAN];
/// let teacher = [-0.7f32, -1.0, -1.5, f32::NAN];
/// let padded = Batch::padded(View::matrix(&student, 2, 2)?, View::matrix(&teacher, 2, 2)?)?
///     .with_mask(View::matrix(&[true, true, true, false], 2, 2)?)?;
/// let packed = Batch::packed(View::vector(&student[..3]), View::vector(&teacher[..3]), View::vector(&[0, 2, 3]))?;
/// assert_eq!((padded.responses(), packed.responses()), (2, 2));
/// # Ok::<(), frontier_opd::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Batch<M> {
    pub(crate) student: View<M>,
    pub(crate) teacher: View<M>,
    pub(crate) mask: Option<View<M>>,
    pub(crate) layout: Layout<M>,
}

/// A [`Batch`] in host memory.
pub type HostBatch<'a> = Batch<&'a [u8]>;

impl<M: Memory> Batch<M> {
    /// One response a row. Every token is active until a mask or lengths say otherwise.
    pub fn padded(student: View<M>, teacher: View<M>) -> Result<Self> {
        for (name, view) in [("student_logp", &student), ("teacher_logp", &teacher)] {
            expect_dtype(name, view.dtype, DType::is_float, "f16, bf16, f32 or f64")?;
        }
        expect_shape("teacher_logp", &teacher, "student_logp", student.shape())?;
        Ok(Self { student, teacher, mask: None, layout: Layout::Rows })
    }

    /// Responses laid end to end in one row. Response `i` is `offsets[i]..offsets[i + 1]`; the
    /// offsets start at 0 and end at the number of values.
    pub fn packed(student: View<M>, teacher: View<M>, offsets: View<M>) -> Result<Self> {
        let batch = Self::padded(student, teacher)?;
        expect_dtype("offsets", offsets.dtype, DType::is_integer, "integers")?;
        if student.rows != 1 || offsets.rows != 1 {
            return Err(Error::Shape("packed log-probs and their offsets must have one dimension".into()));
        }
        if offsets.columns < 1 + usize::from(student.columns > 0) {
            return Err(Error::Shape("offsets needs one entry for each response, and one more for the end".into()));
        }
        Ok(Self { layout: Layout::Offsets(offsets), ..batch })
    }

    /// Leaves out the tokens where `mask`, of the log-probs' shape and any type, is 0.
    pub fn with_mask(self, mask: View<M>) -> Result<Self> {
        expect_shape("mask", &mask, "student_logp", self.student.shape())?;
        Ok(Self { mask: Some(mask), ..self })
    }

    /// Ends row `i` of a padded batch after `lengths[i]` tokens.
    pub fn with_lengths(self, lengths: View<M>) -> Result<Self> {
        expect_dtype("lengths", lengths.dtype, DType::is_integer, "integers")?;
        if lengths.shape() != (1, self.student.rows) {
            let (found, rows) = (lengths.rows * lengths.columns, self.student.rows);
            return Err(Error::Shape(format!("lengths must list one length a row: found {found} for {rows} rows")));
        }
        self.with_layout(Layout::Lengths(lengths))
    }

    /// Makes one response of each `(row, start, end)` in `spans`, for rows that hold several turns.
    pub fn with_spans(self, spans: View<M>) -> Result<Self> {
        expect_dtype("spans", spans.dtype, DType::is_integer, "integers")?;
        if spans.columns != 3 {
            return Err(Error::Shape(format!("a span is (row, start, end), but these have {} entries", spans.columns)));
        }
        self.with_layout(Layout::Spans(spans))
    }

    fn with_layout(self, layout: Layout<M>) -> Result<Self> {
        match self.layout {
            Layout::Rows => Ok(Self { layout, ..self }),
            _ => Err(Error::Shape("give only one of lengths, offsets and spans".into())),
        }
    }

    /// How many responses there are.
    pub fn responses(&self) -> usize {
        match &self.layout {
            Layout::Rows | Layout::Lengths(_) => self.student.rows,
            Layout::Offsets(offsets) => offsets.columns - 1,
            Layout::Spans(spans) => spans.rows,
        }
    }

    /// Rows and columns of the log-probs, and of their per-token gaps.
    pub fn shape(&self) -> (usize, usize) {
        self.student.shape()
    }

    /// The type of per-token gaps: f64 if either side is, else f32.
    pub fn gap_dtype(&self) -> DType {
        if [self.student.dtype, self.teacher.dtype].contains(&DType::F64) { DType::F64 } else { DType::F32 }
    }

    /// Checks that the batch has per-token gaps, and that they fill `bytes`.
    pub(crate) fn check_gap_bytes(&self, bytes: usize) -> Result<()> {
        if matches!(self.layout, Layout::Spans(_)) {
            return Err(Error::Shape("per-token gaps take no spans: ask for the gaps of the whole rows".into()));
        }
        expect_bytes("gaps", bytes, self.student.rows * self.student.columns * self.gap_dtype().size())
    }

    /// Student, teacher and, if there is one, the mask.
    pub(crate) fn arrays(&self) -> impl Iterator<Item = View<M>> {
        [self.student, self.teacher].into_iter().chain(self.mask)
    }

    /// Bytes of log-probs and mask for one token.
    pub(crate) fn token_bytes(&self) -> usize {
        self.arrays().map(|view| view.dtype.size()).sum()
    }
}

impl<M: Copy> Layout<M> {
    /// The lengths, offsets or spans.
    pub(crate) fn index(&self) -> Option<View<M>> {
        match *self {
            Self::Rows => None,
            Self::Lengths(view) | Self::Offsets(view) | Self::Spans(view) => Some(view),
        }
    }

    /// The same kind of layout over another copy of its index.
    pub(crate) fn map<N>(&self, copy: impl FnOnce(View<M>) -> Result<View<N>>) -> Result<Layout<N>> {
        Ok(match *self {
            Self::Rows => Layout::Rows,
            Self::Lengths(view) => Layout::Lengths(copy(view)?),
            Self::Offsets(view) => Layout::Offsets(copy(view)?),
            Self::Spans(view) => Layout::Spans(copy(view)?),
        })
    }
}

impl Layout<&[u8]> {
    /// Row, start and end of a response, as the index gives them.
    #[inline(always)]
    fn bounds(&self, response: usize, columns: usize) -> [i128; 3] {
        match self {
            Self::Rows => [response as i128, 0, columns as i128],
            Self::Lengths(lengths) => [response as i128, 0, lengths.integer(0, response)],
            Self::Offsets(offsets) => [0, offsets.integer(0, response), offsets.integer(0, response + 1)],
            Self::Spans(spans) => [0, 1, 2].map(|field| spans.integer(response, field)),
        }
    }

    /// Where a response lies in log-probs of this shape, or why it does not fit them.
    #[inline]
    pub(crate) fn locate(&self, response: usize, (rows, columns): (usize, usize)) -> Result<Span> {
        let [row, start, end] = self.bounds(response, columns);
        let inside = (0..rows as i128).contains(&row) && 0 <= start && start <= end && end <= columns as i128;
        let cause = match self {
            Self::Lengths(_) if !inside => format!("length {end} does not fit a row of {columns} tokens"),
            Self::Offsets(_) if end < start => format!("offsets go backwards, from {start} to {end}"),
            Self::Offsets(_) if !inside => format!("offsets {start} to {end} do not fit {columns} values"),
            Self::Offsets(_) if response == 0 && start != 0 => format!("offsets must start at 0, not {start}"),
            Self::Offsets(offsets) if response + 2 == offsets.columns && end != columns as i128 => {
                format!("offsets end at {end}, but there are {columns} values")
            }
            _ if !inside => format!("span ({row}, {start}, {end}) does not fit {rows} rows of {columns} tokens"),
            _ if end - start > MAX_TOKENS as i128 => {
                format!("{} tokens are more than the limit of {MAX_TOKENS}", end - start)
            }
            _ => return Ok(Span { row: row as usize, start: start as usize, len: (end - start) as usize }),
        };
        Err(Error::Layout { response, cause })
    }
}

impl HostBatch<'_> {
    /// Checks every length, offset or span, and returns the number of tokens that they cover.
    pub(crate) fn check_layout(&self, threads: Option<usize>) -> Result<usize> {
        if matches!(self.layout, Layout::Rows) && self.responses() > 0 {
            return Ok(self.layout.locate(0, self.shape())?.len * self.responses());
        }
        if let Some(tokens) = self.sound_offsets(threads).or_else(|| self.sound_lengths()) {
            return Ok(tokens);
        }
        (0..self.responses()).try_fold(0, |sum, response| Ok(sum + self.layout.locate(response, self.shape())?.len))
    }

    /// The token count, if the layout is offsets of a usual type and nothing is wrong with them.
    /// It vectorises, where [`Layout::locate`] does not, and no thread starts scoring until it is done.
    fn sound_offsets(&self, threads: Option<usize>) -> Option<usize> {
        fn sound<T: bytemuck::Pod + Into<i64> + Sync>(bytes: &[u8], values: usize, threads: Option<usize>) -> bool {
            const JOB: usize = 1 << 16;
            let Ok(offsets) = bytemuck::try_cast_slice::<u8, T>(bytes) else { return false };
            // Negative if any end or length is, or if a length is over the limit.
            let signs = AtomicI64::new(0);
            let jobs = offsets.chunks(JOB).zip(offsets[1..].chunks(JOB));
            threads::share(threads::count(threads, offsets.len() / JOB), jobs, |jobs| {
                for (starts, ends) in jobs {
                    let own = starts.iter().zip(ends).fold(0, |signs, (&start, &end)| {
                        let len = end.into().wrapping_sub(start.into());
                        signs | end.into() | len | (MAX_TOKENS as i64).wrapping_sub(len)
                    });
                    signs.fetch_or(own, Ordering::Relaxed);
                }
            });
            signs.into_inner() >= 0 && offsets[0].into() == 0 && offsets[offsets.len() - 1].into() == values as i64
        }
        let (Layout::Offsets(offsets), values) = (&self.layout, self.student.columns) else { return None };
        let bytes = offsets.bytes(0, 0, offsets.columns);
        match offsets.dtype {
            DType::I64 | DType::U64 => sound::<i64>(bytes, values, threads),
            DType::I32 | DType::U32 => sound::<i32>(bytes, values, threads),
            _ => false,
        }
        .then_some(values)
    }

    /// The same for lengths.
    fn sound_lengths(&self) -> Option<usize> {
        fn sound<T: bytemuck::Pod + Into<i64>>(bytes: &[u8], longest: i64) -> Option<usize> {
            let lengths = bytemuck::try_cast_slice::<u8, T>(bytes).ok()?.iter().map(|&length| length.into());
            let (signs, tokens) = lengths.fold((0, 0i64), |(signs, tokens), length: i64| {
                (signs | length | longest.wrapping_sub(length), tokens.wrapping_add(length))
            });
            (signs >= 0).then_some(tokens as usize)
        }
        let Layout::Lengths(lengths) = &self.layout else { return None };
        let (bytes, longest) = (lengths.bytes(0, 0, lengths.columns), self.student.columns.min(MAX_TOKENS) as i64);
        match lengths.dtype {
            DType::I64 | DType::U64 => sound::<i64>(bytes, longest),
            DType::I32 | DType::U32 => sound::<i32>(bytes, longest),
            _ => None,
        }
    }

    /// Where a response lies, once `check_layout` has passed.
    #[inline(always)]
    pub(crate) fn span(&self, response: usize) -> Span {
        let [row, start, end] = self.layout.bounds(response, self.student.columns);
        Span { row: row as usize, start: start as usize, len: (end - start) as usize }
    }
}

pub(crate) fn expect_dtype(
    name: &'static str,
    found: DType,
    ok: fn(DType) -> bool,
    expected: &'static str,
) -> Result<()> {
    if ok(found) { Ok(()) } else { Err(Error::DType { name, expected, found }) }
}

pub(crate) fn expect_shape<M: Memory>(name: &str, view: &View<M>, other: &str, shape: (usize, usize)) -> Result<()> {
    if view.shape() == shape {
        return Ok(());
    }
    let text = |(rows, columns)| format!("{rows} x {columns}");
    Err(Error::Shape(format!("{name} is {}, but {other} is {}", text(view.shape()), text(shape))))
}

pub(crate) fn expect_bytes(name: &str, found: usize, expected: usize) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::Shape(format!("the output for {name} has {found} bytes, but needs {expected}")))
}

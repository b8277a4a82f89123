//! Seeded log-probs with a real model's skew, for the diagnostic, benchmarks and tests.
//!
//! ```
//! use frontier_opd::bench::synthetic::{Pattern, Sample};
//! use frontier_opd::{DType, Options, response_scores};
//!
//! let sample = Sample::new(42, (8, 512), DType::BF16, Pattern::Ragged, DType::Bool);
//! assert_eq!(response_scores(&sample.batch()?, &Options::default())?.len(), 8);
//! # Ok::<(), frontier_opd::Error>(())
//! ```

use fastrand::Rng;
use half::{bf16, f16};

use crate::{Batch, DType, HostBatch, MAX_TOKENS, Memory, Result, View};

/// Which tokens of a row are active.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    /// All of them.
    Full,
    /// The first 1/8 to all of them, the length drawn evenly.
    Ragged,
    /// Runs of 1 to 96 active tokens between runs of 1 to 32 masked ones, like turns between observations.
    Holed,
    /// The first quarter.
    Quarter,
}

impl Pattern {
    /// One row's mask.
    pub fn draw(self, rng: &mut Rng, columns: usize) -> Vec<bool> {
        let mut mask = match self {
            Self::Full | Self::Holed => vec![true; columns],
            Self::Ragged => vec![true; rng.usize(columns.div_ceil(8)..=columns)],
            Self::Quarter => vec![true; columns.div_ceil(4)],
        };
        let mut at = 0;
        while self == Self::Holed && at < columns {
            let hole = (at + rng.usize(1..=96)).min(columns);
            at = (hole + rng.usize(1..=32)).min(columns);
            mask[hole..at].fill(false);
        }
        mask.resize(columns, false);
        mask
    }
}

/// A student's and a teacher's log-prob of one token. Most are near 0, and a few are below -10.
pub fn log_probs(rng: &mut Rng) -> (f64, f64) {
    let student = -12.0 * rng.f64().powi(8);
    (student, student * (0.5 + rng.f64()) - 4.0 * rng.f64().powi(12))
}

/// Appends `value` to an array of `dtype`, rounding it if need be.
pub fn push(bytes: &mut Vec<u8>, dtype: DType, value: f64) {
    match dtype {
        DType::F16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
        DType::BF16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
        DType::F32 => bytes.extend((value as f32).to_le_bytes()),
        DType::F64 => bytes.extend(value.to_le_bytes()),
        _ => bytes.extend(&(value as i64).to_le_bytes()[..dtype.size()]),
    }
}

/// A batch that owns its arrays.
#[derive(Clone)]
pub struct Sample {
    student: Vec<u8>,
    teacher: Vec<u8>,
    sides: [DType; 2],
    shape: (usize, usize),
    layout: SampleLayout,
}

#[derive(Clone)]
enum SampleLayout {
    Masked(Vec<u8>, DType),
    Lengths(Vec<i64>),
    Packed(Vec<i64>),
}

/// `count` log-probs for each side.
fn values(rng: &mut Rng, count: usize, sides: [DType; 2]) -> [Vec<u8>; 2] {
    // Values repeat with this period, a prime, so that a large batch is quick to make and no two rows are alike.
    const PERIOD: usize = 1_000_003;
    let mut periods = [Vec::new(), Vec::new()];
    for _ in 0..count.min(PERIOD) {
        let pair = log_probs(rng);
        push(&mut periods[0], sides[0], pair.0);
        push(&mut periods[1], sides[1], pair.1);
    }
    [0, 1].map(|side| {
        let mut values = periods[side].repeat(count.div_ceil(PERIOD));
        values.truncate(count * sides[side].size());
        values
    })
}

impl Sample {
    /// A padded batch of `dtype` values, with a mask of `mask_dtype`.
    pub fn new(seed: u64, shape: (usize, usize), dtype: DType, pattern: Pattern, mask_dtype: DType) -> Self {
        Self::with_sides(seed, shape, [dtype; 2], pattern, mask_dtype)
    }

    /// The same, with a type for the student and one for the teacher.
    pub fn with_sides(
        seed: u64,
        shape: (usize, usize),
        sides: [DType; 2],
        pattern: Pattern,
        mask_dtype: DType,
    ) -> Self {
        let (mut rng, count) = (Rng::with_seed(seed), shape.0 * shape.1);
        let [student, teacher] = values(&mut rng, count, sides);
        let (size, one) = (mask_dtype.size(), mask_dtype.mask_bits().0.to_le_bytes());
        let mut mask = vec![0; count * size];
        for row in mask.chunks_mut((shape.1 * size).max(1)) {
            let active = pattern.draw(&mut rng, shape.1);
            for (byte, &value) in one[..size].iter().enumerate() {
                row.chunks_exact_mut(size)
                    .zip(&active)
                    .for_each(|(slot, &active)| slot[byte] = value * u8::from(active));
            }
        }
        Self { student, teacher, sides, shape, layout: SampleLayout::Masked(mask, mask_dtype) }
    }

    /// A packed batch with heavy-tailed lengths: log-normal around `mean` tokens, with a sigma of 1,
    /// and four responses that each hold a hundredth of the tokens.
    pub fn skewed(seed: u64, (responses, mean): (usize, usize), sides: [DType; 2]) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut log_normal = || {
            let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
            (mean as f64 * (normal - 0.5).exp()).round() as usize
        };
        let mut lengths: Vec<usize> = (0..responses).map(|_| log_normal()).collect();
        for _ in 0..4 {
            lengths[rng.usize(..responses)] = responses * mean / 100;
        }
        let mut offsets = vec![0];
        for length in lengths {
            offsets.push(offsets[offsets.len() - 1] + length.clamp(1, MAX_TOKENS) as i64);
        }
        let count = offsets[responses] as usize;
        let [student, teacher] = values(&mut rng, count, sides);
        Self { student, teacher, sides, shape: (1, count), layout: SampleLayout::Packed(offsets) }
    }

    /// The same rows with lengths in place of the mask: each is as long as it had active tokens.
    pub fn with_lengths(self) -> Self {
        let SampleLayout::Masked(mask, dtype) = &self.layout else { return self };
        let active = |row: &[u8]| row.chunks(dtype.size()).filter(|value| dtype.number(value) != 0.0).count() as i64;
        let lengths = mask.chunks(self.shape.1 * dtype.size()).map(active).collect();
        Self { layout: SampleLayout::Lengths(lengths), ..self }
    }

    /// The same responses with only their active tokens, laid end to end.
    pub fn packed(self) -> Self {
        let SampleLayout::Masked(mask, mask_dtype) = &self.layout else { return self };
        let (mut student, mut teacher, mut offsets) = (Vec::new(), Vec::new(), vec![0]);
        let (sizes, mut active) = (self.sides.map(DType::size), mask.chunks(mask_dtype.size()).enumerate());
        for _ in 0..self.shape.0 {
            for (at, _) in active.by_ref().take(self.shape.1).filter(|(_, value)| value.iter().any(|&byte| byte != 0)) {
                student.extend(&self.student[at * sizes[0]..][..sizes[0]]);
                teacher.extend(&self.teacher[at * sizes[1]..][..sizes[1]]);
            }
            offsets.push((student.len() / sizes[0]) as i64);
        }
        Self {
            shape: (1, student.len() / sizes[0]),
            student,
            teacher,
            sides: self.sides,
            layout: SampleLayout::Packed(offsets),
        }
    }

    /// The student's values, the teacher's, and the mask, the lengths or the offsets.
    pub fn arrays(&self) -> [&[u8]; 3] {
        match &self.layout {
            SampleLayout::Masked(mask, _) => [&self.student, &self.teacher, mask],
            SampleLayout::Lengths(index) | SampleLayout::Packed(index) => {
                [&self.student, &self.teacher, bytemuck::cast_slice(index)]
            }
        }
    }

    /// A view of it.
    pub fn batch(&self) -> Result<HostBatch<'_>> {
        self.over(self.arrays())
    }

    /// The same view of a copy of its [`arrays`](Self::arrays), such as one on a GPU.
    pub fn over<M: Memory>(&self, [student, teacher, third]: [M; 3]) -> Result<Batch<M>> {
        let view = |memory, dtype| View::strided(memory, dtype, self.shape.0, self.shape.1, self.shape.1);
        let (student, teacher) = (view(student, self.sides[0])?, view(teacher, self.sides[1])?);
        match self.layout {
            SampleLayout::Masked(_, dtype) => Batch::padded(student, teacher)?.with_mask(view(third, dtype)?),
            SampleLayout::Lengths(_) => Batch::padded(student, teacher)?.with_lengths(View::row(third, DType::I64)),
            SampleLayout::Packed(_) => Batch::packed(student, teacher, View::row(third, DType::I64)),
        }
    }
}

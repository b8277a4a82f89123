//! What is measured: a case, its name, and its seeded data.

use std::fmt;
use std::str::FromStr;

use crate::bench::synthetic::{Pattern, Sample, push};
use crate::planes::Models;
use crate::{DType, Error, Logits, Memory, Result, View};

const SEED: u64 = 42;
/// Past this a case would not fit in the memory of most machines.
const MAX_ELEMENTS: usize = 1 << 32;

/// A benchmark, named by its shape and then any of these words:
///
/// | words | meaning | default |
/// |---|---|---|
/// | `f32`, `bf16`, `f16` | the values' type | `f32` |
/// | `mixed` | an f32 student beside a bf16 teacher | |
/// | `bool`, `i64` | the mask's type | `bool` |
/// | `full`, `ragged`, `holed`, `quarter` | which tokens are active | `full` |
/// | `packed` | offsets in place of padding and a mask | |
/// | `lengths` | lengths in place of a mask | |
/// | `skewed` | packed, with heavy-tailed lengths whose mean is about the shape's second number | |
/// | `gaps` | per-token gaps too | |
/// | `host` | on a GPU, the data starts in pageable host memory | |
/// | `logits` | the shape is rows by vocabulary, and `half` masks every other row | |
/// | `logits pair` | divergences from two models' logits | |
#[derive(Clone, Debug)]
pub struct Case {
    name: String,
    shape: (usize, usize),
    /// The student's type and the teacher's. Logits have the first.
    sides: [DType; 2],
    mask: DType,
    pattern: Pattern,
}

impl FromStr for Case {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let refuse = |why: &str| Error::Argument(format!("benchmark {name:?}: {why}"));
        let words: Vec<_> = name.split_whitespace().collect();
        let sizes = words.first().and_then(|word| word.split_once('x'));
        let shape = sizes.and_then(|(rows, columns)| Some((rows.parse().ok()?, columns.parse().ok()?)));
        let shape: (usize, usize) = shape.ok_or_else(|| refuse("it must start with a shape, such as 1920x512"))?;
        if !(1..=MAX_ELEMENTS).contains(&shape.0.saturating_mul(shape.1)) {
            return Err(refuse("a shape has 1 to 2^32 elements"));
        }
        let mut case =
            Self { name: words.join(" "), shape, sides: [DType::F32; 2], mask: DType::Bool, pattern: Pattern::Full };
        let logits = case.has("logits");
        for &word in &words[1..] {
            match word {
                "f32" | "bool" | "full" => {}
                "bf16" => case.sides = [DType::BF16; 2],
                "f16" => case.sides = [DType::F16; 2],
                "logits" | "half" | "pair" if logits => {}
                _ if logits => return Err(refuse(&format!("logits take a type, \"half\" and \"pair\", not {word:?}"))),
                "mixed" => case.sides = [DType::F32, DType::BF16],
                "i64" => case.mask = DType::I64,
                "ragged" => case.pattern = Pattern::Ragged,
                "holed" => case.pattern = Pattern::Holed,
                "quarter" => case.pattern = Pattern::Quarter,
                "packed" | "lengths" | "skewed" | "gaps" | "host" => {}
                _ => return Err(refuse(&format!("{word:?} is not one of its words"))),
            }
        }
        if case.has("skewed") && (case.pattern != Pattern::Full || case.has("lengths")) {
            return Err(refuse("\"skewed\" draws its own lengths, and is always packed"));
        }
        if case.has("lengths") && (case.pattern == Pattern::Holed || case.has("packed")) {
            return Err(refuse("\"lengths\" need padded rows with no holes"));
        }
        Ok(case)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}

const SHAPES: [&str; 6] = ["120x512", "1920x512", "65536x512", "4096x8192", "64x131072", "1048576x32"];

fn parse_all(names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Case> {
    names.into_iter().map(|name| name.as_ref().parse().expect("a built-in case")).collect()
}

/// The cases that `frontier-opd bench` runs by default, on a GPU or on the CPU.
pub fn standard_cases(gpu: bool) -> Vec<Case> {
    let variants = ["f32", "bf16", "f32 i64", "f32 ragged", "f32 holed", "f32 ragged packed", "f32 gaps"];
    let grid = SHAPES.into_iter().flat_map(|shape| variants.map(|variant| format!("{shape} {variant}")));
    let both = [
        "2097152x31 f32 ragged packed",
        "1048576x63 f32 ragged packed",
        "1048576x16 f32 skewed",
        "65536x512 f32 skewed",
        "1048576x32 f32 ragged lengths",
        "65536x512 mixed",
        "1048576x16 mixed skewed",
        "65536x512 f16",
        "4096x8192 f32 quarter",
        "32768x512 f32",
        "327680x512 f32",
    ];
    let own: &[&str] = if gpu {
        &[
            "131072x512 bf16",
            "8192x8192 bf16",
            "256x131072 f32",
            "65536x512 f32 host",
            "327680x512 f32 host",
            "8192x151936 logits bf16",
            "8192x151936 logits bf16 half",
            "4096x151936 logits f32",
            "8192x50257 logits bf16",
            "8192x151936 logits pair bf16",
        ]
    } else {
        &[
            "256x151936 logits bf16",
            "256x151936 logits bf16 half",
            "256x151936 logits f32",
            "128x151936 logits pair bf16",
        ]
    };
    parse_all(grid.chain(both.iter().chain(own).map(ToString::to_string)))
}

/// The cases whose launch shapes [`sweep`](super::sweep) tries by default.
pub fn sweep_cases() -> Vec<Case> {
    let variants = ["f32", "bf16", "f32 ragged"];
    let padded = SHAPES.into_iter().flat_map(|shape| variants.map(|variant| format!("{shape} {variant}")));
    let packed = ["65536x512 f32 ragged packed", "2097152x31 f32 ragged packed", "1048576x16 f32 skewed"];
    parse_all(padded.chain(packed.map(String::from)))
}

pub(super) enum Data {
    Scores(Sample),
    Logits(Rows),
    /// In place of the ids, these have the teacher's logits.
    Pair(Rows),
}

/// Logits, with their `u32` ids and byte mask.
pub(super) struct Rows {
    pub arrays: [Vec<u8>; 3],
    dtype: DType,
    vocab: usize,
}

impl Rows {
    pub fn over<M: Memory>(&self, [values, ids, mask]: [M; 3]) -> Result<Logits<M>> {
        let logits = Logits::strided(values, self.dtype, self.vocab, [0, self.vocab], View::row(ids, DType::U32))?;
        logits.with_mask(View::row(mask, DType::U8))
    }

    pub fn pair_over<M: Memory>(&self, [student, teacher, mask]: [M; 3]) -> Result<Models<M>> {
        let logits =
            |values| Logits::without_ids(values, self.dtype, self.vocab, [0, self.vocab], (1, mask.byte_len()));
        Models::pair(logits(student)?.with_mask(View::row(mask, DType::U8))?, logits(teacher)?)
    }

    pub fn on_host(&self) -> Result<Logits<&[u8]>> {
        self.over(self.arrays.each_ref().map(Vec::as_slice))
    }
}

impl Data {
    pub fn arrays(&self) -> [&[u8]; 3] {
        match self {
            Self::Scores(sample) => sample.arrays(),
            Self::Logits(rows) | Self::Pair(rows) => rows.arrays.each_ref().map(Vec::as_slice),
        }
    }

    pub fn tokens(&self) -> Result<usize> {
        let (rows, columns) = match self {
            Self::Scores(sample) => sample.batch()?.shape(),
            Self::Logits(rows) | Self::Pair(rows) => (1, rows.arrays[2].len()),
        };
        Ok(rows * columns)
    }
}

impl Case {
    pub(super) fn has(&self, word: &str) -> bool {
        self.name.split(' ').any(|own| own == word)
    }

    pub(super) fn data(&self) -> Data {
        if self.has("logits") {
            let mut rows = self.rows(SEED);
            if !self.has("pair") {
                return Data::Logits(rows);
            }
            [rows.arrays[1], _, _] = self.rows(SEED + 1).arrays;
            return Data::Pair(rows);
        }
        let padded = || Sample::with_sides(SEED, self.shape, self.sides, self.pattern, self.mask);
        Data::Scores(if self.has("skewed") {
            Sample::skewed(SEED, self.shape, self.sides)
        } else if self.has("packed") {
            padded().packed()
        } else if self.has("lengths") {
            padded().with_lengths()
        } else {
            padded()
        })
    }

    /// Mostly noise, with a few peaks in each row. The values repeat with a prime period, so no two rows are alike.
    fn rows(&self, seed: u64) -> Rows {
        const PERIOD: usize = 1_000_003;
        let ((rows, vocab), mut rng, mut period) = (self.shape, fastrand::Rng::with_seed(seed), Vec::new());
        let dtype = self.sides[0];
        for _ in 0..PERIOD.min(rows * vocab) {
            let peak = if rng.u32(..20_000) == 0 { 20.0 * rng.f64() } else { 0.0 };
            push(&mut period, dtype, 6.0 * (rng.f64() + rng.f64() - 1.0) + peak);
        }
        let mut values = period.repeat((rows * vocab).div_ceil(PERIOD));
        values.truncate(rows * vocab * dtype.size());
        let ids = (0..rows).flat_map(|_| (rng.usize(..vocab) as u32).to_le_bytes()).collect();
        let mask = (0..rows).map(|row| u8::from(row % 2 == 0 || !self.has("half"))).collect();
        Rows { arrays: [values, ids, mask], dtype, vocab }
    }
}

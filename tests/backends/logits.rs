//! Log-probs from logits, against the f64 reference.

use std::ops::Range;

use fastrand::Rng;
use frontier_opd::cuda::{Buffer, DeviceMemory, Stream};
use frontier_opd::{Batch, DType, DType::*, Device, Logits, Memory, OnInvalid, Options, Result, View};
use frontier_opd::{logit_scores, response_scores, token_logprobs};

use crate::arrange::Array;
use crate::backend::{Backend, assert_same_bits, stream};

on_each_backend!(
    vocabularies_around_every_boundary,
    tiles_of_minus_infinity,
    extreme_values_and_temperatures,
    rows_of_two_values,
    a_sure_token_has_a_logprob_of_zero,
    bits_do_not_depend_on_batch_or_alignment,
    sliced_responses,
    faults_are_reported,
    scores_from_two_models,
);

pub const DTYPES: [DType; 3] = [F32, BF16, F16];

pub struct Case {
    pub rows: Array,
    /// Ids and mask, as `[responses, tokens]`.
    pub ids: Array,
    mask: Array,
    /// Rows of logits from one response to the next.
    response_rows: usize,
    pub vocab: usize,
    stride: usize,
    pub temperature: f64,
}

/// A case's arrays on the GPU. Each ends with its buffer, and has the bytes before it that keep its alignment.
pub struct Uploaded([(Buffer, Range<usize>); 3]);

impl Uploaded {
    pub fn memories(&self) -> [DeviceMemory<'_>; 3] {
        self.0.each_ref().map(|(buffer, range)| buffer.memory().slice(range.clone()))
    }
}

impl Case {
    /// One response. A negative id is masked. `skip` and `spare` are in elements, and NaN lies between rows.
    pub fn new(rows: &[Vec<f64>], ids: &[i64], dtype: DType, skip: usize, spare: usize) -> Self {
        let per_token = |value: fn(i64) -> f64| [ids.iter().map(|&id| value(id)).collect()];
        Self {
            rows: Array::new(rows, dtype, skip * dtype.size(), spare, f64::NAN),
            ids: Array::new(&per_token(|id| id as f64), I64, 0, 0, 0.0),
            mask: Array::new(&per_token(|id| f64::from(id >= 0)), U8, 0, 0, 0.0),
            response_rows: 0,
            vocab: rows[0].len(),
            stride: rows[0].len() + spare,
            temperature: 1.0,
        }
    }

    /// A byte mask of all ones is left out, so that the path with no mask is tested too.
    pub fn over<M: Memory>(&self, [rows, ids, mask]: [M; 3]) -> Logits<M> {
        let strides = [self.response_rows * self.stride, self.stride];
        let logits = Logits::strided(rows, self.rows.view().dtype(), self.vocab, strides, self.ids.over(ids)).unwrap();
        let all_active = self.mask.view().dtype() == U8 && self.mask.bytes().iter().all(|&byte| byte == 1);
        let logits = if all_active { logits } else { logits.with_mask(self.mask.over(mask)).unwrap() };
        logits.with_temperature(self.temperature).unwrap()
    }

    pub fn bytes(&self) -> [&[u8]; 3] {
        [self.rows.bytes(), self.ids.bytes(), self.mask.bytes()]
    }

    pub fn upload(&self, stream: &Stream) -> Uploaded {
        Uploaded(self.bytes().map(|bytes| {
            let lead = bytes.as_ptr() as usize % 16;
            let (buffer, range) = (stream.alloc(lead + bytes.len()).unwrap(), lead..lead + bytes.len());
            stream.write(buffer.memory().slice(range.clone()), bytes).unwrap();
            (buffer, range)
        }))
    }

    fn run(&self, backend: &Backend, on_invalid: OnInvalid) -> Result<Vec<f32>> {
        if let Backend::Host(options) = *backend {
            return token_logprobs(&self.over(self.bytes()), &Options { on_invalid, ..options });
        }
        let stream = stream();
        stream.download(stream.token_logprobs(&self.over(self.upload(&stream).memories()), on_invalid)?.memory())
    }

    #[track_caller]
    fn check(&self, backends: &[Backend]) {
        let expected = self.run(&Backend::reference(), OnInvalid::Raise).unwrap();
        for backend in backends {
            let found = self.run(backend, OnInvalid::Raise).unwrap();
            for (row, (&found, &expected)) in found.iter().zip(&expected).enumerate() {
                let close = found == expected || (found - expected).abs() <= 1e-5 + 1e-5 * expected.abs();
                let what = (self.vocab, self.rows.view().dtype(), self.temperature);
                assert!(close && found <= 0.0, "row {row}: {found}, not {expected}: {what:?}, {backend:?}");
            }
        }
    }
}

pub fn noise(rng: &mut Rng, vocab: usize, centre: f64) -> Vec<f64> {
    (0..vocab).map(|_| centre + 6.0 * (rng.f64() + rng.f64() - 1.0)).collect()
}

pub fn peaked(rng: &mut Rng, vocab: usize, centre: f64, at: usize) -> Vec<f64> {
    let mut row = noise(rng, vocab, centre);
    row[at] = centre + 17.0;
    row
}

#[test]
fn the_reference_gives_known_values() {
    let case = Case::new(&vec![vec![0.0, 1.0, 2.0]; 3], &[0, 2, -100], F32, 0, 0);
    let found = case.run(&Backend::reference(), OnInvalid::Raise).unwrap();
    approx::assert_abs_diff_eq!(found[..], [-2.407_606, -0.407_605_96, 0.0], epsilon = 1e-6);
    let found = Case { temperature: 0.5, ..case }.run(&Backend::reference(), OnInvalid::Raise).unwrap();
    approx::assert_abs_diff_eq!(found[..], [-4.142_931_5, -0.142_931_63, 0.0], epsilon = 1e-6);
}

/// The peak is first or last, and the other logits may be all negative: flat data would hide a lost or padded tail.
fn vocabularies_around_every_boundary(backends: &[Backend]) {
    let mut rng = Rng::with_seed(1);
    let around = [4, 8, 16, 64, 1024, 4096, 8192, 16_384].into_iter().flat_map(|size| size - 1..=size + 2);
    for (vocab, dtype) in around.chain([1, 2, 50_257]).flat_map(|vocab| DTYPES.map(|dtype| (vocab, dtype))) {
        let last = vocab - 1;
        let rows =
            [(0.0, last), (-60.0, last), (-60.0, 0), (9.0, last / 2)].map(|(c, at)| peaked(&mut rng, vocab, c, at));
        Case::new(&rows, &[last as i64, 0, 0, last as i64], dtype, vocab % 3, 0).check(backends);
        // With no peak, any value that is lost or read twice shows.
        Case::new(&[noise(&mut rng, vocab, 0.0)], &[0], dtype, 1, 0).check(backends);
    }
    Case::new(&[noise(&mut rng, 151_936, 0.0), vec![-3.0; 151_936]], &[151_935, 7], BF16, 0, 0).check(backends);
}

fn tiles_of_minus_infinity(backends: &[Backend]) {
    let (mut rng, vocab) = (Rng::with_seed(2), 40_000);
    let kept = [0..1, vocab - 1..vocab, 20_000..20_100, 0..9, 33_000..vocab];
    let rows = kept.map(|kept| {
        let mut row = vec![f64::NEG_INFINITY; vocab];
        row[kept.clone()].copy_from_slice(&noise(&mut rng, kept.len(), -5.0));
        row
    });
    for dtype in DTYPES {
        let case = Case::new(&rows, &[0, vocab as i64 - 1, 20_050, 9, 33_000], dtype, 0, 0);
        case.check(backends);
        let found = case.run(&backends[0], OnInvalid::Raise).unwrap();
        assert_eq!([found[0], found[1], found[3]], [0.0, 0.0, f32::NEG_INFINITY]);
    }
}

fn extreme_values_and_temperatures(backends: &[Backend]) {
    let (mut rng, vocab) = (Rng::with_seed(3), 20_001);
    let rising = (0..vocab).map(|id| id as f64 / 100.0).collect();
    let mut filled = vec![f64::from(f32::MIN) / 1.01; vocab];
    filled[777..800].fill(2.5);
    let rows = [rising, noise(&mut rng, vocab, 30_000.0), noise(&mut rng, vocab, -30_000.0), filled];
    for (dtype, temperature) in DTYPES.into_iter().flat_map(|dtype| [1e-6, 0.05, 0.7, 1.0, 30.0].map(|t| (dtype, t))) {
        Case { temperature, ..Case::new(&rows, &[20_000, 5, 11, 777], dtype, 0, 0) }.check(backends);
    }
}

/// When all logits but one are equal, the exponential's errors add up and do not cancel. The depths and sizes lie on both
/// sides of those at which the CPU starts to floor a tile's logits, and to subtract their maximum.
fn rows_of_two_values(backends: &[Backend]) {
    let mut rng = Rng::with_seed(8);
    for (dtype, temperature) in DTYPES.into_iter().flat_map(|dtype| [0.02, 0.6, 1.0].map(|t| (dtype, t))) {
        let mut rows = Vec::new();
        for size in [1.0, 40.0, 2e4, 6e5, 9e5, 4e6, 1e9] {
            for depth in [0.0, 5.0, 6.0, 60.0, 125.0, 130.0, 170.0, 300.0] {
                let highest = (size * temperature * (2.0 * rng.f64() - 1.0)).clamp(-largest(dtype), largest(dtype));
                let mut row = vec![highest - (depth + 2.0 * rng.f64()) * temperature; 1056];
                row[3] = highest;
                rows.push(row);
            }
        }
        Case { temperature, ..Case::new(&rows, &vec![3; rows.len()], dtype, 0, 0) }.check(backends);
    }
}

/// Well inside the range of the type.
fn largest(dtype: DType) -> f64 {
    if dtype == F16 { 6e4 } else { 1e30 }
}

/// The exponential's error must cancel for the highest logit, or a confident model's log-probs would be noise.
fn a_sure_token_has_a_logprob_of_zero(backends: &[Backend]) {
    let mut rng = Rng::with_seed(9);
    let rows: Vec<_> = (0..40)
        .map(|_| {
            let mut row = noise(&mut rng, 2048, -30.0);
            row[1500] = 20.0 + 20.0 * rng.f64();
            row
        })
        .collect();
    for (dtype, backend) in DTYPES.into_iter().flat_map(|dtype| backends.iter().map(move |backend| (dtype, backend))) {
        let found = Case::new(&rows, &[1500; 40], dtype, 0, 0).run(backend, OnInvalid::Raise).unwrap();
        assert!(found.iter().all(|logprob| logprob.abs() < 1e-12), "{found:?}: {dtype}, {backend:?}");
    }
}

fn bits_do_not_depend_on_batch_or_alignment(backends: &[Backend]) {
    let (mut rng, vocab) = (Rng::with_seed(4), 33_003);
    let row = noise(&mut rng, vocab, 0.0);
    for (dtype, backend) in DTYPES.into_iter().flat_map(|dtype| backends.iter().map(move |backend| (dtype, backend))) {
        let alone = Case::new(std::slice::from_ref(&row), &[17], dtype, 0, 0).run(backend, OnInvalid::Raise).unwrap();
        // An odd stride gives the eight rows every alignment.
        let found = Case::new(&vec![row.clone(); 8], &[17; 8], dtype, 1, 2).run(backend, OnInvalid::Raise).unwrap();
        assert_eq!(found, [alone[0]; 8], "{dtype}, {backend:?}");
    }
}

/// `logits[:, :-1, :vocab]`, with NaN in the last position, past the vocabulary and in the masked rows.
fn sliced_responses(backends: &[Backend]) {
    let mut rng = Rng::with_seed(5);
    let ids = [vec![3.0, -100.0, 96.0], vec![-100.0, 0.0, 50.0]];
    let mask = ids.clone().map(|row| row.iter().map(|&id| f64::from(id >= 0.0)).collect());
    let row = |n| if [1, 3, 4, 7].contains(&n) { vec![f64::NAN; 97] } else { noise(&mut rng, 97, 0.0) };
    let rows: Vec<_> = (0..8).map(row).collect();
    for (dtype, id_dtype, mask_dtype) in [(F32, I64, I64), (BF16, I32, F32), (F16, I16, Bool)] {
        let (ids, mask) = (Array::new(&ids, id_dtype, 0, 1, 1e4), Array::new(&mask, mask_dtype, 0, 2, 3.0));
        let case = Case { ids, mask, response_rows: 4, ..Case::new(&rows, &[], dtype, 0, 5) };
        case.check(backends);
        let alone = Case::new(&rows[6..7], &[50], dtype, 0, 0).run(&backends[0], OnInvalid::Raise).unwrap();
        let found = case.run(&backends[0], OnInvalid::Raise).unwrap();
        assert_eq!([found[1], found[3], found[5]], [0.0, 0.0, alone[0]]);
    }
}

fn faults_are_reported(backends: &[Backend]) {
    let vocab = 17_001;
    let with = |at: usize, value: f64, rest: f64| (0..vocab).map(|id| if id == at { value } else { rest }).collect();
    let cases: [(Vec<f64>, i64, &str); 10] = [
        (with(0, 0.0, 0.0), 17_001, "token id 17001 is outside the vocabulary of 17001"),
        (with(0, 0.0, 0.0), 1 << 32, "token id 4294967296 is outside the vocabulary of 17001"),
        (with(0, f64::NAN, 0.0), 5, "logit 0 is NaN"),
        (with(17_000, f64::NAN, 0.0), 5, "logit 17000 is NaN"),
        (with(9000, f64::NAN, 0.0), 5, "logit 9000 is NaN"),
        (with(9000, -f64::NAN, 0.0), 5, "logit 9000 is NaN"),
        (with(9000, -f64::NAN, -3.0), 5, "logit 9000 is NaN"),
        (with(9000, f64::NAN, f64::NEG_INFINITY), 5, "logit 9000 is NaN"),
        (with(4321, f64::INFINITY, 0.0), 5, "logit 4321 is inf"),
        (with(0, f64::NEG_INFINITY, f64::NEG_INFINITY), 5, "logits are all -inf"),
    ];
    for backend in backends.iter().chain(&[Backend::reference()]) {
        for ((row, id, cause), dtype) in cases.iter().flat_map(|case| DTYPES.map(|dtype| (case, dtype))) {
            let case = Case::new(&[with(0, 0.0, 0.0), row.clone()], &[0, *id], dtype, 0, 0);
            let error = case.run(backend, OnInvalid::Raise).unwrap_err().to_string();
            assert!(error.starts_with(&format!("response 0, token 1: {cause}")), "{error}: {backend:?}");
            let skipped = case.run(backend, OnInvalid::Skip).unwrap();
            assert!(skipped[0] < 0.0 && skipped[1].is_nan(), "{skipped:?}: {cause}, {backend:?}");
        }
        let masked_by = |value| Case {
            mask: Array::new(&[vec![value]], I32, 0, 0, 0.0),
            ..Case::new(&[vec![0.0]], &[-100], F32, 0, 0)
        };
        let error = masked_by(1.0).run(backend, OnInvalid::Raise).unwrap_err().to_string();
        assert!(error.contains("token id -100 is outside"), "{error}");
        let error = masked_by(2.0).run(backend, OnInvalid::Skip).unwrap_err().to_string();
        assert_eq!(error, "response 0, token 0: mask value 2 is neither 0 nor 1");
    }
}

fn scores_from_two_models(backends: &[Backend]) {
    let (mut rng, ids) = (Rng::with_seed(6), [4, -100, 299, 17]);
    let student = Case::new(&ids.map(|_| noise(&mut rng, 300, 0.0)), &ids, BF16, 0, 0);
    let teacher = Case { temperature: 0.7, ..Case::new(&ids.map(|_| noise(&mut rng, 333, 0.0)), &ids, F32, 0, 0) };
    for backend in backends {
        let [student_logp, teacher_logp] =
            [&student, &teacher].map(|side| side.run(backend, OnInvalid::Raise).unwrap());
        let batch = Batch::padded(View::vector(&student_logp), View::vector(&teacher_logp)).unwrap();
        let expected = response_scores(&batch.with_mask(student.mask.view()).unwrap(), &Options::on(Device::Reference));
        let found = if let Backend::Host(options) = backend {
            logit_scores(&student.over(student.bytes()), &teacher.over(teacher.bytes()), options)
        } else {
            let stream = stream();
            let [rows, ids, mask] = student.bytes().map(|bytes| stream.upload(bytes).unwrap());
            let teacher_rows = stream.upload(teacher.rows.bytes()).unwrap();
            let student = student.over([rows.memory(), ids.memory(), mask.memory()]);
            let teacher = teacher.over([teacher_rows.memory(), ids.memory(), mask.memory()]);
            stream.logit_scores(&student, &teacher, OnInvalid::Raise)
        };
        assert_same_bits(&found.unwrap(), &expected.unwrap(), backend);
    }
}

//! Divergences and their gradient, against the f64 reference.

use fastrand::Rng;
use frontier_opd::planes::{self, Models, Plane};
use frontier_opd::{DType, DType::*, Device, Divergences, OnInvalid, Options, Result, Side, View, token_divergences};

use crate::backend::{Backend, POISON, poisoned, stream};
use crate::logits::{Case, DTYPES, noise, peaked};

on_each_backend!(
    vocabularies_and_pairs_of_types,
    equal_rows_give_exactly_zero,
    minus_infinity,
    tiny_probabilities_and_huge_logits,
    bits_do_not_depend_on_batch_or_alignment,
    faults_name_their_side,
    rows_without_weight_are_not_read,
    a_dominant_entry_keeps_its_digits,
);

const NOTHING: f64 = f64::NEG_INFINITY;
/// The lowest float, with which trainers rule tokens out, to within what a bf16 holds.
const LOWEST: f64 = -3.3e38;
const WEIGHTED: [(Plane, Side); 5] = [
    (Plane::Logprob, Side::Student),
    (Plane::Entropy, Side::Student),
    (Plane::Kl, Side::Student),
    (Plane::Kl, Side::Teacher),
    (Plane::LogSum, Side::Student),
];
const ALL_WEIGHTS: [f32; 4] = [0.5, -0.25, 1.0, 0.75];

/// The student's ids and mask serve both.
struct Pair {
    student: Case,
    teacher: Case,
}

impl Pair {
    /// The two sides' rows are aligned differently.
    fn new(rows: [&[Vec<f64>]; 2], ids: &[i64], dtypes: [DType; 2]) -> Self {
        let skip = rows[0][0].len() % 3;
        Self {
            student: Case::new(rows[0], ids, dtypes[0], skip, 0),
            teacher: Case::new(rows[1], ids, dtypes[1], 2 * skip, 0),
        }
    }

    fn at_temperatures(mut self, student: f64, teacher: f64) -> Self {
        (self.student.temperature, self.teacher.temperature) = (student, teacher);
        self
    }

    fn run(&self, backend: &Backend, on_invalid: OnInvalid) -> Result<Divergences> {
        let (student, teacher) = (&self.student, &self.teacher);
        if let Backend::Host(options) = *backend {
            let options = Options { on_invalid, ..options };
            return token_divergences(&student.over(student.bytes()), &teacher.over(teacher.bytes()), &options);
        }
        let stream = stream();
        let uploads = [student, teacher].map(|side| side.upload(&stream));
        let [rows, ids, mask] = uploads[0].memories();
        let teacher = teacher.over([uploads[1].memories()[0], ids, mask]);
        stream.token_divergences(&student.over([rows, ids, mask]), &teacher, on_invalid)
    }

    /// The gradient, with these weights on the first results of [`WEIGHTED`]. Without `paired`, the student is alone.
    fn gradient<const N: usize>(&self, backend: &Backend, paired: bool, weighted: [f32; N]) -> Vec<f64> {
        fn models<M: frontier_opd::Memory>(pair: &Pair, paired: bool, [student, teacher]: [[M; 3]; 2]) -> Models<M> {
            let student = pair.student.over(student);
            if paired { Models::pair(student, pair.teacher.over(teacher)).unwrap() } else { Models::alone(student) }
        }
        let on_host = models(self, paired, [self.student.bytes(), self.teacher.bytes()]);
        let (dtype, positions) = (self.student.rows.view().dtype(), self.student.ids.view().shape().1);
        let mut weights = vec![0.0f32; on_host.planes() * positions];
        for ((plane, side), weight) in WEIGHTED.into_iter().zip(weighted) {
            weights.get_mut(plane.range(side, positions)).unwrap_or_default().fill(weight);
        }
        let mut bytes = vec![POISON; positions * self.student.vocab * dtype.size()];
        if let Backend::Host(options) = backend {
            let results = planes::forward(&on_host, options).unwrap();
            // A GPU takes no gradient of host data, but its results serve the CPU.
            let options = if backend.is_cuda() { Options::on(Device::Cpu) } else { *options };
            planes::backward(&on_host, &results, &weights, &options, &mut bytes).unwrap();
        } else {
            let stream = stream();
            let uploads = [&self.student, &self.teacher].map(|side| side.upload(&stream));
            let resident = models(self, paired, [uploads[0].memories(), uploads[1].memories()]);
            let (results, gradient) = (poisoned(&stream, weights.len() * 4), poisoned(&stream, bytes.len()));
            let weights = stream.upload(&weights).unwrap();
            stream.enqueue_forward(&resident, results.memory()).unwrap();
            stream.enqueue_backward(&resident, results.memory(), weights.memory(), gradient.memory()).unwrap();
            bytes = stream.download(gradient.memory()).unwrap();
        }
        let view = View::row(&bytes[..], dtype);
        (0..view.shape().1).map(|index| view.number(0, index)).collect()
    }

    fn describe(&self) -> String {
        let [student, teacher] =
            [&self.student, &self.teacher].map(|side| (side.rows.view().dtype(), side.temperature));
        format!("{} wide, {student:?} and {teacher:?}", self.student.vocab)
    }

    /// Checks every backend's results, and returns the reference's.
    #[track_caller]
    fn check(&self, backends: &[Backend]) -> Divergences {
        let expected = self.run(&Backend::reference(), OnInvalid::Raise).unwrap();
        for backend in backends {
            let found = self.run(backend, OnInvalid::Raise).unwrap();
            for ((name, found), (_, expected)) in fields(&found).into_iter().zip(fields(&expected)) {
                for (row, (&found, &expected)) in found.iter().zip(expected).enumerate() {
                    let near = expected.is_finite() && (found - expected).abs() <= 1e-4 * (1.0 + expected.abs());
                    let signed = if name.ends_with("logp") { found <= 0.0 } else { found >= 0.0 };
                    let right = (near || found == expected) && signed;
                    assert!(right, "{name} of row {row}: {found}, not {expected}: {}, {backend:?}", self.describe());
                }
            }
        }
        expected
    }

    /// Most entries are far smaller than any absolute tolerance, so each is also held to its own size.
    #[track_caller]
    fn check_gradient<const N: usize>(&self, backends: &[Backend], paired: bool, weights: [f32; N]) {
        let expected = self.gradient(&Backend::reference(), paired, weights);
        let sizes =
            [[1.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]].map(|one| self.gradient(&Backend::reference(), true, one));
        let (rounding, least) = match self.student.rows.view().dtype() {
            BF16 => (1.0 / 128.0, 1e-20),
            F16 => (1.0 / 1024.0, 1e-7),
            _ => (1e-4, 1e-20),
        };
        for backend in backends {
            for (index, (found, &expected)) in
                self.gradient(backend, paired, weights).into_iter().zip(&expected).enumerate()
            {
                let probabilities = sizes[0][index].abs() + sizes[1][index].abs();
                // At the id, the first of those is 1 - p, and says nothing of p.
                let at_id = self.student.ids.view().number(0, index / self.student.vocab)
                    == (index % self.student.vocab) as f64;
                let size = if at_id { self.student.temperature.recip() } else { probabilities };
                let near = (found - expected).abs() <= rounding * expected.abs() + 1e-4 * size + least;
                let right = near || (found.is_nan() && expected.is_nan());
                assert!(right, "entry {index}: {found}, not {expected}: {}, {weights:?}, {backend:?}", self.describe());
            }
        }
    }
}

fn fields(found: &Divergences) -> [(&'static str, &[f32]); 6] {
    [
        ("reverse_kl", &found.reverse_kl),
        ("forward_kl", &found.forward_kl),
        ("student_entropy", &found.student_entropy),
        ("teacher_entropy", &found.teacher_entropy),
        ("student_logp", found.student_logp.as_deref().unwrap()),
        ("teacher_logp", found.teacher_logp.as_deref().unwrap()),
    ]
}

/// `row`, with `value` at `places`.
fn with(row: &[f64], places: impl IntoIterator<Item = usize>, value: f64) -> Vec<f64> {
    let mut row = row.to_vec();
    places.into_iter().for_each(|place| row[place] = value);
    row
}

#[test]
fn the_reference_gives_known_values() {
    // The probabilities 1/2, 1/4, 1/4, 0 and 1/8, 1/8, 3/4, 0.
    let student = vec![vec![2f64.ln(), 0.0, 0.0, NOTHING]; 3];
    let teacher = vec![vec![5.0, 5.0, 5.0 + 2.0 * 6f64.ln(), NOTHING]; 3];
    let found = Pair::new([&student, &teacher], &[0, -100, 2], [F32; 2]).at_temperatures(1.0, 2.0).check(&[]);
    let expected = [0.591_781, 0.564_029, 1.039_721, 0.735_622, -1.386_294, -0.287_682];
    for ((_, found), expected) in fields(&found).into_iter().zip(expected) {
        approx::assert_abs_diff_eq!(found[1..], [0.0, expected], epsilon = 1e-6);
    }
    approx::assert_abs_diff_eq!(found.mean_kl[..], [0.591_781], epsilon = 1e-6);
}

#[test]
fn the_references_gradient_is_the_slope_of_its_results() {
    let (student, teacher, step) = ([0.5, -1.0, 2.0, 0.25], [vec![1.0, 0.0, -0.5, 3.0]], 1.0 / 64.0);
    let pair = |row: Vec<f64>| Pair::new([&[row], &teacher], &[1], [F32; 2]).at_temperatures(0.7, 1.5);
    let loss = |row| {
        let found = pair(row).check(&[]);
        let results = [found.student_logp.unwrap(), found.student_entropy, found.reverse_kl, found.forward_kl];
        results.iter().zip(ALL_WEIGHTS).map(|(result, weight)| f64::from(result[0] * weight)).sum::<f64>()
    };
    let moved = |index: usize, by: f64| loss(with(&student, [index], student[index] + by));
    let slopes = [0, 1, 2, 3].map(|index| (moved(index, step) - moved(index, -step)) / (2.0 * step));
    let found = pair(student.to_vec()).gradient(&Backend::reference(), true, ALL_WEIGHTS);
    approx::assert_abs_diff_eq!(found[..], slopes, epsilon = 2e-4);
}

#[test]
fn different_widths_say_what_to_slice() {
    let pair = Pair::new([&[vec![0.0; 5]], &[vec![0.0; 8]]], &[0], [F32; 2]);
    let error = pair.run(&Backend::reference(), OnInvalid::Skip).unwrap_err().to_string();
    assert!(error.contains("pass teacher_logits[..., :5]"), "{error}");
}

/// The peaks are first or last, and the other logits may be all negative: flat data would hide a lost or padded tail.
fn vocabularies_and_pairs_of_types(backends: &[Backend]) {
    let mut rng = Rng::with_seed(1);
    let every_pair = DTYPES.into_iter().flat_map(|student| DTYPES.map(|teacher| [student, teacher]));
    let around = [8, 32, 1024, 4096].into_iter().flat_map(|size| [size - 1, size, size + 1]).chain([1, 2, 12_345]);
    let cases = every_pair.flat_map(|dtypes| [(4203, dtypes), (72, dtypes)]);
    for (vocab, dtypes) in cases.chain(around.flat_map(|vocab| [(vocab, [BF16; 2]), (vocab, [F32, BF16])])) {
        let last = vocab - 1;
        let student =
            [peaked(&mut rng, vocab, -60.0, last), noise(&mut rng, vocab, 9.0), peaked(&mut rng, vocab, 0.0, 0)];
        let teacher =
            [noise(&mut rng, vocab, -60.0), peaked(&mut rng, vocab, 0.0, last), peaked(&mut rng, vocab, 3.0, 0)];
        let pair =
            Pair::new([&student, &teacher], &[0, last as i64, last as i64 / 2], dtypes).at_temperatures(0.9, 1.3);
        pair.check(backends);
        pair.check_gradient(backends, true, ALL_WEIGHTS);
        if dtypes[0] == dtypes[1] {
            pair.check_gradient(backends, false, [0.5, 0.0, 0.0, 0.0, -1.25]);
        }
    }
    let student = [noise(&mut rng, 151_936, 0.0), vec![-3.0; 151_936]];
    let nearby = student.clone().map(|row| row.iter().map(|logit| logit + 0.1 * rng.f64()).collect());
    Pair::new([&student, &nearby], &[151_935, 7], [BF16; 2]).check(backends);
}

fn equal_rows_give_exactly_zero(backends: &[Backend]) {
    let (mut rng, vocab) = (Rng::with_seed(2), 9001);
    // Multiples of a quarter, which every type holds.
    let plain: Vec<f64> = noise(&mut rng, vocab, 0.0).iter().map(|logit| (logit * 4.0).round() / 4.0).collect();
    let rising = (0..vocab).map(|id| (id / 150) as f64).collect();
    let rows = [with(&plain, 0..5000, NOTHING), with(&plain, [8000], 40.0), rising, plain];
    for dtypes in [[BF16; 2], [F32; 2], [F16; 2], [BF16, F32], [F16, BF16]] {
        let pair = Pair::new([&rows, &rows], &[6000; 4], dtypes).at_temperatures(0.7, 0.7);
        for backend in backends.iter().chain(&[Backend::reference()]) {
            let found = pair.run(backend, OnInvalid::Raise).unwrap();
            assert_eq!([found.reverse_kl, found.forward_kl], [[0.0; 4]; 2], "{dtypes:?}, {backend:?}");
            assert_eq!((found.student_entropy, found.student_logp), (found.teacher_entropy, found.teacher_logp));
            assert!(
                pair.gradient(backend, true, [0.0, 0.0, 0.3, 0.7]).iter().all(|&entry| entry == 0.0),
                "{backend:?}"
            );
        }
    }
}

fn minus_infinity(backends: &[Backend]) {
    let (mut rng, vocab) = (Rng::with_seed(3), 9001);
    let (student, teacher) = (noise(&mut rng, vocab, 0.0), noise(&mut rng, vocab, -5.0));
    let but_ten = || (0..vocab).filter(|id| id % 1000 != 0);
    // The student's row, the teacher's, and whether the reverse and the forward KL are infinite.
    let cases = [
        (with(&student, 0..8500, NOTHING), with(&teacher, 0..8500, NOTHING), [false, false]),
        (with(&student, but_ten(), NOTHING), with(&teacher, but_ten(), NOTHING), [false, false]),
        (student.clone(), with(&teacher, but_ten(), NOTHING), [true, false]),
        (with(&student, [9000], NOTHING), teacher.clone(), [false, true]),
        (with(&student, 0..4500, NOTHING), with(&teacher, 4500..vocab, NOTHING), [true, true]),
        // A probability that only an f64 can hold is still mass, and one that not even an f64 holds is none.
        (with(&student, [0], -700.0), with(&teacher, [0], NOTHING), [true, false]),
        (with(&student, 0..5000, -10_000.0), with(&teacher, 0..5000, NOTHING), [false, false]),
        (with(&student, 100..vocab, NOTHING), with(&teacher, 100..vocab, LOWEST), [false, false]),
    ];
    let (students, teachers): (Vec<_>, Vec<_>) = cases.iter().map(|case| (case.0.clone(), case.1.clone())).unzip();
    for dtypes in [[BF16; 2], [F32, F16]] {
        let pair = Pair::new([&students, &teachers], &[9000; 8], dtypes);
        let found = pair.check(backends);
        for (row, case) in cases.iter().enumerate() {
            assert_eq!([found.reverse_kl[row], found.forward_kl[row]].map(f32::is_infinite), case.2, "row {row}");
        }
        pair.check_gradient(backends, true, ALL_WEIGHTS);
        // An infinite reverse KL spoils no gradient while it has no weight.
        let without_reverse = [0.5, -0.25, 0.0, 0.75];
        pair.check_gradient(backends, true, without_reverse);
        let gradient = pair.gradient(&backends[0], true, without_reverse);
        assert!(gradient.iter().all(|entry| entry.is_finite()) && gradient[..8500] == [0.0; 8500]);
    }
}

fn tiny_probabilities_and_huge_logits(backends: &[Backend]) {
    let (mut rng, vocab) = (Rng::with_seed(4), 9001);
    let (student, teacher) = (noise(&mut rng, vocab, 0.0), noise(&mut rng, vocab, 0.0));
    let rising: Vec<f64> = (0..vocab).map(|id| id as f64 / 30.0).collect();
    let ordinary = [
        (student.clone(), with(&teacher, 0..4000, -300.0)),
        (rising.clone(), rising.iter().rev().copied().collect()),
        (noise(&mut rng, vocab, 30_000.0), noise(&mut rng, vocab, -30_000.0)),
        (with(&student, 0..8800, LOWEST), with(&teacher, 0..8800, LOWEST)),
        (vec![1e30; vocab], vec![LOWEST; vocab]),
    ];
    let remote = [
        (student.clone(), with(&teacher, 8990..vocab, LOWEST)),
        // A probability too small for an f32, times a log ratio so large that it counts.
        (with(&student, 0..100, -85.0), with(&teacher, 0..100, LOWEST)),
        (with(&student, [5], -LOWEST), with(&teacher, [5], LOWEST)),
    ];
    let pair = |cases: &[(Vec<f64>, Vec<f64>)], dtype, (student, teacher)| {
        let (students, teachers): (Vec<_>, Vec<_>) = cases.iter().cloned().unzip();
        Pair::new([&students, &teachers], &vec![8999; cases.len()], [dtype; 2]).at_temperatures(student, teacher)
    };
    for (dtype, temperatures) in [(BF16, (1.0, 1.0)), (F32, (1.0, 0.05)), (F32, (1e-6, 1e-6)), (BF16, (1e6, 30.0))] {
        pair(&ordinary, dtype, temperatures).check(backends);
        pair(&remote, dtype, temperatures).check(backends);
    }
    assert!(pair(&remote, BF16, (1.0, 1.0)).check(&[]).reverse_kl.iter().take(2).all(|kl| kl.is_finite()));
    pair(&ordinary, BF16, (1.0, 0.7)).check_gradient(backends, true, ALL_WEIGHTS);
    pair(&remote, F32, (1.0, 0.7)).check_gradient(backends, true, [0.5, -0.25, 0.0, 0.75]);
}

/// The gradient of a nearly certain student is far smaller than the terms of its formula, and is held to its own size.
fn a_dominant_entry_keeps_its_digits(backends: &[Backend]) {
    let (mut rng, vocab, temperature) = (Rng::with_seed(8), 2051, 0.001);
    let places = [0, 700, 2050];
    // The runner-up is 12 nats behind, and the teacher finds both thousands of nats less likely than its own choice.
    let student = places.map(|place| with(&with(&noise(&mut rng, vocab, -50.0), [place], 1.0), [9], 0.988));
    let teacher = places.map(|_| noise(&mut rng, vocab, 0.0));
    let pair = Pair::new([&student, &teacher], &places.map(|place| place as i64), [F32; 2])
        .at_temperatures(temperature, temperature);
    for weights in [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]] {
        let expected = pair.gradient(&Backend::reference(), true, weights);
        for backend in backends {
            for (index, (found, expected)) in pair.gradient(backend, true, weights).iter().zip(&expected).enumerate() {
                let near = (found - expected).abs() <= 2e-3 * expected.abs() + 1e-20;
                assert!(near, "entry {index}: {found}, not {expected}: {weights:?}, {backend:?}");
            }
        }
    }
    pair.check_gradient(backends, false, [0.0, 0.0, 0.0, 0.0, 1.0]);
}

fn bits_do_not_depend_on_batch_or_alignment(backends: &[Backend]) {
    let (mut rng, vocab) = (Rng::with_seed(5), 5003);
    let rows = [noise(&mut rng, vocab, 0.0), noise(&mut rng, vocab, 0.0)];
    for (dtypes, backend) in [[BF16; 2], [F32, F16]].into_iter().flat_map(|d| backends.iter().map(move |b| (d, b))) {
        let side = |side: usize, count, skip| {
            Case::new(&vec![rows[side].clone(); count], &vec![17; count], dtypes[side], skip, 2)
        };
        let alone = Pair { student: side(0, 1, 0), teacher: side(1, 1, 0) };
        // An odd stride gives the eight rows every alignment.
        let eight = Pair { student: side(0, 8, 1), teacher: side(1, 8, 4) };
        let results = [&alone, &eight].map(|pair| pair.run(backend, OnInvalid::Raise).unwrap());
        for ((name, alone), (_, eight)) in fields(&results[0]).into_iter().zip(fields(&results[1])) {
            assert_eq!(eight, alone.repeat(8), "{name}: {dtypes:?}, {backend:?}");
        }
        let same = eight.gradient(backend, true, ALL_WEIGHTS) == alone.gradient(backend, true, ALL_WEIGHTS).repeat(8);
        assert!(same, "the gradient: {dtypes:?}, {backend:?}");
    }
}

fn faults_name_their_side(backends: &[Backend]) {
    let sound = noise(&mut Rng::with_seed(6), 5001, 0.0);
    let faults = [
        (with(&sound, [5000], f64::NAN), "logit 5000 is NaN"),
        (with(&vec![NOTHING; 5001], [900], f64::NAN), "logit 900 is NaN"),
        (with(&sound, [4321], f64::INFINITY), "logit 4321 is inf"),
        (vec![NOTHING; 5001], "logits are all -inf"),
    ];
    for backend in backends.iter().chain(&[Backend::reference()]) {
        for ((row, cause), side) in
            faults.iter().flat_map(|fault| [Side::Student, Side::Teacher].map(|side| (fault, side)))
        {
            let mut rows = [vec![sound.clone(); 2], vec![sound.clone(); 2]];
            rows[side as usize][1] = row.clone();
            let pair = Pair::new([&rows[0], &rows[1]], &[0, 5], [BF16; 2]);
            let error = pair.run(backend, OnInvalid::Raise).unwrap_err().to_string();
            assert_eq!(error, format!("response 0, token 1: {side} {cause}"), "{backend:?}");
            // Only what depends on the faulty side is lost.
            let skipped = pair.run(backend, OnInvalid::Skip).unwrap();
            for (name, values) in fields(&skipped) {
                let lost = name.ends_with("kl") || name.starts_with(&side.to_string());
                assert_eq!(
                    [values[0].is_nan(), values[1].is_nan()],
                    [false, lost],
                    "{name}, {side} {cause}, {backend:?}"
                );
            }
            assert!(skipped.mean_kl[0].is_nan());
            for (weights, lost) in
                [(ALL_WEIGHTS, true), ([1.0, 1.0, 0.0, 0.0], side == Side::Student), ([0.0; 4], false)]
            {
                let gradient = pair.gradient(backend, true, weights);
                let right = gradient.iter().enumerate().all(|(index, entry)| entry.is_nan() == (lost && index >= 5001));
                assert!(right, "{side} {cause}, {weights:?}, {backend:?}");
            }
        }
        let rows = [vec![0.0; 3]];
        let pair = Pair::new([&rows, &rows], &[3], [F32; 2]);
        let error = pair.run(backend, OnInvalid::Raise).unwrap_err().to_string();
        assert!(error.contains("token id 3 is outside the vocabulary of 3"), "{error}");
        assert!(pair.gradient(backend, false, ALL_WEIGHTS).iter().all(|entry| entry.is_nan()));
    }
}

/// A masked row holds NaN, and gets zeros although it has weight.
fn rows_without_weight_are_not_read(backends: &[Backend]) {
    let mut rng = Rng::with_seed(7);
    let ids = [3, -100, 96, -100];
    let [student, teacher] =
        [0, 1].map(|_| ids.map(|id| if id < 0 { vec![f64::NAN; 97] } else { noise(&mut rng, 97, 0.0) }));
    for dtypes in [[BF16; 2], [F32, F16]] {
        let pair = Pair::new([&student, &teacher], &ids, dtypes);
        let expected = pair.check(backends);
        assert_eq!(expected.mean_kl, [(f64::from(expected.reverse_kl[0]) + f64::from(expected.reverse_kl[2])) / 2.0]);
        for (backend, paired) in backends.iter().flat_map(|backend| [(backend, true), (backend, false)]) {
            let gradient = pair.gradient(backend, paired, ALL_WEIGHTS);
            let zeros: Vec<bool> = gradient.chunks(97).map(|row| row == [0.0; 97]).collect();
            assert_eq!(zeros, [false, true, false, true], "{backend:?}");
            assert_eq!(pair.gradient(backend, paired, [0.0; 4]), [0.0; 4 * 97]);
        }
    }
}

//! Every backend gives the reference's bits.

use fastrand::Rng;
use frontier_opd::bench::synthetic::{Pattern, Sample};
use frontier_opd::cuda::Launch;
use frontier_opd::{Batch, DType, Device, Status, View, diagnostic};

use crate::arrange::{Arrangement, FLOATS, LAYOUTS, Layout, MASKS, Response, response};
use crate::backend::{Backend, assert_parity, assert_same_bits, on_standin};

on_each_backend!(
    lengths_around_every_boundary,
    every_alignment,
    every_pair_of_dtypes,
    every_mask_dtype,
    random_arrangements,
    every_half_precision_value,
    sums_past_64_bits,
    batches_of_many_jobs,
    skewed_lengths,
    overlapping_spans,
    empty_batches,
    expanded_rows,
);

fn responses(seed: u64, lengths: impl IntoIterator<Item = usize>) -> Vec<Response> {
    let mut rng = Rng::with_seed(seed);
    let patterns = [Pattern::Full, Pattern::Holed, Pattern::Ragged].into_iter().cycle();
    lengths.into_iter().zip(patterns).map(|(len, pattern)| response(&mut rng, len, pattern)).collect()
}

#[track_caller]
fn check(backends: &[Backend], arrangement: Arrangement, responses: &[Response]) {
    assert_parity(backends, &arrangement.of(responses).batch(), arrangement.has_gaps(), arrangement);
}

fn lengths_around_every_boundary(backends: &[Backend]) {
    let short = responses(1, 0..=70);
    let long = responses(2, (7..=13).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]));
    for dtype in FLOATS {
        LAYOUTS.into_iter().for_each(|layout| check(backends, Arrangement::plain(layout, dtype), &short));
        check(backends, Arrangement { mask: None, ..Arrangement::plain(Layout::Offsets, dtype) }, &long);
        long.chunks(3).for_each(|alike| check(backends, Arrangement::plain(Layout::PadRight, dtype), alike));
    }
}

fn every_alignment(backends: &[Backend]) {
    let responses = responses(3, [37, 1, 0, 16, 5, 37]);
    for sides in [[DType::F32; 2], [DType::BF16; 2], [DType::F32, DType::BF16]] {
        let [students, teachers] = sides.map(|dtype| (0..16).step_by(dtype.size()).chain([1]));
        for (student, teacher) in students.flat_map(|student| teachers.clone().map(move |teacher| (student, teacher))) {
            let skips = [student, teacher, (student + teacher) / sides[1].size(), 0];
            for layout in [Layout::PadLeft, Layout::Offsets] {
                check(backends, Arrangement { sides, skips, ..Arrangement::plain(layout, sides[0]) }, &responses);
            }
        }
    }
}

fn every_pair_of_dtypes(backends: &[Backend]) {
    let responses = responses(4, [130, 64, 3, 0, 97]);
    for sides in FLOATS.into_iter().flat_map(|student| FLOATS.map(|teacher| [student, teacher])) {
        for layout in LAYOUTS {
            check(backends, Arrangement { sides, ..Arrangement::plain(layout, DType::F32) }, &responses);
        }
    }
}

fn every_mask_dtype(backends: &[Backend]) {
    let responses = responses(5, [256, 256, 256, 31, 200]);
    for (mask, dtype) in MASKS.into_iter().flat_map(|mask| FLOATS.map(|dtype| (mask, dtype))) {
        for skip in [0, mask.size()] {
            let plain = Arrangement::plain(Layout::PadRight, dtype);
            check(backends, Arrangement { mask: Some(mask), skips: [0, 0, skip, 0], ..plain }, &responses);
        }
    }
}

fn random_arrangements(backends: &[Backend]) {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let lengths: Vec<_> = (0..rng.usize(1..9)).map(|_| rng.usize(..1 << (seed % 11))).collect();
        check(backends, Arrangement::random(&mut rng), &responses(seed, lengths));
    }
}

/// Subnormal numbers, both zeros, both bounds, infinities and every NaN.
fn every_half_precision_value(backends: &[Backend]) {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    let zeros = vec![0u16; all.len()];
    for dtype in [DType::F16, DType::BF16] {
        let view = |bits| View::strided(bytemuck::cast_slice::<u16, u8>(bits), dtype, all.len() / 8, 8, 8).unwrap();
        assert_parity(backends, &Batch::padded(view(&all), view(&zeros)).unwrap(), true, dtype);
        assert_parity(backends, &Batch::padded(view(&zeros), view(&all)).unwrap(), true, dtype);
    }
}

/// 2^19 of the largest gaps add up to 2^64 units.
fn sums_past_64_bits(backends: &[Backend]) {
    // A kernel looks twice at values near the bound, so -2000 is what tries its main loop.
    let (short, long, high) = ((1 << 19) + 77, (1 << 21) + (1 << 17), 1.0f32 / 1024.0);
    for (sides, len) in [([high, -8191.9995], short), ([-8191.9995, high], short), ([-2000.0, high], long)] {
        let [student, teacher] = &sides.map(|value| vec![value; len]);
        let batch = Batch::padded(View::vector(student), View::vector(teacher)).unwrap();
        let expected = Backend::reference().scores(&batch);
        assert_eq!(expected.disagreement, [f64::from(student[0]) - f64::from(teacher[0])]);
        let one_block = Launch { group: 1, team: Some(1), limit: u32::MAX };
        let one_block = backends[0].is_cuda().then_some(Backend::Resident(Some(one_block)));
        for backend in backends.iter().chain(&one_block) {
            assert_same_bits(&backend.scores(&batch), &expected, backend);
        }
    }
}

/// Enough to be shared between threads, and to pass through more than one staging buffer.
fn batches_of_many_jobs(backends: &[Backend]) {
    let scale = if backends[0].is_cuda() && !on_standin() { 40 } else { 1 };
    for (shape, pattern) in [((1100 * scale, 509), Pattern::Ragged), ((20_000 * scale, 3), Pattern::Holed)] {
        let sample = Sample::new(6, shape, DType::F32, pattern, DType::I64);
        assert_parity(backends, &sample.batch().unwrap(), true, shape);
        assert_parity(backends, &sample.packed().batch().unwrap(), true, (shape, "packed"));
    }
    let sample = Sample::new(7, (2, 300_001 * scale), DType::BF16, Pattern::Holed, DType::I64);
    assert_parity(backends, &sample.batch().unwrap(), true, "responses larger than a staging buffer");
}

/// Long responses among short and empty ones: alone, side by side, first and last.
fn skewed_lengths(backends: &[Backend]) {
    let mut lengths: Vec<usize> = (0..700).map(|index| index * 7 % 23 * (index % 3)).collect();
    lengths[300..306].fill(4100);
    (lengths[0], lengths[127], lengths[128], lengths[699]) = (17_001, 4096, 33_000, 20_003);
    let mut responses = responses(9, lengths);
    responses[128][31_000] = [-1.0, f64::NAN, 1.0];
    responses[128][9000] = [0.5, -1.0, 1.0];
    for (layout, sides) in [(Layout::Offsets, [DType::F32, DType::BF16]), (Layout::Offsets, [DType::F16; 2])] {
        check(backends, Arrangement { sides, ..Arrangement::plain(layout, DType::F32) }, &responses);
    }
    check(backends, Arrangement::plain(Layout::Lengths, DType::BF16), &responses[120..130]);
}

/// They cover more tokens than the arrays have, which is more than a GPU's queue is made for.
fn overlapping_spans(backends: &[Backend]) {
    let sample = Sample::new(10, (1, 40_000), DType::F32, Pattern::Holed, DType::Bool);
    let spans: Vec<i32> = (0..12).flat_map(|span| [0, span * 5, 40_000 - span * 1001]).collect();
    let batch = sample.batch().unwrap().with_spans(View::matrix(&spans, 12, 3).unwrap()).unwrap();
    assert_parity(backends, &batch, false, "overlapping spans");
}

fn empty_batches(backends: &[Backend]) {
    for (rows, columns) in [(0, 0), (0, 7), (3, 0)] {
        let none = View::matrix::<f32>(&[], rows, columns).unwrap();
        let batch = Batch::padded(none, none).unwrap();
        assert_eq!(Backend::reference().scores(&batch).status, vec![Status::Empty; rows]);
        assert_parity(backends, &batch, true, (rows, columns));
    }
}

fn expanded_rows(backends: &[Backend]) {
    let values: Vec<f32> = (0..100).map(|n| n as f32 / -7.0).collect();
    let view = |stride| View::strided(bytemuck::cast_slice::<f32, u8>(&values), DType::F32, 5, 41, stride).unwrap();
    assert_parity(backends, &Batch::padded(view(0), view(3)).unwrap(), true, "strides 0 and 3");
}

#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn no_launch_shape_changes_a_bit() {
    let teams = (0..=5).map(|power| Some(1 << power)).chain([None]);
    let shapes = [(1, u32::MAX), (128, u32::MAX), (1, 3000), (3, 700)];
    let launches = teams.flat_map(|team| shapes.map(|(group, limit)| Launch { group, team, limit }));
    // Most parts of this one have no step.
    let launches = launches.chain([Launch { group: 128, team: Some(32), limit: 200 }]);
    let backends: Vec<_> = launches.map(|launch| Backend::Resident(Some(launch))).collect();
    let mut responses = responses(8, [9001, 0, 515, 33, 4096]);
    responses[4][4000] = [0.5, -1.0, 1.0];
    responses[4][4090] = [f64::NAN, -1.0, 1.0];
    for (layout, dtype) in
        [(Layout::Offsets, DType::F32), (Layout::Lengths, DType::BF16), (Layout::Offsets, DType::F64)]
    {
        check(&backends, Arrangement { skips: [8, 0, 3, 0], ..Arrangement::plain(layout, dtype) }, &responses);
    }
}

#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn the_diagnostic_is_the_same_on_cuda() {
    let [cpu, cuda] = [Device::Cpu, Device::Cuda(0)].map(|device| diagnostic(42, device).unwrap());
    assert!(cuda.passed(), "{cuda:?}");
    assert_eq!(cpu.metrics, cuda.metrics);
}

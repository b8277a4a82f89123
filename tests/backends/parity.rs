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
    for dtype in [DType::F32, DType::BF16] {
        let places = || (0..16).step_by(dtype.size()).chain([1]);
        for (student, teacher) in places().flat_map(|student| places().map(move |teacher| (student, teacher))) {
            let skips = [student, teacher, (student + teacher) / dtype.size(), 0];
            for layout in [Layout::PadLeft, Layout::Offsets] {
                check(backends, Arrangement { skips, ..Arrangement::plain(layout, dtype) }, &responses);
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
        let one_thread = backends[0].is_cuda().then_some(Backend::Resident(Some(Launch { team: 1, parts: 1 })));
        for backend in backends.iter().chain(&one_thread) {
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
    let launches = (0..=8).flat_map(|power| [1, 3].map(|parts| Launch { team: 1 << power, parts }));
    let launches = launches.chain([Launch { team: 4, parts: 70 }]);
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

//! Every backend gives the reference's bits.

use fastrand::Rng;
use frontier_opd::bench::synthetic::{Pattern, Sample};
use frontier_opd::cuda::{Launch, Outputs};
use frontier_opd::{Batch, DType, Device, Scores, Status, View, diagnostic};

use crate::arrange::{Arrangement, FLOATS, LAYOUTS, Layout, MASKS, Response, response};
use crate::backend::{Backend, assert_parity, assert_same_bits, on_standin, poisoned, stream};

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
        let one_block = Launch { group: 1, team: Some(128), limit: u32::MAX };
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
    let teams = (0..=7).map(|power| Some(1 << power));
    let launches = teams.flat_map(|team| [u32::MAX, 3000, 0].map(|limit| Launch { group: 1, team, limit }));
    let backends: Vec<_> = launches.map(|launch| Backend::Resident(Some(launch))).collect();
    let mut responses = responses(8, [9001, 0, 515, 33, 4096]);
    // The first bad token of the response is further into its slice than the second.
    responses[4][3000] = [0.5, -1.0, 1.0];
    responses[4][3590] = [f64::NAN, -1.0, 1.0];
    for (layout, dtype) in
        [(Layout::Offsets, DType::F32), (Layout::Lengths, DType::BF16), (Layout::Offsets, DType::F64)]
    {
        check(&backends, Arrangement { skips: [8, 0, 3, 0], ..Arrangement::plain(layout, dtype) }, &responses);
    }
}

fn scans() -> Vec<Backend> {
    let shapes = [(1, u32::MAX), (128, u32::MAX), (10, 3000), (128, 3000), (128, 0)];
    shapes.map(|(group, limit)| Backend::Resident(Some(Launch { group, team: None, limit }))).to_vec()
}

/// The scan reads tiles of 256 tokens, eight to a lane, across the ends of responses.
#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn no_scan_changes_a_bit() {
    let mut rng = Rng::with_seed(11);
    let edges = [256, 0, 0, 255, 1, 257, 7, 8, 9, 2100, 3, 512, 0];
    let short: Vec<_> = (0..140).map(|_| rng.usize(..20)).collect();
    let lengths = [&edges[..], &[0; 40], &short, &[900, 900, 5]].concat();
    let mut responses: Vec<_> = lengths.into_iter().map(|len| response(&mut rng, len, Pattern::Full)).collect();
    // A bad value must spoil only its own response, and one that is merely low must spoil none.
    (responses[3][254][0], responses[5][0][1], responses[9][1500][1]) = (f64::NAN, 2.0, -9999.0);
    responses[11][300] = [-5000.0, -6000.0, 1.0];
    // Sums of both signs that must be carried.
    responses.extend([vec![[-900.0, -1.0, 1.0]; 700], vec![[-1.0, -900.0, 1.0]; 700]]);
    let (f32, bf16) = (DType::F32, DType::BF16);
    for (sides, last_tokens) in
        [([f32; 2], 1), ([bf16; 2], 2), ([DType::F16; 2], 3), ([f32, bf16], 4), ([bf16, f32], 5)]
    {
        responses.push(response(&mut rng, last_tokens, Pattern::Full));
        check(&scans(), Arrangement { sides, mask: None, ..Arrangement::plain(Layout::Offsets, f32) }, &responses);
    }
}

/// A call that does not wait scores every response whose own offsets fit, even if they overlap or are out of order.
#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn a_scan_follows_offsets_in_any_order() {
    let values: Vec<f32> = (0..2 * 3000).map(|n| (n % 97) as f32 / -7.0).collect();
    let (student, teacher) = (View::vector(&values[..3000]), View::vector(&values[3000..]));
    let offsets: [i64; 12] = [0, 2000, 2900, 5, 700, -3, 1 << 40, 2995, 3000, 300, 310, 3000];
    let stream = stream();
    let buffers = [&values[..3000], &values[3000..]].map(|side| stream.upload(side).unwrap());
    let index = stream.upload(&offsets).unwrap();
    let sides = buffers.each_ref().map(|buffer| View::row(buffer.memory(), DType::F32));
    let batch = Batch::packed(sides[0], sides[1], View::row(index.memory(), DType::I64)).unwrap();
    for backend in scans() {
        let Backend::Resident(launch) = backend else { unreachable!() };
        let results = poisoned(&stream, batch.responses() * Outputs::RESPONSE_BYTES);
        let outputs = Outputs::within(results.memory(), None);
        stream.enqueue_scores(&batch, &outputs, launch).unwrap();
        let found = stream.download_scores(&outputs).unwrap();
        for (response, ends) in offsets.windows(2).enumerate() {
            if !(0 <= ends[0] && ends[0] <= ends[1] && ends[1] <= 3000) {
                assert_eq!(found.status[response], Status::BadLayout, "response {response}: {launch:?}");
                continue;
            }
            let span = [0, ends[0], ends[1]];
            let alone = Batch::padded(student, teacher).unwrap().with_spans(View::matrix(&span, 1, 3).unwrap());
            let expected = Backend::reference().scores(&alone.unwrap());
            let scores = |of: &Scores, at: usize| (of.disagreement[at], of.agreement[at], of.tokens[at]);
            assert_eq!(scores(&found, response), scores(&expected, 0), "response {response}: {launch:?}");
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver: run under scripts/with-standin"]
fn the_diagnostic_is_the_same_on_cuda() {
    let [cpu, cuda] = [Device::Cpu, Device::Cuda(0)].map(|device| diagnostic(42, device).unwrap());
    assert!(cuda.passed(), "{cuda:?}");
    assert_eq!(cpu.metrics, cuda.metrics);
}

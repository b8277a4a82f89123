//! Edges of the CPU path, which reads in segments of 512 tokens. Short responses that lie end to end go through its
//! flat pass, which scores them in groups of 64. All others go through its pass over rows.

use bytemuck::cast_slice;
use fastrand::Rng;
use frontier_opd::DType::{self, *};
use frontier_opd::bench::synthetic::Pattern;
use frontier_opd::{Batch, Options, Status, View, response_scores};

use crate::arrange::{Arrangement, Layout, Response, masked, response};
use crate::backend::{Backend, assert_parity};

fn full(rng: &mut Rng, lengths: impl IntoIterator<Item = usize>) -> Vec<Response> {
    lengths.into_iter().map(|len| response(rng, len, Pattern::Full)).collect()
}

/// Packed with each kind of offsets, and as spans, which do not lie end to end.
#[track_caller]
fn check(responses: &[Response], mask: Option<DType>) {
    let kinds = [
        (Layout::Offsets, I64, F32),
        (Layout::Offsets, I32, BF16),
        (Layout::Offsets, U16, F32),
        (Layout::Spans, I64, F64),
    ];
    for (layout, index, dtype) in kinds {
        let arrangement = Arrangement { mask, index, ..Arrangement::plain(layout, dtype) };
        assert_parity(&Backend::cpus(), &arrangement.of(responses).batch(), arrangement.has_gaps(), arrangement);
    }
}

#[test]
fn responses_end_on_and_beside_the_edges_of_segments() {
    let mut rng = Rng::with_seed(1);
    let lengths = [1536, 0, 0, 1535, 1, 1537, 63, 64, 896, 2048, 512, 511, 513, 1536, 0, 33, 2, 0];
    // Many empty responses bring the mean length down to that of the flat pass.
    for empty in [0, 100] {
        let responses = full(&mut rng, [&lengths[..], &vec![0; empty]].concat());
        check(&responses, None);
        check(&responses, Some(Bool));
    }
}

#[test]
fn hundreds_of_responses_end_in_one_segment() {
    let mut rng = Rng::with_seed(2);
    let lengths = [vec![0; 600], vec![1; 513], vec![40], vec![0; 256], (0..700).map(|_| rng.usize(..4)).collect()];
    let responses = full(&mut rng, lengths.concat());
    check(&responses, None);
    check(&responses, Some(I64));
    check(&responses[..600], None);
}

#[test]
fn a_job_ends_on_and_beside_the_edge_of_a_group() {
    let mut rng = Rng::with_seed(7);
    for count in [1, 63, 64, 65, 127, 128, 129] {
        // With 8 tokens each, a group ends just where a segment does.
        for len in [0, 1, 8, 9] {
            let responses = full(&mut rng, vec![len; count]);
            check(&responses, None);
            check(&responses, Some(Bool));
        }
    }
}

#[test]
fn responses_end_inside_long_padding() {
    let mut rng = Rng::with_seed(3);
    let mut padded = |before: usize, active: usize, after: usize| -> Response {
        let mut tokens: Response = (0..before + after).map(|_| masked(&mut rng)).collect();
        tokens.splice(before..before, response(&mut rng, active, Pattern::Full));
        tokens
    };
    let shapes = [(0, 5, 4091), (4096, 0, 0), (45, 0, 0), (0, 1, 70), (4200, 33, 9), (63, 1, 64), (0, 0, 50)];
    let mut responses = shapes.map(|(before, active, after)| padded(before, active, after)).to_vec();
    check(&responses, Some(Bool));
    // The same in the flat pass.
    responses.resize(200, Response::new());
    check(&responses, Some(Bool));
}

#[test]
fn a_bad_value_spoils_only_its_own_response() {
    let mut rng = Rng::with_seed(4);
    let lengths = (0..150).map(|n| if n % 50 == 7 { 2500 } else { n % 20 });
    let mut responses = full(&mut rng, lengths);
    // In the first, a middle and the last segment of a long response, and at both ends of short ones.
    (responses[7][0][0], responses[57][1300][1], responses[107][2499][0]) = (f64::NAN, 3.0, -9999.0);
    (responses[9][0][1], responses[10][9][0], responses[149][8][1]) = (f64::INFINITY, 1e30, f64::NAN);
    check(&responses, None);
    check(&responses, Some(F32));
}

#[test]
fn rows_of_every_small_width() {
    let mut rng = Rng::with_seed(5);
    let values: Vec<f32> = (0..2 * 3000).map(|_| -5.0 * rng.f32()).collect();
    let mask: Vec<bool> = (0..3000).map(|_| rng.u8(..3) == 0).collect();
    for columns in [1, 2, 3, 7, 16, 31, 32, 33, 63, 64, 65, 100, 127, 128, 192, 511, 512, 513] {
        let (rows, len) = (3000 / columns, 3000 / columns * columns);
        let [student, teacher] = [0, 3000].map(|at| View::matrix(&values[at..at + len], rows, columns).unwrap());
        let batch = Batch::padded(student, teacher).unwrap();
        assert_parity(&Backend::cpus(), &batch, true, columns);
        let masked = batch.with_mask(View::matrix(&mask[..len], rows, columns).unwrap()).unwrap();
        assert_parity(&Backend::cpus(), &masked, true, (columns, "masked"));
        // Some steps lie wholly in padding.
        let lengths: Vec<u32> =
            (0..rows).map(|row| if row % 100 < 70 { rng.u32(..=columns as u32) } else { 0 }).collect();
        for batch in [batch, masked] {
            assert_parity(
                &Backend::cpus(),
                &batch.with_lengths(View::vector(&lengths)).unwrap(),
                true,
                (columns, "lengths"),
            );
        }
    }
}

#[test]
fn what_lies_past_a_response_is_not_its_fault() {
    let mut rng = Rng::with_seed(6);
    for (rows, columns, stride) in [(40, 5, 9), (40, 32, 40), (9, 100, 128)] {
        // Between the rows lie bad values under a bad mask.
        let (mut values, mut mask) = (vec![f32::NAN; rows * stride], vec![7u8; rows * stride]);
        for cell in (0..rows * stride).filter(|cell| cell % stride < columns) {
            (values[cell], mask[cell]) = (-5.0 * rng.f32(), rng.u8(..=1));
        }
        let wide_mask: Vec<i64> = mask.iter().map(|&value| value.into()).collect();
        let zeros = vec![0f32; rows * stride];
        let view = |bytes, dtype| View::strided(bytes, dtype, rows, columns, stride).unwrap();
        let batch = Batch::padded(view(cast_slice(&values), F32), view(cast_slice(&zeros), F32)).unwrap();
        for mask in [view(&mask[..], U8), view(cast_slice(&wide_mask), I64)] {
            assert_parity(&Backend::cpus(), &batch.with_mask(mask).unwrap(), true, (columns, mask));
        }
    }
}

/// The pass over rows has arithmetic of its own for bf16, and takes these rows because their width is over 64.
#[test]
fn every_bf16_value_in_the_pass_over_rows() {
    const COLUMNS: usize = 72;
    // That arithmetic is given up at the first valid value above 0, so the negative values come first.
    let mut values = vec![0u16; COLUMNS << 16];
    for (row, bits) in (0..=u16::MAX).rev().enumerate() {
        values[row * COLUMNS + row % 8] = bits;
    }
    // Beside -2^-33, which is half a unit, the tiniest values must not change how a gap is rounded.
    let ties = vec![0xaf00u16; COLUMNS << 16];
    let view = |bits| View::strided(cast_slice::<u16, u8>(bits), BF16, 1 << 16, COLUMNS, COLUMNS).unwrap();
    // The values are added in half a step, and in a whole one.
    for (student, teacher, length) in [(&values, &ties, 8u8), (&ties, &values, 64)] {
        let lengths = vec![length; 1 << 16];
        let batch = Batch::padded(view(student), view(teacher)).unwrap().with_lengths(View::vector(&lengths)).unwrap();
        assert_parity(&Backend::cpus(), &batch, false, length);
    }
}

/// The sums have 64 bits, and a response that might overflow them is left to the reference.
#[test]
fn the_largest_sums_on_either_side_of_that_limit_are_exact() {
    for (tokens, limit) in [(1 << 17, 8192f32), (1 << 18, 8192.0), (1 << 18, 4096.0), (1 << 19, 4096.0)] {
        let lowest = limit.next_down();
        let (student, teacher) = (vec![1.0 / 1024.0; tokens], vec![-lowest; tokens]);
        let batch = Batch::padded(View::vector::<f32>(&student), View::vector(&teacher)).unwrap();
        let gap = f64::from(lowest) + 1.0 / 1024.0;
        for backend in Backend::cpus() {
            let scores = backend.scores(&batch);
            let found = (scores.disagreement[0], scores.agreement[0], scores.status[0]);
            assert_eq!(found, (gap, -gap, Status::Ok), "{tokens} tokens on {backend:?}");
        }
    }
}

#[test]
fn a_bad_offset_is_found_in_any_thread_s_share() {
    let values = vec![-1f32; 200_000];
    for response in [1, (1 << 16) - 1, 1 << 16, 1 << 17, 199_999] {
        let mut offsets: Vec<i64> = (0..=200_000).collect();
        offsets[response] += 2;
        let batch = Batch::packed(View::vector(&values), View::vector(&values), View::vector(&offsets)).unwrap();
        let error = response_scores(&batch, &Options::default()).unwrap_err().to_string();
        // An offset past the values is already a fault of the response that it ends.
        let first = if offsets[response] > 200_000 { response - 1 } else { response };
        assert!(error.starts_with(&format!("response {first}: offsets")), "{error}");
    }
}

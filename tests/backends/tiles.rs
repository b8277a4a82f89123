//! Edges of the CPU path, which adds tiles of 8 to 32 steps of 64 tokens across the ends of responses.
//! At most 256 responses end in a tile, and the mask is read in stretches of 64 steps.

use fastrand::Rng;
use frontier_opd::DType::{self, *};
use frontier_opd::bench::synthetic::Pattern;
use frontier_opd::{Batch, Options, View, response_scores};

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
fn responses_end_on_and_beside_the_edges_of_tiles() {
    let responses =
        full(&mut Rng::with_seed(1), [1024, 0, 0, 1023, 1, 1025, 63, 64, 896, 2048, 512, 511, 513, 2048, 0, 33, 2, 0]);
    check(&responses, None);
    check(&responses, Some(Bool));
}

#[test]
fn more_responses_end_in_a_tile_than_it_has_room_for() {
    let mut rng = Rng::with_seed(2);
    let lengths = [vec![0; 600], vec![1; 513], vec![40], vec![0; 256], (0..700).map(|_| rng.usize(..4)).collect()];
    let responses = full(&mut rng, lengths.concat());
    check(&responses, None);
    check(&responses, Some(I64));
    // The last group of four responses has every size.
    (1..=5).for_each(|count| check(&responses[600..][..256 + count], None));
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
    check(&shapes.map(|(before, active, after)| padded(before, active, after)), Some(Bool));
}

#[test]
fn a_bad_value_spoils_only_its_own_response() {
    let mut rng = Rng::with_seed(4);
    let lengths = (0..150).map(|n| if n % 50 == 7 { 2500 } else { n % 20 });
    let mut responses = full(&mut rng, lengths);
    // In the first, a middle and the last tile of a long response, and at both ends of short ones.
    (responses[7][0][0], responses[57][1300][1], responses[107][2499][0]) = (f64::NAN, 3.0, -9999.0);
    (responses[9][0][1], responses[10][9][0], responses[149][8][1]) = (f64::INFINITY, 1e30, f64::NAN);
    check(&responses, None);
    check(&responses, Some(F32));
}

#[test]
fn rows_of_every_small_width_are_read_as_one() {
    let mut rng = Rng::with_seed(5);
    let values: Vec<f32> = (0..2 * 3000).map(|_| -5.0 * rng.f32()).collect();
    let mask: Vec<bool> = (0..3000).map(|_| rng.u8(..3) == 0).collect();
    for columns in [1, 2, 3, 7, 32, 63, 64, 65, 100, 192] {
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

//! The reference against exact arithmetic.

use approx::assert_abs_diff_eq;
use fastrand::Rng;
use frontier_opd::DType;
use frontier_opd::bench::synthetic::Pattern;
use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{Signed, ToPrimitive};

use crate::arrange::{Arrangement, Layout, Response, response};
use crate::backend::Backend;

on_each_backend!(halves_round_to_even);

fn exact(value: f64) -> BigRational {
    BigRational::from_float(value).unwrap()
}

/// The nearest whole number of 2^-32, with ties to even.
fn units(gap: f64) -> BigInt {
    let scaled = exact(gap) * BigInt::from(1u64 << 32);
    let below = scaled.floor().to_integer();
    let above_half = (scaled - &below).cmp(&exact(0.5));
    let up = above_half.is_gt() || (above_half.is_eq() && below.bit(0));
    below + u8::from(up)
}

#[test]
fn the_reference_follows_the_definition_and_is_within_1e_9_of_exact() {
    let mut rng = Rng::with_seed(9);
    let mut responses: Vec<Response> = (1..40).map(|n| response(&mut rng, n * 7, Pattern::Full)).collect();
    responses.push((0..3000).map(|_| [-rng.f64(), -8000.0 - 191.0 * rng.f64(), 1.0]).collect());
    let scores = Backend::reference().scores(&Arrangement::plain(Layout::Offsets, DType::F64).of(&responses).batch());
    for (index, response) in responses.iter().enumerate() {
        let mean = |sum: BigInt| sum.to_f64().unwrap() / (1u64 << 32) as f64 / response.len() as f64;
        let rounded = || response.iter().map(|token| units(token[0] - token[1]));
        assert_eq!(scores.disagreement[index], mean(rounded().sum()));
        assert_eq!(scores.agreement[index], -mean(rounded().map(|gap| gap.abs()).sum()));

        let mean = |sum: BigRational| (sum / BigInt::from(response.len())).to_f64().unwrap();
        let gaps = || response.iter().map(|token| exact(token[0]) - exact(token[1]));
        assert_abs_diff_eq!(scores.disagreement[index], mean(gaps().sum()), epsilon = 1e-9);
        assert_abs_diff_eq!(scores.agreement[index], -mean(gaps().map(|gap| gap.abs()).sum()), epsilon = 1e-9);
    }
}

fn halves_round_to_even(backends: &[Backend]) {
    let unit = 0.5f64.powi(32);
    let gaps = [0.5, 1.5, 2.5, 3.5, -0.5, -1.5, -2.5, 0.75];
    let responses = gaps.map(|gap| vec![[gap * unit, 0.0, 1.0]; 40]);
    for dtype in [DType::F32, DType::BF16, DType::F64] {
        let arranged = Arrangement::plain(Layout::PadRight, dtype).of(&responses);
        for backend in backends.iter().chain(&[Backend::reference()]) {
            let scores = backend.scores(&arranged.batch());
            assert_eq!(scores.disagreement, [0.0, 2.0, 2.0, 4.0, 0.0, -2.0, -2.0, 1.0].map(|units| units * unit));
            assert_eq!(scores.agreement, scores.disagreement.iter().map(|gap| -gap.abs()).collect::<Vec<_>>());
        }
    }
}

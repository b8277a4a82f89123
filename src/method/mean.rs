//! The mean used for states and windows.

/// A mean that does not depend on the order of its terms, and that gives `x` for terms all equal
/// to `x`. A plain or compensated sum has neither property, and ties and "equality accepts" need both.
///
/// Sorts `terms`, which must be finite and not empty.
pub(crate) fn mean(terms: &mut [f64]) -> f64 {
    terms.sort_unstable_by(f64::total_cmp);
    let min = terms[0];
    min + terms.iter().map(|term| term - min).sum::<f64>() / terms.len() as f64
}

/// Scores beyond this are refused, so that no mean or gain can overflow. Real ones are under 8,193.
pub(crate) const MAX_SCORE: f64 = 1e200;

//! Numbers as they are shown. Each is rounded once, here, and the page only spells it out.

/// Formats a value to three decimal places. A value nearer to 0 than 0.001 is written like `-4.0e-5`, so that rounding
/// does not hide its sign.
pub(super) fn shown(value: f64) -> String {
    if value == 0.0 || value.abs() >= 0.001 { format!("{:.3}", value + 0.0) } else { format!("{value:.1e}") }
}

/// The number that [`shown`] spells. NaN stays, and becomes null in the page.
pub(super) fn rounded(value: f64) -> f64 {
    shown(value).parse().unwrap_or(value)
}

pub(super) fn to_places(value: f64, places: usize) -> f64 {
    format!("{value:.places$}").parse().unwrap_or(value)
}

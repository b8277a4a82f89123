//! Totals and charts of a whole batch. Their size does not grow with it. batch.js reads these.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::decided::{Decided, Task};
use super::numbers::{rounded, to_places};
use super::page::columns;
use crate::base::text::excerpt;
use crate::{Candidate, Verdict};

/// The batch's totals and charts, as JSON. The page's slider for trying other margins gets at most about `stops`
/// positions.
pub(super) fn totals(batch: &Decided, stops: usize) -> Value {
    const FILES: usize = 3;
    let places = batch.rollouts.iter().map(|response| &response.place).chain(batch.trials.iter().map(|t| &t.place));
    let mut files: Vec<&str> = places.map(|place| &*place.file).collect();
    files.dedup();
    // Only the names: a page gets passed around, and folders say who made it.
    let names = files.iter().take(FILES).filter_map(|file| file.rsplit(std::path::is_separator).next().map(excerpt));
    let mut scores: Vec<f64> =
        batch.visits.iter().map(|visit| visit.disagreement).filter(|score| !score.is_nan()).collect();
    scores.sort_unstable_by(f64::total_cmp);
    // The histogram's axis is disagreement. A state that was ranked by another score is therefore drawn at the
    // disagreement of its representative.
    let place = |state: &Candidate| match batch.scores_are_disagreement() {
        true => state.score,
        false => batch.visits[state.row].disagreement,
    };
    let chosen: Vec<f64> = batch.tasks.iter().flat_map(Task::frontier).map(place).collect();
    json!({
        "files": names.collect::<Vec<_>>(),
        "moreFiles": files.len().saturating_sub(FILES),
        "tasks": batch.tasks.len(),
        "responses": batch.rollouts.len(),
        "unscored": batch.rollouts.len() - scores.len(),
        "tokens": batch.rollouts.iter().map(|response| u64::from(response.tokens)).sum::<u64>(),
        "chosen": chosen.len(),
        "close": batch.close(&batch.tasks),
        "trials": batch.trials.len(),
        "verdicts": verdicts(batch),
        "spread": spread(&scores, &chosen),
        "margins": margins(batch, stops),
    })
}

pub(super) fn verdicts(batch: &Decided) -> BTreeMap<Verdict, usize> {
    let mut verdicts = BTreeMap::new();
    batch.decisions.iter().for_each(|decision| *verdicts.entry(decision.verdict).or_default() += 1);
    verdicts
}

/// A histogram of the sorted `scores`. The outer bins also take the outliers, which would flatten the rest.
fn spread(scores: &[f64], chosen: &[f64]) -> Option<Value> {
    const BINS: usize = 36;
    let last = scores.len().checked_sub(1)?;
    let (low, high) = (scores[last / 500], scores[last - last / 500]);
    let (low, high) = if high - low < 1e-6 { (low - 0.5, high + 0.5) } else { (low, high) };
    let count = |values: &[f64]| {
        let mut bins = vec![0usize; BINS];
        values
            .iter()
            .for_each(|value| bins[(((value - low) / (high - low) * BINS as f64) as usize).min(BINS - 1)] += 1);
        bins
    };
    Some(json!({
        "low": low,
        "high": high,
        "outliers": scores[0] < low || scores[last] > high,
        // Where colours reach full strength.
        "strong": rounded(scores[last - last / 20].max(-scores[last / 20]).max(0.001)),
        "min": rounded(scores[0]),
        "median": rounded((scores[last / 2] + scores[last.div_ceil(2)]) / 2.0),
        "max": rounded(scores[last]),
        "responses": count(scores),
        "chosen": count(chosen),
    }))
}

/// The margins that the slider offers, in rising order, each with the number of trials that it would accept. They are
/// the margin in use, and one at or just below each trial's gain. With `stops` gains or more, only an evenly spaced
/// sample of the gains is used.
fn margins(batch: &Decided, stops: usize) -> Value {
    let mut gains: Vec<f64> = batch.decisions.iter().filter_map(|decision| decision.gain).collect();
    gains.sort_unstable_by(f64::total_cmp);
    let below = |margin: f64| gains.partition_point(|&gain| gain < margin);
    // The page prints a margin in full, so each is the shortest number that accepts the same trials as the gain would.
    let short = |&gain: &f64| {
        let floors = (3..16).map(|places| {
            let scale = 10f64.powi(places as i32);
            to_places((gain * scale).floor() / scale, places)
        });
        floors.into_iter().find(|&margin| below(margin) == below(gain)).unwrap_or(gain)
    };
    let mut margins: Vec<f64> = gains.iter().step_by(gains.len() / stops + 1).chain(gains.last()).map(short).collect();
    margins.push(batch.options.accept.margin);
    margins.sort_unstable_by(f64::total_cmp);
    margins.dedup();
    columns(margins.into_iter().map(|margin| json!({"margin": margin, "accepted": gains.len() - below(margin)})))
}

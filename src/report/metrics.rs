//! The numbers that a trainer logged in a run's `metrics.jsonl`, such as the loss. metrics.js reads what is written here.

use std::io::{BufRead, BufReader};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use jiter::JsonValue;
use serde_json::{Value, json};

use super::page::columns;
use crate::base::text::excerpt;
use crate::formats::display_name;
use crate::{Error, Place, Result};

/// The most fields that get a chart.
const MOST_CHARTS: usize = 48;
/// A chart with more points than twice this keeps only the lowest and the highest of each of this many stretches.
const STRETCHES: usize = 200;

/// One field's values, each with the step and the line that it was logged on.
struct Series {
    name: String,
    points: Vec<Point>,
}

#[derive(Clone, Copy)]
struct Point {
    step: Option<f64>,
    line: usize,
    value: f64,
}

/// The charts of the file at `path`: one for each field that holds numbers, in the order in which they first appear.
pub(super) fn charts(path: &Path) -> Result<Value> {
    let mut series: Vec<Series> = Vec::new();
    let mut left_out = hashbrown::HashSet::new();
    for_each_line(path, |line, mut numbers| {
        let step = numbers.iter().position(|(name, _)| name == "step").map(|index| numbers.remove(index).1);
        for (name, value) in numbers {
            let point = Point { step: step.filter(|step| step.is_finite()), line, value };
            match series.iter().position(|known| known.name == name) {
                Some(index) => series[index].points.push(point),
                None if series.len() < MOST_CHARTS => series.push(Series { name, points: vec![point] }),
                None => _ = left_out.insert(name),
            }
        }
    })?;
    let by_step = series.iter().flat_map(|one| &one.points).all(|point| point.step.is_some());
    let drawn: Vec<Value> = series.iter().map(|one| chart(one, by_step)).collect();
    Ok(json!({"across": if by_step { "step" } else { "line" }, "series": drawn, "leftOut": left_out.len()}))
}

/// Passes each line's number, and its fields that hold numbers, to `each`.
fn for_each_line(path: &Path, mut each: impl FnMut(usize, Vec<(String, f64)>)) -> Result<()> {
    let name = display_name(path);
    let unreadable = |source| Error::Io { path: name.to_string(), source };
    let file = std::fs::File::open(path).map_err(unreadable)?;
    let mut reader = BufReader::new(DecodeReaderBytes::new(file));
    let mut text = Vec::new();
    for line in 1.. {
        text.clear();
        if reader.read_until(b'\n', &mut text).map_err(unreadable)? == 0 {
            break;
        }
        // Python writes a loss that has diverged as NaN, which strict JSON does not allow.
        let allow_nan = true;
        match JsonValue::parse(&text, allow_nan) {
            Ok(JsonValue::Object(fields)) => {
                each(line, fields.iter().filter_map(|(name, value)| Some((name.to_string(), number(value)?))).collect())
            }
            _ if text.trim_ascii().is_empty() => {}
            // The trainer may be in the middle of writing its last line.
            _ if !text.ends_with(b"\n") => {}
            _ => return Err(Place::whole(&name).error(format!("line {line} is not a JSON object"))),
        }
    }
    Ok(())
}

fn number(value: &JsonValue) -> Option<f64> {
    match *value {
        JsonValue::Int(whole) => Some(whole as f64),
        JsonValue::Float(float) => Some(float),
        _ => None,
    }
}

fn chart(series: &Series, by_step: bool) -> Value {
    let stretch_points = series.points.len().div_ceil(STRETCHES);
    let mut kept: Vec<&Point> = Vec::new();
    for stretch in series.points.chunks(stretch_points) {
        let by_value = |a: &&Point, b: &&Point| a.value.total_cmp(&b.value);
        let mut extremes = [stretch.iter().min_by(by_value), stretch.iter().max_by(by_value)];
        extremes.sort_by_key(|point| point.map(|point| point.line));
        kept.extend(extremes.into_iter().flatten());
    }
    kept.dedup_by_key(|point| point.line);
    let point = |point: &Point| {
        let at = point.step.filter(|_| by_step).unwrap_or(point.line as f64);
        let six_digits: f64 = format!("{:.5e}", point.value).parse().unwrap_or(f64::NAN);
        json!({"at": at, "value": six_digits})
    };
    json!({
        "name": excerpt(&series.name),
        "points": columns(kept.into_iter().map(point)),
        "lines": series.points.len(),
        "notFinite": series.points.iter().filter(|point| !point.value.is_finite()).count(),
    })
}

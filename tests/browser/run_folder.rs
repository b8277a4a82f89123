//! A folder that holds a run's steps and the trainer's own metrics.

use serde_json::json;

use crate::browse;
use crate::support::*;

fn run_with(metrics: &str) -> Folder {
    let folder = Folder::new();
    for name in ["run/step-10", "run/step-2"] {
        folder.save_run(name, &[visit(0, "s", 1.0, json!({}))], &[], json!({}));
    }
    folder.write("run/metrics.jsonl", metrics).write("run/checkpoint.pt", "");
    folder
}

#[test]
#[ignore = "needs Chromium"]
fn the_numbers_in_metrics_jsonl_are_charted() {
    // With a byte-order mark, Windows line ends, a diverged loss and a last line that is still being written.
    let metrics = "\u{feff}{\"step\": 2, \"loss\": 0.5, \"note\": \"x\"}\r\n\r\n{\"step\": 3, \"loss\": NaN, \"<b>\": 7}\r\n\
        {\"step\": 10, \"loss\": 1e-7}\r\n{\"step\": 11, \"lo";
    let found = browse(
        &run_with(metrics).run("report run/").ok(),
        r##"return [texts("#steps td a"), texts("#metrics h2"), texts("#metrics title"), texts("#metrics .soft")];"##,
    );
    let (headings, points) =
        (["From metrics.jsonl, by step", "loss", "<b>"], ["step 2: 0.5", "step 10: 1e-7", "step 3: 7"]);
    assert_eq!(found, json!([["step-2", "step-10"], headings, points, ["Not finite: 1 value."]]));
    run_with("{}\n{\"loss\": \n{}\n").run("report run/").fails(&["metrics.jsonl", "line 2 is not a JSON object"]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_long_log_keeps_its_spikes() {
    let line = |line: u32| json!({"loss": if line == 4321 { 99 } else { 1 }});
    let found = browse(
        &run_with(&lines(&(1..=10_000).map(line).collect::<Vec<_>>())).run("report run").ok(),
        r##"return [texts("#metrics title").filter((tip) => !tip.endsWith(": 1")), text("#metrics .soft")];"##,
    );
    assert_eq!(
        found,
        json!([["line 4321: 99"], "Drawn: the lowest and highest of each stretch, 400 of 10,000 values."])
    );
}

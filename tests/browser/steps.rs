//! The steps of a run.

use serde_json::json;

use crate::browse;
use crate::support::*;

#[test]
#[ignore = "needs Chromium"]
fn a_run_is_shown_step_by_step_with_a_way_into_each() {
    let folder = Folder::new();
    // Task "t" is not played in step 2, which does not end the stay of its state "door".
    for (step, task, gap, success) in [(1, "t", 3.0, false), (2, "u", 2.0, false), (10, "t", 1.0, true)] {
        let rows = [
            visit(0, "hall", 0.0, json!({"task": task, "success": false})),
            visit(step, "door", gap, json!({"task": task, "success": success})),
            visit(0, "hall", 0.0, json!({"task": task, "trajectory": 1})),
        ];
        folder.save_run(&format!("step-{step}"), &rows, &[], json!({"budget": 1}));
    }
    let found = browse(
        &folder.run("report step-1/ step-10/ step-2/").ok(),
        r##"const steps = all("#steps tbody tr").map((row) => [...row.cells].map((cell) => cell.textContent).join("|"));
        const longest = texts("#longest td");
        all("#run-success .explorable")[0].focus();
        press("End");
        const readout = text("#run-success .readout");
        await navigate(() => press("Enter"));
        const step = [location.hash, text("h1"), text("#ranking td:last-child")];
        await navigate(() => all("#list a")[0].click());
        await navigate(() => all("nav a")[1].click());
        const before = text("#task");
        await visit("step=step-2");
        const links = all("nav a").map((link) => link.hash);
        await visit("step=step-3");
        return { steps, longest, readout, step, before, links, absent: text("#absent") };"##,
    );
    let expected = json!({
        "steps": [
            "step-1|1|1.000|3.000|0.0%|0 of 0|1.0|1.0",
            "step-2|1|0.667|2.000|0.0%|0 of 0|2.0|1.0",
            "step-10|1|0.333|1.000|50.0%|0 of 0|10.0|2.0",
        ],
        "longest": ["t", "door", "2", "step-10"],
        "readout": "step-10: success 50.0%",
        "step": ["#step=step-10", "Frontier report: step-10", "2"],
        "before": "There is no task \"t\" in step-2.",
        "links": ["", "#step=step-1", "#step=step-10"],
        "absent": "There is no step \"step-3\" in this report.",
    });
    assert_eq!(found, expected);
}

#[test]
#[ignore = "needs Chromium"]
fn each_step_counts_its_verdicts() {
    let folder = Folder::new();
    folder.save_run("a", &load(ROLLOUTS), &load(TRIALS), json!({}));
    folder.save_run("b", &load(ROLLOUTS), &load(TRIALS), json!({"margin": -9}));
    let found = browse(
        &folder.run("report b a").ok(),
        r##"return [texts("#steps td:nth-child(6)"), text("#run-verdicts title"), text("#run-success p")];"##,
    );
    let verdicts = "b: 5 replay_failed, 1 terminal_handoff, 1 incomplete_continuation, 25 accepted";
    assert_eq!(found, json!([["25 of 32", "15 of 32"], verdicts, "No response has a `success` field."]));
}

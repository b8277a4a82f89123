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
        r##"const steps = cells("#steps");
        const longest = texts("#longest td");
        all("#run-success .explorable")[0].focus();
        press("End");
        const readout = text("#run-success .readout");
        await navigate(() => press("Enter"));
        const step = [location.hash, text("h1"), text("#ranking td:last-child")];
        await navigate(() => all("#list a")[0].click());
        await navigate(() => all("nav a")[1].click());
        const before = [location.hash, text("#task h2"), document.title];
        const links = all("nav a").map((link) => link.hash);
        await visit("step=step-3");
        return { steps, longest, readout, step, before, links, absent: text("#absent") };"##,
    );
    let expected = json!({
        "steps": [
            "step-1alignment unknown|1|1.000|3.000|0.0%|0 of 0|\u{2013}|1.0|1.0",
            "step-2alignment unknown|1|0.667|2.000|0.0%|0 of 0|\u{2013}|2.0|1.0",
            "step-10alignment unknown|1|0.333|1.000|50.0%|0 of 0|\u{2013}|10.0|2.0",
        ],
        "longest": ["t", "door", "2", "step-10"],
        "readout": "step-10: success 50.0%",
        "step": ["#step=step-10", "Frontier report: step-10", "2"],
        "before": ["#step=step-2", "Task u", "step-2 \u{b7} frontier-opd report"],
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
        r##"return [texts("#steps td:is(:nth-child(6), :nth-child(7))"), text("#run-verdicts title"), text("#run-success p")];"##,
    );
    let verdicts = "b: 5 replay_failed, 1 terminal_handoff, 1 incomplete_continuation, 25 accepted";
    assert_eq!(
        found,
        json!([["25 of 32", "78.1%", "15 of 32", "46.9%"], verdicts, "No response has a `success` field."])
    );
}

#[test]
#[ignore = "needs Chromium"]
fn unfinished_steps_are_marked_and_kept_out_of_the_charts() {
    let folder = Folder::new();
    folder.save_run("step-1", &load(ROLLOUTS), &load(TRIALS), json!({}));
    folder.save_run("step-2", &load(ROLLOUTS), &load(TRIALS)[..3], json!({"finished": false}));
    folder.save_run("step-3", &[], &[], json!({"finished": false}));
    std::fs::remove_file(folder.path("step-3/rollouts.jsonl")).unwrap();
    let ran = folder.run("report step-1 step-2 step-3");
    assert!(ran.err.contains("step-2") && ran.err.contains("step-3"), "{}", ran.err);
    let found = browse(
        &ran.ok(),
        r##"const overview = [cells("#steps").slice(1), text("#unfinished"), texts("#run-verdicts title").slice(1), text("#longest p")];
        const points = all("#run-depth path")[0].getAttribute("d").match(/[ML]/g).length;
        await visit("step=step-2");
        const partial = text("#unfinished");
        await visit("step=step-3");
        return [overview, points, partial.includes("only those so far"), text("#unfinished").includes("not finished")];"##,
    );
    let lines = ["step-2", "step-3"].map(|name| format!("{name}unfinished{}", "|\u{2013}".repeat(8)));
    let notice = "Left out of the charts, because they are unfinished: step-2, step-3.";
    let unmeasured = "This cannot be measured, because no task was played in two steps.";
    assert_eq!(
        found,
        json!([[lines, notice, ["step-2: unfinished", "step-3: unfinished"], unmeasured], 1, true, true])
    );
}

#[test]
#[ignore = "needs Chromium"]
fn a_link_from_the_page_of_one_step_holds_when_the_run_has_grown() {
    let folder = Folder::new();
    for name in ["step-1", "step-2"] {
        folder.save_run(name, &load(ROLLOUTS), &[], json!({}));
    }
    let probe = r##"enter("#list input", "melt-1");
        return [text("h1"), all("#list a")[0].hash, (await visit("step=step-2"), text("#absent"))];"##;
    let link = "#step=step-1&task=melt-1";
    let absent = "There is no step \"step-2\" in this report.";
    assert_eq!(browse(&folder.run("report step-1/").ok(), probe), json!(["Frontier report: step-1", link, absent]));

    let probe = format!(
        r##"await visit("{link}");
        const opened = [text("#task h2"), document.title];
        await navigate(() => all("nav a")[1].click());
        const next = location.hash;
        await visit("task=melt-1");
        return [opened, next, text("#absent")];"##
    );
    let opened = ["Task melt-1", "melt-1 \u{b7} step-1 \u{b7} frontier-opd report"];
    let stray = "The link names the task \"melt-1\", but no step. These steps have it: step-1 step-2";
    assert_eq!(
        browse(&folder.run("report step-1 step-2").ok(), &probe),
        json!([opened, "#step=step-2&task=melt-1", stray])
    );
}

#[test]
#[ignore = "needs Chromium"]
fn states_that_recur_across_tasks_are_listed_and_a_cut_list_says_so() {
    let folder = Folder::new();
    for step in 0..3 {
        // The last step's task has only the first room.
        let rooms = if step < 2 { 0..8 } else { 0..1 };
        let rows: Vec<_> = rooms.map(|room| visit(room, format!("room {room}"), 1.0, json!({"task": step}))).collect();
        folder.save_run(&format!("step-{step}"), &rows, &[], json!({"budget": 8}));
    }
    let found = browse(
        &folder.run("report step-0 step-1 step-2").ok(),
        r##"return [cells("#recurring").slice(0, 2), text("#recurring .soft"), text("#run-stay p")];"##,
    );
    let unmeasured = "This cannot be measured, because no task was played in two steps.";
    assert_eq!(found, json!([["room 0|3 of 3|3", "room 1|2 of 3|2"], "These are the first 6 of 8.", unmeasured]));
}

#[test]
#[ignore = "needs Chromium"]
fn a_step_with_a_fault_is_marked_on_the_charts() {
    let (folder, mut zeros) = (Folder::new(), load(ROLLOUTS));
    zeros.iter_mut().for_each(|row| row["teacher_logp"].as_array_mut().unwrap().fill(0.into()));
    folder.save_run("a", &load(ROLLOUTS), &[], json!({})).save_run("b", &zeros, &[], json!({}));
    let probe = r##"return [texts("#run-depth .faulty").map((tip) => tip.replace(/:.*;/, "")), texts("#faulty a")];"##;
    assert_eq!(browse(&folder.run("report a b").ok(), probe), json!([["b its data has a fault"], ["b"]]));
}

#[test]
#[ignore = "needs Chromium"]
fn the_table_sorts_and_back_returns_to_the_readers_place_in_it() {
    let folder = Folder::new();
    for step in 0..40 {
        folder.save_run(
            &format!("run/step-{step}"),
            &[visit(0, "s", f64::from(step * 7 % 40) / 8.0, json!({}))],
            &[],
            json!({}),
        );
    }
    let found = browse(
        &folder.run("report run").ok(),
        r##"const first = () => text("#steps td a"), heading = all("#steps th button")[2];
        const sorted = [(heading.click(), first()), (heading.click(), first())];
        const link = all("#steps td a")[35];
        link.focus();
        const place = () => [scrollY, all("#steps .scroll")[0].scrollTop], before = place();
        await navigate(() => link.click());
        await navigate(() => history.back());
        return [sorted, first(), before.every((pixels) => pixels > 0), `${before}` === `${place()}`, document.activeElement === link];"##,
    );
    assert_eq!(found, json!([["step-0", "step-17"], "step-17", true, true, true]));
}

//! What the page shows of one batch.

use serde_json::{Value, json};

use crate::support::*;
use crate::{browse, browse_with};

#[test]
#[ignore = "needs Chromium"]
fn the_page_shows_what_the_commands_decide() {
    let found = browse(
        &run("report ROLLOUTS TRIALS").ok(),
        r##"const before = text("#reading");
        enter("#margins input", 0);
        enter("#list select", "file order", "change");
        const tasks = await eachTask(() => ({
            heading: text("#task h2"),
            chosen: texts("#ranking tbody tr:not(.out) td:nth-child(2)"),
            ringed: texts("#graph .frontier title").map((tip) => tip.split("\n")[0]).sort(),
            lines: all("#graph .line").length,
            steps: all("#graph .line path").length,
            verdicts: texts(".trial .badge:first-child"),
            windows: all(".trial:has(.accepted) :is(.old, .new) rect").length,
            cut: text("#cut"),
        }));
        enter("#list input", "MELT");
        return { before, after: text("#reading"), tasks, verdicts: texts("#verdicts tr"), search: texts("#list td a"),
            close: text("#close"), overflows: document.documentElement.scrollWidth > innerWidth };"##,
    );
    let (rollouts, states, verdicts) =
        (load(ROLLOUTS), run("select ROLLOUTS").rows(), run("accept ROLLOUTS TRIALS").rows());
    let expected = rollouts.chunk_by(|a, b| a["task"] == b["task"]).map(|rows| {
        let task = &rows[0]["task"];
        let of_task = |rows: &[Value], field: &str| -> Vec<String> {
            rows.iter().filter(|row| row["task"] == *task).map(|row| row[field].as_str().unwrap().into()).collect()
        };
        let (chosen, verdicts) = (of_task(&states, "state"), of_task(&verdicts, "verdict"));
        let mut ringed = chosen.clone();
        ringed.sort();
        json!({"heading": format!("Task {}", task.as_str().unwrap()), "chosen": chosen, "ringed": ringed, "lines": 4,
            "steps": rows.len(), "windows": 8 * verdicts.iter().filter(|verdict| *verdict == "accepted").count(), "verdicts": verdicts})
    });
    assert_rows(found["tasks"].as_array().unwrap(), &expected.collect::<Vec<_>>());
    let five = run("select ROLLOUTS --budget 5").rows();
    let lead = five[3]["score"].as_f64().unwrap() - five[4]["score"].as_f64().unwrap();
    assert_eq!(found["tasks"][0]["cut"], format!("The last state chosen is {lead:.3} above the first left out.close"));
    assert_eq!(found["before"], "The margin in use, 0, accepts 15 of 32 trials.");
    assert!(found["after"].as_str().unwrap().ends_with("accepts 25 of 32 trials."));
    assert!(
        found["close"]
            .as_str()
            .unwrap()
            .contains("in 2 tasks, the representative of 0 states and the verdict of 1 trial")
    );
    assert_eq!(
        (&found["verdicts"][0], &found["search"], &found["overflows"]),
        (&json!("accepted15"), &json!(["melt-1"]), &json!(false))
    );
}

#[test]
#[ignore = "needs Chromium"]
fn users_text_stays_text() {
    let names = [
        "</script><script>document.title='run'</script>",
        "<!--<script>",
        "\"><img src=x onerror=alert(1)>",
        "{style}&amp;${1}",
    ];
    let rows = names.map(|name| visit(0, name, 1.0, json!({"task": name, "trajectory": name})));
    let folder = Folder::new();
    let found = browse(
        &folder.write("<b>", lines(&rows)).run("report <b>").ok(),
        r##"return [await eachTask(() => [text("#task h2"), text("#ranking td span"), text(".line title")]),
            document.title, all("img, b").length, text("#totals").includes("<b>")];"##,
    );
    let shown = names.map(|name| [format!("Task {name}"), name.into(), format!("trajectory {name}")]);
    assert_eq!(found, json!([shown, format!("{} \u{b7} frontier-opd report", names[3]), 0, true]));
}

#[test]
#[ignore = "needs Chromium"]
fn odd_batches_are_drawn() {
    let unscored = visit(i64::MAX, "", 0.0, json!({"mask": [0]}));
    let probe = r##"return [text("#spread p"), text("#cut"), texts("#graph > text"), all("#graph .state").length];"##;
    let expected = json!([
        "No response has a score.",
        "No visit is eligible, so no state is chosen.",
        ["turn", i64::MAX.to_string()],
        1
    ]);
    assert_eq!(browse(&pipe("report -", unscored.to_string()).ok(), probe), expected);

    let zeros = altered(|_, row| row["teacher_logp"].as_array_mut().unwrap().fill(0.into()));
    let found = browse(&pipe("report - TRIALS", zeros).ok(), r#"return text(".fault h2");"#);
    assert_eq!(found, "Do not train on this data. A side is all zeros (275 responses)");
}

#[test]
#[ignore = "needs Chromium"]
fn ten_thousand_tasks_fit_and_the_page_says_what_it_left_out() {
    let rng = &mut fastrand::Rng::with_seed(7);
    let mut row = |row: i64| {
        let ids = json!({"task": format!("task-{}", row / 24), "trajectory": row / 6 % 4});
        format!("{}\n", visit(row % 6, format!("a room with a number, {}", rng.u32(..30)), rng.f64(), ids))
    };
    let page = pipe("report -", (0..240_000).map(&mut row).collect::<String>()).ok();
    assert!(page.len() < 10_000_000);
    let found = browse(
        &page,
        r##"const [elements, close] = [all("*").length, text("#cut")];
        for (let page = 0; page < 499; page++) document.querySelector("#next").click();
        return { elements, close, notice: text("#left-out"), position: text("#position"), last: (await eachTask(() => text("#task p"))).pop() };"##,
    );
    let text = |field: &str| found[field].as_str().unwrap();
    assert!(found["elements"].as_u64().unwrap() < 2000 && text("close").ends_with("close"), "{found}");
    assert!(
        text("notice").contains("of 10,000 tasks whose decisions are closest") && text("last").contains("not drawn")
    );
    assert_eq!(text("position"), "9,981 to 10,000 of 10,000");
}

#[test]
#[ignore = "needs Chromium"]
fn accept_gives_the_count_that_the_slider_prints_beside_each_margin() {
    let found = browse(
        &run("report ROLLOUTS TRIALS").ok(),
        r##"const stops = Number(document.querySelector("#margins input").max) + 1;
        return Array.from({ length: stops }, (_, stop) => {
            enter("#margins input", stop);
            return text("#reading").match(/(\S*\d),? accepts (\d+)/).slice(1);
        });"##,
    );
    let stops: Vec<[String; 2]> = serde_json::from_value(found).unwrap();
    assert_eq!(stops.len(), 26);
    for [margin, count] in stops {
        let verdicts = run(&format!("accept ROLLOUTS TRIALS --margin {margin}")).rows();
        assert_eq!(count, verdicts.iter().filter(|row| row["accepted"] == true).count().to_string());
        assert!(margin.len() <= 7, "{margin} is too long to read");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn numbers_are_rounded_once() {
    // Rounding to four places first would show 2.346, 1.235 and 0.501.
    let gaps = [2.34549, 1.23449, 0.50049, 0.000_123, -0.000_000_04];
    let rows: Vec<_> = (0..).zip(gaps).map(|(turn, gap)| visit(turn, turn, gap, json!({}))).collect();
    let found = browse(&pipe("report -", lines(&rows)).ok(), r##"return texts("#ranking td:nth-child(3)");"##);
    assert_eq!(found, json!(["2.345", "1.234", "0.500", "1.2e-4", "-4.0e-8"]));
}

#[test]
#[ignore = "needs Chromium"]
fn a_close_representative_is_counted() {
    let rows = [visit(0, "a", 1.0, json!({})), visit(1, "a", 0.99, json!({})), visit(2, "b", 0.5, json!({}))];
    let found = browse(
        &pipe("report -", lines(&rows)).ok(),
        r##"return [text("#close"), texts("#list .close, #ranking .close")];"##,
    );
    assert!(found[0].as_str().unwrap().contains("0 tasks, the representative of 1 state and"), "{found}");
    assert_eq!(found[1], json!(["1", "another visit is close"]));
}

#[test]
#[ignore = "needs Chromium"]
fn a_trial_is_spelt_out_and_the_keyboard_reaches_every_detail() {
    let found = browse(
        &run("report ROLLOUTS TRIALS").ok(),
        r##"await visit("task=boil-0");
        const missed = all(".explorable").flatMap((box) => {
            box.focus();
            press("Home");
            const tips = [...box.querySelectorAll("title")].map((tip) => tip.textContent);
            return tips.filter((tip) => [box.nextElementSibling.textContent !== tip, press("ArrowRight")][0]);
        });
        return { card: texts(".trial:first-child > p:not(.readout)"), missed, tips: all("main title").length,
            outside: all("main title, main [title]").filter((tip) => !tip.closest(".explorable[tabindex='0']")).length };"##,
    );
    let (state, verdict) = (&run("select ROLLOUTS").rows()[0], &run("accept ROLLOUTS TRIALS").rows()[0]);
    assert_eq!(found["card"][0], state["state"]);
    let gain = verdict["gain"].as_f64().unwrap();
    assert_eq!(found["card"][2], format!("{} gain\u{a0}{gain:+.3}", verdict["verdict"].as_str().unwrap()));
    assert!(found["card"][3].as_str().unwrap().contains("the margin"));
    assert_eq!((&found["missed"], &found["outside"]), (&json!([]), &json!(0)));
    assert!(found["tips"].as_u64().unwrap() > 50);
}

#[test]
#[ignore = "needs Chromium"]
fn a_narrow_window_shows_the_task_that_is_opened() {
    let probe = r##"const onScreen = () => { const { top } = all("#task h2")[0].getBoundingClientRect(); return top >= 0 && top < innerHeight; };
        const seen = [onScreen(), (await eachTask(onScreen)).every(Boolean)];
        scrollTo(0, 0);
        all("#list [aria-current] a")[0].click();
        return [...seen, onScreen(), document.documentElement.scrollWidth > innerWidth];"##;
    let found = browse_with("--window-size=500,700", &run("report ROLLOUTS TRIALS").ok(), probe);
    assert_eq!(found, json!([false, true, true, false]));
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_follows_a_dark_theme() {
    let probe = r##"const isLight = (selector, property) => Number(getComputedStyle(all(selector)[0])[property].match(/\d+/)[0]) > 128;
        return [isLight("body", "backgroundColor"), isLight(".card", "backgroundColor"), isLight("body", "color")];"##;
    let page = run("report ROLLOUTS TRIALS").ok();
    assert_eq!(browse(&page, probe), json!([true, true, false]));
    assert_eq!(browse_with("--blink-settings=preferredColorScheme=0", &page, probe), json!([false, false, true]));
}

#[test]
#[ignore = "needs Chromium"]
fn the_list_shows_each_tasks_distance_and_identical_responses_are_not_close() {
    let of = |task: &str, trajectory: u32| json!({"task": task, "trajectory": trajectory});
    let rows = [
        visit(0, "s", 1.0, of("identical", 0)),
        visit(0, "s", 0.999_999, of("identical", 1)),
        visit(0, "s", 1.0, of("far", 0)),
        visit(0, "s", 0.5, of("far", 1)),
        visit(0, "s", 1.0, of("near", 0)),
        visit(0, "s", 0.99, of("near", 1)),
    ];
    // This bridge repeats the original turn, so its gain is 0, which is the margin.
    let trial = json!({"task": "identical", "trajectory": 0, "turn": 0, "replay_succeeded": true,
        "nonterminal_handoff": true, "continuation_complete": true, "bridge": [rows[0]], "continuation": []});
    let folder = Folder::new();
    folder.save_run("run", &rows, &[trial], json!({"continuation_horizon": 0}));
    let found = browse(&folder.run("report run").ok(), r##"return cells("#list");"##);
    assert_eq!(found, json!(["near|0.010|\u{2013}|1", "far|0.500|\u{2013}|", "identical|\u{2013}|1 of 1|"]));
}

#[test]
#[ignore = "needs Chromium"]
fn the_best_frontier_states_are_drawn_however_late_they_come() {
    let gap = |trajectory: i64, turn: i64| if [(19, 1), (18, 129)].contains(&(trajectory, turn)) { 5.0 } else { 1.0 };
    let row = |trajectory: i64, turn: i64| {
        visit(turn, format!("{trajectory}:{turn}"), gap(trajectory, turn), json!({"trajectory": trajectory}))
    };
    let turns = |trajectory: i64| if trajectory == 18 { 130 } else { 2 };
    let rows: Vec<_> = (0..20).flat_map(|line| (0..turns(line)).map(move |turn| row(line, turn))).collect();
    let probe =
        r##"return [texts("#graph .frontier title").map((tip) => tip.split("\n")[0]), all("#graph .line").length];"##;
    assert_eq!(browse(&pipe("report - --budget 2", lines(&rows)).ok(), probe), json!([["18:129", "19:1"], 16]));

    let found = browse(&pipe("report - --budget 40", lines(&rows)).ok(), r##"return text("#task");"##);
    assert!(found.as_str().unwrap().contains("Nor are 8 of the frontier's 40 states."), "{found}");
}

#[test]
#[ignore = "needs Chromium"]
fn a_batch_whose_alignment_is_unknown_does_not_look_checked() {
    let probe = r#"return all(".doubt").length;"#;
    assert_eq!(browse(&pipe("report -", lines(&[visit(0, "s", 1.0, json!({}))])).ok(), probe), json!(1));
    assert_eq!(browse(&run("report ROLLOUTS TRIALS").ok(), probe), json!(0));
}

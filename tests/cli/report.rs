//! The numbers behind the report. tests/browser looks at the page itself.

use serde_json::{Value, json};

use crate::support::*;

fn steps(page: &str) -> Vec<Value> {
    let json = page.split_once("type=\"application/json\">").unwrap().1.split_once("</script>").unwrap().0;
    serde_json::from_value(serde_json::from_str::<Value>(json).unwrap()["steps"].take()).unwrap()
}

fn batch(page: &str) -> Value {
    steps(page)[0]["batch"].take()
}

#[test]
fn each_point_of_the_margin_curve_is_what_accept_gives() {
    let margins = batch(&run("report ROLLOUTS TRIALS --margin 0.1").ok())["totals"]["margins"].take();
    assert_eq!(margins["margin"].as_array().unwrap().len(), 26);
    for point in 0..26 {
        let verdicts = run(&format!("accept ROLLOUTS TRIALS --margin {}", margins["margin"][point])).rows();
        assert_eq!(margins["accepted"][point], verdicts.iter().filter(|row| row["accepted"] == true).count());
    }
}

#[test]
fn a_choice_is_close_to_the_next_state_or_to_the_minimum_score() {
    let rows: Vec<_> =
        (0..).zip([3.0, 2.0, 1.9921875, 1.0]).map(|(turn, gap)| visit(turn, turn, gap, json!({}))).collect();
    for (options, chosen, lead, close) in [
        ("--budget 1", 1, json!(1.0), 0),
        ("--budget 2", 2, json!(0.008), 1),
        ("--budget 2 --close 0.001", 2, json!(0.008), 0),
        ("--budget 4", 4, json!(null), 0),
        ("--budget 0", 0, json!(null), 0),
        ("--min-score 0.99", 4, json!(null), 1),
        ("--min-score 1.01", 3, json!(0.992), 1),
        ("--min-score 1.5", 3, json!(0.992), 0),
        ("--min-score 2.01 --budget 1", 1, json!(1.0), 0),
    ] {
        let listed = batch(&pipe(&format!("report - {options}"), lines(&rows)).ok())["listed"].take();
        assert_rows(
            listed.as_array().unwrap(),
            &[json!({"name": "t", "chosen": chosen, "lead": lead, "close": close})],
        );
    }
}

#[test]
fn long_names_and_many_tasks_stay_under_10_megabytes() {
    let name = |number: i64| format!("{number}{}", "<".repeat(300));
    let rows: Vec<_> = (0..30_000).map(|row| visit(row % 3, name(row), 1.0, json!({"task": name(row / 3)}))).collect();
    let ran = pipe("report -", lines(&rows));
    assert!(ran.err.contains("the page does not draw"), "{}", ran.err);
    let page = ran.ok();
    assert!(page.len() < 10_000_000 && !page.contains(&r"\u003c".repeat(101)));
    assert_eq!(batch(&page)["totals"]["tasks"], 10_000);
}

#[test]
fn two_hundred_steps_with_their_text_stay_under_10_megabytes_and_each_is_drawn() {
    let (folder, observation) = (Folder::new(), "<".repeat(500));
    let row = |row: i64| visit(row % 2, row, 1.0, json!({"task": row / 2, "observation": observation}));
    let rows: Vec<_> = (0..30).map(row).collect();
    let names: Vec<_> = (0..200).map(|step| format!("{step}/out")).collect();
    names.iter().for_each(|name| _ = folder.save_run(name, &rows, &[], json!({})));
    let page = folder.run(&format!("report --text {}", names.join(" "))).ok();
    assert!((9_000_000..10_000_000).contains(&page.len()), "{}", page.len());
    let steps = steps(&page);
    assert_eq!(steps.iter().map(|step| step["name"].as_str().unwrap()).collect::<Vec<_>>(), names);
    assert!(steps.iter().all(|step| step["batch"]["drawn"].as_array().unwrap().len() >= 5));
    assert_eq!(steps[199]["stay"], 200.0);
}

//! What `--text` adds to the page.

use serde_json::json;

use crate::browse;
use crate::support::*;

#[test]
#[ignore = "needs Chromium"]
fn with_text_the_page_shows_what_was_said_as_text() {
    let markup = "</script><img src=x onerror=alert(1)>";
    let said = json!({"observation": markup, "action": markup, "token_texts": ["<b>", " go", "!"], "mask": [1, 1, 0],
        "student_logp": [-1, -3, null], "teacher_logp": [-4, -1, null]});
    let found = browse(
        &pipe("report - --text", lines(&[visit(0, "a", 0.0, said)])).ok(),
        r##"const redness = (token) => { const [red, , blue] = getComputedStyle(token).backgroundColor.match(/[\d.]+/g); return Math.sign(red - blue); };
        return [text(".story dd"), texts(".token"), all(".token").map((token) => token.title), all(".token").map(redness), all("img, b").length];"##,
    );
    let tips = ["\"<b>\": gap +3.000", "\" go\": gap -2.000", "\"!\" is not scored"];
    assert_eq!(found, json!([markup, ["<b>", " go", "!"], tips, [1, -1, 0], 0]));
}

#[test]
#[ignore = "needs Chromium"]
fn a_newline_that_drives_the_gap_is_spelt_out_ranked_and_coloured_most() {
    let said = json!({"token_texts": ["go", "\n", "\t"], "student_logp": [-1, -1, -1], "teacher_logp": [-5, -13, -1]});
    let found = browse(
        &pipe("report - --text", lines(&[visit(0, "a", 0.0, said)])).ok(),
        r##"const shares = all(".token").map((token) => token.getAttribute("style").match(/\d+%/)[0]);
        return [texts(".token"), shares, cells(".gaps"), text("#full-gap")];"##,
    );
    let ranked = [r#"+12.000|"\n"|-1.000|-13.000"#, r#"+4.000|"go"|-1.000|-5.000"#];
    assert_eq!(found, json!([["go", r"\n", r"\t"], ["20%", "60%", "0%"], ranked, "full colour: a gap of 12.000 nats"]));
}

#[test]
#[ignore = "needs Chromium"]
fn a_long_observation_is_folded_and_its_control_characters_are_spelt_out() {
    let long = format!("Start\u{202e}.\n{}End.", "A line.\n".repeat(30));
    let rows = [visit(0, "a", 2.0, json!({"observation": long})), visit(1, "b", 1.0, json!({"observation": "Short."}))];
    let found = browse(
        &pipe("report - --text", lines(&rows)).ok(),
        r##"const [long, short] = all(".story dd:first-of-type");
        const fold = long.querySelector("details");
        return [fold.open, fold.lastChild.textContent.split("\n").filter((line) => line !== "A line."), short.innerHTML];"##,
    );
    assert_eq!(found, json!([false, [r"Start\u{202e}.", "End."], "Short."]));
}

#[test]
#[ignore = "needs Chromium"]
fn a_hashed_state_goes_by_the_start_of_its_observation() {
    let hashed = format!("v1:{}", "6c91ab00".repeat(4));
    let observation = json!({"observation": format!("You are in\n the hall. {}", "It is long. ".repeat(9))});
    let rows = lines(&[visit(0, hashed.clone(), 2.0, observation.clone()), visit(1, "cellar", 1.0, observation)]);
    let probe = r##"return texts("#ranking td:nth-child(2)");"##;
    let named = "You are in the hall. It is long. It is long. It is long. It \u{2026} (6c91ab)";
    assert_eq!(browse(&pipe("report - --text", rows.clone()).ok(), probe), json!([named, "cellar"]));
    assert_eq!(browse(&pipe("report -", rows).ok(), probe), json!([hashed, "cellar"]));
}

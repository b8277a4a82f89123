//! Fields under other names, missing, or in another form.

use serde_json::{Value, json};

use crate::support::*;

fn as_a_trainer_saves_it() -> String {
    altered(|_, row| {
        row["eid"] =
            json!({"task": remove(row, "task"), "run": remove(row, "trajectory"), "step": remove(row, "turn")});
        row["info"] = json!({"teacher": {"logprobs": remove(row, "teacher_logp")}});
        for (ours, theirs) in [("student_logp", "logprobs"), ("mask", "action_mask"), ("state", "env.anchor_obs")] {
            row[theirs] = remove(row, ours);
        }
    })
}

#[test]
fn following_the_suggestions_leads_to_the_clean_result() {
    let folder = Folder::new();
    folder.write("r", as_a_trainer_saves_it());
    folder.run("score r").fails(&["r, line 1:", "no field \"student_logp\"", "eid.step", "info.teacher.logprobs"]);
    let mut options = String::new();
    for _ in 0..7 {
        let message = folder.run(&format!("select r {options}")).err;
        let mapping = message.split_once("--field ").unwrap().1.split_whitespace().next().unwrap();
        options += &format!(" --field {}", mapping.trim_end_matches('.'));
    }
    assert_eq!(folder.run(&format!("select r {options}")).ok(), run("select ROLLOUTS").ok());
    // The trials keep the standard names.
    assert_eq!(folder.run(&format!("accept r TRIALS {options}")).ok(), run("accept ROLLOUTS TRIALS").ok());
    let pool = folder.run(&format!("pool r TRIALS {options}")).rows();
    assert_eq!((&pool[0]["task"], &pool[0]["eid"]["task"]), (&json!("boil-0"), &json!("boil-0")));
}

#[test]
fn a_mask_is_never_ignored_in_silence() {
    let score = |options: &str, fields: Value| {
        let mut row = json!({"student_logp": [-1, -7], "teacher_logp": [-2, -1]});
        row.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        pipe(&format!("score - {options}"), row.to_string())
    };
    for name in ["loss_mask", "loss_masks", "responseMask", "Mask"] {
        score("", json!({name: [1, 0]})).fails(&[&format!("--field mask={name}")]);
    }
    score("", json!({"mask": null, "info": {"loss_mask": [1, 0]}})).fails(&["--field mask=info.loss_mask"]);
    score("", json!({"it's; a mask": [1, 0]})).fails(&[r"--field 'mask=it'\''s; a mask'"]);
    score("--field mask=los_mask", json!({"loss_mask": [1, 0]})).fails(&["no field \"los_mask\"", "mask=loss_mask"]);
    for (options, fields, tokens) in [
        ("--field mask=loss_mask", json!({"mask": [1, 1], "loss_mask": [1, 0]}), 1),
        ("--field mask=loss_mask", json!({"mask": [1, 0], "loss_mask": null}), 2),
        ("--field mask=", json!({"mask": [1, 0], "loss_mask": [1, 0]}), 2),
        ("", json!({"attention_mask": [1, 1], "mask": [1, 0]}), 1),
        ("", json!({"mask": null, "loss_mask": null}), 2),
    ] {
        assert_eq!(score(options, fields).rows()[0]["tokens"], tokens);
    }
}

#[test]
fn a_trial_keeps_its_mask_when_the_rollouts_have_none() {
    let mut trials = load(TRIALS);
    for response in trials.iter_mut().flat_map(|trial| trial["bridge"].as_array_mut().unwrap()) {
        for (name, padding) in [("student_logp", -9), ("teacher_logp", -1), ("mask", 0)] {
            response[name].as_array_mut().unwrap().push(padding.into());
        }
    }
    let padded = pipe("accept ROLLOUTS - --field mask=", lines(&trials)).ok();
    assert_eq!(padded, run("accept ROLLOUTS TRIALS --field mask=").ok());
}

#[test]
fn lengths_are_never_ignored_in_silence() {
    let (folder, side) = (Folder::new(), |name| (name, "F32", &[1, 2][..], &[-1.0, 0.0][..]));
    let (student, teacher) = (side("student_logp"), side("teacher_logp"));
    folder.write("named", safetensors(&[student, teacher, ("response_lens", "I64", &[1], &[1.0])]));
    folder.write("bare", safetensors(&[student, teacher])).write("meta", r#"{"lengths": 1}"#);
    folder.write("json", r#"{"student_logp": [-1, 0], "teacher_logp": [-1, 0], "n": 1, "all": 2.0}"#);
    folder.run("score named").fails(&["--field lengths=response_lens"]);
    folder.run("score json --field lengths=nope").fails(&["no field \"nope\""]);
    for (words, tokens) in [
        ("named --field lengths=response_lens", 1),
        ("named --field lengths=", 2),
        ("bare --meta meta --field lengths=", 2),
        ("bare --meta meta", 1),
        ("json --field lengths=n", 1),
        ("json --field lengths=all", 2),
    ] {
        assert_eq!(folder.run(&format!("score {words}")).rows()[0]["tokens"], tokens);
    }
}

#[test]
fn flags_and_tasks_are_assumed_only_on_request_and_never_overridden() {
    let without = |field: &str| altered(|_, row| drop(remove(row, field)));
    pipe("select -", without("replayable_prefix")).fails(&["replayable_prefix", "--assume-eligible"]);
    assert_eq!(pipe("select - --assume-eligible", without("replayable_prefix")).ok(), run("select ROLLOUTS").ok());
    assert_eq!(pipe("accept - TRIALS", without("state")).ok(), run("accept ROLLOUTS TRIALS").ok());
    assert_eq!(run("select ROLLOUTS --single-task").ok(), run("select ROLLOUTS").ok());

    let mut row = visit(0, "a", 1.0, json!({}));
    remove(&mut row, "task");
    pipe("select -", row.to_string()).fails(&["no field \"task\"", "--single-task"]);
    assert_rows(&pipe("select - --single-task", row.to_string()).rows(), &[json!({"task": 0, "state": "a"})]);
    pipe("select - --single-task --field remaining_turns=left", row.to_string()).fails(&["no field \"left\""]);
}

#[test]
fn an_observation_and_its_actions_make_a_state() {
    let seen = |turn, observation: &str, actions: Value| {
        visit(turn, Value::Null, 1.0, json!({"observation": observation, "actions": actions}))
    };
    let rows = [seen(0, "a  hall\n", json!(["go", "look"])), seen(1, "a hall", json!(["look", "go"]))];
    let state = frontier_opd::state_key("a hall", ["go", "look"]);
    assert_rows(&pipe("select -", lines(&rows)).rows(), &[json!({"state": state, "visits": 2})]);
    pipe("select -", seen(0, "a hall", json!("go")).to_string()).fails(&["actions must be a list of texts"]);
    assert_eq!(pipe("select -", visit(0, Value::Null, 1.0, json!({})).to_string()).ok(), "");
}

#[test]
fn a_label_that_could_be_misread_is_refused() {
    for (field, value) in [
        ("turn", json!(1.5)),
        ("turn", json!(true)),
        ("task", json!(null)),
        // As a float, this could have been any of several ids.
        ("trajectory", json!(9007199254740994.0)),
        ("state", json!([1, 2])),
        ("valid_actions", json!(2)),
        ("valid_actions", json!("no")),
        ("replayable_prefix", json!(null)),
        ("remaining_turns", json!(-1)),
    ] {
        pipe("select -", visit(0, 0, 1.0, json!({field: value})).to_string())
            .fails(&[&format!("line 1: {field} must be")]);
    }
}

#[test]
fn a_bad_trial_names_its_line_and_response() {
    let accept = |change: fn(&mut Value)| {
        let mut trials = load(TRIALS);
        change(&mut trials[0]);
        pipe("accept ROLLOUTS -", lines(&trials))
    };
    accept(|trial| drop(remove(trial, "nonterminal_handoff"))).fails(&["line 1:", "no field \"nonterminal_handoff\""]);
    accept(|trial| drop(remove(trial, "continuation"))).fails(&["line 1:", "no field \"continuation\""]);
    accept(|trial| trial["turn"] = 99.into()).fails(&["line 1:", "turn 99", "not in the rollouts"]);
    accept(|trial| trial["bridge"] = json!([])).fails(&["line 1:", "bridge is empty"]);
    accept(|trial| trial["bridge"][0]["mask"] = json!([1])).fails(&["line 1, bridge response 0: unequal lengths"]);
    accept(|trial| trial["continuation"][2]["teacher_logp"][1] = (-9999).into())
        .fails(&["line 1, continuation response 2: token 1: teacher log-prob -9999", "--skip-invalid"]);
}

#[test]
fn every_field_that_the_manual_lists_can_have_another_name() {
    let manual = std::fs::read_to_string(in_repository("docs/files.md")).unwrap();
    let table = manual.lines().skip_while(|line| !line.starts_with("| field")).take_while(|line| !line.is_empty());
    let first_cells = table.map(|line| line.split('|').nth(1).unwrap());
    let fields: Vec<_> = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert!(fields.contains(&"success") && fields.contains(&"action"), "{fields:?}");
    fields.iter().for_each(|field| frontier_opd::io::Fields::default().rename(field, "other").unwrap());
}

#[test]
fn reports_read_their_fields_under_other_names() {
    let standard = json!({"action": "go north", "success": true, "token_texts": ["north"]});
    let own = json!({"act": "go north", "steps": [{"won": true}], "content": [{"token": "north"}]});
    let options = "--field action=act --field success=steps.0.won --field token_texts=content.*.token";
    let pages = [(standard, ""), (own, options)].map(|(fields, options)| {
        let (folder, rows) = (Folder::new(), [visit(0, 0, 1.0, fields)]);
        folder.save_run("a", &rows, &[], json!({})).save_run("b", &rows, &[], json!({}));
        folder.run(&format!("report --text a b {options}")).ok()
    });
    for shown in ["go north", "\"success\":1", "\"north\""] {
        assert!(pages[1].contains(shown), "{shown}");
    }
    // The only difference is that the page's command for `explain` passes the names on.
    let passed_on = r#","--field=token_texts=content.*.token","--field=action=act","--field=success=steps.0.won""#;
    assert!(pages[0] == pages[1].replace(passed_on, ""));
}

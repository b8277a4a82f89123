//! The loop's folder in place of its files, and `explain`.

use serde_json::{Value, json};

use crate::support::*;

fn bundled(run: Value) -> Folder {
    let folder = Folder::new();
    folder.save_run("run", &load(ROLLOUTS), &load(TRIALS), run);
    folder
}

#[test]
fn every_command_takes_a_folder_with_the_rules_of_its_run() {
    let folder = bundled(json!({"budget": 2, "margin": 0.2, "min_score": null}));
    for (command, files) in [
        ("score run", "score ROLLOUTS"),
        ("check run", "check run/rollouts.jsonl run/trials.jsonl"),
        ("select run", "select ROLLOUTS --budget 2"),
        ("select run/ --budget 3", "select ROLLOUTS --budget 3"),
        ("accept run", "accept ROLLOUTS TRIALS --margin 0.2"),
        ("accept run --margin 0", "accept ROLLOUTS TRIALS"),
        ("pool run", "pool run/rollouts.jsonl run/trials.jsonl --margin 0.2"),
        ("report run", "report ROLLOUTS TRIALS --budget 2 --margin 0.2"),
        ("explain run", "explain ROLLOUTS TRIALS --budget 2 --margin 0.2"),
    ] {
        // A folder's page also names the folder, as its step and in the command that it suggests.
        let unnamed = folder.run(command).ok().replace(r#""name":"run""#, r#""name":"""#);
        let suggested = r#""explain":["rollouts.jsonl","trials.jsonl","--budget=2","--margin=0.2"]"#;
        assert_eq!(unnamed.replace(r#""explain":["run"]"#, suggested), folder.run(files).ok(), "{command}");
    }
    folder.run("pool run -o run/rollouts.jsonl").ends(2, &["rollouts.jsonl"]);
    // The first release's loop did not describe its run.
    std::fs::remove_file(folder.path("run/run.json")).unwrap();
    assert_eq!(folder.run("accept run").ok(), run("accept ROLLOUTS TRIALS").ok());
}

#[test]
fn a_folder_that_cannot_be_used_says_why() {
    let folder = bundled(json!({"finished": false}));
    folder.run("pool run").fails(&["run: this run has not finished", "resume=True"]);
    assert!(folder.run("select run").err.contains("has not finished"));
    bundled(json!({"teacher": false})).run("score run").fails(&["no teacher"]);
    bundled(json!({"format": 3})).run("score run").fails(&["a later release"]);
    bundled(json!({"budget": "four"})).run("select run").fails(&["run.json is damaged"]);
    folder.run("select .").fails(&["no rollouts.jsonl"]);

    let row = |task| [visit(0, "s", 1.0, json!({"task": task}))];
    folder.save_run("a", &row("a"), &[], json!({"budget": 1})).save_run("b", &row("b"), &[], json!({"budget": 2}));
    folder.run("select a b").fails(&["b: ", "other rules than a"]);
    assert_eq!(folder.run("select a b --budget 1").rows().len(), 2);
    std::fs::remove_file(folder.path("run/rollouts.jsonl")).unwrap();
    folder.run("select a run").fails(&["run: this run has not finished"]);
    folder.run("report run").fails(&["run: this run has not finished"]);
    assert!(folder.run("report a b run").err.contains("The run in run has not finished."));
    folder.run("report a a/").ends(2, &["given twice"]);
    folder.run("report a b ROLLOUTS").ends(2, &["folders", "files"]);
}

#[test]
fn a_run_that_skipped_invalid_responses_is_read_that_way() {
    let (folder, rows) = (Folder::new(), [visit(0, "a", 1.0, json!({})), visit(1, "b", -30.0, json!({}))]);
    folder.save_run("run", &rows, &[], json!({"on_invalid": "skip"}));
    assert_rows(&folder.run("select run").rows(), &[json!({"state": "a"})]);
    assert!(folder.run("report run").ok().starts_with("<!doctype"));
}

#[test]
fn explain_tells_the_story_of_each_chosen_state() {
    let said = json!({"observation": "A door.\n\u{1b}[2JIt is shut.", "action": "kick door", "mask": [1, 1, 1, 0],
        "token_texts": ["kick", " door", "\n", "!"], "student_logp": [-0.5, -1, -0.25, -1], "teacher_logp": [-4, -0.75, -1, -9]});
    let teacher = json!({"action": "open door", "student_logp": [-1.5], "teacher_logp": [-1]});
    let trial = json!({"task": "t", "trajectory": 0, "turn": 0, "replay_succeeded": true, "nonterminal_handoff": true,
        "continuation_complete": true, "bridge": [teacher], "continuation": []});
    let rows = [
        visit(0, "v1:6c91", 0.0, said),
        visit(1, "hall", 0.5, json!({"token_ids": [7]})),
        visit(0, "x", 9.0, json!({"task": 3})),
    ];
    let folder = Folder::new();
    folder.save_run("run", &rows, &[trial], json!({"continuation_horizon": 0}));
    let expected = r#"Task t: 2 of 2 eligible states on the frontier.

1. v1:6c91
   score 1.333, from 1 visit in 1 trajectory; below is trajectory 0, turn 0
   Observation  A door.
                \u{1b}[2JIt is shut.
   Student      kick door
   Gap          1.333 a token, over 3 tokens
                  3.500  "kick"  (student -0.500, teacher -4.000)
                  0.750  "\n"  (student -0.250, teacher -1.000)
   Teacher      open door
   Verdict      Accepted for training: the gain reaches the margin.
                Agreement went from -1.500 to -0.500, a gain of 1.000; the margin is 0.

2. hall
   score 0.500, from 1 visit in 1 trajectory; below is trajectory 0, turn 1
   Observation  (not saved)
   Student      (not saved)
   Gap          0.500 a token, over 1 token
                  0.500  "[7]"  (student -20.000, teacher -20.500)
   Verdict      None: no trial from this state has finished.

"#;
    assert_eq!(folder.run("explain run --task t").ok(), expected);
    let left_out = "First left out: hall\n   score 0.500, 0.833 below the last state chosen\n\n";
    assert!(folder.run("explain run --task-number 1 --budget 1").ok().ends_with(left_out));
    folder.run("explain run --task-number 3").ends(2, &["no task number 3", "2 tasks"]);
    assert_rows(
        &folder.run("explain run --task 3 --format json").rows(),
        &[json!({"task": 3, "state": "x", "score": 9.0})],
    );
    folder.run("explain run --task u").ends(2, &["no task \"u\"", "Tasks: t, 3"]);

    let (plain, with_text) = (folder.run("report run").ok(), folder.run("report run --text").ok());
    for text in ["It is shut", "kick", "open door"] {
        assert!(with_text.contains(text) && !plain.contains(text), "{text}");
    }
}

#[test]
fn the_choice_of_a_runs_own_selector_is_what_is_explained() {
    let (folder, rows) = (Folder::new(), [visit(0, "best", 2.0, json!({})), visit(1, "drawn", 1.0, json!({}))]);
    folder.save_run("run", &rows, &[], json!({"budget": 1, "selector": "RandomSelector(seed=0)"}));
    folder.write("run/frontier.jsonl", lines(&[json!({"task": "t", "trajectory": 0, "turn": 1, "row": 1})]));
    assert_rows(&folder.run("explain run --format json").rows(), &[json!({"state": "drawn", "rank": 1})]);
    assert_rows(&folder.run("explain run --format json --budget 1").rows(), &[json!({"state": "best"})]);
    assert!(folder.run("select run").err.contains("its own selector"));
    folder.write("run/frontier.jsonl", lines(&[json!({"task": "t", "trajectory": 0, "turn": 1, "row": 5})]));
    folder.run("report run").fails(&["its frontier is not among"]);
}

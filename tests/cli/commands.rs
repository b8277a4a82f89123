//! What each command prints, and its options.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn score_prints_the_ids_that_are_given() {
    let input = r#"{"student_logp":[-1,-5],"teacher_logp":[-2,0],"mask":[1,0],"task":{"not":"an id"}}
{"student_logp":[-1],"teacher_logp":[-0.5],"task":18446744073709551615,"turn":-2}"#;
    let ran = pipe("score - --gaps", input);
    let [warning, summary] = ran.err.lines().collect::<Vec<_>>()[..] else { panic!("{}", ran.err) };
    assert!(warning.starts_with("warning: ") && warning.contains("task"), "{warning}");
    assert!(summary.starts_with("Scored 2 responses (2 tokens) on cpu"), "{summary}");
    let expected = r#"{"row":0,"tokens":1,"disagreement":1.0,"agreement":-1.0,"status":"ok","gaps":[1.0,0.0]}
{"row":1,"task":18446744073709551615,"turn":-2,"tokens":1,"disagreement":-0.5,"agreement":-0.5,"status":"ok","gaps":[-0.5]}
"#;
    assert_eq!(ran.ok(), expected);
}

#[test]
fn a_table_lines_up_wide_characters_and_shows_no_score_as_a_dash() {
    let rows = [visit(0, 0, 1.5, json!({"task": "沸騰"})), visit(1, 0, 0.0, json!({"task": "abcde", "mask": [0]}))];
    let expected = "\
row  task   trajectory  turn  tokens  disagreement  agreement  status
  0  沸騰            0     0       1        1.5000    -1.5000  ok
  1  abcde           0     1       0             -          -  empty
";
    assert_eq!(pipe("score - --format table", lines(&rows)).ok(), expected);
}

#[test]
fn select_takes_its_options() {
    let rows: Vec<_> =
        (0..6).map(|turn| visit(turn, turn, turn as f64 - 3.0, json!({"remaining_turns": null}))).collect();
    let states = |options: &str| -> Vec<_> {
        let found = pipe(&format!("select - {options}"), lines(&rows)).rows();
        found.iter().map(|state| state["state"].as_i64().unwrap()).collect()
    };
    assert_eq!(states(""), [2, 1, 0]);
    assert_eq!(states("--budget 1"), [2]);
    assert_eq!(states("--budget 0"), [0; 0]);
    assert_eq!(states("--min-score -2e0"), [2, 1]);
    assert_eq!(states("--bridge-horizon 2"), [1, 0]);
    assert_eq!(states("--continuation-horizon 0"), [5, 4, 3, 2]);
    assert!(pipe("select - --bridge-horizon 9", lines(&rows)).err.contains("No state qualifies in 1 task"));
}

#[test]
fn accept_takes_its_options() {
    let accepted = |options: &str| {
        run(&format!("accept ROLLOUTS TRIALS {options}")).rows().iter().filter(|row| row["accepted"] == true).count()
    };
    assert_eq!([accepted(""), accepted("--margin -1"), accepted("--margin 1")], [15, 25, 0]);
    assert_eq!(accepted("--continuation-horizon 4"), 0);
    run("accept ROLLOUTS TRIALS --continuation-horizon 2").fails(&["trials.jsonl, line 1:", "horizon is 2"]);
    run("accept ROLLOUTS TRIALS --bridge-horizon 0").fails(&["trials.jsonl, line 1:", "bridge horizon is 0"]);
}

#[test]
fn the_pool_is_every_student_response_and_then_the_accepted_bridges() {
    let mut expected = load(ROLLOUTS);
    for (row, scores) in expected.iter_mut().zip(load(&in_repository("examples/data/expected-score.jsonl"))) {
        ["disagreement", "agreement"].iter().for_each(|name| row[name] = scores[name].clone());
        (row["source"], row["status"]) = ("student".into(), "ok".into());
    }
    let verdicts = load(&in_repository("examples/data/expected-accept.jsonl"));
    for (index, (trial, verdict)) in load(TRIALS).iter().zip(verdicts).enumerate() {
        if verdict["accepted"] == true {
            let mut row = trial["bridge"][0].clone();
            let scores = pipe("score -", row.to_string()).rows().remove(0);
            ["disagreement", "agreement", "status"].iter().for_each(|name| row[name] = scores[name].clone());
            ["task", "trajectory", "turn"].iter().for_each(|id| row[id] = trial[id].clone());
            (row["source"], row["trial"], row["gain"]) = ("bridge".into(), index.into(), verdict["gain"].clone());
            expected.push(row);
        }
    }
    let pool = run("pool ROLLOUTS TRIALS").rows();
    assert_rows(&pool, &expected);
    let names = |row: &Value| row.as_object().unwrap().len();
    assert!(pool.iter().map(names).eq(expected.iter().map(names)));
    assert_eq!(run("pool ROLLOUTS TRIALS --format table").ok().lines().count(), expected.len() + 1);
}

#[test]
fn the_pool_loses_no_field_and_numbers_a_long_bridge() {
    let own = r#""source":"gsm8k","original_source":1,"big":123456789012345678901234567890,"x":[NaN,1.10,"a b\ud83d"]"#;
    let first = visit(4, 0, 1.0, json!({})).to_string().replace('}', &format!(",{own}}}"));
    let response = json!({"student_logp": [-1], "teacher_logp": [-1]});
    let trial = json!({"task": "t", "trajectory": 0, "turn": 4, "replay_succeeded": 1, "nonterminal_handoff": 1,
        "continuation_complete": 1, "bridge": [response, response], "continuation": []});
    let folder = Folder::new();
    folder.write("r", format!("{first}\n{}", visit(5, 0, 1.0, json!({})))).write("t", trial.to_string());
    let pool = folder.run("pool r t --continuation-horizon 0").ok();
    let (first, rest) = pool.split_once('\n').unwrap();
    assert!(first.ends_with(&format!("\"original_original_{}}}", &own[1..])), "{first}");
    let row = |turn, source| json!({"turn": turn, "source": source});
    assert_rows(&parse(rest), &[row(5, "student"), row(4, "bridge"), row(5, "bridge")]);
}

#[test]
fn the_diagnostic_is_one_object_that_depends_on_its_seed() {
    let [first, second] = [42, 43].map(|seed| run(&format!("diagnostic --seed {seed}")).rows().remove(0));
    assert_eq!((&first["diagnostic_only"], &second["seed"]), (&json!(true), &json!(43)));
    assert_ne!(first["metrics"], second["metrics"]);
    assert_eq!(first["checks"].as_object().unwrap().values().collect::<Vec<_>>(), [&Value::Bool(true); 8]);
}

#[test]
fn bench_counts_what_it_times() {
    let folder = Folder::new();
    let ran = Ran::from(folder.command("bench --threads 1 8x32").arg("4x64 bf16 i64").output().unwrap());
    assert!(ran.err.starts_with("2 cases checked and timed on cpu"), "{}", ran.err);
    let rows = ran.rows();
    let counts = |case, bytes_a_token: u32| json!({"case": case, "tokens": 256, "bytes": 256 * bytes_a_token});
    assert_rows(&rows, &[counts("8x32", 4 + 4 + 1), counts("4x64 bf16 i64", 2 + 2 + 8)]);
    assert!(rows.iter().all(|row| row["seconds"].is_f64() && row["baseline_seconds"].is_f64()), "{rows:?}");
    let table = folder.run("bench 8x32 --format table").ok();
    assert!(table.contains("% of read\n8x32 "), "{table}");
    Ran::from(folder.command("bench").arg("8x32 host").output().unwrap()).ends(2, &["needs a cuda device"]);
}

#[test]
fn the_instruction_set_can_be_chosen() {
    let folder = Folder::new();
    let bench = |words: &str, variable: &str| {
        Ran::from(folder.command(&format!("bench 8x32 {words}")).env("FRONTIER_OPD_SIMD", variable).output().unwrap())
    };
    let narrowest = frontier_opd::SimdLevel::available().pop().unwrap().to_string();
    // The option comes before the variable.
    for ran in [bench(&format!("--simd {narrowest}"), "mmx"), bench("", &narrowest)] {
        assert!(ran.err.contains(&format!("timed on cpu ({narrowest})")), "{}", ran.err);
    }
    bench("--simd mmx", "").ends(2, &["no instruction set \"mmx\"", &narrowest]);
    bench("", "mmx").ends(2, &["FRONTIER_OPD_SIMD", "no instruction set \"mmx\""]);
    bench(&format!("--simd {narrowest} --device reference"), "").ends(2, &["--simd is for --device cpu"]);
}

#[test]
fn bad_usage_is_status_2() {
    for (words, message) in [
        ("", "Usage"),
        ("score", "ROLLOUTS"),
        ("score ROLLOUTS --device gpu", "unknown device"),
        ("score ROLLOUTS --field mask", "FIELD=NAME"),
        ("score ROLLOUTS --field action_mask=mask", "standard name comes first"),
        ("score ROLLOUTS --field mask=a --field mask=b", "both"),
        ("score ROLLOUTS --meta ROLLOUTS", "one meta file for each"),
        ("select ROLLOUTS --budget=-1", "--budget"),
        ("accept ROLLOUTS TRIALS --margin nan", "finite"),
        ("accept ROLLOUTS", "and then the trials"),
        ("accept TRIALS ROLLOUTS", "rollouts first"),
        ("accept - -", "only once"),
        ("report ROLLOUTS --close=-1", "0 or more"),
        ("bench 0x8", "a shape has 1 to"),
        ("bench 8x32 --sweep", "--device cuda"),
    ] {
        let ran = run(words);
        assert!(ran.status == Some(2) && ran.err.contains(message), "{words}: {}", ran.err);
    }
    run("score absent.jsonl").fails(&["absent.jsonl", "No such file"]);
    run("score TRIALS").fails(&["this is a trial"]);
    run("accept ROLLOUTS ROLLOUTS").fails(&["where a trial was expected"]);
}

#[test]
fn every_command_has_an_example_in_its_help() {
    for command in ["check", "score", "select", "accept", "pool", "report", "diagnostic", "bench"] {
        assert!(run(&format!("{command} --help")).ok().contains(&format!("\n  frontier-opd {command} ")));
    }
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let nasty = "a\u{1b}[2J\u{7}\r\u{7f}\u{9b}\u{202e}\"\\ z";
    let row = visit(0, nasty, 1.0, json!({"task": nasty, nasty: 1}));
    let folder = Folder::new();
    folder.write("one", row.to_string()).write("twice", lines(&[row.clone(), row])).write("none", "");
    folder.write("\u{1b}name", nasty).write("mask", visit(0, 0, 1.0, json!({format!("{nasty}mask"): [1]})).to_string());
    for words in [
        "score one",
        "select one",
        "pool one none",
        "select twice",
        "check twice",
        "check \u{1b}name",
        "score mask",
        "score one --field student_logp=x",
    ] {
        for format in ["table", "jsonl"] {
            let Ran { out, err, .. } = folder.run(&format!("{words} --format {format}"));
            let all = out + &err;
            assert!(
                all.contains("[2J") && !all.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'),
                "{all:?}"
            );
        }
    }
    for words in ["select one", "pool one none"] {
        assert_eq!(folder.run(words).rows()[0]["state"], nasty);
    }
}

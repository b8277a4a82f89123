//! Each kind of finding, planted in the real rollouts.

use frontier_opd::check::unjudged_alignment;
use frontier_opd::io::{Input, Needs, ReadOptions, read_rollouts};
use serde_json::{Value, json};

use crate::support::*;

/// The findings' kinds and counts, less those of the clean rollouts' two notes.
fn findings(words: &str, input: &str) -> (bool, Vec<(String, u64)>) {
    let ran = pipe(words, input);
    let checked = parse(&ran.out).remove(0);
    assert_eq!(ran.status, Some(if checked["passed"] == true { 0 } else { 1 }));
    let all = checked["findings"].as_array().unwrap().iter();
    let kinds = all.map(|finding| (finding["kind"].as_str().unwrap().to_owned(), finding["count"].as_u64().unwrap()));
    (
        checked["passed"] == true,
        kinds.filter(|(kind, _)| kind != "invalid_actions" && kind != "too_few_turns").collect(),
    )
}

#[track_caller]
fn finds(words: &str, input: &str, passed: bool, expected: &[(&str, u64)]) {
    assert_eq!(findings(words, input), (passed, expected.iter().map(|&(kind, count)| (kind.into(), count)).collect()));
}

fn in_row(index: usize, change: impl Fn(&mut Value)) -> String {
    altered(|row, value| {
        if row == index {
            change(value)
        }
    })
}

fn zero(list: &mut Value) {
    list.as_array_mut().unwrap().fill(0.into());
}

#[test]
fn the_real_data_passes() {
    finds("check ROLLOUTS TRIALS", "", true, &[]);
    let ran = run("check ROLLOUTS TRIALS --format table");
    assert_eq!(ran.err, "Checked 275 responses and 32 trials: 0 faults, 2 notes.\n");
    assert!(ran.out.starts_with("note   Visits are ineligible: valid_actions is false (8 visits)\n"));
}

#[test]
fn one_pass_lists_every_kind_with_its_first_places() {
    let input = altered(|index, row| match index {
        10..15 => row["teacher_logp"][0] = (-9999).into(),
        274 => row["teacher_logp"] = json!([-1]),
        273 => row["mask"][0] = 2.into(),
        _ => {}
    });
    let input = format!("{input}not json\n{}", lines(&load(ROLLOUTS)[..2]));
    let expected = [
        ("unreadable_record", 1),
        ("unequal_lengths", 1),
        ("bad_mask", 1),
        ("invalid_value", 5),
        ("repeated_id", 2),
        ("unscored", 5),
    ];
    finds("check -", &input, false, &expected);
    let ran = pipe("check -", input);
    assert!(ran.err.ends_with("Do not train on this data.\n"));
    let invalid = &parse(&ran.out)[0]["findings"][3];
    let places: Vec<_> =
        invalid["places"].as_array().unwrap().iter().map(|place| &place.as_str().unwrap()[..57]).collect();
    assert_eq!(
        places,
        [11, 12, 13].map(|line| format!("standard input, line {line}: token 0: teacher log-prob -9999 "))
    );
    assert!(invalid["advice"].as_str().unwrap().contains("--skip-invalid"));
}

#[test]
fn zeros_are_a_fault_that_stops_every_decision() {
    for side in ["student_logp", "teacher_logp"] {
        for (input, count) in
            [(altered(|_, row| zero(&mut row[side])), 275), (in_row(1, |row| zero(&mut row[side])), 1)]
        {
            finds("check -", &input, false, &[("zero_side", count)]);
            for words in ["select -", "accept - TRIALS", "pool - TRIALS"] {
                pipe(words, &input).fails(&["all zeros", &side[..7], "--allow-suspect"]);
                assert!(!pipe(&format!("{words} --allow-suspect"), &input).ok().is_empty());
            }
        }
    }
    let sure = json!({"student_logp": [0, -0.0, 0], "teacher_logp": [-0.1, -2, 0], "mask": null});
    let input = in_row(1, |row| row.as_object_mut().unwrap().extend(sure.as_object().unwrap().clone()));
    finds("check -", &input, true, &[("short_zeros", 1)]);
    assert_eq!(pipe("select -", input).rows().len(), 32);

    let mut trials = load(TRIALS);
    zero(&mut trials[0]["bridge"][0]["student_logp"]);
    pipe("accept ROLLOUTS -", lines(&trials)).fails(&["line 1, bridge response 0: the student is 0"]);
}

#[test]
fn trials_that_would_be_accepted_for_a_wrong_reason_stop_accept_and_pool() {
    let changed = |change: &dyn Fn(&mut Value)| {
        let mut trials = load(TRIALS);
        change(&mut trials[0]["bridge"][0]);
        lines(&trials)
    };
    let both_zero = changed(&|bridge| ["student_logp", "teacher_logp"].iter().for_each(|side| zero(&mut bridge[side])));
    let saved_twice = changed(&|bridge| bridge["student_logp"] = bridge["teacher_logp"].clone());
    for (input, kind, words) in [
        (both_zero, "identical_trial_sides", "line 1, bridge response 0: the sides are both 0 on 18"),
        (saved_twice, "identical_trial_sides", "line 1, bridge response 0: the sides are equal on 18"),
        (lines(&load(TRIALS)).repeat(2), "repeated_trial", "line 33: task \"boil-0\", trajectory 3, turn 3 is also at"),
    ] {
        for command in ["accept ROLLOUTS -", "pool ROLLOUTS -"] {
            pipe(command, &input).fails(&[words, &format!("--allow {kind}")]);
            assert!(!pipe(&format!("{command} --allow {kind}"), &input).ok().is_empty());
        }
    }
}

fn response(student: &[f64], teacher: &[f64]) -> Value {
    json!({"student_logp": student, "teacher_logp": teacher})
}

#[test]
fn a_brief_bridge_that_both_models_are_sure_of_is_right_but_a_whole_trial_of_zeros_is_not() {
    for sure in [&[0.0][..], &[0.0; 3], &[-1.2e-7; 2], &[-1.2e-7, 0.0]] {
        let mut trials = load(TRIALS);
        trials[0]["bridge"] = json!([response(sure, sure)]);
        pipe("accept ROLLOUTS -", lines(&trials)).ok();
    }
    let mut trials = load(TRIALS);
    for part in ["bridge", "continuation"] {
        trials[0][part].as_array_mut().unwrap().fill(response(&[0.0], &[0.0]));
    }
    pipe("accept ROLLOUTS -", lines(&trials)).fails(&["--allow identical_trial_sides"]);
}

/// A teacher in bf16 gives 0 to its own one-token answers, and to the student's when they are the same.
#[test]
fn one_token_bridges_may_all_be_zero_for_a_teacher_that_often_is() {
    let mut trials = load(TRIALS);
    trials.iter_mut().for_each(|trial| trial["bridge"] = json!([response(&[-0.5], &[0.0])]));
    let rollouts = altered(|index, row| {
        let answer = response(&[-0.5], &[if index % 3 == 0 { 0.0 } else { -3.0 }]);
        let row = row.as_object_mut().unwrap();
        row.retain(|field, _| field != "mask" && field != "token_ids");
        row.extend(answer.as_object().unwrap().clone());
    });
    let folder = Folder::new();
    folder.write("rollouts", rollouts).write("trials", lines(&trials));
    folder.run("accept rollouts trials").ok();
    folder.run("accept ROLLOUTS trials").fails(&["--allow zero_side"]);
}

#[test]
fn a_marker_on_one_side_is_a_fault() {
    let cut_short = altered(|_, row| {
        let teacher = row["teacher_logp"].as_array_mut().unwrap();
        let half = teacher.len() / 2;
        teacher[half..].fill((-100).into());
    });
    pipe("select -", cut_short).fails(&["the teacher is constant for long runs, about -100", "unrelated_sides"]);
    let padded = altered(|_, row| {
        row.as_object_mut().unwrap().retain(|field, _| field != "mask" && field != "token_ids");
        row["student_logp"].as_array_mut().unwrap().resize(64, 0.into());
        row["teacher_logp"].as_array_mut().unwrap().resize(64, (-100).into());
    });
    pipe("select -", padded).fails(&["look like padding"]);
}

/// Puts these values in a row, all of them active.
fn set_sides(row: &mut Value, student: &[f64], teacher: &[f64]) {
    let row = row.as_object_mut().unwrap();
    row.retain(|field, _| field != "mask" && field != "token_ids");
    row.extend(response(student, teacher).as_object().unwrap().clone());
}

fn values(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|value| value.as_f64().unwrap()).collect()
}

#[test]
fn markers_are_found_in_one_row_and_inside_a_long_one() {
    for marker in [-20.0, -100.0] {
        let padded = in_row(1, |row| {
            let [student, teacher] =
                ["student_logp", "teacher_logp"].map(|side| [values(&row[side]), vec![marker; 9]].concat());
            set_sides(row, &student, &teacher);
        });
        finds("check -", &padded, false, &[("unmasked_padding", 1)]);
    }
    let joined = |side: &str| load(ROLLOUTS).iter().flat_map(|row| values(&row[side])).collect::<Vec<_>>();
    let (student, mut teacher) = (joined("student_logp"), joined("teacher_logp"));
    pipe("select -", in_row(1, |row| set_sides(row, &student, &teacher))).ok();
    teacher[1500..1900].fill(-100.0);
    pipe("select -", in_row(1, |row| set_sides(row, &student, &teacher))).fails(&["line 2", "about -100"]);
}

#[test]
fn a_constant_near_zero_and_sparse_zeros_are_faults() {
    let constant = altered(|_, row| row["teacher_logp"].as_array_mut().unwrap().fill((-0.1).into()));
    pipe("select -", constant).fails(&["the teacher is constant"]);
    for side in ["student_logp", "teacher_logp"] {
        let sparse = altered(|_, row| {
            row[side].as_array_mut().unwrap().iter_mut().skip(4).step_by(5).for_each(|value| *value = 0.into())
        });
        pipe("select -", sparse).fails(&["--allow filled_zeros"]);
    }
}

/// As with a tool call that both models have learned, recorded in bf16.
#[test]
fn a_format_that_both_models_are_sure_of_is_right() {
    let action = |index: usize| [-0.02 * (1 + index % 50) as f64, -0.3];
    let call = |index: usize| [&[0.0; 41][..], &action(index)].concat();
    pipe("select -", altered(|index, row| set_sides(row, &call(index), &call(index + 1)))).ok();
    let padded = |index: usize| [&action(index)[..], &[0.0; 41]].concat();
    pipe("select -", altered(|index, row| set_sides(row, &padded(index), &padded(index + 1)))).fails(&["padding"]);

    let teacher = |index: usize| [&[-0.008 * (index % 2) as f64][..], &[0.0; 11]].concat();
    pipe("select -", altered(|index, row| set_sides(row, &[0.0; 12], &teacher(index)))).ok();
}

#[test]
fn zeros_on_both_sides_are_a_warning_and_never_a_stop() {
    let solved = |row: &mut Value| set_sides(row, &[0.0; 12], &[0.0; 12]);
    let every_task = altered(|_, row| solved(row));
    let some_tasks = altered(|index, row| {
        if index < 100 {
            solved(row)
        }
    });
    for (input, count) in [(every_task, 275), (some_tasks, 100)] {
        let (passed, found) = findings("check -", &input);
        assert!(passed && found.contains(&("all_zeros".into(), count)), "{found:?}");
        assert_eq!(pipe("select -", input).rows().len(), 32);
    }
}

/// A student in bf16 that has learned one call by heart, with one token in it that its teacher would not write.
#[test]
fn one_contradicted_zero_is_no_fault_however_often_it_is_repeated() {
    let input = altered(|index, row| {
        let mut teacher = [0.0; 20];
        teacher[6] = -10.0 - index as f64 / 20.0;
        set_sides(row, &[0.0; 20], &teacher);
    });
    let (passed, found) = findings("check -", &input);
    assert!(passed && found.contains(&("all_zeros".into(), 275)), "{found:?}");
}

#[test]
fn a_trial_that_sure_models_solve_is_right() {
    let rollouts = altered(|_, row| {
        let [student, teacher] = ["student_logp", "teacher_logp"].map(|side| [values(&row[side]), vec![0.0]].concat());
        set_sides(row, &student, &teacher);
    });
    let mut trials = load(TRIALS);
    trials[0]["bridge"] = json!([response(&[0.0; 9], &[0.0; 9])]);
    trials[0]["continuation"] = (10..13).map(|length| response(&vec![0.0; length], &vec![0.0; length])).collect();
    let folder = Folder::new();
    folder.write("rollouts", rollouts).write("trials", lines(&trials));
    folder.run("accept rollouts trials").ok();
    folder.run("accept ROLLOUTS trials").fails(&["--allow identical_trial_sides"]);
}

#[test]
fn rollouts_whose_alignment_cannot_be_judged_say_why() {
    let unjudged = |input: String| {
        let options = ReadOptions { needs: Needs::Ids, allow_suspect: true, ..ReadOptions::default() };
        unjudged_alignment(&read_rollouts(&[Input::json("rows", input.into())], &options).unwrap())
    };
    let note = unjudged(altered(|_, row| set_sides(row, &[-0.5, -1.0], &[-0.2, -2.0]))).unwrap();
    assert_eq!(note.kind.name(), "unknown_alignment");
    assert_eq!(note.places, ["rows, row 0: no response has 8 active tokens"]);
    assert_eq!(unjudged(altered(|_, _| {})), None);
    assert_eq!(unjudged(altered(|_, row| row["teacher_logp"].as_array_mut().unwrap().rotate_right(1))), None);
}

/// A small nucleus gives exactly 0 to any token above one half, which the teacher may well find hard.
#[test]
fn top_p_is_a_note_however_small_the_nucleus() {
    let top_p = altered(|_, row| {
        let gained = values(&row["student_logp"]).into_iter().map(|value| value + 2f64.ln());
        row["student_logp"] = gained.map(|value| if value < -0.05 { value } else { 0.0 }).collect();
    });
    let (passed, found) = findings("check -", &top_p);
    assert!(passed && found.contains(&("renormalised".into(), 275)), "{found:?}");
}

/// At the first step of self-distillation, sampling differs from scoring by rounding, and two scorings do not.
#[test]
fn equal_sides_in_trials_are_right_if_the_models_are_copies() {
    let rollouts = altered(|_, row| {
        let student = row["student_logp"].as_array().unwrap();
        row["teacher_logp"] = student.iter().map(|value| value.as_f64().unwrap() * 1.001).collect();
    });
    let mut trials = load(TRIALS);
    for bridge in trials.iter_mut().flat_map(|trial| trial["bridge"].as_array_mut().unwrap()) {
        bridge["student_logp"] = bridge["teacher_logp"].clone();
    }
    assert_eq!(Folder::new().write("rollouts", rollouts).pipe("accept rollouts -", lines(&trials)).rows().len(), 32);
}

#[test]
fn one_kind_is_allowed_alone_and_the_summary_says_so() {
    let shifted = |row: &mut Value| row["teacher_logp"].as_array_mut().unwrap().rotate_right(1);
    let input = altered(|index, row| {
        shifted(row);
        if index == 1 {
            zero(&mut row["student_logp"]);
        }
    });
    for command in ["select -", "accept - TRIALS", "pool - TRIALS"] {
        pipe(&format!("{command} --allow shifted_teacher"), &input).fails(&["all zeros", "--allow zero_side"]);
        pipe(&format!("{command} --allow zero_side"), &input).fails(&["one token late"]);
    }
    for command in ["select -", "accept - TRIALS", "pool - TRIALS", "check -"] {
        for flags in ["--allow shifted_teacher,zero_side", "--allow-suspect"] {
            let ran = pipe(&format!("{command} {flags}"), &input);
            assert!(
                ran.err.ends_with(" Allowed: shifted_teacher (274 responses), zero_side (1 response).\n"),
                "{ran:?}"
            );
            assert_eq!(ran.status, Some(0));
        }
    }
    assert!(!findings("check - --allow zero_side", &input).0);
    assert!(!run("select ROLLOUTS --allow zero_side").err.contains("Allowed"));
    run("select ROLLOUTS --allow invalid_value").ends(2, &["not a kind that can be allowed", "filled_zeros"]);
}

#[test]
fn what_is_likely_but_not_sure_is_a_note() {
    let last = |side: &'static str, value: f64| {
        altered(move |_, row| *row[side].as_array_mut().unwrap().last_mut().unwrap() = value.into())
    };
    let swapped = altered(|_, row| {
        let student = row["student_logp"].take();
        row["student_logp"] = std::mem::replace(&mut row["teacher_logp"], student);
    });
    // With a nucleus of 0.8, a likelier token is alone in it, and the others gain up to ln(1 / 0.8).
    let top_p = altered(|_, row| {
        for value in row["student_logp"].as_array_mut().unwrap() {
            *value = Some(value.as_f64().unwrap() + 0.2).filter(|&value| value < -0.02).unwrap_or(0.0).into();
        }
    });
    for (input, kind, count) in [
        (swapped, "swapped_sides", 275),
        (last("teacher_logp", -30.0), "last_token_gap", 275),
        (last("student_logp", 0.0), "last_token_zero", 275),
        (top_p, "renormalised", 275),
        (in_row(1, |row| row["token_ids"].as_array_mut().unwrap().push(7.into())), "token_count", 1),
    ] {
        let (passed, found) = findings("check -", &input);
        assert!(passed && found.contains(&(kind.into(), count)), "{kind}: {found:?}");
    }
}

#[test]
fn token_ids_must_match_where_tokens_are_active() {
    let with_ids = |student: &'static str, changed: usize| {
        altered(move |index, row| {
            row["teacher_token_ids"] = json!([row["token_ids"]]);
            row[student] = remove(row, "token_ids");
            if index == 0 {
                row["teacher_token_ids"][0][changed] = 5.into();
            }
        })
    };
    for student in ["student_token_ids", "token_ids"] {
        finds("check -", &with_ids(student, 14), true, &[]);
        finds("check -", &with_ids(student, 13), false, &[("token_ids_differ", 1)]);
        pipe("select -", with_ids(student, 13)).fails(&["line 1: the token ids differ"]);
    }
    let array = |name, dtype, values| (name, dtype, &[2, 2][..], values);
    let file = safetensors(&[
        array("student_logp", "F32", &[-1.0; 4][..]),
        array("teacher_logp", "F32", &[-2.0; 4]),
        array("mask", "BOOL", &[1.0, 0.0, 1.0, 1.0]),
        array("student_token_ids", "I64", &[1.0, 2.0, 3.0, 4.0]),
        array("teacher_token_ids", "U8", &[1.0, 9.0, 3.0, 9.0]),
    ]);
    let finding = &parse(&pipe("check -", file).out)[0]["findings"][0];
    assert_eq!(finding["places"], json!(["standard input, row 1: the token ids differ"]));
}

#[test]
fn notes_do_not_fail_the_check() {
    let without_a_turn: Vec<_> =
        load(ROLLOUTS).into_iter().enumerate().filter(|(row, _)| *row != 3).map(|(_, row)| row).collect();
    for (input, expected) in [
        (in_row(1, |row| zero(&mut row["mask"])), &[("empty_response", 1), ("unscored", 1)][..]),
        (in_row(1, |row| row["teacher_logp"] = row["student_logp"].clone()), &[("identical_sides", 1)]),
        (in_row(1, |row| row["replayable_prefix"] = false.into()), &[("unreplayable_prefix", 1)]),
        (in_row(1, |row| row["state"] = "".into()), &[("empty_state", 1)]),
        (lines(&without_a_turn), &[("missing_turns", 1)]),
        (altered(|index, row| row["state"] = index.into()), &[("states_never_shared", 8)]),
        (
            altered(|_, row| row["state"] = format!("{} at {}", row["state"], row["turn"]).into()),
            &[("states_never_shared", 8)],
        ),
        (altered(|_, row| row["state"] = row["task"].clone()), &[("states_always_shared", 8)]),
        (altered(|_, row| drop(remove(row, "state"))), &[("scores_only", 275)]),
    ] {
        finds("check -", &input, true, expected);
    }
    let invalid = in_row(1, |row| row["student_logp"][0] = Value::Null);
    finds("check - --skip-invalid", &invalid, true, &[("skipped_invalid", 1), ("unscored", 1)]);
}

#[test]
fn lost_and_mixed_labels_and_empty_batches_are_faults() {
    finds("check -", &in_row(1, |row| drop(remove(row, "turn"))), false, &[("missing_label", 1)]);
    finds("check -", &in_row(1, |row| row["trajectory"] = "1".into()), false, &[("mixed_ids", 9)]);
    finds("check -", "", false, &[("no_responses", 1)]);
    finds("check -", "hello", false, &[("unreadable_file", 1)]);
    assert!(!findings("check -", &altered(|_, row| zero(&mut row["mask"]))).0);
    run("check absent").fails(&["No such file"]);
}

#[test]
fn an_id_written_two_ways_stops_every_decision() {
    let mixed = in_row(1, |row| row["trajectory"] = "1".into());
    for command in ["select -", "accept - TRIALS", "pool - TRIALS"] {
        pipe(command, &mixed).fails(&["trajectory 1 is \"1\" elsewhere", "--allow-suspect"]);
    }
    assert!(!pipe("select - --allow-suspect", &mixed).rows().is_empty());
}

#[test]
fn trials_are_checked_against_the_rollouts() {
    let mut trials = load(TRIALS);
    trials.push(trials[0].clone());
    trials[1]["turn"] = 99.into();
    trials[0]["bridge"] = json!([]);
    trials[32]["continuation"][0]["student_logp"][0] = 3.into();
    finds("check ROLLOUTS -", &lines(&trials), false, &[("invalid_value", 1), ("bad_trial", 2), ("shared_start", 1)]);
}

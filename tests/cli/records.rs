//! The rules about lengths, masks, names and token ids, which must be the same through every door.

use serde_json::{Value, json};

use crate::doors::through_every_door;
use crate::support::*;

/// A response of two tokens, with a gap of 2, and two of padding.
fn padded(fields: Value) -> Value {
    let mut row = json!({"student_logp": [-1, -1, 0, 0], "teacher_logp": [-3, -3, 0, 0]});
    row.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    row
}

#[test]
fn lengths_cut_the_lists() {
    for (options, fields, tokens) in [
        ("", json!({"lengths": 2}), 2),
        ("", json!({"lengths": 2, "mask": [1, 1, 1, 1]}), 2),
        ("", json!({"lengths": 3, "mask": [1, 0, 1, 7]}), 2),
        ("--field lengths=response_length", json!({"response_length": 2}), 2),
        ("--field lengths=lengths", json!({"lengths": 3, "mask": [0, 1, 1, 1]}), 2),
        ("--field lengths=", json!({"lengths": 3, "mask": [0, 1, 1, 1]}), 3),
        ("--field lengths=", json!({"response_length": 2}), 4),
        // These describe no padding that is active.
        ("", json!({"response_length": 4, "prompt_len": 1, "episode_length": 3, "info": {"snake_length": 1}}), 4),
        ("", json!({"response_length": 2, "mask": [0, 0, 1, 1]}), 2),
        ("", json!({"tokens": 2, "reasoning_tokens": 1, "num_prompt_tokens": 1, "output_tokens": [7, 8, 9, 9]}), 4),
        ("", json!({"response_length": 3, "mask": [1, 0, 1, 1]}), 3),
    ] {
        through_every_door(&format!("score {options}"), &lines(&[padded(fields)]), "", |ran| {
            assert_rows(&ran.rows(), &[json!({"tokens": tokens})]);
        });
    }
}

#[test]
fn padding_is_never_scored_in_silence() {
    for (fields, words) in [
        (json!({"response_length": 2}), &["no lengths, but there is response_length", "lengths=response_length"][..]),
        (json!({"num_tokens": 2, "mask": [1, 1, 1, 1]}), &["--field lengths=num_tokens"]),
        (json!({"n_tokens": 2}), &["--field lengths=n_tokens"]),
        (json!({"completion_tokens": 2}), &["--field lengths=completion_tokens"]),
        (json!({"numResponseTokens": 2}), &["--field lengths=numResponseTokens"]),
        (json!({"meta": {"completion_len": 2}}), &["--field lengths=meta.completion_len"]),
        (json!({"lengths": 5}), &["lengths is 5, but the lists have 4 tokens"]),
        (json!({"lengths": -1}), &["lengths must be an integer, 0 or more"]),
        (json!({"lengths": 2, "mask": [0, 0, 1, 1]}), &["active tokens after the first 2", "lengths=lengths"]),
        (
            json!({"completion_mask": [1, 1, 1, 1], "tool_mask": [1, 1, 0, 0]}),
            &["--field mask=completion_mask or --field mask=tool_mask", "product"],
        ),
    ] {
        through_every_door("score", &lines(&[padded(fields)]), "", |ran| ran.fails(words));
    }
}

#[test]
fn a_name_may_have_list_indices() {
    let output = json!([{"type": "reasoning"}, {"generation_log_probs": [-0.5, -0.25], "teacher": [-1, -1]}]);
    let rows = [json!({"response": {"top_logprobs": null, "output": output}})];
    let student = "--field student_logp=response.output.1.generation_log_probs";
    through_every_door("score", &lines(&rows), "", |ran| ran.fails(&[student]));
    through_every_door(
        &format!("score {student} --field teacher_logp=response.output.1.teacher"),
        &lines(&rows),
        "",
        |ran| {
            assert_rows(&ran.rows(), &[json!({"disagreement": 0.625})]);
        },
    );
}

#[test]
fn a_misspelt_name_is_an_error_even_if_the_command_does_not_use_the_field() {
    for field in ["task", "turn", "state", "valid_actions", "teacher_token_ids"] {
        let command = format!("score --field {field}=nope");
        through_every_door(&command, &lines(&[visit(0, 0, 1.0, json!({"task": 1}))]), "", |ran| {
            ran.fails(&["field \"nope\""])
        });
    }
}

#[test]
fn token_ids_are_compared_whatever_their_width() {
    for (student_name, student, teacher, lengths, differ) in [
        ("student_token_ids", json!([1, 2, 3, 4]), json!([1, 2, 3, 4, 5]), 4, true),
        ("student_token_ids", json!([1, 2, 0, 0]), json!([1, 2, 9, 9, 9]), 2, false),
        ("student_token_ids", json!([1, 2, 0, 0]), json!([1, 3, 0, 0, 0]), 2, true),
        ("token_ids", json!([8, 9, 1, 2, 3, 4]), json!([1, 2, 3, 4]), 4, false),
        ("token_ids", json!([8, 9, 1, 2, 3, 4]), json!([1, 2, 3, 5]), 4, true),
        ("token_ids", json!([1, 2, 3]), json!([1, 2, 3, 4]), 4, true),
    ] {
        let fields =
            padded(json!({student_name: student, "teacher_token_ids": teacher, "lengths": lengths, "task": 1}));
        through_every_door("select", &lines(&[visit(0, 0, 1.0, fields)]), "", |ran| match differ {
            true => ran.fails(&["the token ids differ"]),
            false => assert_eq!(ran.rows().len(), 1),
        });
    }
}

#[test]
fn the_pool_cuts_the_padding_from_the_tokens_and_from_nothing_else() {
    let fields = json!({"task": 1, "lengths": 2, "token_ids": [5, 6, 0, 0], "prompt_ids": [11, 12, 13, 14]});
    let folder = Folder::new();
    folder.write("none", "");
    let command = format!("pool {{}} {}", folder.path("none").display());
    through_every_door(&command, &lines(&[visit(0, 0, 1.0, padded(fields))]), "", |ran| {
        let row = ran.rows().remove(0);
        let list = |name: &str| serde_json::from_value::<Vec<f64>>(row[name].clone()).unwrap();
        assert_eq!([list("student_logp"), list("token_ids")], [[-1.0, -1.0], [5.0, 6.0]]);
        assert_eq!((list("prompt_ids"), &row["disagreement"]), (vec![11.0, 12.0, 13.0, 14.0], &json!(2.0)));
    });
}

//! The rules about lengths, masks, names and token ids, which must be the same through every door.

use frontier_opd::io::{Input, read_rollouts};
use frontier_opd::{Cause, Error};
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
        ("", json!({"lengths": [2]}), 2),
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
        (json!({"logprobs_len": 2}), &["--field lengths=logprobs_len"]),
        (json!({"response_size": [2]}), &["--field lengths=response_size"]),
        (json!({"usage": {"output_tokens": 2}}), &["--field lengths=usage.output_tokens"]),
        (json!({"is_valid": [1, 1, 0, 0]}), &["--field mask=is_valid"]),
        (
            json!({"labels": [7, 8, -100, -100]}),
            &["labels. To go by labels, save a mask", "no mask, pass --field mask="],
        ),
        (json!({"padding_mask": [0, 0, 1, 1]}), &["If 1 marks the padding there"]),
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

/// The same response, padded with the log-probs that a model gives to pad tokens. Only a name can give that away.
fn padded_with_real_values(fields: Value) -> Value {
    let mut row = padded(fields);
    (row["student_logp"], row["teacher_logp"]) = (json!([-1, -1, -9, -8]), json!([-3, -3, -7, -6]));
    row
}

/// `{"meta": {"length": 2}}` for `meta.length`.
fn nested(name: &str, value: Value) -> Value {
    name.rsplit('.').fold(value, |inner, step| json!({step: inner}))
}

/// Whether the row is refused for want of lengths. It must be scored if it is not.
fn is_refused(row: Value) -> bool {
    match read_rollouts(&[Input::json("rows", row.to_string().into())], &Default::default()) {
        Ok(_) => false,
        Err(Error::Data(fault)) if matches!(fault.cause, Cause::Unnamed { field: "lengths", .. }) => true,
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn a_length_is_known_by_the_whole_words_of_its_name() {
    let plain = "logprobs_len logprobs_length log_probs_len terminal_len jobsLen seqlens tokens_predicted ntokens \
        usage.output_tokens meta.num_tokens info.response_len";
    let vague = "num_logprobs generated_text_len response_text_length response_size n_generated eval_count meta.length";
    let other = "prompt_len promptlen observation_length trajectory_len reasoning_len n_chars num_generations step n \
        group_size num_actions wavelength length_penalty info.length info.snake_length teacher.usage.completion_tokens";
    for (names, beside_filler, beside_real_values) in [(plain, true, true), (vague, true, false), (other, false, false)]
    {
        for name in names.split_whitespace() {
            let field = || nested(name, json!(2));
            assert_eq!(is_refused(padded(field())), beside_filler, "{name}");
            assert_eq!(is_refused(padded_with_real_values(field())), beside_real_values, "{name}");
            assert!(!is_refused(padded(nested(name, json!(4)))), "{name}");
        }
    }
    // The filler does not start where this count ends.
    assert!(!is_refused(padded(json!({"num_logprobs": 1, "response_size": 3}))));
}

#[test]
fn a_mask_is_known_by_its_name_and_by_what_it_holds() {
    for (fields, beside_filler, beside_real_values) in [
        (json!({"mask_response": [1, 1, 0, 0]}), true, true),
        (json!({"loss_mask_ids": [1, 1, 0, 0]}), true, true),
        (json!({"extra": {"is_valid": [true, true, false, false]}}), true, true),
        (json!({"loss_weights": [0.5, 0.5, 0, 0]}), true, true),
        (json!({"is_pad": [0, 0, 1, 1]}), true, true),
        (json!({"labels": [7, 8, -100, -100]}), true, true),
        (json!({"target_ids": [7, -100, 8, 9]}), true, true),
        (json!({"m": [1, 1, 0, 0]}), true, false),
        (json!({"token_ranks": [0, 1, 0, 0]}), false, false),
        (json!({"is_thinking": [1, 0, 0, 0], "is_eos": [0, 0, 0, 1], "is_greedy": [1, 0, 1, 0]}), false, false),
        (
            json!({"rewards": [1, 1, 0, 0], "type_ids": [1, 1, 0, 0], "info": {"board": {"row": [1, 1, 0, 0]}}}),
            false,
            false,
        ),
        (json!({"loss_weights": [1, 1, 1, 0.5], "labels": [7, 8, 9, 9], "valid_moves": [1, 0, 1, 1]}), false, false),
        (json!({"is_valid": [1, 0], "clamped": [-0.5, -100, -1, -1], "is_active": true}), false, false),
        (json!({"labels": [7, 8, -100, -100], "is_valid": [1, 1, 0, 0], "lengths": 2}), false, false),
        (json!({"labels": [7, 8, -100, -100], "mask": [1, 1, 0, 0]}), false, false),
    ] {
        for (row, is_refused) in
            [(padded(fields.clone()), beside_filler), (padded_with_real_values(fields), beside_real_values)]
        {
            through_every_door("score", &lines(&[row]), "", |ran| match is_refused {
                true => ran.fails(&["there is no mask, but there is"]),
                false => assert_eq!(ran.rows().len(), 1),
            });
        }
    }
}

fn chat_reply(log_probs: &[Value]) -> Value {
    let token = |log_prob| json!({"token": "go", "bytes": [103], "logprob": log_prob, "top_logprobs": []});
    json!({"choices": [{"logprobs": {"content": log_probs.iter().map(token).collect::<Vec<_>>()}}]})
}

#[test]
fn log_probs_may_be_an_object_for_each_token() {
    let row = |turn, student: &[Value], teacher: &[Value], lengths| {
        let (student, teacher) = (chat_reply(student), chat_reply(teacher));
        json!({"task": 0, "trajectory": 0, "turn": turn, "student": student, "teacher": teacher, "lengths": lengths})
    };
    let rows = lines(&[
        row(0, &[json!(-0.5), json!(-0.25)], &[json!(-1.0), json!(-0.75)], 2),
        row(1, &[json!(-1.0), Value::Null], &[json!(-3.0), Value::Null], 1),
        row(2, &[], &[], 0),
    ]);
    let [student, teacher] =
        ["student", "teacher"].map(|side| format!("{side}_logp={side}.choices.0.logprobs.content"));
    let options = format!("--field {student}.*.logprob --field {teacher}.*.logprob");
    let expected = [json!({"disagreement": 0.5}), json!({"disagreement": 2.0}), json!({"status": "empty"})];
    through_every_door(&format!("score {options}"), &rows, "", |ran| assert_rows(&ran.rows(), &expected));

    let suggested = format!("Try --field '{student}.*.logprob'");
    for tried in ["", ".logprob", ".0.logprob", ".*.logprobs"] {
        let command = format!("score --field {student}{tried} --field {teacher}.*.logprob");
        through_every_door(&command, &rows, "", |ran| ran.fails(&[&suggested]));
    }
    through_every_door("score", &rows, "", |ran| ran.fails(&[&suggested]));
    let command = format!("score --field {student}.*.logprob");
    through_every_door(&command, &rows, "", |ran| ran.fails(&[&format!("Try --field '{teacher}.*.logprob'")]));

    // The pool cuts the padding from the objects, and so can be read again.
    let folder = Folder::new();
    folder.write("none", "");
    through_every_door(&format!("pool {{}} {} {options}", folder.path("none").display()), &rows, "", |ran| {
        let pool = ran.rows();
        assert_eq!(pool[1]["teacher"], chat_reply(&[json!(-3.0)]));
        assert_rows(&pipe(&format!("score - {options}"), lines(&pool)).rows(), &expected);
    });
}

#[test]
fn a_star_reads_any_list_from_the_items_of_another() {
    let rows = lines(&[json!({
        "tokens": [{"ours": -1, "keep": true}, {"keep": false}, {"ours": -2, "keep": true}],
        "triples": [[-2, 7], [-9, 8], [-4, 9]],
    })]);
    let sides = "--field student_logp=tokens.*.ours --field teacher_logp=triples.*.0";
    through_every_door(&format!("score {sides} --field mask=tokens.*.keep"), &rows, "", |ran| {
        assert_rows(&ran.rows(), &[json!({"disagreement": 1.5, "tokens": 2})]);
    });
    through_every_door(&format!("score {sides}"), &rows, "", |ran| ran.fails(&["token 1: student log-prob NaN"]));
    for name in ["turn=tokens.*.ours", "mask=a.*.b.*.c", "mask=tokens.*"] {
        pipe(&format!("score - --field {name}"), &rows).ends(2, &["a `*` stands once"]);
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

#[test]
fn scores_do_not_lose_their_ids_in_silence() {
    let rows = [0, 1].map(|turn| visit(turn, 0, 1.0, json!({"task": 1.5})));
    through_every_door("score", &lines(&rows), "", |ran| {
        assert_eq!(ran.err.matches("task must be text or an exact integer").count(), 1, "{}", ran.err);
        assert_rows(&ran.rows(), &[json!({"turn": 0}), json!({"turn": 1})]);
    });
}

#[test]
fn zeros_whose_token_ids_vary_are_no_padding_whatever_a_vague_field_says() {
    for (name, value) in [("generation_number", json!(2)), ("is_content", json!([1, 1, 0, 0]))] {
        let row = |ids: [u32; 4]| {
            let own =
                json!({"student_logp": [-1, -2, 0, 0], "teacher_logp": [-2, -1, 0, 0], "token_ids": ids, name: value});
            visit(0, "s", 0.0, own).to_string()
        };
        assert_rows(&pipe("select -", row([5, 6, 7, 8])).rows(), &[json!({"score": 0.0})]);
        pipe("select -", row([5, 6, 0, 0])).fails(&[name]);
    }
}

//! The ways in which people save JSON. Each must give the clean file's result.

use serde_json::{Value, json};

use crate::support::*;

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

/// A stream's frame declares the whole window, however little follows.
fn zstd_with_a_long_window(text: &str) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(31).unwrap();
    std::io::Write::write_all(&mut encoder, text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// Applies `change` to every field of every object.
fn each_field(value: &mut Value, change: &impl Fn(&str, &mut Value)) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| each_field(item, change)),
        Value::Object(fields) => fields.iter_mut().for_each(|(name, value)| {
            each_field(value, change);
            change(name, value);
        }),
        _ => {}
    }
}

fn forms(rows: &[Value]) -> Vec<(&'static str, Vec<u8>)> {
    let clean = lines(rows);
    let changed = |change: &dyn Fn(&str, &mut Value)| {
        let mut rows = Value::from(rows);
        each_field(&mut rows, &change);
        lines(rows.as_array().unwrap())
    };
    let tokens = |change: fn(&Value) -> Value| {
        changed(&|name, list| *list = if name == "mask" || name.ends_with("logp") { change(list) } else { list.take() })
    };
    let each =
        |list: &Value, change: fn(&Value) -> Value| list.as_array().unwrap().iter().map(change).collect::<Value>();
    let pretty = |value: &Value| serde_json::to_string_pretty(value).unwrap();
    let (head, tail) = (lines(&rows[..7]), lines(&rows[7..]));
    let texts = [
        ("byte-order mark", format!("\u{feff}{clean}")),
        ("CRLF", clean.replace('\n', "\r\n")),
        ("CR", clean.replace('\n', "\r")),
        ("blank lines", format!("\n \n{}", clean.replace('\n', "\n\t\r\n\n"))),
        ("no last newline", clean.trim_end().into()),
        ("files joined", format!("{}\u{feff}{tail}", head.trim_end())),
        ("commas after lines", clean.replace('\n', ",\n")),
        ("array", Value::from(rows).to_string()),
        ("pretty array", pretty(&rows.into())),
        ("an array a line", lines(&[rows[..7].into(), rows[7..].into()])),
        ("pretty objects", rows.iter().map(|row| pretty(row) + "\n").collect()),
        (
            "flags as numbers",
            changed(&|_, value| *value = value.as_bool().map_or(value.clone(), |flag| u8::from(flag).into())),
        ),
        (
            "flags as floats",
            changed(&|_, value| *value = value.as_bool().map_or(value.clone(), |flag| f64::from(flag).into())),
        ),
        (
            "integers as floats",
            changed(&|_, value| *value = value.as_i64().map_or(value.clone(), |n| (n as f64).into())),
        ),
        (
            "masks as floats",
            changed(&|name, list| {
                if name == "mask" {
                    *list = each(list, |n| n.as_f64().into())
                }
            }),
        ),
        (
            "masks as flags",
            changed(&|name, list| {
                if name == "mask" {
                    *list = each(list, |n| (n == 1).into())
                }
            }),
        ),
        ("batch of one", tokens(|list| json!([list]))),
        ("a list a token", tokens(|list| list.as_array().unwrap().iter().map(|n| json!([n])).collect())),
        ("numbers in quotes", tokens(|list| list.as_array().unwrap().iter().map(|n| n.to_string()).collect())),
        (
            "null for nothing",
            changed(&|_, list| {
                if *list == json!([]) {
                    *list = Value::Null
                }
            }),
        ),
    ];
    let bytes = [
        ("UTF-16LE", utf16(&clean.replace('\n', "\r\n"), u16::to_le_bytes)),
        ("UTF-16BE", utf16(&clean, u16::to_be_bytes)),
        ("gzip", gzip(&clean)),
        ("gzip appended to", [gzip(&head), gzip(&tail)].concat()),
        ("zstd", zstd(&clean)),
        ("zstd --long=31", zstd_with_a_long_window(&clean)),
        ("zstd appended to", [zstd(&head), zstd(&tail)].concat()),
        ("gzip of a UTF-16 array", gzip(utf16(&pretty(&rows.into()), u16::to_le_bytes))),
    ];
    texts.into_iter().map(|(name, text)| (name, text.into_bytes())).chain(bytes).collect()
}

/// The real rows, with text that a splitter or decoder could trip on.
fn awkward(path: &str) -> Vec<Value> {
    let mut rows = load(path);
    rows.iter_mut().for_each(|row| row["task"] = format!("é😀 }}\"{{ {}\\", row["task"].as_str().unwrap()).into());
    rows
}

#[test]
fn every_form_gives_the_clean_result() {
    let (rollouts, trials, folder) = (awkward(ROLLOUTS), awkward(TRIALS), Folder::new());
    folder.write("r", lines(&rollouts)).write("t", lines(&trials));
    let results = || ["score r", "select r", "accept r t"].map(|words| folder.run(words).ok());
    let clean = results();
    for ((name, rollouts), (_, trials)) in forms(&rollouts).into_iter().zip(forms(&trials)) {
        println!("{name}");
        folder.write("r", &rollouts).write("t", trials);
        assert!(results() == clean && folder.pipe("select -", rollouts).ok() == clean[1], "{name}");
    }
}

#[test]
fn the_pool_of_a_pretty_array_is_json_lines() {
    let pretty = serde_json::to_string_pretty(&load(ROLLOUTS)).unwrap();
    assert_eq!(pipe("pool - TRIALS", pretty).rows(), run("pool ROLLOUTS TRIALS").rows());
}

#[test]
fn several_files_are_one_batch() {
    let (rollouts, trials, folder) = (load(ROLLOUTS), load(TRIALS), Folder::new());
    folder.write("a", lines(&rollouts[..100])).write("empty", "").write("b", gzip(lines(&rollouts[100..])));
    folder.write("s", lines(&trials[..9])).write("t", lines(&trials[9..]));
    assert_eq!(folder.run("select a empty b").ok(), run("select ROLLOUTS").ok());
    assert_eq!(folder.run("accept a b s t").ok(), run("accept ROLLOUTS TRIALS").ok());
    assert_rows(&folder.run("check a b s t").rows(), &[json!({"passed": true, "responses": 275, "trials": 32})]);
    folder.run("select a b a").fails(&["a, line 1:", "repeated", "also at a, line 1"]);
    folder.run("select empty").fails(&["empty: there are no responses"]);
    assert_eq!(folder.run("accept a empty").ok(), "");
}

/// Blocks end inside strings, escapes and characters, and threads finish out of order.
#[test]
fn long_files_keep_their_order_and_line_numbers() {
    let row = |turn: i64| visit(turn, 0, turn as f64 / 8.0, json!({"text": "\\\"}é".repeat(turn as usize % 500)}));
    let mut rows: Vec<_> = (0..4000).map(row).collect();
    rows[1000]["text"] = "\\".repeat(1 << 20).into();
    let expected: Vec<_> =
        (0..4000).map(|row| json!({"row": row, "turn": row, "disagreement": row as f64 / 8.0})).collect();
    let folder = Folder::new();
    for padding in 0..2 {
        let array =
            |rows: &[Value]| format!("{}[{}]", " ".repeat(padding), lines(rows).trim_end().replace('\n', ",\n"));
        assert_rows(&folder.write("r", array(&rows)).run("score r").rows(), &expected);
    }
    assert_rows(&folder.write("r", lines(&rows)).run("score r").rows(), &expected);
    (rows[2999]["teacher_logp"], rows[3999]["teacher_logp"]) = (json!([0.5]), json!([]));
    folder.write("r", lines(&rows)).run("select r").fails(&["r, line 3000: token 0: teacher log-prob 0.5"]);
    folder.write("r", Value::from(rows).to_string()).run("select r").fails(&["r, line 1, item 2999: token 0"]);
}

#[test]
fn what_cannot_be_read_says_why() {
    let lists = |student: &str, more: &str| format!(r#"{{"student_logp":{student},"teacher_logp":[-1,-1]{more}}}"#);
    for (text, message) in [
        ("task,turn\na,1".into(), "the file starts with `task,turn`"),
        ("{'student_logp': [-1]}".into(), "json.dumps"),
        (lists("[-1,nan]", ""), "json.dumps"),
        (lists(r#"{"0":[-1,-1]}"#, ""), "orient=\"records\""),
        (lists("[[-1,-1],[-1,-1]]", ""), "several lists"),
        (lists("[[],[-1,-1]]", ""), "several lists"),
        (lists("[[[-1,-1]]]", ""), "unequal lengths"),
        (lists("null", ""), "student_logp is null"),
        (lists("-1", ""), "must be a list"),
        (lists(r#"[-1,"n/a"]"#, ""), "token 1: student_logp holds \"n/a\""),
        (lists("[-1,true]", ""), "token 1: student_logp holds true"),
        (lists("[-1,-1e999]", ""), "token 1: student log-prob -inf"),
        (lists("[-1,-1]", r#","mask":[1,0.5]"#), "token 1: mask value 0.5"),
        (lists("[-1,-1]", r#","mask":[1,null]"#), "token 1: mask value null"),
        (lists("[-1,-1]", r#","mask":[1]"#), "but mask has 1"),
        (lists("[-1,-1]", r#","student_logp":[-2,-2]"#), "appears twice"),
        (lists("[-1,-1]", ",\"text\":\"\t\""), "control character"),
        (lists("[-1,-1]", "") + " x", "expected an object"),
        ("[1, 2]".into(), "expected an object"),
        (lists("[-1,-1,]", ""), "no comma before"),
        (lists("[-1,-1]", ", "), "no comma before"),
        ("{\0}\0".into(), "UTF-16 with no byte-order mark"),
        (format!(r#"{{"step":3,"rows":[ {}]}}"#, lists("[-1,-1]", "")), "the list under \"rows\" by itself"),
        (format!(r#"{{"0":{}}}"#, lists("[-1,-1]", "")), "orient=\"records\""),
        (r#"{"columns":["student_logp"],"data":[[[-1]]]}"#.into(), "orient=\"records\""),
    ] {
        pipe("score -", text).fails(&["standard input, line 1", message]);
    }
    pipe("score -", b"{\"task\":\"caf\xe9\"}").fails(&["byte 13", "not UTF-8"]);
    pipe("score -", b"PAR1....").fails(&["cut short or damaged"]);
}

#[test]
fn anything_may_lie_under_the_mask() {
    let line =
        r#"{"student_logp":["pad",-1,null,{"a":1}],"mask":[0,1,0,0],"teacher_logp":["-Infinity",-3,1e999,true]}"#;
    assert_rows(&pipe("score -", line).rows(), &[json!({"tokens": 1, "disagreement": 2})]);
}

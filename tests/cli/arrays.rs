//! safetensors and npz. tests/files/make.py saved the samples with the formats' own libraries.

use serde_json::json;

use crate::support::*;

fn samples() -> Folder {
    let folder = Folder::new();
    for entry in std::fs::read_dir(in_repository("tests/files")).unwrap().map(Result::unwrap) {
        if entry.path().is_file() {
            std::fs::copy(entry.path(), folder.path(entry.file_name().to_str().unwrap())).unwrap();
        }
    }
    folder.write("none", "");
    folder
}

#[test]
fn every_layout_and_type_gives_the_result_of_the_json() {
    let folder = samples();
    let clean = ["score", "select"].map(|command| folder.run(&format!("{command} clean.jsonl")).ok());
    let shared = (2.5 / 3.0 + 1.5 / 4.0) / 2.0;
    assert_rows(&parse(&clean[1]), &[json!({"state": 20, "score": 0.625}), json!({"state": 10, "score": shared})]);
    let layouts =
        ["mask", "mixed", "lengths", "offsets", "packed-lengths", "gathered"].map(|name| format!("{name}.safetensors"));
    for name in layouts.into_iter().chain(["plain", "compressed", "transposed"].map(|name| format!("{name}.npz"))) {
        println!("{name}");
        assert_eq!(["score", "select"].map(|command| folder.run(&format!("{command} {name}")).ok()), clean);
        let bytes = std::fs::read(folder.path(&name)).unwrap();
        assert_eq!(pipe("select -", &bytes).ok(), clean[1]);
        assert_eq!(pipe("select -", zstd(&bytes)).ok(), clean[1]);
        assert_eq!(pipe("select -", folder.run(&format!("pool {name} none")).ok()).ok(), clean[1]);
        let gaps = &folder.run(&format!("score {name} --gaps")).rows()[2]["gaps"];
        assert_eq!(*gaps, json!([-2.0, 0.0, -0.5, 4.0]));
    }
    assert_rows(&folder.run("select text.npz").rows(), &[json!({"task": "é", "state": "bb"}), json!({"state": "a"})]);
}

#[test]
fn a_pickle_is_never_loaded() {
    let folder = samples();
    folder.run("score batch.pt").fails(&["never loaded", "torch.load(\"batch.pt\"", "json.dumps"]);
    folder.run("score batch.pkl").fails(&["never loaded", "pickle.load(open(\"batch.pkl\""]);
    for name in ["batch.pt", "batch.pkl"] {
        pipe("score -", std::fs::read(folder.path(name)).unwrap()).fails(&["never loaded"]);
    }
    folder.run("select objects.npz").fails(&["the array state holds pickled objects", ".astype(str)"]);
    assert_eq!(folder.run("score objects.npz").ok(), folder.run("score clean.jsonl").ok());
}

#[test]
#[cfg(unix)]
#[ignore = "needs python3, 3.10 or later"]
fn the_lines_that_convert_a_pickle_lose_no_row() {
    let convert = |data: &str| {
        let folder = samples();
        let save = format!(
            "import json, pickle\nrows = [json.loads(line) for line in open('clean.jsonl')]\n\
            columns = {{name: [row[name] for row in rows] for name in rows[0]}}\n\
            pickle.dump({data}, open('data.pkl', 'wb'))"
        );
        folder.write("save.py", save).shell("python3 save.py").ok();
        let message = folder.run("score data.pkl").err;
        let code = message.split_once("\n\n").unwrap().1;
        (folder.write("convert.py", format!("if True:\n{code}")).shell("python3 convert.py"), folder)
    };
    for data in ["rows", "columns", "columns | {'model': 'a', 'step': 3}"] {
        let (converted, folder) = convert(data);
        converted.ok();
        assert_eq!(folder.run("score converted.jsonl").ok(), folder.run("score clean.jsonl").ok(), "{data}");
    }
    let (converted, folder) = convert("columns | {'short': [1]}");
    converted.fails(&["shorter"]);
    assert!(!folder.path("converted.jsonl").exists());
}

/// Copies of the real rollouts as one padded batch, and the rest of each row.
fn padded(copies: usize) -> (Vec<u8>, Vec<serde_json::Value>) {
    const WIDTH: usize = 301;
    let mut rows: Vec<_> = (0..copies).flat_map(|_| load(ROLLOUTS)).collect();
    let [student, teacher, mask] =
        [("student_logp", f64::NAN), ("teacher_logp", 7.0), ("mask", 0.0)].map(|(name, padding)| {
            let pad = |row: &mut serde_json::Value| {
                let values: Vec<f64> = serde_json::from_value(remove(row, name)).unwrap();
                [vec![padding; WIDTH - values.len()], values].concat()
            };
            rows.iter_mut().flat_map(pad).collect::<Vec<_>>()
        });
    let shape = &[rows.len(), WIDTH][..];
    let arrays = [
        ("mask", "BOOL", shape, &*mask),
        ("student_logp", "F32", shape, &student),
        ("teacher_logp", "F64", shape, &teacher),
    ];
    (safetensors(&arrays), rows)
}

#[test]
fn a_meta_file_describes_the_rows() {
    let ((batch, meta), folder) = (padded(1), Folder::new());
    folder.write("b", batch).write("m", lines(&meta));
    assert_eq!(folder.run("select b --meta m").ok(), run("select ROLLOUTS").ok());
    assert_eq!(folder.run("accept b TRIALS --meta m").ok(), run("accept ROLLOUTS TRIALS").ok());
    assert!(folder.run("pool b TRIALS --meta m").ok().lines().nth(1).unwrap().contains("\"action\":\"go to kitchen\""));
    folder.run("select b").fails(&["b, row 0: no field \"task\"", "--meta"]);
    folder.run("select b b --meta m").ends(2, &["one meta file for each"]);
    folder
        .write("m", lines(&meta[1..]))
        .run("score b --meta m -o out")
        .fails(&["m: it has 274 records, but b has 275"]);
    folder.write("m", lines(&meta).repeat(2)).run("score b --meta m -o out").fails(&["550 records"]);

    let folder = samples();
    folder
        .write("m", "{\"turn\":0}\n".repeat(4))
        .run("select mask.safetensors --meta m")
        .fails(&["holds 1, but the meta file says 0"]);
    assert_eq!(folder.run("score lengths.safetensors --meta clean.jsonl").ok(), folder.run("score clean.jsonl").ok());
}

#[test]
fn a_long_batch_keeps_its_rows_and_their_meta_together() {
    let ((batch, meta), folder) = (padded(30), Folder::new());
    folder.write("b", batch).write("m", lines(&meta)).write("r", std::fs::read(ROLLOUTS).unwrap().repeat(30));
    assert!(folder.run("score b --meta m").ok() == folder.run("score r").ok());
}

#[test]
fn the_pool_gives_each_response_its_part_of_every_array_or_refuses() {
    let pool = |others: &[(&str, &str, &[usize], &[f64])]| {
        let id = |name, values: &'static [f64]| (name, "I64", &[2][..], values);
        let side = |name| (name, "F32", &[3][..], &[-1.0; 3][..]);
        let ids = [id("task", &[0.0, 0.0]), id("trajectory", &[0.0, 0.0]), id("turn", &[0.0, 1.0])];
        let tokens = [side("student_logp"), side("teacher_logp"), ("offsets", "I64", &[3], &[0.0, 1.0, 3.0])];
        Folder::new().write("b", safetensors(&[&ids[..], &tokens, others].concat())).write("t", "").run("pool b t")
    };
    let input_ids = ("input_ids", "I64", &[7][..], &[11.0, 12.0, 13.0, 21.0, 22.0, 23.0, 24.0][..]);
    let top = ("top", "I64", &[3, 2][..], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0][..]);
    let expected = [
        json!({"input_ids": [11, 12, 13], "top": [[1, 2]], "step": 9}),
        json!({"input_ids": [21, 22, 23, 24], "top": [[3, 4], [5, 6]], "step": 9}),
    ];
    for split in [("input_offsets", "I64", &[3][..], &[0.0, 3.0, 7.0][..]), ("input_lens", "I64", &[2], &[3.0, 4.0])] {
        assert_rows(&pool(&[input_ids, split, top, ("step", "I64", &[1], &[9.0])]).rows(), &expected);
    }
    pool(&[input_ids]).fails(&["input_ids has the shape [7], but there are 2 responses", "offsets of its own"]);
}

#[test]
fn token_ids_in_a_meta_file_are_compared() {
    let folder = samples();
    folder.write("m", "{\"student_token_ids\":[1,1,1,1],\"teacher_token_ids\":[1,2,1,1]}\n".repeat(4));
    folder.run("select mask.safetensors --meta m").fails(&["row 0: the token ids differ"]);
}

#[test]
fn one_long_row_of_many_responses_is_not_taken_for_one() {
    let side = |name| (name, "F32", &[1, 3][..], &[-1.0; 3][..]);
    let file =
        safetensors(&[side("student_logp"), side("teacher_logp"), ("cu_seqlens", "I64", &[3], &[0.0, 1.0, 3.0])]);
    pipe("score -", &file).fails(&["there is cu_seqlens"]);
    assert_eq!(pipe("score - --field offsets=cu_seqlens", &file).rows().len(), 2);
}

#[test]
fn arrays_that_do_not_fit_each_other_are_refused() {
    let (values, flat, square) = (&[-1.0, -2.0, -3.0, -4.0][..], &[4][..], &[2, 2][..]);
    for (shape, extra, message) in [
        (flat, ("offsets", "I64", &[4][..], &[0.0, 3.0, 2.0, 4.0][..]), "row 1: offsets go backwards, from 3 to 2"),
        (flat, ("offsets", "I64", &[2], &[0.0, 5.0]), "holds 5 at 1, which does not fit 4 values"),
        (flat, ("offsets", "I64", &[2], &[-1.0, 4.0]), "holds -1 at 0"),
        (flat, ("offsets", "I64", &[2], &[1.0, 4.0]), "run from 1 to 4"),
        (flat, ("offsets", "I64", &[0], &[]), "one more for the end"),
        (flat, ("lengths", "I64", &[2], &[1.0, 2.0]), "run from 0 to 3"),
        (flat, ("other", "I64", &[0], &[]), "no offsets or lengths"),
        (square, ("lengths", "I64", &[2], &[1.0, 3.0]), "row 1: lengths is 3, but the lists have 2 tokens"),
        (square, ("lengths", "I64", &[1], &[1.0]), "1 entries for 2 rows"),
        (square, ("offsets", "I64", &[2], &[0.0, 4.0]), "has the shape [2, 2]"),
        (square, ("mask", "U8", square, &[1.0, 1.0, 1.0, 2.0]), "row 1: token 1: mask value 2 "),
        (square, ("mask", "U8", flat, &[1.0; 4]), "mask has the shape [4]"),
        (square, ("mask", "F8_E4M3", square, &[1.0; 4]), "unsupported type"),
        (square, ("response_mask", "U8", square, &[1.0; 4]), "--field mask=response_mask"),
        (&[1, 2, 2], ("other", "I64", &[0], &[]), "has the shape [1, 2, 2]"),
    ] {
        let file =
            safetensors(&[("student_logp", "F32", shape, values), ("teacher_logp", "F32", shape, values), extra]);
        pipe("score - --skip-invalid", file).fails(&[message]);
    }
    let file = |dtype| {
        safetensors(&[
            ("student_logp", dtype, square, values),
            ("teacher_logp", "F32", square, &[-1.0, -1.0, -1.0, 0.5]),
        ])
    };
    pipe("score -", file("I64")).fails(&["student_logp must hold f16"]);
    pipe("score -", file("F32")).fails(&["row 1: token 1: teacher log-prob 0.5"]);
}

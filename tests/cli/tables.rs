//! Parquet and compressed output, and Parquet that is large or damaged. python/tests/test_tables.py has other writers'.

use std::io::Read;

use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use serde_json::{Value, json};

use crate::doors::{arrow_stream, batches, through_every_door, write_parquet};
use crate::support::*;

#[test]
fn the_real_data_gives_the_same_bits_through_every_door() {
    let [rollouts, trials] = [ROLLOUTS, TRIALS].map(|path| std::fs::read_to_string(path).unwrap());
    for (command, files, trials) in
        [("score", "ROLLOUTS", ""), ("select", "ROLLOUTS", ""), ("accept", "ROLLOUTS TRIALS", &trials)]
    {
        let expected = run(&format!("{command} {files}")).ok();
        assert_eq!(through_every_door(command, &rollouts, trials, |ran| assert!(ran.ok() == expected)), 4);
    }
    through_every_door("check", &rollouts, &trials, |ran| {
        assert_rows(&ran.rows(), &[json!({"passed": true, "responses": 275, "trials": 32})]);
    });
}

#[test]
fn the_output_is_compressed_as_its_name_says() {
    let (folder, expected) = (Folder::new(), run("pool ROLLOUTS TRIALS").ok());
    let written = |name: &str| {
        folder.run(&format!("pool ROLLOUTS TRIALS -o {name}")).ok();
        std::fs::File::open(folder.path(name)).unwrap()
    };
    let mut text = String::new();
    flate2::read::GzDecoder::new(written("pool.jsonl.gz")).read_to_string(&mut text).unwrap();
    assert!(text == expected && zstd::decode_all(written("pool.jsonl.zst")).unwrap() == expected.as_bytes());
}

#[test]
fn a_pool_in_parquet_loses_no_value() {
    let first = json!({"id": 3, "big": u64::MAX, "info": {"a": [1, 2.5], "b": {}}, "odd": [1, "x"], "none": null});
    let second = json!({"id": "3", "big": 1, "info": {"a": [], "b": {}}, "odd": {"é": "\n"}, "none": null});
    let rows = [visit(0, 1, 0.1, first), visit(1, "1 ", 0.7, second)];
    let folder = Folder::new();
    folder.write("r", lines(&rows)).write("t", "").run("pool r t -o pool.parquet").ok();
    let mut expected = folder.run("pool r t").rows();
    // A column has one type.
    expected[0]["info"]["a"][0] = json!(1.0);
    assert_eq!(folder.run("pool pool.parquet t").rows(), expected);
    assert_eq!(folder.run("select pool.parquet").ok(), folder.run("select r").ok());

    folder.run("select r --budget 0 -o empty.parquet").ok();
    folder.run("score empty.parquet").fails(&["no responses"]);
}

#[test]
fn rows_keep_their_order_and_numbers_across_blocks_and_row_groups() {
    let rng = &mut fastrand::Rng::with_seed(2);
    let mut row = |turn: usize| {
        let tokens = if turn.is_multiple_of(97) { 3000 } else { rng.usize(0..200) };
        let mut side = || (0..tokens).map(|_| -rng.f64()).collect::<Vec<_>>();
        json!({"turn": turn, "student_logp": side(), "teacher_logp": side()})
    };
    let mut rows: Vec<Value> = (0..1500).map(&mut row).collect();
    let folder = Folder::new();
    write_parquet(&folder, "one.parquet", &lines(&rows));
    let whole = batches(&folder, "one.parquet", rows.len()).next().unwrap().unwrap();
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(700)).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), whole.schema(), Some(properties)).unwrap();
    writer.write(&whole).unwrap();
    let groups = writer.into_inner().unwrap();

    let expected = pipe("score -", lines(&rows)).ok();
    assert!(folder.run("score one.parquet").ok() == expected);
    assert!(folder.write("groups", &groups).run("score groups").ok() == expected);
    assert!(pipe("score -", zstd(&groups)).ok() == expected);
    rows[1455]["teacher_logp"][9] = Value::Null;
    write_parquet(&folder, "bad.parquet", &lines(&rows));
    folder.run("score bad.parquet -o out").fails(&["bad.parquet, row 1455: token 9: teacher log-prob NaN"]);
}

#[test]
fn a_damaged_file_is_an_error_or_is_read_but_never_hangs_or_panics() {
    let folder = Folder::new();
    write_parquet(&folder, "whole.parquet", &lines(&load(ROLLOUTS)[..20]));
    let whole = std::fs::read(folder.path("whole.parquet")).unwrap();
    for end in [5, whole.len() / 2, whole.len() - 1] {
        folder.write("in", &whole[..end]).run("score in").fails(&["in: the file is cut short or damaged"]);
    }
    let rng = &mut fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let mut damaged = whole.clone();
        damaged[rng.usize(..whole.len())] = rng.u8(..);
        let ran = folder.write("in", damaged).run("pool in TRIALS");
        assert!(ran.status == Some(1) && ran.err.starts_with("error: "), "{}", ran.err);
    }
}

#[test]
fn an_arrow_stream_never_loses_rows_in_silence() {
    const END_MARKER_BYTES: usize = 8;
    let folder = Folder::new();
    let rows: Vec<_> = (0..6).map(|_| json!({"student_logp": [-1], "teacher_logp": [-2]})).collect();
    let [one_batch, whole] = [3, 6].map(|count| {
        write_parquet(&folder, "r.parquet", &lines(&rows[..count]));
        arrow_stream(&folder, "r.parquet")
    });
    let score = |bytes: &[u8]| folder.write("in", bytes).run("score in -o out");
    let rows_scored = |bytes: &[u8], is_warned: bool| {
        let ran = score(bytes);
        assert_eq!((ran.status, ran.err.contains("no end marker")), (Some(0), is_warned), "{}", ran.err);
        folder.read("out").lines().count()
    };
    let boundary = one_batch.len() - END_MARKER_BYTES;
    assert_eq!(rows_scored(&whole, false), 6);
    assert_eq!(rows_scored(&whole[..boundary], true), 3);
    assert_eq!(rows_scored(&[&whole[..], &one_batch].concat(), false), 9);

    for end in (boundary + 1..boundary + 10).chain(whole.len() - 7..whole.len()) {
        score(&whole[..end]).fails(&["cut short"]);
    }
    // A crash can leave zeros, which read as the end marker of an older format.
    score(&[&whole[..boundary], &[0; 64]].concat()).fails(&["what follows the end marker"]);
    let second_member_cut = [gzip(&whole[..boundary]), gzip(&whole[boundary..])[..5].to_vec()].concat();
    score(&second_member_cut).fails(&["cut short"]);
}

#[test]
fn an_arrow_file_cannot_claim_more_bytes_than_it_has() {
    let folder = Folder::new();
    write_parquet(&folder, "r.parquet", &lines(&[json!({"student_logp": [-1], "teacher_logp": [-2]})]));
    let batch = batches(&folder, "r.parquet", 1).next().unwrap().unwrap();
    let mut writer = arrow_ipc::writer::FileWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    writer.write(&batch).unwrap();
    let mut file = writer.into_inner().unwrap();
    assert_eq!(pipe("score -", &file).rows().len(), 1);

    let footer_bytes = arrow_ipc::reader::read_footer_length(*file.last_chunk().unwrap()).unwrap();
    let footer = arrow_ipc::root_as_footer(&file[file.len() - 10 - footer_bytes..]).unwrap();
    let mut entry = *footer.recordBatches().unwrap().get(0);
    let position = file.windows(entry.0.len()).rposition(|bytes| bytes == entry.0).unwrap();
    entry.set_bodyLength(1 << 31);
    file[position..][..entry.0.len()].copy_from_slice(&entry.0);
    pipe("score -", &file).fails(&["claim more bytes than it has"]);
}

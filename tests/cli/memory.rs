//! The library's own doors: data in memory, blocks of a distributed dataset, the guard and cancelling.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow_array::RecordBatchIterator;
use frontier_opd::check::refuse_suspect;
use frontier_opd::io::{self, Array, Input, Needs, ReadOptions, Response};
use frontier_opd::{Cause, DType, Error, Side, Wording};
use serde_json::json;

use crate::doors::{batches, write_parquet};
use crate::support::*;

fn states() -> ReadOptions {
    ReadOptions { needs: Needs::States, ..ReadOptions::default() }
}

fn frontier(responses: &[Response]) -> String {
    format!("{:?}", io::select(responses, &Default::default()).unwrap())
}

fn zero_teacher() -> String {
    altered(|_, row| row["teacher_logp"].as_array_mut().unwrap().fill(0.into()))
}

#[test]
fn data_in_memory_gives_the_result_of_its_file() {
    let (folder, text) = (Folder::new(), std::fs::read_to_string(ROLLOUTS).unwrap());
    write_parquet(&folder, "r.parquet", &text);
    let expected = frontier(&io::read_rollouts(&[ROLLOUTS], &states()).unwrap());
    let arrow = Input::arrow("rows", batches(&folder, "r.parquet", 50));
    for input in [Input::json("rows", text.into()), arrow.clone()] {
        let responses = io::read_rollouts(&[input], &states()).unwrap();
        assert_eq!(
            (frontier(&responses), responses[274].place.to_string()),
            (expected.clone(), "rows, row 274".into())
        );
    }
    assert!(io::read_rollouts(&[arrow], &states()).unwrap_err().to_string().contains("only once"));
}

#[test]
fn the_readers_run_the_guard() {
    let zeros = [Input::json("rows", zero_teacher().into())];
    let Err(Error::Data(fault)) = io::read_rollouts(&zeros, &states()) else { panic!("the zeros passed") };
    assert!(matches!(fault.cause, Cause::Suspect { kind: "zero_side", .. }), "{fault}");
    assert_eq!(io::read_rollouts(&zeros, &ReadOptions { allow_suspect: true, ..states() }).unwrap().len(), 275);
}

#[test]
fn an_error_is_data_that_each_front_end_words() {
    let error = |row: serde_json::Value| {
        let rows = Input::json("rows", lines(&[visit(0, 0, 1.0, json!({})), visit(1, 0, 1.0, row)]).into());
        io::read_rollouts(&[rows], &states()).unwrap_err()
    };
    let Error::Data(fault) = error(json!({"teacher_logp": [3]})) else { panic!("not about the data") };
    assert!(matches!(fault.cause, Cause::Invalid { token: 0, side: Side::Teacher, value: 3.0, .. }));
    assert_eq!(fault.place.row(), Some(1));

    // A user's own words are never taken for a flag.
    let error = error(json!({"a --skip-invalid \"mask": [1]}));
    assert!(error.worded(Wording::Python).contains(r#"pass fields={"mask": "a --skip-invalid \"mask"}"#));
    assert!(error.worded(Wording::Flags).contains(r#"pass --field 'mask=a --skip-invalid "mask'"#));
    assert!(error.to_string().ends_with(r#"pass fields.rename("mask", "")"#));
}

#[test]
fn an_id_that_a_narrow_float_may_have_rounded_is_refused() {
    let read = |task: f32| {
        let array = |name, shape, value: f32| Array::new(name, DType::F32, shape, value.to_le_bytes()).unwrap();
        let sides = ["student_logp", "teacher_logp"].map(|name| array(name, vec![1, 1], -1.0));
        let arrays = [&sides[..], &[array("task", vec![1], task)]].concat();
        let input = Input::arrays("batch", arrays, Some(br#"{"trajectory": 0, "turn": 0}"#.into()));
        io::read_rollouts(&[input], &ReadOptions { needs: Needs::Ids, ..ReadOptions::default() })
    };
    assert_eq!(read(16_777_215.0).unwrap()[0].labels.task, Some(io::Name::Integer(16_777_215)));
    assert!(read(16_777_216.0).unwrap_err().to_string().contains("batch, row 0: task must be text or an exact"));
}

#[test]
fn blocks_that_are_scored_apart_are_guarded_and_selected_together() {
    let gather = |text: &str| {
        let (folder, mut responses) = (Folder::new(), Vec::new());
        write_parquet(&folder, "r.parquet", text);
        for batch in batches(&folder, "r.parquet", 40).map(Result::unwrap) {
            let block = || RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
            let scored = io::score_block(&Input::arrow("a block", block()), &ReadOptions::default()).unwrap();
            for (scored, labelled) in
                scored.iter().zip(io::label_block(&Input::arrow("a block", block()), &states()).unwrap())
            {
                let mut response = Response::from_bytes(&scored.to_bytes()).unwrap();
                response.labels = labelled.labels;
                responses.push(response);
            }
        }
        responses
    };
    let right = gather(&std::fs::read_to_string(ROLLOUTS).unwrap());
    refuse_suspect(&right, &[], &states()).unwrap();
    assert_eq!(frontier(&right), frontier(&io::read_rollouts(&[ROLLOUTS], &states()).unwrap()));
    let refusal = refuse_suspect(&gather(&zero_teacher()), &[], &states()).unwrap_err().to_string();
    assert!(refusal.starts_with("task \"boil-0\", trajectory 0, turn 0: "), "{refusal}");
}

#[test]
fn a_read_can_be_cancelled_at_any_point() {
    let (folder, text) = (Folder::new(), std::fs::read_to_string(ROLLOUTS).unwrap().repeat(8));
    write_parquet(&folder, "r.parquet", &text);
    folder.write("r.gz", gzip(&text));
    for input in
        [Input::file(folder.path("r.parquet")), Input::file(folder.path("r.gz")), Input::json("r", text.into())]
    {
        for allowed in 0..3 {
            let asked = AtomicUsize::new(0);
            let cancel: io::Cancel = Arc::new(move || asked.fetch_add(1, Ordering::Relaxed) >= allowed);
            let options = ReadOptions { cancel: Some(cancel), ..ReadOptions::default() };
            assert!(matches!(io::read_rollouts(std::slice::from_ref(&input), &options), Err(Error::Cancelled)));
        }
    }
}

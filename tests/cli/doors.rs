//! The same records as JSON Lines, Parquet, Arrow and, where it can hold them, an array file.

use std::fs::File;

use frontier_opd::io::Destination;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use serde_json::Value;

use crate::support::*;

pub fn write_parquet(folder: &Folder, name: &str, lines: &str) {
    let mut destination = Destination::create(folder.path(name)).unwrap();
    destination.put(lines).unwrap();
    destination.commit().unwrap();
}

pub fn batches(folder: &Folder, parquet: &str, rows: usize) -> ParquetRecordBatchReader {
    let builder = ParquetRecordBatchReaderBuilder::try_new(File::open(folder.path(parquet)).unwrap()).unwrap();
    builder.with_batch_size(rows).build().unwrap()
}

pub fn arrow_stream(folder: &Folder, parquet: &str) -> Vec<u8> {
    let batches = batches(folder, parquet, 3);
    let schema = arrow_array::RecordBatchReader::schema(&batches);
    let mut writer = arrow_ipc::writer::StreamWriter::try_new(Vec::new(), &schema).unwrap();
    batches.for_each(|batch| writer.write(&batch.unwrap()).unwrap());
    writer.into_inner().unwrap()
}

/// Each field that is a number in every row, or a list of as many numbers, as an array, and the rest as a meta file.
/// Log-probs of unequal lengths are packed. `None` if arrays cannot hold the log-probs.
fn as_arrays(rows: &[Value]) -> Option<(Vec<u8>, String)> {
    let (mut arrays, mut rest) = (Vec::new(), rows.to_vec());
    let widths = |name: &str| rows.iter().map(|row| Some(row[name].as_array()?.len())).collect::<Option<Vec<_>>>();
    let tokens = widths("student_logp").filter(|tokens| Some(tokens) == widths("teacher_logp").as_ref())?;
    let is_packed = tokens.iter().any(|&width| width != tokens[0]);
    for name in rows[0].as_object()?.keys() {
        let entries = rows.iter().flat_map(|row| row[name].as_array().cloned().unwrap_or(vec![row[name].clone()]));
        let number = |entry: Value| entry.as_f64().or((entry.is_null() && name.ends_with("logp")).then_some(f64::NAN));
        let Some(values) = entries.map(number).collect::<Option<Vec<_>>>() else { continue };
        let shape = match widths(name) {
            None if values.len() == rows.len() => vec![rows.len()],
            Some(widths) if is_packed && widths == tokens => vec![values.len()],
            Some(widths) if widths.iter().all(|&width| width == widths[0]) => vec![rows.len(), widths[0]],
            _ => continue,
        };
        arrays.push((name.as_str(), shape, values));
        rest.iter_mut().for_each(|row| drop(remove(row, name)));
    }
    if is_packed {
        let offsets = (0..=rows.len()).map(|row| tokens[..row].iter().sum::<usize>() as f64).collect();
        arrays.push(("offsets", vec![rows.len() + 1], offsets));
    }
    let arrays: Vec<_> = arrays.iter().map(|(name, shape, values)| (*name, "F64", &shape[..], &values[..])).collect();
    (arrays.iter().filter(|array| array.0.ends_with("_logp")).count() == 2)
        .then(|| (safetensors(&arrays), lines(&rest)))
}

/// Runs `command` once for each format. The files take the place of `{}`, or come last. Returns how many ran.
pub fn through_every_door(command: &str, rollouts: &str, trials: &str, check: impl Fn(Ran)) -> usize {
    let folder = Folder::new();
    let mut doors = vec![String::new(); 3];
    for (name, rows) in [("r", rollouts), ("t", trials)].into_iter().filter(|(_, rows)| !rows.is_empty()) {
        let files = ["jsonl", "parquet", "arrows"].map(|ending| format!("{name}.{ending}"));
        write_parquet(&folder, &files[1], rows);
        folder.write(&files[0], rows).write(&files[2], arrow_stream(&folder, &files[1]));
        doors.iter_mut().zip(files).for_each(|(door, file)| *door += &format!(" {file}"));
    }
    if let Some((arrays, meta)) = as_arrays(&parse(&rollouts.replace("-Infinity", "null").replace("NaN", "null"))) {
        folder.write("r.safetensors", arrays).write("meta", meta);
        doors.push(format!("--meta meta r.safetensors {}", if trials.is_empty() { "" } else { "t.jsonl" }));
    }
    for files in &doors {
        let words = if command.contains("{}") { command.replace("{}", files) } else { format!("{command} {files}") };
        println!("{words}");
        check(folder.run(&words));
    }
    doors.len()
}

//! Runs bytes through everything that a command would, and checks what must hold for any input.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use frontier_opd::check::{CheckOptions, check};
use frontier_opd::io::{self, Fields, Keep, Needs, ReadOptions, Response};
use frontier_opd::report::{ReportOptions, report};
use frontier_opd::{AcceptOptions, Options};

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

/// Writes a temporary file.
pub fn file(name: &str, bytes: &[u8]) -> PathBuf {
    let path = FOLDER.path().join(name);
    // Overwriting a file makes some file systems flush it.
    let _ = std::fs::remove_file(&path);
    std::fs::write(&path, bytes).unwrap();
    path
}

/// libFuzzer stops at any panic. This lets pass those of Apache's crates that the readers turn into errors.
pub fn allow_caught_panics() {
    let stop = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !io::is_panic_caught() {
            stop(panic);
        }
    }));
}

/// Reads a file that may hold rollouts or trials, as each.
pub fn exercise_table(table: &Path) -> Option<Vec<Response>> {
    let rollouts = file("sound", include_bytes!("../tests/cases/rejections/rollouts.jsonl"));
    if io::holds_trials(table, &Fields::default()) == Some(true) {
        exercise(&rollouts, &[table.into()], Vec::new());
    }
    exercise(table, &[], Vec::new())
}

fn assert_printable(text: impl ToString) {
    let text = text.to_string();
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
}

/// Nothing panics, no message has a control character, and a pool read back has the scores it was written with.
/// Returns the responses if they can be scored.
pub fn exercise(rollouts: &Path, trials: &[PathBuf], meta: Vec<PathBuf>) -> Option<Vec<Response>> {
    let scoring = Options::default().skipping_invalid();
    let read = ReadOptions {
        scoring,
        meta,
        single_task: true,
        assume_eligible: true,
        allow_suspect: true,
        warn: Some(Arc::new(|warning| assert_printable(warning))),
        ..Default::default()
    };
    let accept = AcceptOptions { continuation_horizon: 1, ..Default::default() };
    let strict = ReadOptions { meta: read.meta.clone(), warn: read.warn.clone(), ..Default::default() };
    match check(&[rollouts], trials, &CheckOptions { read: strict, accept, ..Default::default() }) {
        Ok(checked) => assert_printable(checked),
        Err(error) => assert_printable(error),
    }
    let mut fields = Fields::default();
    fields.rename("student_logp", "content.*.logprob").unwrap();
    let gathering = ReadOptions { fields, keep: Keep { json: true, ..Keep::default() }, ..read.clone() };
    let _ = io::read_rollouts(&[rollouts], &gathering).map_err(assert_printable);

    let keep = Keep { gaps: true, values: true, ..Keep::default() };
    let scored =
        io::read_rollouts(&[rollouts], &ReadOptions { keep, ..read.clone() }).map_err(assert_printable).ok()?;

    let mut pool = String::new();
    let written = io::write_pool(&[rollouts], trials, &read, &accept, |line| {
        pool.push_str(line);
        Ok(())
    });
    if written.map_err(assert_printable).is_ok() {
        assert_printable(&pool);
        let again = io::read_rollouts(
            &[file("pool", pool.as_bytes())],
            &ReadOptions { scoring, warn: read.warn.clone(), ..Default::default() },
        );
        for (before, after) in scored.iter().zip(again.unwrap()) {
            assert_eq!((before.agreement.to_bits(), before.tokens), (after.agreement.to_bits(), after.tokens));
        }
    }
    let read = ReadOptions { needs: Needs::States, ..read };
    if let (Ok(rollouts), Ok(trials)) = (io::read_rollouts(&[rollouts], &read), io::read_trials(trials, &read)) {
        let _ = report(&rollouts, &trials, &ReportOptions { accept, ..Default::default() }).map_err(assert_printable);
    }
    Some(scored)
}

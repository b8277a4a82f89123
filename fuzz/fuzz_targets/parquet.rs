//! Any file as Parquet, of rollouts or of trials. Most changes to Parquet only damage it, so JSON Lines are also
//! written as Parquet. Where both can be read, they must give the same scores.
#![no_main]

use frontier_opd::io::{Destination, Response};
use frontier_opd_fuzz::{allow_caught_panics, exercise_table, file};

fn scores(responses: &[Response]) -> Vec<(u64, u32)> {
    responses.iter().map(|response| (response.disagreement.to_bits(), response.tokens)).collect()
}

fn through_parquet(lines: &str) -> Option<Vec<Response>> {
    let path = file("written.parquet", b"");
    let mut destination = Destination::create(&path).unwrap();
    destination.put(lines).ok()?;
    destination.commit().ok()?;
    exercise_table(&path)
}

libfuzzer_sys::fuzz_target!(init: allow_caught_panics(), |bytes: &[u8]| {
    let given = exercise_table(&file("table", bytes));
    let written = std::str::from_utf8(bytes).ok().and_then(through_parquet);
    if let (Some(given), Some(written)) = (given, written) {
        assert_eq!(scores(&given), scores(&written));
    }
});

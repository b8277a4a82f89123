//! Any file as an Arrow file or stream, of rollouts or of trials.
#![no_main]

use frontier_opd_fuzz::{allow_caught_panics, exercise_table, file};

libfuzzer_sys::fuzz_target!(init: allow_caught_panics(), |bytes: &[u8]| {
    exercise_table(&file("table.arrow", bytes));
});

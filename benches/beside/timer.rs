//! The program that benches/beside.py builds against two versions of the library, so it uses only what all of them have.
//!
//! `timer LEVEL CASE` prints the seconds of the case and of the plain read. With no arguments it lists the standard cases.

use std::process::ExitCode;

use frontier_opd::{Options, SimdLevel, bench};

const UNKNOWN_CASE: u8 = 3;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [level, case] = &arguments[..] else {
        bench::standard_cases(false).iter().for_each(|case| println!("{case}"));
        return ExitCode::SUCCESS;
    };
    let Some(simd) = SimdLevel::available().into_iter().find(|simd| level == "widest" || simd.to_string() == *level)
    else {
        eprintln!("this machine has no instruction set {level:?}");
        return ExitCode::FAILURE;
    };
    let Ok(case) = case.parse() else { return ExitCode::from(UNKNOWN_CASE) };
    match bench::measure(&case, &Options { simd: Some(simd), ..Options::default() }) {
        Ok(measured) => {
            println!("{} {}", measured.seconds, measured.baseline_seconds);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

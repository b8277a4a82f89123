//! The `frontier-opd` command: arguments and printing. See docs/cli.md.

mod args;
mod bench;
mod commands;
mod given;
#[cfg(unix)]
mod interrupts;
mod looking;
mod rows;
mod session;
mod tally;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};

use args::{Cli, Command};
use clap::Parser;

use crate::{Error, Wording};

/// A command that ran to its end.
struct Done {
    summary: String,
    passed: bool,
}

impl Done {
    fn well(summary: String) -> Self {
        Self { summary, passed: true }
    }
}

/// Runs the command line in `args`, the first of which is the program's name. Returns the exit status:
/// 0 done, 1 bad data or a failed device, 2 bad usage.
///
/// If the process has no handlers for them yet, Ctrl-C and the termination signals then remove
/// unfinished output and exit with status 130.
///
/// ```
/// assert_eq!(frontier_opd::cli::run(["frontier-opd", "diagnostic", "--seed", "43"]), 0);
/// ```
pub fn run(args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let cli = match Cli::try_parse_from(args.into_iter().map(Into::<OsString>::into)) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    #[cfg(unix)]
    interrupts::handle();
    let done = match &cli.command {
        Command::Check(args) => commands::check(args),
        Command::Score(args) => commands::score(args),
        Command::Select(args) => commands::select(args),
        Command::Accept(args) => commands::accept(args),
        Command::Pool(args) => commands::pool(args),
        Command::Report(args) => looking::report(args),
        Command::Explain(args) => looking::explain(args),
        Command::Bench(args) => bench::run(args),
        Command::Diagnostic(args) => commands::diagnostic(args),
    };
    match done {
        Ok(Done { summary, passed }) => {
            say(summary);
            u8::from(!passed)
        }
        Err(error) if is_closed_pipe(&error) => 0,
        Err(error) => {
            say(format_args!("error: {}", error.worded(Wording::Flags)));
            if matches!(error, Error::Argument(_)) { 2 } else { 1 }
        }
    }
}

/// Keeps the panics that the readers turn into errors from being printed. A program calls this once, as it starts.
pub fn hide_caught_panics() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !crate::io::is_panic_caught() {
            print(panic);
        }
    }));
}

fn is_closed_pipe(error: &Error) -> bool {
    matches!(error, Error::Io { source, .. } if source.kind() == ErrorKind::BrokenPipe)
}

/// Writes to standard error, which may be closed.
fn say(message: impl std::fmt::Display) {
    let message = message.to_string();
    let lines: Vec<_> = message.split('\n').map(crate::base::text::printable).collect();
    let _ = writeln!(std::io::stderr(), "{}", lines.join("\n"));
}

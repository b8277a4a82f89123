//! The `frontier-opd` command.

fn main() -> std::process::ExitCode {
    frontier_opd::cli::hide_caught_panics();
    frontier_opd::cli::run(std::env::args_os()).into()
}

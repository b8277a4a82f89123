//! The command line's arguments and help.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::Device;
use crate::check::Kind;
use crate::io::GivenRules;
use crate::report::ReportOptions;

/// Scores student and teacher log-probs for on-policy distillation, picks the states where the student is
/// furthest from the teacher, and judges the teacher's bridges.
#[derive(Parser)]
#[command(
    name = "frontier-opd",
    bin_name = "frontier-opd",
    version,
    max_term_width = 110,
    after_help = "\
Examples:
  frontier-opd check rollouts.jsonl trials.jsonl
  frontier-opd select rollouts.jsonl --budget 2
  frontier-opd pool rollouts.jsonl trials.jsonl -o pool.jsonl

Files are JSON Lines, JSON arrays, Parquet, Arrow, safetensors or npz, plain or under gzip or zstd.
`-` is standard input.
A folder that the bridge loop saved stands for its rollouts and trials, and brings the options of its run.
Exit status: 0 done, 1 bad data or a failed device, 2 bad usage."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// List what is wrong with the data. Run this first
    #[command(after_help = "\
Exit status 1 means that the data should not be trained on.

Examples:
  frontier-opd check rollouts.jsonl trials.jsonl
  frontier-opd check shard-*.jsonl.gz --field mask=loss_mask")]
    Check(Check),

    /// Print each response's disagreement and agreement
    #[command(after_help = "\
Examples:
  frontier-opd score rollouts.jsonl
  frontier-opd score batch.safetensors --device cuda -o scores.jsonl
  frontier-opd score dump.jsonl --field student_logp=logprobs --field mask=action_mask")]
    Score(Score),

    /// Choose each task's states of highest disagreement
    #[command(after_help = "\
Examples:
  frontier-opd select rollouts.jsonl --budget 2 --min-score 0
  frontier-opd select batch.safetensors --meta batch.jsonl --assume-eligible")]
    Select(Select),

    /// Judge each trial: did the teacher's bridge help?
    #[command(
        override_usage = "frontier-opd accept [OPTIONS] <ROLLOUTS>... <TRIALS>...",
        after_help = "\
Example:
  frontier-opd accept rollouts.jsonl trials.jsonl --margin 0.05"
    )]
    Accept(Accept),

    /// Write the training pool: every student response, then the accepted bridges
    #[command(
        override_usage = "frontier-opd pool [OPTIONS] <ROLLOUTS>... <TRIALS>...",
        after_help = "\
Example:
  frontier-opd pool rollouts.jsonl trials.jsonl -o pool.jsonl"
    )]
    Pool(Accept),

    /// Write one self-contained HTML page that shows the scores and decisions
    #[command(after_help = "\
Examples:
  frontier-opd report rollouts.jsonl trials.jsonl -o report.html
  frontier-opd report step-*/ --text -o run.html")]
    Report(Report),

    /// Print what the agent saw and did at each chosen state, and what came of it
    #[command(after_help = "\
Example:
  frontier-opd explain step-007/ --task boil-0")]
    Explain(Explain),

    /// Check scoring, selection and acceptance on seeded data
    #[command(after_help = "\
Example:
  frontier-opd diagnostic --seed 43 --device cuda")]
    Diagnostic(Diagnostic),

    /// Check and time the scorer, beside a plain read of the same bytes
    #[command(after_help = super::bench::HELP)]
    Bench(super::bench::Bench),
}

#[derive(Args)]
pub struct Check {
    /// Rollouts and, if there are any, trials
    #[arg(required = true)]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub horizons: Horizons,
    #[command(flatten)]
    pub guard: Guard,
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Score {
    /// One or more files, read as one batch
    #[arg(required = true)]
    pub rollouts: Vec<PathBuf>,
    /// Also print student - teacher for each token, 0 where masked
    #[arg(long)]
    pub gaps: bool,
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Select {
    /// One or more files, read as one batch
    #[arg(required = true)]
    pub rollouts: Vec<PathBuf>,
    #[command(flatten)]
    pub choice: Choice,
    #[command(flatten)]
    pub horizons: Horizons,
    #[command(flatten)]
    pub guard: Guard,
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Accept {
    /// The rollouts, and then the trials
    #[arg(required = true)]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub margin: Margin,
    #[command(flatten)]
    pub horizons: Horizons,
    #[command(flatten)]
    pub guard: Guard,
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Report {
    /// Rollouts and, if there are any, trials; or the loop's folders, as the steps of a run; or a folder that holds those
    #[arg(required = true)]
    pub files: Vec<PathBuf>,
    /// The page to write. It is replaced only on success
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Mark a decision as close if a change of this many nats a token could turn it
    #[arg(long, value_name = "NATS", default_value_t = ReportOptions::default().close, value_parser = finite)]
    pub close: f64,
    /// Put the chosen states' observations, actions and tokens in the page
    #[arg(long)]
    pub text: bool,
    #[command(flatten)]
    pub choice: Choice,
    #[command(flatten)]
    pub margin: Margin,
    #[command(flatten)]
    pub horizons: Horizons,
    #[command(flatten)]
    pub input: Input,
}

#[derive(Args)]
pub struct Explain {
    /// A folder of the loop; or rollouts and, if there are any, trials
    #[arg(required = true)]
    pub files: Vec<PathBuf>,
    /// The task to explain. By default, all
    #[arg(long, allow_hyphen_values = true)]
    pub task: Option<String>,
    /// The task to explain, by its place among the rollouts' tasks, from 1
    #[arg(long, value_name = "N", conflicts_with = "task")]
    pub task_number: Option<usize>,
    /// Text for people, or a line of JSON for each state
    #[arg(long, default_value = "table")]
    pub format: Format,
    /// Write here. The file is replaced only on success
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub choice: Choice,
    #[command(flatten)]
    pub margin: Margin,
    #[command(flatten)]
    pub horizons: Horizons,
    #[command(flatten)]
    pub input: Input,
}

#[derive(Args)]
pub struct Diagnostic {
    /// The seed of the data
    #[arg(long, default_value_t = 42)]
    pub seed: u64,
    /// auto, cpu, reference, cuda or cuda:N
    #[arg(long, default_value_t)]
    pub device: Device,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Choice {
    /// The most states chosen for a task [default: the folder's, or 4]
    #[arg(long, value_name = "B")]
    pub budget: Option<usize>,
    /// The lowest state score that may be chosen, inclusive
    #[arg(long, value_name = "SCORE", allow_hyphen_values = true, value_parser = finite)]
    pub min_score: Option<f64>,
}

#[derive(Args)]
pub struct Margin {
    /// The least gain in agreement that is accepted [default: the folder's, or 0]
    #[arg(long, allow_hyphen_values = true, value_parser = finite)]
    pub margin: Option<f64>,
}

#[derive(Args)]
pub struct Horizons {
    /// The most turns of a bridge. Selection assumes 1; trials are held to it only if it is given
    #[arg(long, value_name = "K")]
    pub bridge_horizon: Option<usize>,
    /// The turns of a continuation [default: the folder's, or 3]
    #[arg(long, value_name = "H")]
    pub continuation_horizon: Option<usize>,
}

impl Horizons {
    /// The rules that the command's flags give.
    pub fn rules(&self, choice: Option<&Choice>, margin: Option<f64>) -> GivenRules {
        GivenRules {
            budget: choice.and_then(|choice| choice.budget),
            min_score: choice.and_then(|choice| choice.min_score),
            bridge_horizon: self.bridge_horizon,
            continuation_horizon: self.continuation_horizon,
            margin,
        }
    }
}

#[derive(Args)]
pub struct Guard {
    /// Go on despite this kind of fault, such as shifted_teacher, and still stop on the others
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = Kind::guarded)]
    pub allow: Vec<Kind>,
    /// Go on despite every fault in data that can be scored, such as a shifted teacher or filled zeros
    #[arg(long)]
    pub allow_suspect: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Input")]
pub struct Input {
    /// Read a field under another name, as in mask=action_mask, turn=eid.step or student_logp=output.1.logp. mask= says that there is none
    #[arg(long = "field", value_name = "FIELD=NAME", value_parser = renaming)]
    pub fields: Vec<(String, String)>,
    /// JSON Lines with the ids, state and flags of a safetensors or npz file's responses. Give it once a file
    #[arg(long, value_name = "FILE")]
    pub meta: Vec<PathBuf>,
    /// Leave responses with invalid log-probs unscored, and go on
    #[arg(long)]
    pub skip_invalid: bool,
    /// Take responses that name no task as all of one task
    #[arg(long)]
    pub single_task: bool,
    /// Take valid_actions and replayable_prefix as true where they are not given
    #[arg(long)]
    pub assume_eligible: bool,
    /// auto, cpu, reference, cuda or cuda:N
    #[arg(long, default_value_t)]
    pub device: Device,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Output {
    /// By default a table on a terminal, and JSON Lines otherwise
    #[arg(long)]
    pub format: Option<Format>,
    /// Write here: compressed if the name ends in .gz or .zst, and as Parquet if .parquet. The file is replaced only on success
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(alias = "text")]
    Table,
    #[value(alias = "json")]
    Jsonl,
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a finite number")
}

fn renaming(text: &str) -> Result<(String, String), &'static str> {
    let (field, name) = text.split_once('=').ok_or("expected FIELD=NAME, as in mask=action_mask")?;
    Ok((field.into(), name.into()))
}

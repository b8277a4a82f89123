//! The `bench` command.

use std::io::Write;

use indicatif::{ProgressBar, ProgressFinish, ProgressIterator, ProgressStyle};

use super::Done;
use super::args::{Format, Output};
use super::rows::{Cell, Rows};
use crate::base::text::{counted, push_json};
use crate::bench::{self, Case, Measurement, Sweep};
use crate::io::Destination;
use crate::{Device, Error, Options, Result, SimdLevel};

#[derive(clap::Args)]
pub struct Bench {
    /// Cases to run in place of the standard ones
    #[arg(value_name = "CASE")]
    cases: Vec<Case>,
    /// auto, cpu, reference, cuda or cuda:N
    #[arg(long, default_value_t)]
    device: Device,
    /// The most CPU threads to use. By default one a core
    #[arg(long, value_name = "N")]
    threads: Option<std::num::NonZeroUsize>,
    /// The CPU's instruction set: avx512, avx2, sse2 or neon. By default the widest that this machine has
    #[arg(long, value_name = "LEVEL")]
    simd: Option<SimdLevel>,
    /// On a GPU, try each launch shape and print the best
    #[arg(long)]
    sweep: bool,
    #[command(flatten)]
    output: Output,
}

pub const HELP: &str = "\
A case is a shape and then any of these words:
  f32, bf16, f16                  the values' type
  mixed                           an f32 student beside a bf16 teacher
  bool, i64                       the mask's type
  full, ragged, holed, quarter    which tokens are active
  packed                          offsets in place of padding and a mask
  lengths                         lengths in place of a mask
  skewed                          packed, with heavy-tailed lengths; the shape is responses by mean length
  gaps                            per-token gaps too
  host                            on a GPU, the data starts on the host, and the baseline is a pinned copy
  logits                          the shape is rows by vocabulary; `half` masks every other row
  logits pair                     divergences from two models' logits

Examples:
  frontier-opd bench
  frontier-opd bench --simd avx2 '65536x512 ragged'
  frontier-opd bench --device cuda '4096x8192 bf16 i64 holed' '8192x151936 logits bf16'";

pub fn run(args: &Bench) -> Result<Done> {
    let gpu = if let Device::Cuda(ordinal) = args.device { Some(ordinal) } else { None };
    if args.sweep && gpu.is_none() {
        return Err(Error::Argument("--sweep tries a GPU's launch shapes: add --device cuda".into()));
    }
    let device = match (args.simd, args.device) {
        (None, device) => device.describe()?,
        (Some(simd), Device::Auto | Device::Cpu) => format!("cpu ({simd})"),
        (Some(_), device) => return Err(Error::Argument(format!("--simd is for --device cpu, not {device}"))),
    };
    let (destination, format) = args.output.open([])?;
    let standard = || if args.sweep { bench::sweep_cases() } else { bench::standard_cases(gpu.is_some()) };
    let cases = if args.cases.is_empty() { standard() } else { args.cases.clone() };
    let style = ProgressStyle::with_template("{bar:30} {pos} of {len} cases").expect("the template is valid");
    let bar = ProgressBar::new(cases.len() as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    let shown = cases.iter().progress_with(bar);
    if let Some(ordinal) = gpu.filter(|_| args.sweep) {
        let sweeps = shown.map(|case| bench::sweep(case, ordinal));
        if format == Format::Table { sweep_table(destination, sweeps) } else { json_lines(destination, sweeps) }?;
    } else {
        let options = Options { threads: args.threads.map(Into::into), simd: args.simd, ..Options::on(args.device) };
        let measured = shown.map(|case| bench::measure(case, &options));
        if format == Format::Table { table(destination, measured) } else { json_lines(destination, measured) }?;
    }
    Ok(Done::well(format!("{} checked and timed on {device}.", counted(cases.len(), "case"))))
}

/// Each line goes out as it is measured, so that a run which is stopped leaves what it had.
fn json_lines(
    mut destination: Destination,
    records: impl Iterator<Item = Result<impl serde::Serialize>>,
) -> Result<()> {
    for record in records {
        let mut line = String::new();
        push_json(&mut line, &record?);
        destination.put(&(line + "\n"))?;
        // `commit` flushes again, and reports a failure.
        let _ = destination.flush();
    }
    destination.commit()
}

fn table(destination: Destination, measured: impl Iterator<Item = Result<Measurement>>) -> Result<()> {
    let mut rows = Rows::new(destination, Format::Table, ["case", "us", "M tokens/s", "GB/s", "% of read", "host us"]);
    for one in measured {
        let one = one?;
        let rate = |count: usize| count as f64 / one.seconds;
        let figures = [one.seconds * 1e6, rate(one.tokens) / 1e6, rate(one.bytes) / 1e9, one.share() * 100.0];
        let [time, tokens, bytes, share] = figures.map(Cell::Figure);
        let host = one.host_seconds.map_or(Cell::Absent, |seconds| Cell::Figure(seconds * 1e6));
        rows.push([Cell::Id(one.case.as_str().into()), time, tokens, bytes, share, host])?;
    }
    rows.finish()
}

fn sweep_table(destination: Destination, sweeps: impl Iterator<Item = Result<Sweep>>) -> Result<()> {
    let mut rows = Rows::new(destination, Format::Table, ["case", "default", "us", "best", "us", "plain us"]);
    for sweep in sweeps {
        let sweep = sweep?;
        let (tuned, best) = (sweep.tuned, sweep.tried.first().copied().unwrap_or(sweep.tuned));
        let texts = [sweep.case.clone(), tuned.0.to_string(), best.0.to_string()];
        let [case, tuned_name, best_name] = texts.each_ref().map(|text| Cell::Id(text.as_str().into()));
        let [tuned_time, best_time, plain_time] = [tuned.1, best.1, sweep.plain_seconds].map(|s| Cell::Figure(s * 1e6));
        rows.push([case, tuned_name, tuned_time, best_name, best_time, plain_time])?;
    }
    rows.finish()
}

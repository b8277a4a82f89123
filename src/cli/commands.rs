//! The commands. Each reads, calls the library, prints, and returns its one-line summary.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufWriter, Seek, Write};

use super::args::{self, Format};
use super::given::{Shown, Trials};
use super::rows::{Cell, Rows};
use super::tally::Tally;
use super::{Done, is_closed_pipe};
use crate::base::text::{counted, push_json};
use crate::check::{CheckOptions, allowance, suspect_faults};
use crate::dataset::pool::write_pool_by;
use crate::io::Destination;
use crate::io::{self, GivenRules, Needs, Pool, PoolRow, ReadOptions, Table};
use crate::{Decision, Result, TurnId, Wording};

impl args::Guard {
    fn apply(&self, options: &mut ReadOptions) {
        options.allow_suspect = self.allow_suspect;
        options.allow.clone_from(&self.allow);
    }

    /// What the summary adds about data that has passed the guard. Any fault in it was allowed.
    fn allowed(&self, table: &Table) -> String {
        let allows_any = self.allow_suspect || !self.allow.is_empty();
        if allows_any { allowance(&suspect_faults(table.rollouts(), table.trials())) } else { String::new() }
    }
}

pub fn score(args: &args::Score) -> Result<Done> {
    let (given, mut options) = args.input.open(&args.rollouts, Needs::Scores, Trials::None)?;
    let (destination, format) = args.output.open(given.paths().chain(&args.input.meta))?;
    options.keep.gaps = args.gaps;
    // Rows and a bar would write over each other.
    options.progress.take_if(|_| destination.is_terminal);
    let names = ["row", "task", "trajectory", "turn", "tokens", "disagreement", "agreement", "status", "gaps"];
    let (mut rows, mut tally) = (Rows::new(destination, format, names), Tally::default());
    io::scan_rollouts(&given.rollouts, &options, |response| {
        let labels = &response.labels;
        tally.add(&response);
        rows.push([
            Cell::count(tally.responses - 1),
            labels.task.as_ref().map_or(Cell::Absent, |task| Cell::Id(task.id())),
            labels.trajectory.as_ref().map_or(Cell::Absent, |trajectory| Cell::Id(trajectory.id())),
            labels.turn.map_or(Cell::Absent, |turn| Cell::Id(turn.into())),
            Cell::count(response.tokens as usize),
            Cell::Score(response.disagreement),
            Cell::Score(response.agreement),
            Cell::Word(response.status.name()),
            response.gaps().map_or(Cell::Absent, Cell::Gaps),
        ])
    })?;
    rows.finish()?;
    Ok(Done::well(format!("Scored {}.{}", tally.describe(options)?, given.unfinished())))
}

pub fn select(args: &args::Select) -> Result<Done> {
    let (given, mut options) = args.input.open(&args.rollouts, Needs::States, Trials::None)?;
    let rules = given.select(args.horizons.rules(Some(&args.choice), None))?;
    args.guard.apply(&mut options);
    let (destination, format) = args.output.open(given.paths().chain(&args.input.meta))?;
    let table = Table::read(&given.rollouts, &options)?;
    options.progress = None;
    let frontier = table.select(&rules)?;

    let names = ["task", "rank", "state", "score", "visits", "trajectories", "row", "trajectory", "turn"];
    let mut rows = Rows::new(destination, format, names);
    for state in &frontier {
        rows.push([
            Cell::Id(state.task),
            Cell::count(state.rank),
            Cell::Id(state.state),
            Cell::Score(state.score),
            Cell::count(state.visits),
            Cell::count(state.trajectories),
            Cell::count(state.row),
            Cell::Id(state.trajectory),
            Cell::Id(state.turn.into()),
        ])?;
    }
    rows.finish()?;
    let runs = table.rollouts().chunk_by(|a, b| a.labels.task == b.labels.task);
    let tasks = runs.map(|run| &run[0].labels.task).collect::<HashSet<_>>().len();
    let without = match tasks - frontier.iter().filter(|state| state.rank == 1).count() {
        0 => String::new(),
        _ if rules.budget == 0 => String::new(),
        without => format!(
            " No state qualifies in {}: `frontier-opd check` says why visits are ineligible.",
            counted(without, "task")
        ),
    };
    let (states, tasks, read) = (counted(frontier.len(), "state"), counted(tasks, "task"), Tally::of(&table));
    let set_aside = given.own_rules_set_aside(Shown::Selection, GivenRules::default());
    let remarks = without + &set_aside + &given.unfinished() + &args.guard.allowed(&table);
    Ok(Done::well(format!("Selected {states} in {tasks}, from {}.{remarks}", read.describe(options)?)))
}

fn verdicts(decisions: &[Decision]) -> String {
    let mut rejected = BTreeMap::<_, usize>::new();
    decisions.iter().filter(|d| !d.accepted()).for_each(|decision| *rejected.entry(decision.verdict).or_default() += 1);
    let accepted = decisions.len() - rejected.values().sum::<usize>();
    let reasons: Vec<_> = rejected.iter().map(|(verdict, count)| format!("{count} {}", verdict.name())).collect();
    let reasons = if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join(", ")) };
    format!("Accepted {accepted} of {}{reasons}", counted(decisions.len(), "trial"))
}

pub fn accept(args: &args::Accept) -> Result<Done> {
    let (given, mut options) = args.input.open(&args.files, Needs::Ids, Trials::Required)?;
    let rules = given.accept(args.horizons.rules(None, args.margin.margin))?;
    args.guard.apply(&mut options);
    let (destination, format) = args.output.open(given.paths().chain(&args.input.meta))?;
    let table = Table::read_both(&given.rollouts, &given.trials, &options)?;
    options.progress = None;
    let decisions = given.decide(&table, &rules)?;

    let mut rows = Rows::new(destination, format, ["task", "trajectory", "turn", "accepted", "verdict", "gain"]);
    for (trial, decision) in table.trials().iter().zip(&decisions) {
        rows.push([
            Cell::Id(trial.task.id()),
            Cell::Id(trial.trajectory.id()),
            Cell::Id(trial.turn.into()),
            Cell::Flag(decision.accepted()),
            Cell::Word(decision.verdict.name()),
            Cell::Score(decision.gain.unwrap_or(f64::NAN)),
        ])?;
    }
    rows.finish()?;
    let read = Tally::of(&table).describe(options)?;
    let set_aside = given.own_rules_set_aside(Shown::Acceptance, GivenRules::default());
    let remarks = set_aside + given.own_gains() + &given.unfinished() + &args.guard.allowed(&table);
    Ok(Done::well(format!("{}, from {read}.{remarks}", verdicts(&decisions))))
}

pub fn pool(args: &args::Accept) -> Result<Done> {
    let (given, mut options) = args.input.open(&args.files, Needs::Ids, Trials::Required)?;
    let rules = given.accept(args.horizons.rules(None, args.margin.margin))?;
    args.guard.apply(&mut options);
    given.refuse_unfinished()?;
    let (mut destination, format) = args.output.open(given.paths().chain(&args.input.meta))?;
    let mut write = |out: &mut (dyn FnMut(&str) -> Result<()> + Send)| {
        let pool = write_pool_by(&given.rollouts, &given.trials, &options, |table| given.decide(table, &rules), out);
        options.progress = None;
        pool
    };
    let pool = if format == Format::Table {
        let pool = write(&mut |_| Ok(()))?;
        pool_table(&pool, destination)?;
        pool
    } else if destination.is_held_back() {
        let pool = write(&mut |line| destination.put(line))?;
        destination.commit()?;
        pool
    } else {
        // Half a pool looks like a whole one to the trainer, so nothing goes out until all is well.
        let failed = |source| crate::formats::temporary_error("the pool", source);
        let mut spool = BufWriter::new(tempfile::spooled_tempfile(16 << 20));
        let pool = write(&mut |line| spool.write_all(line.as_bytes()).map_err(failed))?;
        spool.rewind().map_err(failed)?;
        std::io::copy(spool.get_mut(), &mut destination).map_err(|source| destination.error(source))?;
        destination.commit()?;
        pool
    };
    let students = pool.table.rollouts().len();
    let bridges = pool.table.pool(&pool.decisions)?.count() - students;
    let (students, bridges) = (counted(students, "student response"), counted(bridges, "bridge response"));
    let read = Tally::of(&pool.table).describe(options)?;
    let set_aside = given.own_rules_set_aside(Shown::Acceptance, GivenRules::default());
    let remarks = set_aside + given.own_gains() + &args.guard.allowed(&pool.table);
    Ok(Done::well(format!("Pooled {students} and {bridges}. {}, from {read}.{remarks}", verdicts(&pool.decisions))))
}

fn pool_table(pool: &Pool, destination: Destination) -> Result<()> {
    let mut rows = Rows::new(destination, Format::Table, ["task", "trajectory", "turn", "source", "tokens"]);
    for row in pool.table.pool(&pool.decisions)? {
        let PoolRow { id: TurnId { task, trajectory, turn }, response, .. } = row;
        let (source, tokens) = (Cell::Word(row.source()), Cell::count(response.tokens as usize));
        rows.push([Cell::Id(task), Cell::Id(trajectory), Cell::Id(turn.into()), source, tokens])?;
    }
    rows.finish()
}

/// Prints one result whose exit status matters even if nobody reads it.
fn print(mut destination: Destination, format: Format, json: &impl serde::Serialize, text: &str) -> Result<()> {
    let mut line = String::new();
    push_json(&mut line, json);
    let printed = destination.put(&format!("{}\n", if format == Format::Table { text } else { &line }));
    printed
        .and_then(|()| destination.commit())
        .or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })
}

pub fn check(args: &args::Check) -> Result<Done> {
    let (given, mut read) = args.input.open(&args.files, Needs::States, Trials::Optional)?;
    args.guard.apply(&mut read);
    let (destination, format) = args.output.open(given.paths().chain(&args.input.meta))?;
    // Only the horizons matter here.
    let accept = given.accept(args.horizons.rules(None, Some(0.0)))?;
    let (bridge_horizon, continuation_horizon) = (accept.bridge_horizon, Some(accept.continuation_horizon));
    let select = GivenRules { bridge_horizon, continuation_horizon, ..GivenRules::default() }.select();
    let options = CheckOptions { read, select, accept, wording: Wording::Flags };
    let checked = crate::check::check(&given.rollouts, &given.trials, &options)?;
    drop(options);
    let findings: Vec<_> = checked.findings.iter().map(|finding| format!("{finding}\n")).collect();
    print(destination, format, &checked, &findings.join("\n"))?;
    Ok(Done { summary: checked.summary() + &given.unfinished(), passed: checked.passed })
}

pub fn diagnostic(args: &args::Diagnostic) -> Result<Done> {
    let (destination, format) = args.output.open([])?;
    let found = crate::diagnostic(args.seed, args.device)?;
    let metrics = found.metrics.iter().map(|(name, value)| format!("{name:<37}{value}"));
    let checks = found.checks.iter().map(|(name, &held)| format!("{name:<37}{}", if held { "ok" } else { "FAILED" }));
    print(destination, format, &found, &metrics.chain(checks).collect::<Vec<_>>().join("\n"))?;
    let (held, checks) = (found.checks.values().filter(|&&held| held).count(), found.checks.len());
    let summary =
        format!("{held} of {checks} checks held on {}, with synthetic data of seed {}.", found.device, found.seed);
    Ok(Done { summary, passed: found.passed() })
}

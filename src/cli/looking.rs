//! The commands for looking at decisions: `report` and `explain`. A fault in the data stops neither.

use super::Done;
use super::args::{self, Format};
use super::given::{Shown, Trials};
use super::tally::Tally;
use crate::base::text::counted;
use crate::check::Finding;
use crate::io::{Destination, Needs};
use crate::report::explain::Asked;
use crate::report::{StepsOptions, report_steps};
use crate::{Error, Result};

fn listed(faults: &[Finding]) -> String {
    const MOST: usize = 5;
    let more = (faults.len() > MOST).then(|| format!("And {}.\n", counted(faults.len() - MOST, "more fault")));
    faults.iter().take(MOST).map(|fault| format!("{fault}\n")).chain(more).collect()
}

pub fn report(args: &args::Report) -> Result<Done> {
    let (given, read) = args.input.open(&args.files, Needs::States, Trials::OfSteps)?;
    let flags = args.horizons.rules(Some(&args.choice), args.margin.margin);
    let steps = given.steps(flags)?;
    let mut destination = Destination::for_page(args.output.as_deref(), given.paths().chain(&args.input.meta))?;
    if destination.is_terminal {
        return Err(Error::Argument("the report is an HTML page: name its file, as in -o report.html".into()));
    }
    let played = steps.iter().filter(|step| !step.is_still_playing()).count();
    let in_steps = if played > 1 { format!(" in {}", counted(played, "step")) } else { String::new() };
    let options = StepsOptions { read, close: args.close, text: args.text, metrics: given.metrics.clone() };
    let mut tally = Tally::default();
    let page = report_steps(steps, &options, |rollouts, trials| tally.add_batch(rollouts, trials))?;
    let read = tally.describe(options.read)?;
    destination.put(&page.html)?;
    destination.commit()?;
    let left_out = match page.tasks - page.drawn {
        0 => String::new(),
        undrawn => format!(" To stay under 10 MB, the page does not draw {}.", counted(undrawn, "task")),
    };
    let (faults, tasks) = (listed(&page.faults), counted(page.tasks, "task"));
    let remarks = given.own_rules_set_aside(Shown::Both, flags) + &given.unfinished();
    Ok(Done::well(format!("{faults}Reported on {tasks}{in_steps}, from {read}.{left_out}{remarks}")))
}

pub fn explain(args: &args::Explain) -> Result<Done> {
    let (given, read) = args.input.open(&args.files, Needs::States, Trials::Optional)?;
    let flags = args.horizons.rules(Some(&args.choice), args.margin.margin);
    let [step] = &given.steps(flags)?[..] else {
        return Err(Error::Argument("explain takes one folder: `report --text` shows several".into()));
    };
    let mut destination = Destination::open(args.output.as_deref(), given.paths().chain(&args.input.meta))?;
    if args.format == Format::Table {
        destination.expect_text("text for people")?;
    }
    let asked = args.task.as_deref().map(Asked::Named).or(args.task_number.map(Asked::Numbered));
    let found = crate::report::explain::explain(step, &read, asked.unwrap_or(Asked::All))?;
    drop(read);
    destination.put(if args.format == Format::Table { &found.text } else { &found.lines })?;
    destination.commit()?;
    let (faults, states, tasks) = (listed(&found.faults), counted(found.states, "state"), counted(found.tasks, "task"));
    let remarks = given.own_rules_set_aside(Shown::Both, flags) + &given.unfinished();
    Ok(Done::well(format!("{faults}Explained {states} in {tasks}.{remarks}")))
}

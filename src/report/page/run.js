// A run: how its steps differ, with a way into each. run.rs writes what is read here.

const VERDICT_COLOURS = {
  accepted: COLOUR.good,
  below_margin: COLOUR.plain,
  unscored_response: COLOUR.pink,
  short_original_window: COLOUR.olive,
  incomplete_continuation: COLOUR.own,
  terminal_handoff: COLOUR.bridge,
  replay_failed: COLOUR.mark,
};

const tenths = (value) => (value === null ? number(null) : value.toFixed(1));
const percent = (share) => (share === null ? number(null) : `${(100 * share).toFixed(1)}%`);

// A chart with a column for each step. The column's tooltip shows `about(step)`, and a click on it opens the step.
function stepChart(title, steps, up, marks, about) {
  const named = [...new Set([0, steps.length >> 1, steps.length - 1])];
  const names = shortNames(named.map((index) => steps[index].name), 12);
  // The last label is centred near the edge, so there is room after it.
  const across = { low: -0.5, high: (steps.length - 0.5) * 1.06, labels: named.map((index, at) => [index, names[at]]) };
  const column = (step, index, x, y) => {
    const place = { x: x(index - 0.5), width: x(1) - x(0), y: y(up.high), height: y(up.low) - y(up.high) };
    const click = () => (location.hash = address(step));
    const kinds = ["step", step.unfinished && "unfinished", step.faults > 0 && "faulty"].filter(Boolean);
    const told = [step.unfinished ? "unfinished" : about(step), step.faults > 0 && "its data has a fault"].filter(Boolean);
    return svg("rect", { class: kinds.join(" "), ...place, click }, svg("title", {}, `${step.name}: ${told.join("; ")}`));
  };
  const columns = (x, y) => steps.map((step, index) => column(step, index, x, y));
  return explorable(chart(title, across, up, (x, y) => [marks(x, y), columns(x, y)]));
}

// Each of `series` is a field of the steps, with its name and colour. A step without a value leaves a hole.
function lineCard(id, title, steps, series, format, note, missing) {
  const values = series.flatMap(({ field }) => steps.map((step) => step[field])).filter((value) => value !== null);
  if (values.length === 0) return card(id, title, soft(missing));
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const up = format === percent ? { low: 0, high: 1, labels: [[0, "0"], [0.5, "50%"], [1, "100%"]] } : valueAxis(low, high > low ? high : 1);
  const line = ({ field, colour }, x, y) =>
    curve(steps.map((step, index) => (step[field] === null ? null : [x(index), y(step[field])])), colour);
  const about = (step) => series.map(({ field, name }) => `${name} ${format(step[field])}`).join(", ");
  return card(
    id,
    title,
    stepChart(title, steps, up, (x, y) => series.map((one) => line(one, x, y)), about),
    series.length > 1 && html("div", { class: "legend" }, series.map(({ name, colour }) => swatch(colour, name))),
    soft(note),
  );
}

const trialCount = (step) => Object.values(step.verdicts).reduce((sum, count) => sum + count, 0);
const acceptedShare = (step) => (trialCount(step) === 0 ? null : (step.verdicts.accepted ?? 0) / trialCount(step));

function runVerdictCard(steps) {
  const seen = Object.keys(VERDICT_COLOURS).filter((verdict) => steps.some((step) => verdict in step.verdicts));
  if (seen.length === 0) return card("run-verdicts", "Verdicts", soft("No step has trials."));
  const stack = (step, index, x, y) => {
    let below = 0;
    return seen.map((verdict) => {
      const count = step.verdicts[verdict] ?? 0;
      below += count;
      const place = { x: x(index - 0.45), width: x(0.9) - x(0), y: y(below), height: y(0) - y(count) };
      return count > 0 && svg("rect", { ...place, fill: VERDICT_COLOURS[verdict] });
    });
  };
  const about = (step) => Object.entries(step.verdicts).map(([verdict, count]) => `${count} ${verdict}`).join(", ") || "no trials";
  const marks = (x, y) => steps.map((step, index) => stack(step, index, x, y));
  return card(
    "run-verdicts",
    "Verdicts",
    stepChart("Verdicts", steps, countAxis(Math.max(...steps.map(trialCount))), marks, about),
    html("div", { class: "legend" }, seen.map((verdict) => swatch(VERDICT_COLOURS[verdict], verdict))),
  );
}

const NEVER_REPLAYED = "This cannot be measured, because no task was played in two steps.";

// Says how much of a list is shown, if not all.
const cutShort = ({ first, count }) => count > first.length && soft(`These are the first ${whole(first.length)} of ${whole(count)}.`);

function longestCard({ longest, replayed }, steps) {
  const title = "Longest on a task's frontier";
  if (longest.count === 0) return card("longest", title, soft(replayed ? "No state was chosen twice in a row." : NEVER_REPLAYED));
  const rows = longest.first.map(({ task, state, stay, step }) => {
    const link = html("a", { class: "name", href: address(steps[step], task) }, task.name);
    return row({}, [0, 1, 3], [link, html("span", { class: "name" }, state), whole(stay), steps[step].name]);
  });
  return card("longest", title, table(["task", "state", "stay", "until"], [0, 1, 3], html("tbody", {}, rows)), cutShort(longest));
}

function recurringCard({ recurring }, steps) {
  const title = "States chosen in several tasks";
  if (recurring.count === 0) return card("recurring", title, soft("No state of one name was chosen in two tasks."));
  const finished = steps.filter((step) => !step.unfinished).length;
  const rows = recurring.first.map(({ state, steps: chosenIn, tasks, task, step }) => {
    const link = html("a", { class: "name", href: address(steps[step], task) }, state);
    return row({}, [0], [link, `${whole(chosenIn)} of ${whole(finished)}`, whole(tasks)]);
  });
  return card("recurring", title, table(["state", "steps", "tasks"], [0], html("tbody", {}, rows)), cutShort(recurring));
}

function stepName(step) {
  return [
    html("a", { href: address(step) }, step.name),
    step.unfinished === true && badge("close", "unfinished"),
    step.faults > 0 && badge("fault", counted(step.faults, "fault")),
    step.unjudged === true && badge("doubt", "alignment unknown"),
  ];
}

// A click on a heading sorts by that column, and another click turns the order round. Steps with no value come last.
function stepTable(steps, replayed) {
  const field = (name, format) => ({ value: (step) => step[name], cell: (step) => format(step[name]) });
  const accepted = (step) => (step.unfinished ? number(null) : `${step.verdicts.accepted ?? 0} of ${trialCount(step)}`);
  const columns = [
    { heading: "step", value: (_, index) => index, cell: stepName },
    { heading: "tasks", ...field("tasks", (count) => (count === null ? number(null) : whole(count))) },
    { heading: "disagreement", ...field("disagreement", number) },
    { heading: "frontier's score", ...field("frontier", number) },
    { heading: "success", ...field("success", percent) },
    { heading: "accepted", value: (step) => (step.unfinished ? null : (step.verdicts.accepted ?? 0)), cell: accepted },
    { heading: "accepted share", value: acceptedShare, cell: (step) => percent(acceptedShare(step)) },
    { heading: "depth", ...field("depth", tenths) },
    { heading: "stay", ...field("stay", (stay) => tenths(replayed ? stay : null)) },
  ];
  const rows = steps.map((step) => row({}, [0], columns.map(({ cell }) => cell(step))));
  const body = html("tbody", {}, rows);

  function sortBy(column, heading) {
    const rising = heading.getAttribute("aria-sort") !== "ascending";
    [...heading.parentElement.children].forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
    const values = steps.map(column.value);
    const compare = (a, b) => (values[a] === null) - (values[b] === null) || (values[a] - values[b]) * (rising ? 1 : -1);
    refill(body, [...rows.keys()].sort(compare).map((index) => rows[index]));
  }

  const button = (column) => html("button", { click: ({ target }) => sortBy(column, target.closest("th")) }, column.heading);
  return card("steps", "Steps", table(columns.map(button), [0], body));
}

// A notice that starts with `sentence` and links to each of the steps that it is about, if there are any.
function stepsNotice(id, kind, steps, sentence) {
  const MOST = 8;
  const links = steps.slice(0, MOST).map((step, index) => [index > 0 && ", ", html("a", { href: address(step) }, step.name)]);
  const more = steps.length > MOST && `, and ${whole(steps.length - MOST)} more`;
  return steps.length > 0 && html("p", { class: `card ${kind}`, id }, `${sentence}: `, links, more, ".");
}

function runView({ steps, choices, metrics }) {
  const one = (field, colour) => [{ field, name: field, colour }];
  const scores = [
    { field: "disagreement", name: "responses", colour: COLOUR.soft },
    { field: "frontier", name: "frontier states", colour: COLOUR.mark },
  ];
  const unchosen = "No state was chosen.";
  const stay = "The mean number of times in a row that a state has been chosen, over the steps that played its task.";
  return [
    html("h1", {}, `Frontier report: ${counted(steps.length, "step")}`),
    soft("Click a chart or a step's name to open that step."),
    stepsNotice("faulty", "fault", steps.filter((step) => step.faults > 0), "Red in the charts, because their data has a fault"),
    stepsNotice("unfinished", "notice", steps.filter((step) => step.unfinished), "Left out of the charts, because they are unfinished"),
    stepsNotice("unjudged", "notice", steps.filter((step) => step.unjudged), "The check could not tell whether the two sides' tokens line up in"),
    html(
      "div",
      { class: "cards" },
      lineCard("run-disagreement", "Disagreement", steps, scores, number, "Means, in nats a token. That of the responses counts every repeat, so it can be the higher.", "No response has a score."),
      lineCard("run-success", "Success", steps, one("success", COLOUR.good), percent, "The share of the student's episodes.", "No response has a `success` field."),
      runVerdictCard(steps),
      lineCard("run-depth", "Depth of the frontier", steps, one("depth", COLOUR.own), tenths, "The mean turn of the chosen states' representatives.", unchosen),
      choices.replayed
        ? lineCard("run-stay", "Stay on the frontier", steps, one("stay", COLOUR.bridge), tenths, stay, unchosen)
        : card("run-stay", "Stay on the frontier", soft(NEVER_REPLAYED)),
      longestCard(choices, steps),
      recurringCard(choices, steps),
    ),
    stepTable(steps, choices.replayed),
    metrics !== null && metricsView(metrics),
  ];
}

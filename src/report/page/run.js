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

// A chart with a column for each step, which tells `about` it and opens it.
function stepChart(title, steps, up, marks, about) {
  const named = [...new Set([0, steps.length >> 1, steps.length - 1])];
  const names = shortNames(named.map((index) => steps[index].name), 12);
  // The last label is centred near the edge, so there is room after it.
  const across = { low: -0.5, high: (steps.length - 0.5) * 1.06, labels: named.map((index, at) => [index, names[at]]) };
  const columns = (x, y) =>
    steps.map((step, index) => {
      const place = { x: x(index - 0.5), width: x(1) - x(0), y: y(up.high), height: y(up.low) - y(up.high) };
      const click = () => (location.hash = address(step));
      return svg("rect", { class: "step", ...place, click }, svg("title", {}, `${step.name}: ${about(step)}`));
    });
  return explorable(chart(title, across, up, (x, y) => [marks(x, y), columns(x, y)]));
}

// Each of `series` is a field of the steps, with its name and colour. A step without a value leaves a hole.
function lineCard(id, title, steps, series, format, note, missing) {
  const values = series.flatMap(({ field }) => steps.map((step) => step[field])).filter((value) => value !== null);
  if (values.length === 0) return card(id, title, soft(missing));
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const up = format === percent ? { low: 0, high: 1, labels: [[0, "0"], [0.5, "50%"], [1, "100%"]] } : valueAxis(low, high > low ? high : 1);
  const line = ({ field, colour }, x, y) => {
    // A point with no neighbours is a line of no length, which the round cap shows.
    const point = (step, index) =>
      step[field] === null ? "" : `${(steps[index - 1]?.[field] ?? null) === null ? "M" : "L"}${x(index)} ${y(step[field])}h0`;
    const pen = { fill: "none", stroke: colour, "stroke-width": 2, "stroke-linecap": "round", "stroke-linejoin": "round" };
    return svg("path", { d: steps.map(point).join(""), ...pen });
  };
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

function longestCard(longest, steps) {
  const title = "Longest on the frontier";
  if (longest.length === 0) return card("longest", title, soft("No state was chosen twice in a row."));
  const rows = longest.map(({ task, state, stay, step }) => {
    const link = html("a", { class: "name", href: address(steps[step], task) }, task.name);
    return row({}, [0, 1, 3], [link, html("span", { class: "name" }, state), whole(stay), steps[step].name]);
  });
  return card("longest", title, table(["task", "state", "stay", "until"], [0, 1, 3], html("tbody", {}, rows)));
}

function stepTable(steps) {
  const rows = steps.map((step) =>
    row({}, [0], [
      [html("a", { href: address(step) }, step.name), step.faults > 0 && badge("fault", counted(step.faults, "fault"))],
      whole(step.tasks),
      number(step.disagreement),
      number(step.frontier),
      percent(step.success),
      `${step.verdicts.accepted ?? 0} of ${trialCount(step)}`,
      tenths(step.depth),
      tenths(step.stay),
    ]),
  );
  const headings = ["step", "tasks", "disagreement", "frontier's score", "success", "accepted", "depth", "stay"];
  return card("steps", "Steps", table(headings, [0], html("tbody", {}, rows)));
}

function runView({ steps, longest }) {
  const faulty = steps.filter((step) => step.faults > 0);
  const one = (field, colour) => [{ field, name: field, colour }];
  const scores = [
    { field: "disagreement", name: "responses", colour: COLOUR.soft },
    { field: "frontier", name: "frontier states", colour: COLOUR.mark },
  ];
  const unchosen = "No state was chosen.";
  return [
    html("h1", {}, `Frontier report: ${counted(steps.length, "step")}`),
    soft("Click a chart or a step's name to open that step."),
    faulty.length > 0 &&
      html("p", { class: "card fault" }, `The data of ${counted(faulty.length, "step")} has a fault. The first is `, html("a", { href: address(faulty[0]) }, faulty[0].name), "."),
    html(
      "div",
      { class: "cards" },
      lineCard("run-disagreement", "Disagreement", steps, scores, number, "Means, in nats a token.", "No response has a score."),
      lineCard("run-success", "Success", steps, one("success", COLOUR.good), percent, "The share of the student's episodes.", "No response has a `success` field."),
      runVerdictCard(steps),
      lineCard("run-depth", "Depth of the frontier", steps, one("depth", COLOUR.own), tenths, "The mean turn of the chosen states' representatives.", unchosen),
      lineCard("run-stay", "Stay on the frontier", steps, one("stay", COLOUR.bridge), tenths, "The mean number of times in a row that a state has been chosen, over the steps that played its task.", unchosen),
      longestCard(longest, steps),
    ),
    stepTable(steps),
  ];
}

// The summary of a batch, and the three views of all of it.

function batchSummary({ totals, options, faults, unjudged, warnings, listed, drawn }) {
  const counts = [
    counted(totals.tasks, "task"),
    counted(totals.responses, "response"),
    counted(totals.tokens, "token"),
    counted(totals.chosen, "frontier state"),
    counted(totals.trials, "trial"),
  ];
  const settings = [
    `budget ${options.budget}`,
    `bridge horizon ${options.bridgeHorizon}`,
    `continuation horizon ${options.continuationHorizon}`,
    `margin ${options.margin}`,
  ];
  if (options.minScore !== null) settings.push(`minimum score ${options.minScore}`);
  const files = totals.moreFiles > 0 ? [...totals.files, `and ${counted(totals.moreFiles, "more file")}`] : totals.files;
  return [
    html(
      "p",
      { id: "totals" },
      counts.join(" \u00b7 "),
      html("span", { class: "soft" }, ` \u2003${files.join(", ")} \u2003${settings.join(", ")}`),
    ),
    html(
      "p",
      { id: "close" },
      `The choice of states in ${counted(totals.close.cuts, "task")}, the representative of `,
      `${counted(totals.close.representatives, "state")} and the verdict of ${counted(totals.close.trials, "trial")} are`,
      badge("close", "close"),
      html("span", { class: "soft" }, ` \u2002A change of ${options.close} nats a token could turn them.`),
    ),
    faults.map(({ title, count, unit, places, advice }) =>
      html(
        "div",
        { class: "card fault" },
        html("h2", {}, `Do not train on this data. ${title} (${counted(count, unit)})`),
        places.map((place) => html("p", {}, place)),
        html("p", {}, advice),
      ),
    ),
    warnings.map((warning) => notice(null, warning)),
    unjudged !== null &&
      html("div", { class: "card notice doubt" }, html("h2", {}, `${unjudged.title}: ${unjudged.reason}`), html("p", {}, unjudged.advice)),
    drawn.length < totals.tasks &&
      html(
        "p",
        { class: "card notice", id: "left-out" },
        `To stay under 10 MB, this page draws the ${whole(drawn.length)} of ${counted(totals.tasks, "task")} whose decisions are closest`,
        listed.length < totals.tasks ? `, and lists ${whole(listed.length)}.` : ".",
        " The totals and charts cover every task.",
      ),
  ];
}

function spreadCard({ spread, unscored }) {
  if (spread === null) return card("spread", "Disagreement", soft("No response has a score."));
  const { low, high, min, median, max, outliers, responses, chosen } = spread;
  const edge = scale(0, responses.length, low, high);
  const bars = (counts, colour, noun, x, y) =>
    counts.map((count, bin) => {
      const height = Math.max(y(0) - y(count), 1.5);
      const first = bin === 0 ? Math.min(low, min) : edge(bin);
      const last = bin === responses.length - 1 ? Math.max(high, max) : edge(bin + 1);
      const tip = svg("title", {}, `${counted(count, noun)} from ${number(first)} to ${number(last)}`);
      return (
        count > 0 &&
        svg("rect", { x: x(edge(bin)), y: y(0) - height, width: x(edge(1)) - x(low) - 1, height, fill: colour }, tip)
      );
    });
  const marks = (x, y) => [
    bars(responses, COLOUR.plain, "response", x, y),
    bars(chosen, COLOUR.mark, "frontier state", x, y),
  ];
  const most = Math.max(...responses, ...chosen);
  return card(
    "spread",
    "Disagreement",
    explorable(chart("Histogram of disagreement", valueAxis(low, high), countAxis(most), marks)),
    html("div", { class: "legend" }, swatch(COLOUR.plain, "responses"), swatch(COLOUR.mark, "frontier states")),
    soft(
      `Median ${number(median)}, from ${number(min)} to ${number(max)} nats a token.`,
      outliers && " The outer bars include the outliers.",
      unscored > 0 && ` Without a score: ${counted(unscored, "response")}.`,
    ),
  );
}

function verdictCard({ verdicts, trials }) {
  if (trials === 0) return card("verdicts", "Verdicts", soft("No trials were given."));
  const most = Math.max(...Object.values(verdicts));
  const rows = Object.entries(verdicts).map(([verdict, count]) => {
    const style = `width: ${(100 * count) / most}%; background: ${verdict === "accepted" ? COLOUR.good : COLOUR.plain}`;
    return row({}, [0], [verdict, whole(count), html("div", { class: "bar", style })]);
  });
  return card("verdicts", "Verdicts", html("table", {}, html("tbody", {}, rows.toReversed())));
}

function marginCard({ margins, trials }, { margin, close }) {
  const [title, stops] = ["Acceptance by margin", records(margins)];
  const most = stops[0].accepted;
  if (most === 0) return card("margins", title, soft("No trial has a gain, so the margin decides nothing."));
  const room = 0.04 * (stops.at(-1).margin - stops[0].margin) + 0.01;
  const [low, high] = [stops[0].margin - room, stops.at(-1).margin + room];
  const [dot, reading] = [svg("circle", { r: 4.5, fill: COLOUR.good }), html("p", { id: "reading" })];
  let move;
  const marks = (x, y) => {
    move = (index) => {
      const stop = stops[index];
      fill(dot, { cx: x(stop.margin), cy: y(stop.accepted) }, []);
      // Printed in full, so that `accept --margin` gives this count.
      const which = stop.margin === margin ? `The margin in use, ${margin},` : `A margin of ${stop.margin}`;
      reading.textContent = `${which} accepts ${whole(stop.accepted)} of ${counted(trials, "trial")}.`;
    };
    const steps = stops.map((stop) => `V${y(stop.accepted)}H${x(stop.margin)}`).join("");
    const [left, right] = [x(Math.max(low, margin - close)), x(Math.min(high, margin + close))];
    const outline = `M${x(low)} ${y(most)}${steps}V${y(0)}H${x(high)}`;
    return [
      svg("rect", { x: left, width: right - left, y: y(most), height: y(0) - y(most), fill: COLOUR.warning, opacity: 0.4 }),
      svg("line", { x1: x(margin), x2: x(margin), y1: y(0), y2: y(most), stroke: COLOUR.ink, "stroke-dasharray": "3 3" }),
      svg("path", { d: outline, fill: "none", stroke: COLOUR.good, "stroke-width": 2 }),
      dot,
    ];
  };
  const drawing = chart("Trials accepted at each margin", valueAxis(low, high), countAxis(most), marks);
  const value = stops.findIndex((stop) => stop.margin === margin);
  move(value);
  const input = (event) => move(event.target.valueAsNumber);
  const slider = html("input", { type: "range", min: 0, max: stops.length - 1, value, input, "aria-label": "Margin" });
  return card("margins", title, drawing, slider, reading);
}

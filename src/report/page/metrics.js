// The trainer's own numbers, from the run's metrics.jsonl. metrics.rs writes what is read here.

function metricCard({ name, points, lines, notFinite }, across) {
  const drawn = records(points);
  const values = drawn.map(({ value }) => value).filter((value) => value !== null);
  if (values.length === 0) return card(null, name, soft("No value is finite."));
  const range = (numbers) => {
    const [low, high] = [Math.min(...numbers), Math.max(...numbers)];
    const room = high > low ? 0 : Math.abs(low) || 1;
    return valueAxis(low - room, high + room);
  };
  const dot = ({ at, value }, x, y) =>
    value !== null && svg("circle", { class: "point", cx: x(at), cy: y(value), r: 4 }, svg("title", {}, `${across} ${at}: ${value}`));
  const marks = (x, y) => [
    curve(drawn.map(({ at, value }) => (value === null ? null : [x(at), y(value)])), COLOUR.own),
    drawn.map((point) => dot(point, x, y)),
  ];
  return card(
    null,
    name,
    explorable(chart(name, range(drawn.map(({ at }) => at)), range(values), marks)),
    lines > drawn.length && soft(`Drawn: the lowest and highest of each stretch, ${whole(drawn.length)} of ${counted(lines, "value")}.`),
    notFinite > 0 && soft(`Not finite: ${counted(notFinite, "value")}.`),
  );
}

function metricsView({ across, series, leftOut }) {
  return html(
    "section",
    { id: "metrics" },
    html("h2", {}, `From metrics.jsonl, by ${across}`),
    html("div", { class: "cards" }, series.map((one) => metricCard(one, across))),
    leftOut > 0 && soft(`Not drawn: ${counted(leftOut, "further field")}.`),
  );
}

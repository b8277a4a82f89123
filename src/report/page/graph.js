// A task's trajectories, drawn through the states that they share.

const LINE_COLOURS = ["good", "bridge", "pink", "soft", "olive", "teal", "brown", "own"].map((name) => COLOUR[name]);
const INELIGIBLE = [
  null,
  "valid_actions is false",
  "replayable_prefix is false",
  "the state is empty",
  "it has no score",
  "too few turns remain",
];

// A state is drawn once, where it is first reached: in that trajectory's lane, at that turn.
function placeStates(states, lines) {
  const turns = [...new Set(lines.flatMap(({ visits }) => visits.map(({ turn }) => turn)))];
  turns.sort((a, b) => Number(BigInt(a) - BigInt(b)));
  const columns = new Map(turns.map((turn, column) => [turn, column]));
  const nodes = states.map((state) => ({ ...state, column: Infinity, lanes: new Set(), visits: [] }));
  lines.forEach(({ name, visits }, lane) =>
    visits.forEach(({ turn, state, score, reason }) => {
      const node = nodes[state];
      if (columns.get(turn) < node.column) Object.assign(node, { column: columns.get(turn), lane });
      node.lanes.add(lane);
      node.visits.push(`trajectory ${name}, turn ${turn}: ${number(score)}${reason ? ` (ineligible: ${INELIGIBLE[reason]})` : ""}`);
    }),
  );
  return { turns, nodes };
}

// `offset` keeps apart the trajectories that take the same step.
function stepPath(from, to, offset) {
  const [x1, y1, x2, y2] = [from.x, from.y + offset, to.x, to.y + offset];
  if (from === to) return `M${x1} ${y1}c-20 ${32 + offset} 20 ${32 + offset} 0 0`;
  const middle = (x1 + x2) / 2;
  if (from.lane !== to.lane && to.column > from.column)
    return `M${x1} ${y1}C${middle} ${y1} ${middle} ${y2} ${x2} ${y2}`;
  if (to.column === from.column + 1) return `M${x1} ${y1}H${x2}`;
  const bend = to.column > from.column ? -34 : 34;
  return `M${x1} ${y1}Q${to.column === from.column ? x1 + 34 : middle} ${(y1 + y2) / 2 + bend} ${x2} ${y2}`;
}

function stateMark({ name, score, rank, x, y, lanes, visits }, chosen, limit) {
  const [r, inFrontier] = [Math.min(5.5 + 2 * lanes.size, 14), rank !== null && rank <= chosen];
  const about = score === null ? "no eligible visit" : `score ${number(score)}, rank ${rank}`;
  const paint = score === null ? { fill: COLOUR.card, "stroke-dasharray": "2 2" } : { fill: scoreColour(score, limit) };
  const tip = [name || "(empty state)", about, ...visits.slice(0, 20), ...(visits.length > 20 ? ["\u2026"] : [])];
  return svg(
    "g",
    { class: inFrontier ? "state frontier" : "state" },
    svg("title", {}, tip.join("\n")),
    inFrontier && svg("circle", { cx: x, cy: y, r: r + 4, fill: COLOUR.card, stroke: COLOUR.ink, "stroke-width": 2 }),
    svg("circle", { cx: x, cy: y, r, stroke: COLOUR.soft, ...paint }),
    inFrontier && svg("text", { class: "rank", x: x + r + 3, y: y - r - 3 }, String(rank)),
  );
}

function graph(drawing, chosen, limit) {
  const lines = drawing.lines.map(({ name, visits }) => ({ name, visits: records(visits) }));
  const { turns, nodes } = placeStates(records(drawing.states), lines);
  const names = shortNames(lines.map(({ name }) => name), 14);
  const left = Math.max(40, 8 * Math.max(...names.map((name) => name.length)));
  const pitch = Math.max(34, Math.min(90, 780 / turns.length));
  const [x, y] = [(column) => left + 60 + column * pitch, (lane) => 46 + lane * 54];
  nodes.forEach((node) => Object.assign(node, { x: x(node.column), y: y(node.lane) }));
  const trajectories = lines.map(({ name, visits }, lane) => {
    const colour = LINE_COLOURS[lane % LINE_COLOURS.length];
    const offset = (lane - (lines.length - 1) / 2) * Math.min(3, 14 / lines.length);
    const start = { x: left + 6, y: y(lane) - offset, lane: -1, column: -1 };
    const paths = visits.map(({ turn, state }, index) => {
      const before = visits[index - 1];
      const skips = before && BigInt(turn) - BigInt(before.turn) !== 1n;
      const d = stepPath(before ? nodes[before.state] : start, nodes[state], offset);
      return svg("path", { d, stroke: colour, "stroke-dasharray": skips ? "2 4" : null });
    });
    const text = fill(label(left, y(lane) + 4, "end", names[lane]), { style: `fill: ${colour}` }, []);
    return svg("g", { class: "line" }, svg("title", {}, `trajectory ${name}`), paths, text);
  });
  const size = { width: x(turns.length - 1) + 40, height: y(lines.length - 1) + 32 };
  const ramp = `background: linear-gradient(to right, ${[-limit, 0, limit].map((score) => scoreColour(score, limit))})`;
  const frontierLeftOut = chosen - nodes.filter(({ rank }) => rank !== null && rank <= chosen).length;
  const key = ["line: a trajectory", "ring: frontier, by rank", "larger: shared", "dashed: no eligible visit"];
  return [
    explorable(
      svg(
        "svg",
        { id: "graph", ...size, role: "img", "aria-label": "Trajectories through their states" },
        label(left, 12, "end", "turn"),
        turns.map((turn, column) => label(x(column), 12, "middle", turn)),
        trajectories,
        nodes.map((node) => stateMark(node, chosen, limit)),
      ),
    ),
    html(
      "div",
      { class: "legend" },
      html("span", {}, `state score ${number(-limit)}`, html("span", { class: "ramp", style: ramp }), number(limit)),
      key.map((text) => html("span", {}, text)),
    ),
    drawing.visitsLeftOut > 0 &&
      soft(
        `Not drawn: ${counted(drawing.visitsLeftOut, "visit")} of other trajectories and later turns. They count in the scores.`,
        frontierLeftOut > 0 && ` Nor are ${whole(frontierLeftOut)} of the frontier's ${whole(chosen)} states.`,
      ),
  ];
}

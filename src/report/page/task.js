// One task: its ranking, what was said at its frontier, and its trials. drawing.rs writes what is read here.

function ranking(drawing, { chosen, lead }, { minScore, selector, rankBy }) {
  const states = records(drawing.ranking);
  if (states.length === 0) return html("p", { id: "cut" }, "No visit is eligible, so no state is chosen.");
  const hasStays = states.some((state) => state.stay !== null);
  const texts = [1, 5];
  const rows = states.map(({ rank, name, score, visits, trajectories, trajectory, turn, close, stay }) => {
    const from = html("span", { class: "name" }, `trajectory ${trajectory}, turn ${turn}`, close && badge("close", "another visit is close"));
    const cells = [String(rank), html("span", { class: "name" }, name), number(score), whole(visits), whole(trajectories), from];
    if (hasStays) cells.push(stay === null ? number(null) : whole(stay));
    return row({ class: rank <= chosen ? null : rank === chosen + 1 ? "out cut" : "out" }, texts, cells);
  });
  let sentence = chosen > 0 ? "Every eligible state is chosen." : "No state is chosen.";
  if (lead !== null) sentence = `The last state chosen is ${number(lead)} above the first left out.`;
  if (selector) sentence = `The run's own selector chose these states, and may have given them scores of its own. The others are scored by ${rankBy}.`;
  else if (rankBy !== "disagreement") sentence = `The run ranked its states by ${rankBy}. ${sentence}`;
  const nearFloor = minScore !== null && drawing.slack !== null && drawing.slack !== lead;
  const headings = ["rank", "state", "score", "visits", "trajectories", "representative", ...(hasStays ? ["stay"] : [])];
  const unlisted = chosen - states.filter(({ rank }) => rank <= chosen).length;
  return [
    html(
      "p",
      { id: "cut" },
      sentence,
      nearFloor && ` The nearest state is ${number(drawing.slack)} from the minimum score.`,
      drawing.closeCut && badge("close", "close"),
    ),
    fill(table(headings, texts, html("tbody", {}, rows)), { id: "ranking" }, []),
    unlisted > 0 && soft(`Not listed: ${counted(unlisted, "chosen state")}.`),
  ];
}

// A response's tokens, each coloured by its gap. The colour is full at `fullGap` nats.
function tokenRun({ tokens, tokensLeftOut }, fullGap) {
  const token = ({ text, gap }) => {
    if (gap === null) return html("span", { class: "token masked", title: `"${text}" is not scored` }, text);
    const style = `background: ${scoreColour(gap, fullGap, COLOUR.card, 60)}`;
    return html("span", { class: "token", title: `"${text}": gap ${signed(gap)}`, style }, text);
  };
  const run = html("div", { class: "tokens" }, records(tokens).map(token), tokensLeftOut > 0 && ` and ${counted(tokensLeftOut, "more token")}`);
  return explorable(run, ".token");
}

// The tokens that move the response's disagreement most, as `explain` lists them.
function largestGaps(tokens) {
  const line = ({ text, gap, student, teacher }) => row({}, [1], [signed(gap), `"${text}"`, number(student), number(teacher)]);
  return fill(table(["gap", "token", "student", "teacher"], [1], html("tbody", {}, tokens.map(line))), { class: "scroll gaps" }, []);
}

// A long text shows its start until it is opened.
function folded(text) {
  const [MOST_LINES, MOST_CHARACTERS, SUMMARY_CHARACTERS] = [6, 500, 100];
  const [lines, characters] = [text.split("\n"), [...text]];
  if (lines.length <= MOST_LINES && characters.length <= MOST_CHARACTERS) return text;
  const start = characters.slice(0, SUMMARY_CHARACTERS).join("").replace(/\s+/g, " ");
  return html("details", {}, html("summary", {}, `${start}\u2026`), text);
}

function stories(told) {
  // One scale serves all of a task's stories. Its floor keeps gaps that are mere rounding pale.
  const responses = told.flatMap(({ student, trials }) => [student, ...trials.flatMap(({ bridge }) => bridge)]);
  const gaps = responses.flatMap(({ tokens }) => tokens.gap ?? []);
  const fullGap = gaps.reduce((largest, gap) => Math.max(largest, Math.abs(gap)), 1);
  const entry = (term, ...details) => [html("dt", {}, term), html("dd", {}, details)];
  const response = (who, said) => entry(who, said.action, tokenRun(said, fullGap));
  const story = ({ rank, state, observation, student, largest, trials }) =>
    html(
      "div",
      { class: "card story" },
      html("p", {}, html("strong", {}, `${rank}. ${state}`)),
      html(
        "dl",
        {},
        entry("Observation", observation === null ? html("span", { class: "soft" }, "not saved") : folded(observation)),
        response("Student", student),
        largest.length > 0 && entry("Largest gaps", largestGaps(largest)),
        trials.map(({ bridge, sentence }) => [bridge.map((said) => response("Teacher", said)), entry("Verdict", sentence)]),
      ),
    );
  const tint = (gap) => scoreColour(gap, 1, COLOUR.card, 60);
  return [
    html("h3", {}, "What happened there"),
    html(
      "div",
      { class: "legend" },
      swatch(tint(1), "a token that the student finds likelier"),
      swatch(tint(-1), "that the teacher does"),
      html("span", { id: "full-gap" }, `full colour: a gap of ${number(fullGap)} nats`),
    ),
    told.map(story),
  ];
}

// Agreement is never above 0, so bars hang from the top, and shorter is better.
function windowBars(name, left, { agreements, mean, length }, slots, y, colour) {
  const pitch = 92 / slots;
  const bars = agreements.map((agreement, turn) => {
    const tip = svg("title", {}, `${name} window, turn ${turn + 1}: ${agreement === null ? "no score" : `agreement ${number(agreement)}`}`);
    if (agreement === null) return fill(label(left + (turn + 0.5) * pitch, y(0) + 12, "middle", "?"), {}, [tip]);
    const height = Math.max(y(agreement) - y(0), 1);
    return svg("rect", { x: left + turn * pitch, y: y(0), width: 0.85 * pitch, height, fill: colour(turn) }, tip);
  });
  return svg(
    "g",
    { class: name },
    label(left, 11, "start", `${name} ${mean === null ? "" : number(mean)}`),
    svg("line", { class: "axis", x1: left, x2: left + 92, y1: y(0), y2: y(0) }),
    bars,
    length === 0 && label(left, 44, "start", "not played"),
    length > agreements.length && label(left, 80, "start", `${agreements.length} of ${length} turns`),
    mean !== null &&
      svg("line", { x1: left, x2: left + 92, y1: y(mean), y2: y(mean), stroke: COLOUR.ink, "stroke-dasharray": "3 2" }),
  );
}

function trialCards(trials, count, meanings, { acceptor }) {
  const windows = trials.flatMap((trial) => [trial.old, trial.new]);
  const y = scale(0, Math.min(-0.001, ...windows.flatMap(({ agreements, mean }) => [mean, ...agreements])), 17, 70);
  const cards = trials.map((trial) => {
    const slots = Math.max(trial.old.agreements.length, trial.new.agreements.length);
    return html(
      "div",
      { class: "card trial" },
      html("p", {}, html("strong", {}, trial.state || "(empty state)")),
      html("p", {}, `trajectory ${trial.trajectory}, turn ${trial.turn}`),
      explorable(
        svg(
          "svg",
          { viewBox: "0 0 200 82", role: "img", "aria-label": "Agreement in the old and the new window" },
          windowBars("old", 0, trial.old, slots, y, () => COLOUR.plain),
          windowBars("new", 106, trial.new, slots, y, (turn) => (turn < trial.bridge ? COLOUR.bridge : COLOUR.own)),
        ),
      ),
      html(
        "p",
        {},
        badge(trial.verdict, trial.verdict),
        trial.gain !== null && html("span", { class: "gain" }, ` gain\u00a0${signed(trial.gain)}`),
        trial.close && badge("close", "close"),
      ),
      soft(meanings[trial.verdict]),
    );
  });
  return [
    html("h3", {}, "Trials"),
    html(
      "div",
      { class: "legend" },
      swatch(COLOUR.plain, "original"),
      swatch(COLOUR.bridge, "teacher's bridge"),
      swatch(COLOUR.own, "continuation"),
      html("span", {}, "bar: a turn's agreement, shorter is better"),
      html("span", {}, "dashes: the mean"),
      html("span", {}, acceptor ? "gain: from the run's own acceptor" : "gain: the new mean less the old"),
    ),
    html("div", { id: "trials" }, cards),
    count > trials.length && soft(`Not drawn: ${counted(count - trials.length, "trial")} further from the margin.`),
  ];
}

// A word that a POSIX shell passes on as it is.
const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

// `explain` has the arguments that read the batch as this page did, or is null if no file holds the batch.
function undrawnAdvice(task, explain) {
  const why = "This task is not drawn, to keep the page under 10 MB.";
  if (explain === null) return html("p", {}, `${why} Save the data to a file, and \`frontier-opd explain\` can show any task.`);
  // A task with a hash has a name that the page does not hold in full, so it is asked for by its place.
  const which = task.hash === undefined ? `--task=${task.name}` : `--task-number=${task.order + 1}`;
  const command = ["frontier-opd", "explain", ...explain, which].map(shellWord).join(" ");
  return [html("p", {}, `${why} To see it, run this in the folder that holds the data:`), html("pre", {}, command)];
}

function taskView(task, { options, totals, explain }, meanings) {
  const { drawing } = task;
  const heading = html("h2", {}, `Task ${task.name}`);
  if (!drawing) return [heading, undrawnAdvice(task, explain)];
  return [
    heading,
    graph(drawing, task.chosen, totals.spread?.strong ?? 1),
    html("h3", {}, "Frontier"),
    ranking(drawing, task, options),
    drawing.stories.length > 0 && stories(drawing.stories),
    task.trials > 0 && trialCards(records(drawing.trials), task.trials, meanings, options),
  ];
}

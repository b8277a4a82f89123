// Building blocks. Text reaches the page only through append(), so it is never read as markup.

const COLOUR = Object.fromEntries(
  "plain mark good bridge own ink soft card zero warning pink olive teal brown"
    .split(" ")
    .map((name) => [name, `var(--${name})`]),
);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== null && child !== false));
  return element;
}

function refill(element, ...children) {
  element.replaceChildren();
  return fill(element, {}, children);
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Lists of records are stored as a list for each field, which is smaller.
function records(columns) {
  const fields = Object.entries(columns);
  const record = (_, index) => Object.fromEntries(fields.map(([field, values]) => [field, values[index]]));
  return Array.from({ length: fields[0]?.[1].length ?? 0 }, record);
}

const whole = (count) => count.toLocaleString("en-US");
const counted = (count, noun, plural = `${noun}s`) => `${whole(count)} ${count === 1 ? noun : plural}`;

// Scores arrive already rounded to the digits shown here. A value nearer to 0 than 0.001 is shown with an exponent,
// because three decimal places would hide the sign that decides a verdict.
function number(value) {
  if (value === null) return "\u2013";
  return value !== 0 && Math.abs(value) < 0.001 ? value.toExponential(1) : value.toFixed(3);
}
const signed = (value) => `${value > 0 ? "+" : ""}${number(value)}`;

// Blue below 0 and orange above, up to `strength` percent at `limit`.
function scoreColour(score, limit, base = COLOUR.zero, strength = 100) {
  const share = Math.round(strength * Math.min(Math.abs(score) / limit, 1));
  return `color-mix(in srgb, ${score < 0 ? COLOUR.own : COLOUR.mark} ${share}%, ${base})`;
}

const scale = (low, high, from, to) => (value) => from + ((value - low) / (high - low || 1)) * (to - from);
const badge = (kind, text) => html("span", { class: `badge ${kind}` }, text);
const soft = (...text) => html("p", { class: "soft" }, text);
const swatch = (colour, text) =>
  html("span", {}, html("span", { class: "swatch", style: `background: ${colour}` }), text);
const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
const card = (id, title, ...children) => html("section", { class: "card", id }, html("h2", {}, title), children);
const notice = (id, ...text) => html("p", { class: "card notice", id }, text);

// A line through `points`, each [x, y] or null for a hole.
function curve(points, colour) {
  // A point with no neighbours is a line of no length, which the round cap shows.
  const stroke = (point, index) => (point === null ? "" : `${points[index - 1] ? "L" : "M"}${point[0]} ${point[1]}h0`);
  const pen = { fill: "none", stroke: colour, "stroke-width": 2, "stroke-linecap": "round", "stroke-linejoin": "round" };
  return svg("path", { d: points.map(stroke).join(""), ...pen });
}

// Round values between low and high.
function ticks(low, high) {
  const rough = (high - low) / 6;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const steps = Array.from({ length: 7 }, (_, index) => (Math.ceil(low / step) + index) * step);
  return steps.filter((value) => value <= high).map((value) => Number(value.toPrecision(10)));
}

// Axes over the ranges `across` and `up`, which carry the given labels. `marks` draws with their scales.
function chart(name, across, up, marks) {
  const [x, y] = [scale(across.low, across.high, 52, 405), scale(up.low, up.high, 118, 8)];
  return svg(
    "svg",
    { class: "chart", viewBox: "0 0 420 138", role: "img", "aria-label": name },
    up.labels.map(([value, text]) => [
      svg("line", { class: "axis", x1: x(across.low), x2: x(across.high), y1: y(value), y2: y(value) }),
      label(x(across.low) - 6, y(value) + 4, "end", text),
    ]),
    across.labels.map(([value, text]) => label(x(value), 134, "middle", text)),
    marks(x, y),
  );
}

const valueAxis = (low, high) => ({ low, high, labels: ticks(low, high).map((value) => [value, String(value)]) });
const countAxis = (high) => ({ low: 0, high, labels: [0, high].map((count) => [count, whole(count)]) });

// Makes `drawing` one stop for the Tab key. The arrow keys, or a click, then go through its parts that have a
// tooltip, and the tooltip's text is shown below. Enter follows a part that is a link.
function explorable(drawing, selector = ":has(> title)") {
  const parts = [...drawing.querySelectorAll(selector)];
  const readout = html("p", { class: "readout", "aria-live": "polite" });
  let current = -1;
  function show(index) {
    if (!parts[index]) return;
    parts[current]?.classList.remove("current");
    const part = parts[(current = index)];
    part.classList.add("current");
    readout.textContent = part.getAttribute("title") ?? part.querySelector("title").textContent;
  }
  function keydown(event) {
    if (event.altKey || event.metaKey || event.ctrlKey) return;
    if (event.key === "Enter") parts[current]?.dispatchEvent(new MouseEvent("click", { bubbles: true }));
    const index = { ArrowRight: current + 1, ArrowLeft: current - 1, Home: 0, End: parts.length - 1 }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    show(index);
    parts[current]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  const click = ({ target }) => show(parts.findIndex((part) => part.contains(target)));
  const focus = () => show(Math.max(current, 0));
  // An SVG element that listens for focus is a tab stop of its own in some browsers, so a box around it listens.
  const box = { class: "scroll explorable", tabindex: parts.length > 0 ? 0 : null, keydown, click, focus };
  return [html("div", box, drawing), readout];
}

// `texts` lists the indices of the columns that hold text. Those are aligned on the left.
function table(headings, texts, body) {
  const heading = (name, column) => html("th", { class: texts.includes(column) ? "text" : null }, name);
  return html("div", { class: "scroll" }, html("table", {}, html("thead", {}, html("tr", {}, headings.map(heading))), body));
}

function row(attributes, texts, cells) {
  return html(
    "tr",
    attributes,
    cells.map((cell, column) => html("td", { class: texts.includes(column) ? "text" : null }, cell)),
  );
}

// Appended to a report, with a test's `probe`. Leaves what it returns, and any script error, for --dump-dom.

const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((element) => element.textContent);
const text = (selector) => document.querySelector(selector).textContent;
// Each row of the tables under `selector`, with a bar between its cells.
const cells = (selector) => all(`${selector} tbody tr`).map((row) => [...row.cells].map((cell) => cell.textContent).join("|"));

function enter(selector, value, event = "input") {
  const control = document.querySelector(selector);
  control.value = value;
  control.dispatchEvent(new Event(event));
}

// Does something that changes the page's address, and waits until the page has followed.
const navigate = (act) => new Promise((done) => (addEventListener("hashchange", done, { once: true }), act()));
const visit = (hash) => navigate(() => (location.hash = hash));
const press = (key) => document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));

// Opens each task on the list's page, and returns what `look` sees there.
async function eachTask(look) {
  const seen = [];
  for (const index of all("#list tbody a").keys()) {
    await navigate(() => all("#list tbody a")[index].click());
    seen.push(look());
  }
  return seen;
}

async function finish(probe) {
  let found = null;
  try {
    // Until the page has loaded, a new address takes the place of the old one in the history.
    await new Promise((loaded) => addEventListener("load", () => setTimeout(loaded)));
    found = await probe();
  } catch (error) {
    errors.push(String(error));
  }
  const drawn = document.querySelector("main")?.innerHTML ?? "";
  if (/NaN|undefined|Infinity|\[object/.test(drawn)) errors.push(`a value was lost: ${drawn.match(/.{0,80}(NaN|undefined|Infinity|\[object)/)[0]}`);
  if (performance.getEntriesByType("resource").length > 0) errors.push("the page fetched something");
  document.body.replaceChildren(`RESULT ${JSON.stringify({ found, errors }).replace(/[<>&\u00a0]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`)} END`);
}

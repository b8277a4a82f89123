// The page. Its address alone says what is on screen, so links, Back and Forward all work alike.

const PRODUCT_TITLE = "frontier-opd report";

// The steps that `name`, from the page's address, can mean. A step's name includes parent folders only when that tells
// it from another step, so `step-1` in one report may be `run-a/step-1` in the next. Either matches the other.
function stepsNamed(steps, name) {
  const exact = steps.filter((step) => step.name === name);
  return exact.length > 0 ? exact : steps.filter((step) => step.name.endsWith(`/${name}`) || name.endsWith(`/${step.name}`));
}

// Whether `task` is the one that an address asks for.
function isAsked(task, asked) {
  return asked.has("hash") ? String(task.hash) === asked.get("hash") : isNamed(task, asked.get("task"));
}

const listedTask = (step, asked) => (asked.has("task") ? step.batch?.listed.find((task) => isAsked(task, asked)) : undefined);

// The links to the neighbouring steps keep the open task only if that step has it too.
function stepLinks(steps, step, asked) {
  const index = steps.indexOf(step);
  const link = (other, text) =>
    other !== undefined && html("a", { href: address(other, listedTask(other, asked)) }, text(other.name));
  return [
    html("a", { href: "#" }, "All steps"),
    link(steps[index - 1], (name) => `\u2190 ${name}`),
    link(steps[index + 1], (name) => `${name} \u2192`),
  ];
}

function unfinishedNotice({ unfinished, batch }) {
  if (!unfinished) return false;
  const shown = batch === null ? "" : " Its trials and verdicts below are only those so far.";
  return notice("unfinished", `This step has not finished.${shown} Make the report again when it has.`);
}

// A view has its elements, and a function `open` that shows what an address asks for within it.
function stepView(step, { steps, meanings, isRun }) {
  const nav = isRun && html("nav", {});
  const showLinks = (asked) => isRun && refill(nav, stepLinks(steps, step, asked));
  const heading = html("h1", {}, step.name === "" ? "Frontier report" : `Frontier report: ${step.name}`);
  const { batch } = step;
  if (batch === null) {
    const why = "This step is not drawn, to keep the page under 10 MB. Make a report of it alone.";
    return { elements: [nav, heading, unfinishedNotice(step), !step.playing && notice("left-out", why)], open: showLinks };
  }
  const tasks = batch.listed.map((task, index) => ({ ...task, drawing: batch.drawn[index] }));
  const unlisted = batch.totals.tasks - tasks.length;
  const { list, mark } = taskList(tasks, unlisted, step);
  const view = html("section", { class: "card", id: "task", tabindex: -1 });

  function absent(name) {
    const where = step.name === "" ? "this report" : step.name;
    if (unlisted === 0) return `There is no task "${name}" in ${where}.`;
    return `The task "${name}" is not listed in ${where}. It may be one of the ${whole(unlisted)} left off the page.`;
  }

  function open(asked) {
    const name = asked.get("task");
    const task = name === null ? tasks[0] : tasks.find((other) => isAsked(other, asked));
    mark(task);
    refill(view, task ? taskView(task, batch, meanings) : name !== null && notice("absent", absent(name)));
    showLinks(asked);
    if (name === null) return;
    view.focus({ preventScroll: true });
    const { top } = view.getBoundingClientRect();
    if (top < 0 || top > innerHeight - 200) view.scrollIntoView();
  }

  const elements = [
    nav,
    html("header", {}, heading, unfinishedNotice(step), batchSummary(batch)),
    html("div", { class: "cards" }, spreadCard(batch.totals), verdictCard(batch.totals), marginCard(batch.totals, batch.options)),
    html("div", { id: "tasks" }, list, view),
  ];
  return { elements, open };
}

// Says why an address leads to the overview, if it asked for something else.
function strayLink(steps, asked) {
  const links = (found) => found.map((step) => [" ", html("a", { href: address(step, listedTask(step, asked)) }, step.name)]);
  if (asked.has("step")) {
    const [name, alike] = [asked.get("step"), stepsNamed(steps, asked.get("step"))];
    if (alike.length === 0) return notice("absent", `There is no step "${name}" in this report.`);
    return notice("absent", `Several steps are called "${name}":`, links(alike));
  }
  if (!asked.has("task")) return false;
  const having = steps.filter((step) => listedTask(step, asked));
  const found = having.length === 0 ? "No step lists that task." : "These steps have it:";
  return notice("absent", `The link names the task "${asked.get("task")}", but no step. ${found}`, links(having));
}

function overview(report) {
  const message = html("div", {});
  const elements = [message, report.isRun ? runView(report) : html("a", { href: "#" }, "Open this report")];
  return { elements, open: (asked) => refill(message, strayLink(report.steps, asked)) };
}

// Notes where the reader is on the page, and returns a function that goes back there.
function rememberPlace() {
  const [top, focused] = [scrollY, document.activeElement];
  const boxes = [...document.querySelectorAll(".scroll")].map((box) => [box, box.scrollLeft, box.scrollTop]);
  return () => {
    focused.focus({ preventScroll: true });
    boxes.forEach(([box, left, down]) => box.scrollTo(left, down));
    scrollTo(0, top);
  };
}

function showReport(report) {
  const main = html("main", {});
  const footer = `frontier-opd ${report.version}. That a bridge was accepted says nothing of task success.`;
  document.body.append(main, html("footer", {}, footer));
  // Views are kept once made, each with the reader's place in it. The overview's key is undefined.
  const views = new Map();
  let shown = null;

  function askedStep(asked) {
    const { steps, isRun } = report;
    if (!asked.has("step")) return isRun ? undefined : steps[0];
    const found = stepsNamed(steps, asked.get("step"));
    return found.length === 1 ? found[0] : undefined;
  }

  function follow() {
    const asked = new URLSearchParams(location.hash.slice(1));
    const step = askedStep(asked);
    if (!views.has(step)) views.set(step, step === undefined ? overview(report) : stepView(step, report));
    const view = views.get(step);
    if (view !== shown) {
      if (shown !== null) shown.goBack = rememberPlace();
      shown = view;
      refill(main, view.elements);
      if (view.goBack) view.goBack();
      else scrollTo(0, 0);
    }
    view.open(asked);
    document.title = [step && asked.get("task"), step?.name, PRODUCT_TITLE].filter(Boolean).join(" \u00b7 ");
  }

  history.scrollRestoration = "manual";
  addEventListener("hashchange", follow);
  // A link to what is already open changes no address, but must still bring it on screen.
  main.addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && follow());
  follow();
}

showReport(JSON.parse(document.getElementById("data").textContent));

// The page. Its address alone says what is on screen, so links, Back and Forward all work alike.

const notice = (id, text) => html("p", { class: "card notice", id }, text);

function stepLinks(steps, step, task) {
  const index = steps.indexOf(step);
  const link = (other, text) => other !== undefined && html("a", { href: address(other, task) }, text(other.name));
  return [
    html("a", { href: "#" }, "All steps"),
    link(steps[index - 1], (name) => `\u2190 ${name}`),
    link(steps[index + 1], (name) => `${name} \u2192`),
  ];
}

// Returns a step's elements, and a function that opens the task that an address asks for.
function stepView(step, { steps, meanings }) {
  const inRun = steps.length > 1;
  const nav = html("nav", {}, inRun && stepLinks(steps, step));
  const { batch } = step;
  if (batch === null) {
    const why = `${step.name} is not drawn, to keep the page under 10 MB. Make a report of that step alone.`;
    return { elements: [nav, notice("left-out", why)], open: () => {} };
  }
  const tasks = batch.listed.map((task, index) => ({ ...task, drawing: batch.drawn[index] }));
  const unlisted = batch.totals.tasks - tasks.length;
  const { list, mark } = taskList(tasks, unlisted, inRun ? step : undefined);
  const view = html("section", { class: "card", id: "task", tabindex: -1 });

  function absent(name) {
    const where = inRun ? step.name : "this report";
    if (unlisted === 0) return `There is no task "${name}" in ${where}.`;
    return `The task "${name}" is not listed in ${where}. It may be one of the ${whole(unlisted)} left off the page.`;
  }

  function open(asked) {
    const [name, hash] = [asked.get("task"), asked.get("hash")];
    const isAsked = (task) => (hash === null ? isNamed(task, name) : String(task.hash) === hash);
    const task = name === null ? tasks[0] : tasks.find(isAsked);
    mark(task);
    refill(view, task ? taskView(task, batch, meanings) : name !== null && notice("absent", absent(name)));
    refill(nav, inRun && stepLinks(steps, step, { name: name ?? undefined, hash: hash ?? undefined }));
    if (name === null) return;
    view.focus({ preventScroll: true });
    const { top } = view.getBoundingClientRect();
    if (top < 0 || top > innerHeight - 200) view.scrollIntoView();
  }

  const elements = [
    inRun && nav,
    batchHeading(batch, inRun ? `Frontier report: ${step.name}` : "Frontier report"),
    html("div", { class: "cards" }, spreadCard(batch.totals), verdictCard(batch.totals), marginCard(batch.totals, batch.options)),
    html("div", { id: "tasks" }, list, view),
  ];
  return { elements, open };
}

function showReport(report) {
  const { steps } = report;
  const main = html("main", {});
  const footer = `frontier-opd ${report.version}. Acceptance says that agreement did not fall. It says nothing of task success.`;
  document.body.append(main, html("footer", {}, footer));
  let shown = {};

  function follow() {
    const asked = new URLSearchParams(location.hash.slice(1));
    const name = asked.get("step");
    const step = steps.length === 1 ? steps[0] : steps.find((other) => other.name === name);
    if (step === undefined) {
      shown = {};
      refill(main, name !== null && notice("absent", `There is no step "${name}" in this report.`), runView(report));
      return;
    }
    if (step !== shown.step) {
      shown = { step, ...stepView(step, report) };
      refill(main, shown.elements);
      scrollTo(0, 0);
    }
    shown.open(asked);
  }

  addEventListener("hashchange", follow);
  // A link to what is already open changes no address, but must still bring it on screen.
  main.addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && follow());
  follow();
}

showReport(JSON.parse(document.getElementById("data").textContent));

// The list from which a task is opened.

const PAGE_ROWS = 20;

// The start that all the names share, up to a separator, if it is long enough to be in the way.
function commonStart(names) {
  const length = names.reduce((least, name) => Math.min(least, sharedStart(names[0], name)), Infinity);
  const start = names.length > 1 ? names[0].slice(0, length).replace(/[^/\\ _:.-]*$/, "") : "";
  return start.length >= 20 && !names.includes(start) ? start : "";
}

// `tasks` are sorted so that those with the closest decisions come first. Returns the list, and a function that marks a
// task as the open one.
function taskList(tasks, unlisted, step) {
  const inFileOrder = tasks.toSorted((a, b) => a.order - b.order);
  const start = commonStart(tasks.map((task) => task.name));
  const [body, position] = [html("tbody", {}), html("span", { class: "soft", id: "position" })];
  let [page, open] = [0, null];
  const turn = (by) => () => ((page += by), draw());
  const restart = () => ((page = 0), draw());
  const back = html("button", { click: turn(-1) }, "Previous");
  const forth = html("button", { click: turn(1), id: "next" }, "Next");
  const openBestMatch = ({ key }) => key === "Enter" && body.querySelector("a")?.click();
  const search = html("input", {
    type: "search",
    placeholder: "Find a task",
    "aria-label": "Find a task",
    input: restart,
    keydown: openBestMatch,
  });
  const onlyAlike = html("p", { class: "soft", id: "only-alike" });
  const order = html(
    "select",
    { "aria-label": "Order", change: restart },
    html("option", {}, "closest first"),
    html("option", {}, "file order"),
  );
  const found = () => matching(order.selectedIndex === 0 ? tasks : inFileOrder, search.value);

  function taskRow(task) {
    const name = start === "" ? task.name : `\u2026${task.name.slice(start.length)}`;
    return row(
      { class: task.drawing ? null : "out", "aria-current": task === open ? "true" : null },
      [0],
      [
        html("a", { class: "name", href: address(step, task) }, name || "(empty name)"),
        number(task.distance),
        task.trials > 0 ? `${task.accepted} of ${task.trials}` : number(null),
        task.close > 0 && badge("close", String(task.close)),
      ],
    );
  }

  function noMatch() {
    if (unlisted > 0) return `Not among the listed tasks. It may be one of the ${whole(unlisted)} left off the page.`;
    const shortened = tasks.some((task) => task.name.includes("\u2026"));
    return shortened ? "No match. Long names are shortened here: try the whole name." : "No task matches";
  }

  function draw() {
    const shown = found();
    const [first, end] = [page * PAGE_ROWS, Math.min((page + 1) * PAGE_ROWS, shown.length)];
    refill(body, shown.slice(first, end).map(taskRow));
    position.textContent = shown.length > 0 ? `${whole(first + 1)} to ${whole(end)} of ${whole(shown.length)}` : noMatch();
    const typed = search.value.trim();
    const mayBeLeftOff = unlisted > 0 && typed !== "" && shown.length > 0 && !isNamed(shown[0], typed);
    const warning = `No listed task has exactly this name. It may be one of the ${whole(unlisted)} left off the page.`;
    onlyAlike.textContent = mayBeLeftOff ? warning : "";
    [back.disabled, forth.disabled] = [page === 0, end === shown.length];
  }

  function mark(task) {
    open = task;
    const index = found().indexOf(task);
    if (index >= 0) page = Math.floor(index / PAGE_ROWS);
    draw();
  }

  const list = card(
    "list",
    "Tasks",
    html("div", { class: "controls" }, search, order),
    onlyAlike,
    table(["task", "distance", "accepted", "close"], [0], body),
    html("div", { class: "controls" }, back, position, forth),
    soft("Distance: the least change of a score, in nats a token, that would turn one of the task's decisions."),
  );
  return { list, mark };
}

// Showing names so that they can be told apart, finding them, and linking to them. See names.rs.

// The 32-bit FNV-1a hash of a name's UTF-8.
function hashOf(name) {
  return new TextEncoder().encode(name).reduce((hash, byte) => Math.imul(hash ^ byte, 0x01000193), 0x811c9dc5) >>> 0;
}

// Whether `task` has this name. If the page does not hold the task's id as it is, as when it was shortened, the task
// has a hash of the id, and the hashes are compared instead.
const isNamed = (task, name) => (task.hash === undefined ? task.name === name : task.hash === hashOf(name));

// The page's address names what is open, so that it can be passed on, and still holds when the report is made again.
function address(step, task) {
  const parts = { step: step.name || undefined, task: task?.name, hash: task?.hash };
  return `#${new URLSearchParams(Object.entries(parts).filter(([, value]) => value !== undefined))}`;
}

function sharedStart(a, b) {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length += 1;
  return length;
}

// Shortens each name to about `width` characters. The part that is kept includes the first character at which the name
// differs from the one most like it.
function shortNames(names, width) {
  const spelt = names.map((name) => [...name]);
  return spelt.map((name) => {
    if (name.length <= width) return name.join("");
    const differs = Math.max(0, ...spelt.filter((other) => other !== name).map((other) => sharedStart(name, other)));
    const start = differs < width - 2 ? 0 : Math.min(differs - 2, name.length - width + 1);
    const end = start + width - 1;
    return `${start > 0 ? "\u2026" : ""}${name.slice(start, end).join("")}${end < name.length ? "\u2026" : ""}`;
  });
}

// The tasks that match what was typed, with the one of exactly that name first.
function matching(tasks, typed) {
  const wanted = typed.trim();
  const lower = wanted.toLowerCase();
  const closeness = (task) => {
    const name = task.name.trim().toLowerCase();
    if (isNamed(task, wanted) || isNamed(task, typed)) return 3;
    if (name === lower) return 2;
    const kept = name.split("\u2026");
    return Number(name.includes(lower) || (kept.length > 1 && kept.every((part) => lower.includes(part))));
  };
  if (wanted === "") return tasks;
  const scored = tasks.map((task) => ({ task, closeness: closeness(task) })).filter((found) => found.closeness > 0);
  return scored.sort((a, b) => b.closeness - a.closeness).map((found) => found.task);
}

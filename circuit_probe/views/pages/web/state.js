// Everything that the reader has chosen. A *field* is one choice, kept as a string in `state` and
// mirrored in the URL. A *view* is a function that draws part of the page from some fields.

const state = { hover: "" }; // The token under the pointer, which is not worth a link.
const fields = new Map();
const views = [];

// Declares a field. `allowed` is a list or a test. A URL with any other value gets the initial one.
// `shownIn` is the id of the element that comes into view when a link or `go` sets the field.
function field(name, initial, allowed, shownIn) {
  fields.set(name, { initial, shownIn, allows: Array.isArray(allowed) ? (value) => allowed.includes(value) : allowed });
}

// `draw` runs at the start, and whenever one of the named fields changes.
const view = (names, draw) => views.push({ names, draw });

function update(changes, historyMethod = "replaceState") {
  const changed = Object.keys(changes).filter((name) => state[name] !== changes[name]);
  Object.assign(state, changes);
  for (const { names, draw } of views) if (names.some((name) => changed.includes(name))) draw();
  // Browsers limit how often a URL may change, so a key that is held down waits for its release.
  if (changed.some((name) => fields.has(name)) && !window.event?.repeat) mirror(historyMethod);
}

// A choice that Back undoes, and whose result comes into view.
function go(changes) {
  update(changes, "pushState");
  revealResult(Object.keys(changes).filter((name) => changes[name] !== ""));
}

// Scrolls only if the start of the element is off the screen, or nearly so.
function reveal(node) {
  const { top, height } = node.getBoundingClientRect();
  if (top < 0 || top + Math.min(height, 160) > innerHeight) node.scrollIntoView();
}

function revealResult(names) {
  const target = names.map((name) => byId(fields.get(name)?.shownIn)).find(Boolean);
  if (target) reveal(target);
}

function mirror(historyMethod = "replaceState") {
  const chosen = [...fields].filter(([name, { initial }]) => state[name] !== initial);
  const query = String(new URLSearchParams(chosen.map(([name]) => [name, state[name]])));
  document.body.dataset.view = query; // A saved page has lost its URL.
  if (location.protocol !== "about:" && location.hash.slice(1) !== query) history[historyMethod](null, "", `#${query}`);
}

function restore(query) {
  const [given, before] = [new URLSearchParams(query), { ...state }];
  for (const [name, { initial, allows }] of fields) {
    state[name] = given.has(name) && allows(given.get(name)) ? given.get(name) : initial;
  }
  for (const { draw } of views) draw();
  mirror();
  // Of several, the field declared last is the most particular. A table's, with a dot, come after.
  const changed = [...fields].filter(([name, { initial }]) => ![initial, before[name]].includes(state[name])).map(([name]) => name);
  revealResult(changed.reverse().sort((a, b) => a.includes(".") - b.includes(".")));
}

function start() {
  restore(location.hash.slice(1) || document.body.dataset.view);
  addEventListener("hashchange", () => restore(location.hash.slice(1)));
  addEventListener("keyup", () => mirror());
}

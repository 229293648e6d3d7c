// Everything that the reader has chosen. A *field* is one choice, kept as a string in `state` and
// mirrored in the URL. A *view* is a function that draws part of the page from some fields.

const state = { hover: "" }; // The token under the pointer, which is not worth a link.
const fields = new Map(); // The one changed last comes last, here and in the URL.
const views = [];
let keyIsHeld = false;

// Declares a field. `allowed` is a list or a test. A URL with any other value gets the initial one.
// `shownIn` is the id of the element that comes into view when a link or `go` sets the field.
function field(name, initial, allowed, shownIn) {
  fields.set(name, { initial, shownIn, allows: Array.isArray(allowed) ? (value) => allowed.includes(value) : allowed });
}

// `draw` runs at the start, and whenever one of the named fields changes.
const view = (names, draw) => views.push({ names, draw });

function moveLast(name) {
  const declared = fields.get(name);
  if (fields.delete(name)) fields.set(name, declared);
}

// A change that is still under way, such as a slider's while it is dragged.
function preview(changes) {
  const changed = Object.keys(changes).filter((name) => state[name] !== changes[name]);
  Object.assign(state, changes);
  changed.forEach(moveLast);
  for (const { names, draw } of views) if (names.some((name) => changed.includes(name))) draw();
}

// A step that Back undoes. Browsers limit how often a URL may change, so a held key is one step.
function update(changes) {
  preview(changes);
  if (!keyIsHeld) mirror("pushState");
}

// A step whose result comes into view.
function go(changes) {
  update(changes);
  return revealResult(Object.keys(changes).filter((name) => changes[name] !== ""));
}

// A link's step, which takes the focus along. One that only closes something leads to the panel.
const follow = (changes) => focusOn(go(changes) ?? byId("detail"));

function focusOn(target) {
  const start = target?.querySelector("h3, summary") ?? target;
  if (start && start.tabIndex < 0) start.tabIndex = -1;
  start?.focus({ preventScroll: true });
}

// Shows where the last of these fields is drawn. Beside a figure, what is chosen there stays in sight.
// With `fromTop`, as for a link, that part of the page starts at the top of the window.
function revealResult(names, fromTop) {
  const target = names.map((name) => byId(fields.get(name)?.shownIn)).findLast(Boolean);
  if (!target) return null;
  if (fromTop) (target.id === "detail" ? target.parentNode : target).scrollIntoView();
  const chosen = [...(target.id === "detail" ? target.parentNode.querySelectorAll(':is(.drawing, .map) [aria-pressed="true"]') : [])];
  const node = chosen.find((each) => each === document.activeElement) ?? chosen[0];
  if (node) {
    const covered = getComputedStyle(target).bottom === "0px" ? target.offsetHeight : 0;
    const { top, bottom } = node.getBoundingClientRect();
    if (top < 0 || bottom > innerHeight - covered) scrollBy(0, top - (innerHeight - covered) / 3);
  }
  const { top, height } = target.getBoundingClientRect();
  const below = top + Math.min(height, node ? 160 : 300) - innerHeight;
  if (top < 0 || below > 1) scrollBy(0, node && top > 0 ? below : top - 8);
  return target;
}

function mirror(historyMethod) {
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
  const named = [...given.keys()].filter((name) => fields.has(name) && state[name] === given.get(name));
  named.forEach(moveLast);
  for (const { draw } of views) draw();
  mirror("replaceState");
  focusOn(revealResult(named.filter((name) => state[name] !== before[name]), true));
}

function start() {
  restore(location.hash.slice(1) || document.body.dataset.view);
  addEventListener("hashchange", () => restore(location.hash.slice(1)));
  addEventListener("keydown", (event) => (keyIsHeld = event.repeat), true);
  for (const end of ["keyup", "blur"]) addEventListener(end, () => keyIsHeld && ((keyIsHeld = false), update({})));
}

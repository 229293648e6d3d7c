// Controls. Each writes one field of the state and shows it; none keeps a value of its own.

// A drop-down list. `options` is a list of [value, label]; a choice also sets the fields in `resets`.
function picker(name, options, initial = options[0][0], resets = {}, shownIn) {
  field(name, initial, options.map(([value]) => value), shownIn);
  // A list would collapse a run of spaces, unless they are of the kind that does not break.
  show(name, ...options.map(([value, label]) => element("option", { value }, label.replace(/ (?= )/g, "\u00a0"))));
  byId(name).addEventListener("change", () => update({ ...resets, [name]: byId(name).value }));
  view([name], () => (byId(name).value = state[name]));
}

// A slider over `values`, which count `noun`s. `also(value)` gives other fields that must change.
// A drag is one step for Back.
function slider(name, values, initial, noun, also = () => ({})) {
  const input = byId(name);
  field(name, initial, values, "circuit");
  input.max = values.length - 1;
  input.addEventListener("input", () => preview({ ...also(values[input.value]), [name]: values[input.value] }));
  input.addEventListener("change", () => update({}));
  view([name], () => ([input.value, input.ariaValueText] = [values.indexOf(state[name]), counted(Number(state[name]), noun)]));
}

// `changes()` gives the fields that it sets.
function link(text, changes) {
  const button = element("button", { type: "button", class: "link" }, text);
  button.addEventListener("click", () => follow(changes()));
  return button;
}

function checkbox(name, initial, shownIn) {
  field(name, initial ? "1" : "0", ["0", "1"], shownIn);
  byId(name).addEventListener("change", () => update({ [name]: byId(name).checked ? "1" : "0" }));
  view([name], () => (byId(name).checked = state[name] === "1"));
}

// One tab stop for a grid of buttons; the arrow keys move within it, and choose as they go.
// `choose(index, apply)` is given `go` for a click and `update` for an arrow key.
function arrowKeys(items, columns, choose) {
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  items.forEach((item, index) => {
    item.addEventListener("click", () => choose(index, go));
    item.addEventListener("keydown", (event) => {
      const next = { Home: 0, End: items.length - 1 }[event.key] ?? index + moves[event.key];
      if (items[next] && !event.altKey && !event.metaKey) {
        event.preventDefault();
        items[next].focus();
        choose(next, update);
      }
    });
  });
}

// One tab stop for the items of a picture. An arrow key moves to the nearest item in its direction
// on the screen, and Enter, Space or a click calls `choose(index)`.
function spatialKeys(items, choose) {
  const directions = { ArrowLeft: ["x", -1], ArrowRight: ["x", 1], ArrowUp: ["y", -1], ArrowDown: ["y", 1] };
  const centre = (item) => (({ x, y, width, height }) => ({ x: x + width / 2, y: y + height / 2 }))(item.getBoundingClientRect());

  function nearest(item, [axis, sign]) {
    const [from, other] = [centre(item), axis === "x" ? "y" : "x"];
    const ahead = items.map((each) => [each, centre(each)]).filter(([, to]) => sign * (to[axis] - from[axis]) > 2);
    const distance = ([, to]) => Math.abs(to[axis] - from[axis]) + (axis === "x" ? 4 : 0.6) * Math.abs(to[other] - from[other]);
    return ahead.sort((a, b) => distance(a) - distance(b))[0]?.[0];
  }

  items.forEach((item, index) => {
    item.tabIndex = index ? -1 : 0;
    item.addEventListener("click", () => choose(index));
    item.addEventListener("focus", () => items.forEach((each) => (each.tabIndex = each === item ? 0 : -1)));
    item.addEventListener("keydown", (event) => {
      if (event.altKey || event.metaKey) return;
      if (event.key in directions) nearest(item, directions[event.key])?.focus();
      else if (["Enter", " "].includes(event.key)) choose(index);
      else return;
      event.preventDefault();
    });
  });
}

function markChosen(items, chosen) {
  items.forEach((item, index) => {
    item.tabIndex = index === Math.max(chosen, 0) ? 0 : -1;
    item.setAttribute("aria-pressed", index === chosen);
  });
}

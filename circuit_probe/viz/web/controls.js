// Controls. Each writes one field of the state and shows it; none keeps a value of its own.

// A drop-down list. `options` is a list of [value, label]; a choice also sets the fields in `resets`.
function picker(name, options, initial = options[0][0], resets = {}) {
  field(name, initial, options.map(([value]) => value));
  show(name, ...options.map(([value, label]) => element("option", { value }, label)));
  byId(name).addEventListener("change", () => update({ ...resets, [name]: byId(name).value }));
  view([name], () => (byId(name).value = state[name]));
}

function checkbox(name, initial) {
  field(name, initial ? "1" : "0", ["0", "1"]);
  byId(name).addEventListener("change", () => update({ [name]: byId(name).checked ? "1" : "0" }));
  view([name], () => (byId(name).checked = state[name] === "1"));
}

// One tab stop for a whole group of items; the arrow keys move within it.
function arrowKeys(items, columns, choose) {
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  items.forEach((item, index) => {
    item.addEventListener("click", () => choose(index));
    item.addEventListener("keydown", (event) => {
      const next = { Home: 0, End: items.length - 1 }[event.key] ?? index + moves[event.key];
      if (items[next] && !event.altKey && !event.metaKey) {
        event.preventDefault();
        items[next].focus();
        choose(next);
      }
    });
  });
}

function markChosen(items, chosen) {
  items.forEach((item, index) => {
    item.tabIndex = index === Math.max(chosen, 0) ? 0 : -1;
    item.setAttribute("aria-pressed", index === chosen);
  });
}

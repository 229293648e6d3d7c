// Small helpers. Text enters the page only as text nodes, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function fixed(value, digits = 3) {
  return value === null ? "n/a" : value.toFixed(digits).replace(/^-(?=[0.]+$)/, "");
}

function visible(token) {
  const marks = { " ": "␣", "\n": "↵", "\t": "⇥" };
  const escaped = (character) => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0");
  return token.replace(/[\p{Cc} \u202a-\u202e\u2066-\u2069]/gu, (c) => marks[c] ?? escaped(c));
}

// Points along matplotlib's viridis, which reads the same to colour-blind eyes.
const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];

function viridis(value) {
  const place = Math.min(Math.max(value, 0), 1) * (VIRIDIS.length - 1);
  const low = Math.min(Math.floor(place), VIRIDIS.length - 2);
  return VIRIDIS[low].map((from, i) => Math.round(from + (VIRIDIS[low + 1][i] - from) * (place - low)));
}

// One tab stop for a whole group of items; the arrow keys move within it.
function roving(items, columns, choose) {
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  items.forEach((item, index) => {
    item.addEventListener("focus", () => choose(index));
    item.addEventListener("click", () => choose(index));
    item.addEventListener("keydown", (event) => {
      const ends = { Home: 0, End: items.length - 1 };
      const next = items[ends[event.key] ?? index + moves[event.key]];
      if (next) {
        event.preventDefault();
        next.focus();
      }
    });
  });
}

function markChosen(items, chosen) {
  items.forEach((item, index) => {
    item.tabIndex = index === chosen ? 0 : -1;
    item.setAttribute("aria-pressed", index === chosen);
  });
}

function simpleTable(header, rows) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, ...rows.map((cells) => line("td", cells)));
  return element("table", {}, element("thead", {}, line("th", header)), body);
}

const tokenChip = (token) => element("code", {}, visible(token));

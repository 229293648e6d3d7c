// Tables that open, sort and download.

const MOST_ROWS = 1000; // More would make the page slow. A download has every row.
// Columns that are downloaded but not shown, since a label or a token says the same.
const REPEATS_ANOTHER = /^(source_)?(layer|head)$|^site$|_id$/;

const kindsOf = (name) => Object.fromEntries(data.tables[name].columns);

const unpacked = ({ columns, rows }) => rows.map((row) => Object.fromEntries(columns.map(([column], i) => [column, row[i]])));
const records = (name) => (data.tables[name] ? unpacked(data.tables[name]) : []);

function cell(value, kind) {
  if (isMissing(value)) return kind === "float" ? "n/a" : "";
  if (kind === "token") return tokenChip(value);
  if (typeof value === "string") return element("span", { class: value.length > 30 ? "prose" : "" }, excerpt(value, 140));
  if (typeof value === "boolean") return value ? "yes" : "no";
  return kind === "float" ? fixed(value) : String(value);
}

// An order is a column's name, after a minus if descending. Missing values go last either way.
function sorted(rows, order) {
  const [column, direction] = order.startsWith("-") ? [order.slice(1), -1] : [order, 1];
  const words = new Intl.Collator("en", { numeric: true });
  return [...rows].sort(({ [column]: a }, { [column]: b }) => {
    if (isMissing(a) || isMissing(b)) return isMissing(a) - isMissing(b);
    return direction * (typeof a === "string" ? words.compare(a, b) : a - b);
  });
}

// `rows()` may depend on the fields in `follows`. `chooses` is a field that the first column sets.
function dataTable(name, kinds, rows, { follows = [], chooses } = {}) {
  const section = document.querySelector(`[data-table="${name}"]`);
  const [sort, open] = [`sort.${name}`, `open.${name}`];
  const labelled = "label" in kinds;
  const columns = Object.keys(kinds).filter((column) => !(labelled ? REPEATS_ANOTHER : /_id$/).test(column));
  field(sort, "", columns.flatMap((column) => [column, `-${column}`]));
  field(open, section.dataset.open, ["0", "1"]);

  const headers = columns.map((column) => {
    const header = element("th", { scope: "col" }, element("button", { type: "button" }, column));
    header.addEventListener("click", () => update({ [sort]: state[sort] === `-${column}` ? column : `-${column}` }));
    return header;
  });
  const body = element("tbody");
  const ofEdges = ["source_label", "source"].includes(columns[0]);
  const head = element("thead", {}, element("tr", {}, ...headers));
  section.querySelector(".scroll").replaceChildren(element("table", { class: ofEdges ? "of-edges" : "" }, head, body));
  section.querySelector("summary").addEventListener("click", (event) => {
    event.preventDefault();
    update({ [open]: section.open ? "0" : "1" });
  });
  section.querySelector(".download").addEventListener("click", () => download(name, kinds, sorted(rows(), state[sort])));

  function line(row) {
    const cells = columns.map((column) => cell(row[column], kinds[column]));
    if (!chooses) return element("tr", {}, ...cells.map((content) => element("td", {}, content)));
    cells[0] = element("button", { type: "button", class: "link" }, cells[0]);
    const key = String(row[columns[0]]);
    const node = element("tr", { "data-key": key }, ...cells.map((content) => element("td", {}, content)));
    node.addEventListener("click", () => update({ [chooses]: key, token: "" }));
    return node;
  }

  view([sort, open, ...follows], () => {
    section.open = state[open] === "1";
    const all = section.open ? sorted(rows(), state[sort]) : [];
    headers.forEach((header, i) => {
      header.ariaSort = { [columns[i]]: "ascending", [`-${columns[i]}`]: "descending" }[state[sort]] ?? null;
    });
    body.replaceChildren(...all.slice(0, MOST_ROWS).map(line));
    const escapes = all.some((row) => Object.values(row).some(needsApostrophe));
    section.querySelector(".remarks").textContent =
      (all.length > MOST_ROWS ? `The first ${MOST_ROWS} rows are shown; the file has all. ` : "") +
      (escapes ? "In the file, text that a spreadsheet would run as a formula follows an apostrophe, which cp.read_table removes." : "");
  });
  if (chooses) {
    view([sort, open, chooses, ...follows], () => {
      for (const row of body.rows) row.classList.toggle("chosen", row.dataset.key === state[chooses]);
    });
  }
}

// `choosers` names, for some tables, the field that a click on a row sets.
function storedTables(choosers = {}) {
  for (const name of Object.keys(data.tables)) {
    const rows = records(name);
    dataTable(name, kindsOf(name), () => rows, { chooses: choosers[name] });
  }
}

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
  if (Array.isArray(value)) return cell(value.join(" | "));
  if (typeof value === "string") return element("span", { class: "prose" }, excerpt(value, 140));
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

// The browser takes a control under the pinned column for visible, and so would not scroll to it.
function uncover(control, box) {
  const own = control.closest("th, td");
  const [{ left, right }, pinned] = [own, own.parentNode.cells[0]].map((each) => each.getBoundingClientRect());
  if (own.cellIndex) box.scrollLeft += Math.min(left - pinned.right, Math.max(right - box.getBoundingClientRect().right, 0));
}

// A table is one Tab stop, and the arrow keys move among its buttons. Call the result after drawing.
function tableKeys(box) {
  const buttonsOf = (node) => [...(node?.querySelectorAll("button") ?? [])];
  function keepOneStop() {
    const all = buttonsOf(box);
    const kept = all.includes(document.activeElement) ? document.activeElement : all[0];
    for (const button of all) button.tabIndex = button === kept ? 0 : -1;
    box.tabIndex = kept ? -1 : 0;
  }
  box.addEventListener("focusin", ({ target }) => {
    keepOneStop();
    if (target.matches("button:focus-visible")) uncover(target, box);
  });
  box.addEventListener("keydown", (event) => {
    const [row, rows] = [event.target.closest("tr"), [...box.querySelectorAll("tr:has(button)")]];
    const beside = (step) => buttonsOf(row)[buttonsOf(row).indexOf(event.target) + step];
    const under = (step) => buttonsOf(rows[rows.indexOf(row) + step])[0];
    const next = { ArrowLeft: beside(-1), ArrowRight: beside(1), ArrowUp: under(-1), ArrowDown: under(1) }[event.key];
    if (!next || event.altKey || event.metaKey) return;
    event.preventDefault();
    next.focus();
  });
  return keepOneStop;
}

// A panel's table under its title, or nothing if it has no rows.
function titledTable(id, title, header, rows) {
  const box = element("div", { id, class: "scroll short", role: "region", "aria-label": title }, simpleTable(header, rows));
  tableKeys(box)();
  return rows.length ? [element("h4", {}, title), box] : [];
}

// `rows()` may depend on the fields in `follows`. `chooses` is a field that the first column sets.
// The columns in `first` are shown first, and `shown[column](row)` replaces a column's cells.
function dataTable(name, kinds, rows, { follows = [], chooses, first = [], shown = {} } = {}) {
  const section = document.querySelector(`[data-table="${name}"]`);
  const [sort, open, box] = [`sort.${name}`, `open.${name}`, section.querySelector(".scroll")];
  const hidden = "label" in kinds ? REPEATS_ANOTHER : /_id$/;
  const columns = [...new Set([...first, ...Object.keys(kinds)])].filter((column) => column in kinds && !hidden.test(column));
  section.id = `table-${name}`;
  const inOrder = () => sorted(rows(), state[sort]);
  field(sort, "", columns.flatMap((column) => [column, `-${column}`]), section.id);
  field(open, section.dataset.open, ["0", "1"], section.id);
  const keepOneStop = tableKeys(box);

  const headers = columns.map((column) => {
    const words = column.split(/(?<=_)/).flatMap((word) => [word, element("wbr")]);
    const header = element("th", { scope: "col" }, element("button", { type: "button", "aria-label": column }, ...words));
    header.addEventListener("click", () => update({ [sort]: state[sort] === `-${column}` ? column : `-${column}` }));
    return header;
  });
  const body = element("tbody");
  const head = element("thead", {}, element("tr", {}, ...headers));
  box.replaceChildren(element("table", {}, head, body));
  section.querySelector("summary").addEventListener("click", (event) => {
    event.preventDefault();
    update({ [open]: section.open ? "0" : "1" });
  });
  section.querySelector(".download").addEventListener("click", () => download(name, kinds, inOrder()));

  function line(row) {
    const cells = columns.map((column) => shown[column]?.(row) ?? cell(row[column], kinds[column]));
    if (!chooses) return element("tr", {}, ...cells.map((content) => element("td", {}, content)));
    cells[0] = element("button", { type: "button", class: "link" }, cells[0]);
    const key = String(row[columns[0]]);
    const node = element("tr", { "data-key": key }, ...cells.map((content) => element("td", {}, content)));
    node.addEventListener("click", () => follow({ token: "", [chooses]: key }));
    return node;
  }

  view([sort, open, ...follows], () => {
    section.open = state[open] === "1";
    const all = section.open ? inOrder() : [];
    headers.forEach((header, i) => {
      header.ariaSort = { [columns[i]]: "ascending", [`-${columns[i]}`]: "descending" }[state[sort]] ?? null;
    });
    body.replaceChildren(...all.slice(0, MOST_ROWS).map(line));
    keepOneStop();
    const escapes = all.some((row) => Object.values(row).some(needsApostrophe));
    section.querySelector(".remarks").textContent =
      (all.length > MOST_ROWS ? `The first ${MOST_ROWS} rows are shown; the file has all. ` : "") +
      (escapes ? "In the file, text that a spreadsheet would run as a formula follows an apostrophe, which cp.read_table removes." : "");
  });
  view([sort], () => (box.scrollTop = 0));
  if (chooses) {
    view([sort, open, chooses, ...follows], () => {
      for (const row of body.rows) row.classList.toggle("chosen", row.dataset.key === state[chooses]);
    });
  }
}

// `options` has, for some tables, the options of `dataTable`.
function storedTables(options = {}) {
  for (const [name, { first }] of Object.entries(data.tables)) {
    const rows = records(name);
    dataTable(name, kindsOf(name), () => rows, { first, ...options[name] });
  }
}

// A table as CSV that cp.read_table reads back. Text is quoted, and numbers are not.

const FORMULA = /^\s*[=+\-@]\s*\S/;
// The reader takes the apostrophe off these, so they need a second one.
const LOOKS_ESCAPED = /^'\s*[=+\-@'\t\r\n]/;

const needsApostrophe = (value) => typeof value === "string" && (FORMULA.test(value) || LOOKS_ESCAPED.test(value));

function csvCell(value, kind) {
  if (isMissing(value)) return "";
  if (Array.isArray(value)) return csvCell(value.join("|"));
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value === "string") return `"${needsApostrophe(value) ? "'" : ""}${value.replaceAll('"', '""')}"`;
  return kind === "float" && Number.isInteger(value) ? value.toFixed(1) : String(value);
}

function download(name, kinds, rows) {
  const columns = Object.keys(kinds);
  const lines = [columns, ...rows.map((row) => columns.map((column) => csvCell(row[column], kinds[column])))];
  // Without the byte-order mark, Excel reads UTF-8 in the system's own code page.
  const text = ["\ufeff", ...lines.map((cells) => `${cells.join(",")}\n`)];
  const url = URL.createObjectURL(new Blob(text, { type: "text/csv" }));
  element("a", { href: url, download: `${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 10000);
}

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
  if (typeof value === "string") return element("span", { class: "prose" }, excerpt(value, 140));
  if (typeof value === "boolean") return value ? "yes" : "no";
  return kind === "float" ? fixed(value) : String(value);
}

// An order is a column's name, after a minus if descending. Missing values go last either way.
// The column `bySize` is sorted without its sign.
function sorted(rows, order, bySize) {
  const [column, direction] = order.startsWith("-") ? [order.slice(1), -1] : [order, 1];
  const words = new Intl.Collator("en", { numeric: true });
  return [...rows].sort(({ [column]: a }, { [column]: b }) => {
    if (isMissing(a) || isMissing(b)) return isMissing(a) - isMissing(b);
    return direction * (typeof a === "string" ? words.compare(a, b) : column === bySize ? Math.abs(a) - Math.abs(b) : a - b);
  });
}

// The browser takes a control under a pinned column for visible, and so would not scroll to it.
function uncover(control, box) {
  const own = control.closest("th, td");
  const pinned = [...(own?.parentNode.cells ?? [])].filter((each) => getComputedStyle(each).left !== "auto");
  if (!pinned.length || pinned.includes(own)) return;
  const { left, right } = own.getBoundingClientRect();
  box.scrollLeft += Math.min(left - pinned.at(-1).getBoundingClientRect().right, Math.max(right - box.getBoundingClientRect().right, 0));
}

// `rows()` may depend on the fields in `follows`. `chooses` is a field that the first column sets.
// The columns in `first` are shown first, and `shown[column](row)` replaces a column's cells.
// The table starts in the order of the column `bySize`, with the largest of either sign first.
function dataTable(name, kinds, rows, { follows = [], chooses, first = [], shown = {}, bySize } = {}) {
  const section = document.querySelector(`[data-table="${name}"]`);
  const [sort, open, box] = [`sort.${name}`, `open.${name}`, section.querySelector(".scroll")];
  const hidden = "label" in kinds ? REPEATS_ANOTHER : /_id$/;
  const columns = [...new Set([...first, ...Object.keys(kinds)])].filter((column) => column in kinds && !hidden.test(column));
  section.id = `table-${name}`;
  const inOrder = () => sorted(rows(), state[sort], bySize);
  field(sort, bySize in kinds ? `-${bySize}` : "", columns.flatMap((column) => [column, `-${column}`]), section.id);
  field(open, section.dataset.open, ["0", "1"], section.dataset.open === "0" ? section.id : undefined);
  box.addEventListener("focusin", (event) => event.target.matches(":focus-visible") && uncover(event.target, box));

  const headers = columns.map((column) => {
    const words = column.split(/(?<=_)/).flatMap((word) => [word, element("wbr")]);
    const header = element("th", { scope: "col" }, element("button", { type: "button", "aria-label": column }, ...words));
    header.addEventListener("click", () => update({ [sort]: state[sort] === `-${column}` ? column : `-${column}` }));
    return header;
  });
  const body = element("tbody");
  const ofEdges = ["source_label", "source"].includes(columns[0]);
  const head = element("thead", {}, element("tr", {}, ...headers));
  box.replaceChildren(element("table", { class: ofEdges ? "of-edges" : "" }, head, body));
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
    node.addEventListener("click", () => go({ [chooses]: key, token: "" }));
    return node;
  }

  view([sort, open, ...follows], () => {
    section.open = state[open] === "1";
    const all = section.open ? inOrder() : [];
    headers.forEach((header, i) => {
      header.ariaSort = { [columns[i]]: "ascending", [`-${columns[i]}`]: "descending" }[state[sort]] ?? null;
    });
    body.replaceChildren(...all.slice(0, MOST_ROWS).map(line));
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

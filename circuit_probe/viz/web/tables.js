// Tables that sort and download.

const TOKEN_COLUMNS = new Set(["source", "destination", "output", "token", "next_token"]);
const WHOLE_NUMBERS = /(_n|_id|^offset)$/;
const REPEATS_LABEL = /^(source_)?(layer|head)$/;

function records(name) {
  const table = data.tables[name];
  if (!table) return [];
  return table.rows.map((row) => Object.fromEntries(table.columns.map((column, i) => [column, row[i]])));
}

function cell(column, value) {
  if (TOKEN_COLUMNS.has(column)) return tokenChip(value);
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value === "string" || WHOLE_NUMBERS.test(column)) return String(value);
  return fixed(value);
}

// Missing values go last in either direction.
function comparing(column, direction) {
  return ({ [column]: a }, { [column]: b }) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return direction * (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  };
}

function sortableTable(name) {
  const columns = data.tables[name].columns.filter((c) => !REPEATS_LABEL.test(c) && !c.endsWith("_id"));
  const rows = records(name);
  const body = element("tbody");
  const fill = () =>
    body.replaceChildren(
      ...rows.map((row) => element("tr", {}, ...columns.map((c) => element("td", {}, cell(c, row[c]))))),
    );
  const headers = columns.map((column) => {
    const header = element("th", { scope: "col" }, element("button", { type: "button" }, column));
    header.addEventListener("click", () => {
      const ascending = header.getAttribute("aria-sort") === "descending";
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      rows.sort(comparing(column, ascending ? 1 : -1));
      fill();
    });
    return header;
  });
  fill();
  return element("table", {}, element("thead", {}, element("tr", {}, ...headers)), body);
}

function download(name) {
  const url = URL.createObjectURL(new Blob([data.tables[name].csv], { type: "text/csv" }));
  element("a", { href: url, download: `${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 10000);
}

for (const section of document.querySelectorAll("[data-table]")) {
  section.querySelector(".scroll").append(sortableTable(section.dataset.table));
  section.querySelector(".download").addEventListener("click", () => download(section.dataset.table));
}

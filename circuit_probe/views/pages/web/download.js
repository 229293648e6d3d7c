// A table as CSV that cp.read_table reads back. Text is quoted, and numbers are not.

const FORMULA = /^\s*[=+\-@]\s*\S/;
// The reader takes the apostrophe off these, so they need a second one.
const LOOKS_ESCAPED = /^'\s*[=+\-@'\t\r\n]/;

const needsApostrophe = (value) => typeof value === "string" && (FORMULA.test(value) || LOOKS_ESCAPED.test(value));

function csvCell(value, kind) {
  if (isMissing(value)) return "";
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

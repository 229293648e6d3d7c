// A heat map of buttons. A cell is { row, column }; a place that has no cell stays blank.

function heatGrid(id, cells, choose) {
  const [rows, columns] = ["row", "column"].map((side) => [...new Set(cells.map((cell) => cell[side]))]);
  const at = (node, row, column) => ((node.style.gridArea = `${row + 2} / ${column + 2}`), node);
  const upright = columns.some((name) => name.length > 3) ? " upright" : "";
  const buttons = cells.map((cell) =>
    at(element("button", { type: "button" }), rows.indexOf(cell.row), columns.indexOf(cell.column)),
  );
  byId(id).style.gridTemplateColumns = `auto repeat(${columns.length}, minmax(24px, 38px))`;
  show(
    id,
    ...columns.map((name, index) => at(element("span", { class: `axis${upright}` }, name), -1, index)),
    ...rows.map((name, index) => at(element("span", { class: "axis side" }, name), index, -1)),
    ...buttons,
  );
  arrowKeys(buttons, columns.length, choose);
  return buttons;
}

// Only the strong cells carry their number. Every cell has it in its title.
function paintCell(button, scale, value, title) {
  scale.paint(button, value);
  const short = fixed(value, Math.abs(value) >= 9.95 ? 0 : Math.abs(value) >= 0.995 ? 1 : 2).replace(/^(-?)0/, "$1");
  button.textContent = Math.abs(value) >= 0.3 * scale.high ? short : "";
  button.title = title;
  button.setAttribute("aria-label", title);
}

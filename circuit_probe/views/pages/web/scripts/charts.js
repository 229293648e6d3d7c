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

// Axes for a small chart. An axis is { name, values, log }, and spans its values.

function axisScale({ values, log }, from, to) {
  const turn = log ? (value) => Math.log10(Math.max(value, 0.5)) : (value) => value;
  const known = values.filter((value) => !isMissing(value)).map(turn);
  let [low, high] = [known.reduce((a, b) => Math.min(a, b)), known.reduce((a, b) => Math.max(a, b))];
  const room = (high - low) / 20 || 1;
  [low, high] = [low - room, high + room];
  const power = 10 ** Math.floor(Math.log10((high - low) / 2));
  const step = [1, 2, 5, 10].map((n) => n * power).find((size) => (high - low) / size <= 6);
  const rounds = log
    ? [0, 1, 2, 3, 4, 5, 6].flatMap((n) => (high - low > 2.5 ? [1] : [1, 2, 5]).map((lead) => lead * 10 ** n))
    : Array.from({ length: 8 }, (_, i) => Number(((Math.floor(low / step) + i) * step).toPrecision(10)));
  const place = (value) => from + ((turn(value) - low) / (high - low)) * (to - from);
  return Object.assign(place, { ticks: rounds.filter((value) => turn(value) >= low && turn(value) <= high) });
}

// `marks(x, y)` gives the shapes to draw, from the two scales.
function chart(id, height, across, up, marks) {
  const [width, left, bottom] = [380, 50, height - 36];
  const [x, y] = [axisScale(across, left, width - 8), axisScale(up, bottom, 6)];
  const text = (words, attributes) => shape("text", { "text-anchor": "middle", ...attributes }, String(words));
  byId(id).setAttribute("viewBox", `0 0 ${width} ${height}`);
  show(
    id,
    shape("path", { class: "frame", d: `M${left} 6V${bottom}H${width - 8}` }),
    ...x.ticks.map((value) => text(value, { x: x(value), y: bottom + 14 })),
    ...y.ticks.map((value) => text(value, { x: left - 5, y: y(value) + 4, "text-anchor": "end" })),
    text(across.name, { x: (left + width) / 2, y: height - 5 }),
    text(up.name, { transform: `translate(11 ${bottom / 2}) rotate(-90)` }),
    ...marks(x, y),
  );
}

// A map of one table of patching: layers by heads, or nodes by positions.

function patchingMap(name) {
  const rows = records(name);
  const byPosition = "position" in rows[0];
  const place = ({ position, token }) => (typeof position === "string" || isMissing(token) ? readable(String(position)) : `${position} ${visible(token)}`);
  const cells = rows.map((row) => (byPosition ? { row: row.label, column: place(row) } : { row: `L${row.layer}`, column: `H${row.head}` }));
  const titles = rows.map((row) => `${row.label}${byPosition ? ` at ${place(row)}` : ""}: ${withError(row, "effect")}`);

  // A head is a node of the circuit. Any other cell is only read.
  const choice = byPosition ? `cell.${name}` : "node";
  const keys = rows.map((row, index) => (byPosition ? String(index) : row.label));
  if (byPosition) field(choice, "", keys);
  const changes = (index) => ({ [choice]: keys[index], ...(byPosition ? {} : { group: "", token: "" }) });
  const buttons = heatGrid(name, cells, (index, apply) => (byPosition ? update : apply)(changes(index)));
  const scale = centredScale(rows.map((row) => row.effect));
  rows.forEach(({ effect, effect_sem }, index) => {
    const noise = Math.abs(effect) <= 2 * effect_sem;
    paintCell(buttons[index], scale, noise ? effect / 8 : effect, titles[index]);
    buttons[index].classList.toggle("pale", noise);
  });
  show(`${name}-legend`, scale.legend("share of the gap"));
  view([choice], () => {
    markChosen(buttons, keys.indexOf(state[choice]));
    show(`${name}-readout`, titles[keys.indexOf(state[choice])] ?? "Choose a cell to read it.");
  });
}

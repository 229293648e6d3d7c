// One head's attention on one prompt: shaded tokens, the strongest keys, and the whole pattern.

// A token is a position, after a "c" if it is one of the corrupt prompt's.
function attentionFields(weighted, recordings, shownIn) {
  field("token", "", (value) => /^c?\d+$/.test(value), shownIn);
  checkbox("weighted", weighted, shownIn);
  checkbox("template", false, shownIn);
  byId("template").parentNode.hidden = !recordings.some(({ template }) => template.length);
}

// One head's weights, as a row for each query. Only the lower triangles are stored, row after row
// and head after head, in two bytes a weight.
function unpack(recording, head) {
  const [weights, norms, n] = [bytes(recording.weights), bytes(recording.norms), recording.tokens.length];
  return recording.tokens.map((_, q) =>
    Array.from({ length: q + 1 }, (_, k) => {
      const weight = weights.getUint16(head * n * (n + 1) + q * (q + 1) + 2 * k, true) * recording.step;
      return state.weighted === "1" ? weight * norms.getFloat32(4 * (head * n + k), true) : weight;
    }),
  );
}

// Draws into the elements whose ids start with `prefix`, whenever a field in `follows` changes.
// `source()` gives { recording, head, text, absent }, where `absent` says why a pattern is missing.
// It may add `query`, the token to start at; `marked`, the positions to underline; and `twin`,
// another recording that is shown beside it on the same colour scale, with `fromTwin`, the position
// here that stands for each of that one's.
function attentionPanel(prefix, follows, source) {
  const part = (name) => byId(prefix + name);
  const side = prefix === "corrupt-" ? "c" : "";
  let rows, runs, chips, scale, current;
  function positionOf(token) {
    const index = Number(token.replace("c", ""));
    return token.startsWith("c") === Boolean(side) ? index : current.fromTwin?.[index];
  }
  const within = (token) => Math.min((token === "" ? current.query : positionOf(token)) ?? Infinity, rows.length - 1);
  const buttons = () => chips.filter((chip) => chip.dataset.position);
  const measure = () => (state.weighted === "1" ? "attention × value norm" : "attention");

  function tokenButton(index) {
    const button = promptToken(current.recording, index, "button");
    button.classList.toggle("marked", current.marked?.includes(index) ?? false);
    return button;
  }

  function drawMatrix() {
    const [n, canvas] = [rows.length, part("matrix")];
    canvas.width = canvas.height = n;
    const image = new ImageData(n, n);
    rows.forEach((row, q) => row.forEach((value, k) => image.data.set([...scale.rgb(value), 255], 4 * (q * n + k))));
    canvas.getContext("2d").putImageData(image, 0, 0);
    for (const end of part("pattern").querySelectorAll(".last-position")) end.textContent = n - 1;
  }

  view([...follows, "weighted", "template"], () => {
    current = source();
    const head = current.recording?.heads.indexOf(current.head) ?? -1;
    part("prompt-text").textContent = readable(current.text);
    part("absent").textContent = head < 0 ? current.absent : "";
    part("pattern").hidden = head < 0;
    rows = head < 0 ? null : unpack(current.recording, head);
    if (!rows) return;
    const beside = current.twin ? unpack(current.twin, head) : [];
    scale = colourScale(ORANGES, 0, state.weighted === "1" ? largest([...rows, ...beside].flat()) : 1);
    const { tokens, template } = current.recording;
    runs = folded(tokens.length, (at) => state.template === "0" && template.includes(at) && at !== within(""));
    chips = runs.map(({ positions, hidden }) => (hidden ? foldChip(positions.map((at) => tokens[at])) : tokenButton(positions[0])));
    arrowKeys(buttons(), 1, (index) => update({ token: side + buttons()[index].dataset.position, hover: "" }));
    part("tokens").replaceChildren(...chips);
    part("legend").replaceChildren(scale.legend(measure()));
    drawMatrix();
  });

  view([...follows, "weighted", "template", "token", "hover"], () => {
    if (!rows) return;
    const query = within(state.hover || state.token);
    const [row, chip] = [rows[query], (index) => promptToken(current.recording, index)];
    markChosen(buttons(), buttons().findIndex((button) => Number(button.dataset.position) === within(state.token)));
    runs.forEach(({ positions }, index) => {
      if (positions[0] <= query) scale.paint(chips[index], positions.reduce((sum, key) => sum + (row[key] ?? 0), 0));
      else chips[index].removeAttribute("style");
    });
    const keys = [...row.keys()].sort((a, b) => row[b] - row[a]);
    part("readout").replaceChildren(
      element("p", { "aria-live": "polite" }, chip(query), ` at position ${query} looks at`),
      simpleTable(["position", "token", measure()], keys.map((key) => [String(key), chip(key), fixed(row[key])])),
    );
    part("readout").scrollTop = 0;
  });

  // Reads out the cell of the matrix under the pointer, and returns its query.
  function pointAt({ offsetX, offsetY, target }) {
    const index = (offset) => Math.min(Math.max(Math.floor((offset / target.clientHeight) * rows.length), 0), rows.length - 1);
    const [query, key] = [index(offsetY), index(offsetX)];
    part("cell").textContent = key <= query ? `Query ${query}, key ${key}: ${fixed(rows[query][key])}` : "";
    return side + query;
  }
  view([...follows, "weighted"], () => (part("cell").textContent = ""));
  part("tokens").addEventListener("mousemove", (event) => event.target.dataset.position && preview({ hover: side + event.target.dataset.position }));
  part("matrix").addEventListener("mousemove", (event) => preview({ hover: pointAt(event) }));
  part("matrix").addEventListener("click", (event) => update({ token: pointAt(event) }));
  for (const name of ["tokens", "matrix"]) part(name).addEventListener("mouseleave", () => preview({ hover: "" }));
}

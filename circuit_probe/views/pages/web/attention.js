// One head's attention on one prompt: shaded tokens, the strongest keys, and the whole pattern.

function attentionFields(weighted) {
  field("token", "", (value) => /^\d+$/.test(value));
  checkbox("weighted", weighted);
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
// another recording that is shown beside it on the same colour scale.
function attentionPanel(prefix, follows, source) {
  const part = (name) => byId(prefix + name);
  let rows, buttons, scale, current;
  const kept = () => Math.min(state.token === "" ? (current.query ?? Infinity) : Number(state.token), rows.length - 1);
  const measure = () => (state.weighted === "1" ? "attention × value norm" : "attention");

  function tokenButton(_, index) {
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

  view([...follows, "weighted"], () => {
    current = source();
    const head = current.recording?.heads.indexOf(current.head) ?? -1;
    part("prompt-text").textContent = readable(current.text);
    part("absent").textContent = head < 0 ? current.absent : "";
    part("pattern").hidden = head < 0;
    rows = head < 0 ? null : unpack(current.recording, head);
    if (!rows) return;
    const beside = current.twin ? unpack(current.twin, head) : [];
    scale = colourScale(ORANGES, 0, state.weighted === "1" ? largest([...rows, ...beside].flat()) : 1);
    buttons = current.recording.tokens.map(tokenButton);
    arrowKeys(buttons, 1, (index) => update({ token: String(index), hover: "" }));
    part("tokens").replaceChildren(...buttons);
    part("legend").replaceChildren(scale.legend(measure()));
    drawMatrix();
  });

  view([...follows, "weighted", "token", "hover"], () => {
    if (!rows) return;
    const query = state.hover === "" ? kept() : Math.min(Number(state.hover), rows.length - 1);
    const [row, chip] = [rows[query], (index) => promptToken(current.recording, index)];
    markChosen(buttons, kept());
    buttons.forEach((button, key) => {
      if (key <= query) scale.paint(button, row[key]);
      else button.removeAttribute("style");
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
    return String(query);
  }
  view([...follows, "weighted"], () => (part("cell").textContent = ""));
  part("tokens").addEventListener("mousemove", (event) => update({ hover: event.target.dataset.position ?? state.hover }));
  part("matrix").addEventListener("mousemove", (event) => update({ hover: pointAt(event) }));
  part("matrix").addEventListener("click", (event) => update({ token: pointAt(event) }));
  for (const name of ["tokens", "matrix"]) part(name).addEventListener("mouseleave", () => update({ hover: "" }));
}

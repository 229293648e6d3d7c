// One head's attention on one prompt: shaded tokens, the strongest keys, and the whole pattern.

function attentionView(prompts) {
  const [picker, weighted, canvas] = ["prompt", "weighted", "matrix"].map(byId);
  let head, rows, buttons, query;

  const bytes = (text) => new DataView(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
  const tokens = () => prompts[picker.selectedIndex].tokens;

  // Only the lower triangle is stored, row after row.
  function unpack() {
    const packed = prompts[picker.selectedIndex].heads[head];
    const [weights, norms] = [bytes(packed.weights), bytes(packed.norms)];
    rows = tokens().map((_, q) =>
      Array.from({ length: q + 1 }, (_, k) => {
        const weight = weights.getUint16(q * (q + 1) + 2 * k, true) * packed.step;
        return weighted.checked ? weight * norms.getFloat32(4 * k, true) : weight;
      }),
    );
  }

  const fullScale = () => (weighted.checked ? Math.max(1e-9, ...rows.map((r) => Math.max(...r))) : 1);

  function drawMatrix() {
    const [n, top] = [rows.length, fullScale()];
    canvas.width = canvas.height = n;
    const image = new ImageData(n, n);
    rows.forEach((row, q) =>
      row.forEach((value, k) => image.data.set([...viridis(value / top), 255], 4 * (q * n + k))),
    );
    canvas.getContext("2d").putImageData(image, 0, 0);
  }

  function look(from) {
    query = from;
    markChosen(buttons, query);
    const [row, top] = [rows[query], fullScale()];
    buttons.forEach((button, key) => {
      const share = key <= query ? row[key] / top : 0;
      button.style.background = `rgba(230, 159, 0, ${share})`;
      button.classList.toggle("future", key > query);
    });
    const strongest = [...row.keys()].sort((a, b) => row[b] - row[a]).slice(0, 5);
    byId("readout").replaceChildren(
      element("p", {}, tokenChip(tokens()[query]), ` at position ${query} looks at`),
      simpleTable(
        ["position", "token", weighted.checked ? "attention × value norm" : "attention"],
        strongest.map((key) => [String(key), tokenChip(tokens()[key]), fixed(row[key])]),
      ),
    );
  }

  function layOutTokens() {
    const { text, pieces } = prompts[picker.selectedIndex];
    byId("prompt-text").textContent = text;
    buttons = tokens().map((token, index) => {
      const button = element("button", { type: "button", "data-position": index }, visible(token));
      if (pieces[index]) {
        button.classList.add("piece");
        button.title = "This token is only some of the bytes of the text shown.";
      }
      button.addEventListener("mouseenter", () => look(index));
      return button;
    });
    roving(buttons, 1, look);
    byId("tokens").replaceChildren(...buttons);
    query = buttons.length - 1;
  }

  function redraw() {
    unpack();
    drawMatrix();
    look(query);
  }

  prompts.forEach((prompt, index) => {
    const start = [...prompt.text].slice(0, 44).join("");
    picker.append(element("option", {}, `${index}: ${start}${start === prompt.text ? "" : "…"}`));
  });
  picker.addEventListener("change", () => {
    layOutTokens();
    redraw();
  });
  weighted.addEventListener("change", redraw);
  canvas.addEventListener("mousemove", (event) => {
    const row = Math.floor((event.offsetY / canvas.clientHeight) * rows.length);
    look(Math.min(Math.max(row, 0), rows.length - 1));
  });
  layOutTokens();

  return (label) => {
    head = label;
    redraw();
  };
}

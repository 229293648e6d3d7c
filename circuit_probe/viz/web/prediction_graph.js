// One prediction's nodes in a grid, with the prompt along the bottom and layers upward.
// A node is known by its row in the table of nodes, and the logits by LOGITS.

const LOGITS = -1;
const [nodes, words] = [records("nodes"), records("tokens")];
const nodeKey = (row) => (row === LOGITS ? "logits" : `${nodes[row].label}@${nodes[row].position}`);
const chosenRow = () => nodes.findIndex((_, row) => nodeKey(row) === state.node);
const signed = (value) => (fixed(value, 2).startsWith("-") ? "" : "+") + fixed(value, 2).replace("-", "−");
const rival = () => (data.subject.against === null ? "the mean" : visible(data.subject.against));

function nodeName(row) {
  if (row === LOGITS) return `the logit of ${visible(data.subject.token)}`;
  const { label, kind, token, position } = nodes[row];
  return `${kind === "token" ? "token" : `${label} at`} ${visible(token)} [${position}]`;
}

// Choosing a node that the slider hides moves the slider to show it.
function chooseNode(row) {
  const stop = data.stops.find(({ size }) => size >= Math.max(row + 1, Number(state.size)));
  go({ size: String(stop.size), node: nodeKey(row) });
}

function predictionControls() {
  const sizes = data.stops.map(({ size }) => String(size));
  field("size", String(data.first), sizes);
  field("node", "logits", nodes.map((_, row) => nodeKey(row)), "detail");
  const slider = byId("size");
  slider.max = sizes.length - 1;
  slider.addEventListener("input", () => {
    const size = sizes[slider.value];
    update({ size, node: chosenRow() < Number(size) ? state.node : "logits" });
  });
  view(["size"], () => {
    slider.value = sizes.indexOf(state.size);
    slider.ariaValueText = `${state.size} nodes`;
    show("size-readout", `the strongest ${state.size} of ${nodes.length}`);
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    update({ node: "logits" }, "pushState");
    byId("graph").querySelector(".logits").focus();
  });
}

function nodeButton(row) {
  const button = element("button", { type: "button", class: nodes[row]?.kind ?? "logits", "data-node": nodeKey(row) });
  if (row === LOGITS) {
    return filled(button, {}, [element("b", {}, visible(data.subject.token)), `${signed(data.subject.value)} over ${rival()}`]);
  }
  const { label, kind, token, effect } = nodes[row];
  button.style.background = effect > 0 ? data.style.supports : data.style.opposes;
  const text = kind === "token" ? [element("b", {}, visible(token)), signed(effect)] : [`${label} ${signed(effect)}`];
  return filled(button, { "aria-label": `${nodeName(row)}, effect ${signed(effect)}` }, text);
}

// From the top of the source to the bottom of the target, or round the side if one is over the other.
function edgePath(from, to, kind, intoLogits) {
  const [x0, y0] = [from.x + from.width / 2, from.y];
  const [x1, y1] = [to.x + to.width * ({ query: 0.75, key: 0.25 }[kind] ?? 0.5), to.y + to.height];
  const rise = y0 - y1;
  if (intoLogits) return `M${from.x + from.width - 3} ${y0 + 3}C${x1} ${y0 - Math.min(10, rise / 3)} ${x1} ${y0 - Math.min(20, rise / 2)} ${x1} ${y1}`;
  if (rise > 30 && Math.abs(x1 - x0) < from.width / 2) {
    const [outside, start, end] = [Math.min(from.x, to.x) - Math.min(12 + rise / 8, 36), y0 + from.height / 2, y1 - to.height / 2];
    return `M${from.x} ${start}C${outside} ${start - rise / 6} ${outside} ${end + rise / 6} ${to.x} ${end}`;
  }
  const bend = Math.max(rise / 2, 12);
  return `M${x0} ${y0}C${x0} ${y0 - bend} ${x1} ${y1 + bend} ${x1} ${y1}`;
}

function predictionGraph() {
  const graph = byId("graph");
  let [buttons, paths] = [new Map(), []];

  function draw() {
    const { columns, tokens, rows, edges } = data.stops.find(({ size }) => String(size) === state.size);
    buttons = new Map();
    const button = (row) => buttons.set(row, nodeButton(row)).get(row);
    function placed(node, column, level) {
      node.style.gridArea = `${rows.length - level + 1} / ${column + 2}`;
      return node;
    }
    const cell = (column, level, ...children) => placed(element("div", { class: "cell" }, ...children), column, level);
    const parts = [cell(columns.length, rows.length, button(LOGITS))];
    rows.forEach(([name, cells], level) => {
      parts.push(placed(element("span", { class: "layer" }, rows[level + 1]?.[0] === name ? "" : name), -1, level));
      for (const [position, own] of Object.entries(cells)) parts.push(cell(columns.indexOf(Number(position)), level, ...own.map(button)));
    });
    columns.forEach((position, column) => {
      const word = () => element("span", { class: "word" }, position === null ? "…" : visible(words[position].token));
      parts.push(cell(column, -1, position in tokens ? button(tokens[position]) : word()));
    });
    const lines = shape("svg", { "aria-hidden": "true" });
    show("graph", lines, ...parts);

    const box = (row) => {
      const { offsetLeft: x, offsetTop: y, offsetWidth: width, offsetHeight: height } = buttons.get(row);
      return { x, y, width, height };
    };
    paths = edges.map(([source, target, kind, weight, strength]) => {
      const style = { stroke: data.style.edges[kind], "stroke-width": 0.6 + 3.4 * strength, opacity: 0.35 + 0.55 * strength };
      const d = edgePath(box(source), box(target), kind, target === LOGITS);
      return [shape("path", { d, ...style, "stroke-dasharray": weight < 0 ? "6 3" : "none" }), source, target];
    });
    lines.append(...paths.map(([path]) => path));
    const order = [...buttons.keys()];
    spatialKeys([...buttons.values()], (index) => chooseNode(order[index]));
    byId("graph-box").scrollLeft = graph.scrollWidth; // The prediction is at the right.
  }

  function mark() {
    const chosen = chosenRow();
    markChosen([...buttons.values()], [...buttons.keys()].indexOf(chosen));
    for (const [path, ...ends] of paths) path.classList.toggle("faded", chosen !== LOGITS && !ends.includes(chosen));
  }

  view(["size"], draw);
  view(["size", "node"], mark);
  function key(name, style, kind = "") {
    const swatch = element("i", { class: kind });
    Object.assign(swatch.style, style);
    return element("span", {}, swatch, name);
  }
  const names = { value: "flow through a head", input: "other flow", query: "steers a query", key: "steers a key" };
  const keys = [
    key("supports the token", { background: data.style.supports }, "fill"),
    key("works against it", { background: data.style.opposes }, "fill"),
    ...Object.entries(names).map(([kind, name]) => key(name, { color: data.style.edges[kind] })),
    key("negative flow", { borderTopStyle: "dashed" }),
  ];
  show("graph-legend", element("p", { class: "legend" }, ...keys), note("Only each node's strongest edges are drawn. Choose a node to list more."));
}

function tokenFlows() {
  const scale = centredScale(words.map(({ flow }) => flow));
  const chips = words.map(({ token, flow, position }) => {
    const chip = element("code", { title: `position ${position}: ${signed(flow)}` }, visible(token));
    scale.paint(chip, flow);
    return chip;
  });
  show("prompt", ...chips);
  show("prompt-legend", scale.legend("flow"));
  const { bias, untraced, logit_cap: cap, value } = data.subject;
  const terms = [["the tokens", words.reduce((sum, { flow }) => sum + flow, 0)], ["biases and means", bias]];
  terms.push(...[["untraced", untraced], ["the logits' cap", cap]].filter(([, amount]) => amount));
  show("prompt-sum", `The value, ${signed(value)}, is the sum of: ${terms.map(([name, amount]) => `${name} ${signed(amount)}`).join("; ")}.`);
}

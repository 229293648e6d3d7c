// One prediction's nodes, with the prompt along the bottom and layers upward.
// A node is known by its row in the table of nodes, and the logits by LOGITS.

const LOGITS = -1;
const [nodes, words] = [records("nodes"), records("tokens")];
const nodeKey = (row) => (row === LOGITS ? "logits" : `${nodes[row].label}@${nodes[row].position}`);
const chosenRow = () => nodes.findIndex((_, row) => nodeKey(row) === state.node);
const signed = (value) => (fixed(value, 2).startsWith("-") ? "" : "+") + fixed(value, 2).replace("-", "−");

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

// A box of the picture, as the figure has it: a token over a number, or one line of text.
function placed(node, [left, top, width, height, title, text, fill]) {
  for (const [name, pixels] of Object.entries({ left, top, width, height })) node.style[name] = `${pixels}px`;
  node.style.background = fill;
  return filled(node, {}, [element("b", {}, title), text]);
}

function nodeButton(row, box) {
  const said = row === LOGITS ? `value ${signed(data.subject.value)}` : `effect ${signed(nodes[row].effect)}`;
  const attributes = { class: nodes[row]?.kind ?? "logits", "data-node": nodeKey(row), "aria-label": `${nodeName(row)}, ${said}` };
  return placed(element("button", { type: "button", ...attributes }), box);
}

function predictionGraph() {
  const graph = byId("graph");
  let [buttons, paths] = [new Map(), []];

  function draw() {
    const { extent, layers, boxes, words: plain, edges } = data.stops.find(({ size }) => String(size) === state.size);
    [graph.style.width, graph.style.height] = extent.map((pixels) => `${pixels}px`);
    buttons = new Map(boxes.map(([row, box]) => [row, nodeButton(row, box)]));
    paths = edges.map(([source, target, kind, d, width, opacity, negative]) => {
      const style = { stroke: data.style.edges[kind][1], "stroke-width": width, opacity, "stroke-dasharray": negative ? "6 3" : "none" };
      return [shape("path", { d, ...style }), source, target];
    });
    const names = layers.map(([name, y]) => placed(element("span"), [0, y - 10, 30, 20, "", name, ""]));
    show(
      "graph",
      element("div", { class: "layers" }, ...names),
      shape("svg", { "aria-hidden": "true" }, ...paths.map(([path]) => path)),
      ...plain.map((box) => placed(element("span", { class: "word" }), box)),
      ...buttons.values(),
    );
    spatialKeys([...buttons.values()], (index) => chooseNode(boxes[index][0]));
    byId("graph-box").scrollLeft = extent[0]; // The prediction is at the right.
    show("graph-hint", byId("graph-box").scrollLeft > 0 ? "← The picture scrolls to the start of the prompt." : "");
  }

  function mark() {
    const chosen = chosenRow();
    markChosen([...buttons.values()], [...buttons.keys()].indexOf(chosen));
    for (const [path, ...ends] of paths) path.classList.toggle("faded", chosen !== LOGITS && !ends.includes(chosen));
    // A link may choose a node that a narrow window has scrolled away.
    const [box, node] = [byId("graph-box"), buttons.get(chosen)];
    const left = node ? node.offsetLeft - box.scrollLeft : null;
    if (node && (left < graph.firstChild.offsetWidth || left + node.offsetWidth > box.clientWidth)) {
      box.scrollLeft += left + (node.offsetWidth - box.clientWidth) / 2;
    }
  }

  view(["size"], draw);
  view(["size", "node"], mark);
  function key(name, style, kind = "") {
    const swatch = element("i", { class: kind });
    Object.assign(swatch.style, style);
    return element("span", {}, swatch, name);
  }
  const keys = [
    key("supports the token", { background: data.style.supports }, "fill"),
    key("works against it", { background: data.style.opposes }, "fill"),
    ...Object.values(data.style.edges).map(([name, color]) => key(name, { color })),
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

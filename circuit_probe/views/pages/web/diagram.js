// The circuit of the chosen size, by layer. The chosen node's edges stand out.

function edgeShape([source, node, input, value, strength, d], { exact }) {
  const style = { stroke: data.style.edges[input][1], "stroke-width": 0.3 + 3 * strength, "stroke-opacity": 0.3 + 0.7 * strength };
  const title = shape("title", {}, `${source} → ${node}${input && "."}${input}: ${exact ? "effect" : "estimated score"} ${fixed(value)}`);
  const kind = `edge${exact && value < 0 ? " negative" : ""}`;
  return shape("path", { d, class: kind, "data-source": source, "data-target": node, ...style }, title);
}

function nodeShape([label, x, y], { role, position }) {
  const [width, height] = data.style.node;
  const placed = !isMissing(position);
  return shape(
    "g",
    { class: "node", role: "button", "data-node": label, "aria-label": label, transform: `translate(${x} ${y})` },
    shape("rect", { x: -width / 2, y: -height / 2, width, height, rx: 3, fill: data.style.roles[role] ?? data.style.roles[""] }),
    shape("text", { y: placed ? -0.5 : 2.8 }, label),
    placed ? shape("text", { y: 6.5, class: "position" }, excerpt(String(position), 11)) : "",
  );
}

function diagramLegend(stop, roles) {
  const key = (style, name) => element("span", {}, element("b", { style }), name);
  const inputs = Object.keys(data.style.edges).filter((input) => stop.edges.some((edge) => edge[2] === input));
  const cut = stop.edges.length < stop.size ? ` The strongest ${stop.edges.length} of ${stop.size} are drawn.` : "";
  return [
    element(
      "p",
      { class: "legend" },
      ...[...new Set(roles)].filter((role) => role && role in data.style.roles).map((role) => key(`height: 11px; background: ${data.style.roles[role]}`, spoken(role))),
      ...inputs.map((input) => key(`background: ${data.style.edges[input][1]}`, data.style.edges[input][0])),
      stop.exact && stop.edges.some((edge) => edge[3] < 0) ? key("border-top: 3px dashed #707070; height: 0", "negative effect") : "",
    ),
    note(`A wider edge has a ${stop.exact ? "larger effect" : "higher score, which is an estimate"}.${cut}${stop.exact ? " Under a node's name is the position where it mainly acts." : ""}`),
  ];
}

function diagramView() {
  let nodes, edges;
  view(["size"], () => {
    const stop = chosenStop();
    const facts = stop.nodes.map(([label]) => nodeFacts(label));
    edges = stop.edges.map((edge) => edgeShape(edge, stop));
    nodes = stop.nodes.map((node, i) => nodeShape(node, stop.found ? facts[i] : { role: facts[i].role }));
    spatialKeys(nodes, (index) => openNode(stop.nodes[index][0]));
    filled(byId("diagram"), { viewBox: `0 0 ${stop.width} ${stop.height}`, style: `min-width: ${1.15 * stop.width}px; max-width: ${1.7 * stop.width}px` }, []);
    show("diagram", ...stop.layers.map(([layer, y]) => shape("text", { y: y + 3, class: "layer" }, `L${layer}`)), ...edges, ...nodes);
    show("diagram-legend", ...diagramLegend(stop, facts.map(({ role }) => role)));
  });
  byId("diagram").addEventListener("click", (event) => event.target.closest(".node") || openGroup(""));
  view(["size", "node", "group"], () => {
    const isOpen = (label) => (state.node ? label === state.node : nodeFacts(label).group === state.group);
    const any = nodes.some((node) => isOpen(node.dataset.node));
    for (const node of nodes) node.setAttribute("aria-pressed", isOpen(node.dataset.node));
    for (const edge of edges) {
      const own = [edge.dataset.source, edge.dataset.target].some(isOpen);
      edge.classList.toggle("own", own);
      edge.classList.toggle("faded", any && !own);
    }
  });
}

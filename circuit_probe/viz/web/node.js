// The chosen node: its edges at the chosen size, and its effect by position.

const nodeOf = (target) => target.split(".")[0];

function signedBar(value, top) {
  const fill = element("i", { class: value < 0 ? "against" : "" });
  fill.style.cssText = `width: ${(50 * Math.abs(value)) / top}%; ${value < 0 ? "right" : "left"}: 50%`;
  return element("span", { class: "bar", "aria-hidden": "true" }, fill);
}

function nodeLink(name) {
  const link = element("button", { type: "button", class: "link" }, name);
  link.addEventListener("click", () => update({ node: nodeOf(name), token: "" }));
  return link;
}

function nodeEdges(stop) {
  const estimated = () => stop.edges.map(([source, node, input, effect]) => ({ source, target: input ? `${node}.${input}` : node, effect }));
  const own = (stop.found ? records("edges") : estimated()).filter((edge) => [edge.source, nodeOf(edge.target)].includes(state.node));
  if (!own.length) return [note(`${state.node} has no edge among these ${stop.edges.length}.`)];
  own.sort((a, b) => Math.abs(b.effect) - Math.abs(a.effect));
  const name = (end) => (nodeOf(end) === state.node ? end : nodeLink(end));
  const rows = own.map((edge) => [name(edge.source), name(edge.target), withError(edge, "effect"), signedBar(edge.effect, largest([own[0].effect]))]);
  return [
    note(stop.found ? "The share of the gap that is lost when one edge leaves the circuit." : "At this size, effects are estimates from gradients."),
    element("div", { class: "scroll short" }, simpleTable(["source", "target", "effect", ""], rows)),
  ];
}

function nodePositions() {
  const own = unpacked(data.positions).filter((row) => row.label === state.node);
  if (!own.length) return note("This was measured only for the heads and MLPs of the circuit that was found.");
  own.sort((a, b) => Math.abs(b.effect) - Math.abs(a.effect));
  const top = largest(own.map((row) => row.effect));
  const pair = data.pairs[state.pair];
  const token = (position) => pair?.clean.tokens.at(pair.positions[position] ?? position);
  const rows = own.map(({ position, effect }) => [readable(String(position)), pair ? tokenChip(token(position)) : "", fixed(effect), signedBar(effect, top)]);
  return element("div", { class: "scroll short" }, simpleTable(["position", `in pair ${state.pair}`, "effect", ""], rows));
}

function nodeView() {
  field("node", "", (value) => /^(embed|logits|L\d+H\d+|(MLP|MIX)\d+)$/.test(value));
  view(["node", "size", "pair"], () => {
    const facts = nodeFacts(state.node);
    byId("node-parts").hidden = !state.node;
    show("chosen", (state.node || "Choose a node") + (facts.role ? `: ${spoken(facts.role)}` : ""));
    const said = [
      state.node ? "" : "Click one, or use the arrow keys, to see its edges, its positions and its attention.",
      isMissing(facts.effect) ? "" : `Effect ${withError(facts, "effect")}.`,
      isMissing(facts.position) ? "" : `It matters most at ${facts.position}.`,
      isMissing(facts.attends_to) || facts.attends_to === "" ? "" : `From there it attends to ${facts.attends_to}.`,
    ];
    show("node-facts", said.join(" "));
    show("node-edges", ...(chosenStop() ? nodeEdges(chosenStop()) : []));
    show("node-positions", nodePositions());
  });
}

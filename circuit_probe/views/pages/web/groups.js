// The figure of the circuit's groups, which the page is written with, and a group's panel.

const capital = (text) => text[0].toUpperCase() + text.slice(1);

function groupFigure() {
  if (!byId("groups")) return;
  const boxes = [...byId("groups").querySelectorAll("[role=button]")];
  spatialKeys(boxes, (index) => (({ group, node }) => (group ? openGroup(group) : openNode(node)))(boxes[index].dataset));
  checkbox("edges", false);

  // The groups were measured at one size, so any other is drawn edge by edge.
  view(["edges", "size"], () => {
    const grouped = state.edges === "0" && chosenStop().found;
    [byId("by-group").hidden, byId("by-layer").hidden] = [!grouped, grouped];
    [byId("edges").checked, byId("edges").disabled] = [!grouped, !chosenStop().found];
  });
  view(["group", "node"], () => {
    const open = state.node ? (nodeFacts(state.node).group ?? state.node) : state.group;
    for (const box of boxes) box.setAttribute("aria-pressed", open !== "" && [box.dataset.group, box.dataset.node].includes(open));
    for (const arrow of byId("groups").querySelectorAll(".arrow")) {
      const { source, target } = arrow.dataset;
      arrow.classList.toggle("faded", (groups.has(open) || open === "logits") && source !== "" && ![source, target].includes(open));
    }
  });
}

// Its title, and then its parts.
function groupPanel(group) {
  const stop = chosenStop();
  const members = sorted(records("nodes"), "-effect", "effect").filter((node) => node.group === group.group);
  const present = (label) => stop.nodes.some(([drawn]) => drawn === label);
  const own = (node) => (stop.found ? withError(node, "effect") : present(node.label) ? "yes" : "no");
  const rows = members.map((node) => [nodeLink(node.label), own(node), withError(node, "model_effect")]);
  const connections = stop.found ? records("group_edges") : [];
  const side = (id, title, end, other) =>
    effectTable(id, title, [other === "source" ? "from" : "to", "into", "edges"], connections.filter((edge) => edge[end] === group.group), (edge) => [
      edge[other] === group.group ? "itself" : groupLink(edge[other]),
      edge.kind,
      String(edge.n_edges),
    ]);
  return [
    capital(group.group),
    element("p", {}, `${capital(group.name)}.`),
    ...effectLines(group),
    ...titledTable("members", "Its nodes", ["node", stop.found ? "effect in the circuit" : "at this size", "in the whole model"], rows),
    ...side("incoming", "It reads", "target", "source"),
    ...side("outgoing", "It feeds", "source", "target"),
  ];
}

// The panel beside a circuit's figure. It shows the account, or the group or the node that is open.

const nodeOf = (target) => target.split(".")[0];
const inputOf = (target) => ({ q: "query", k: "key", v: "value" })[target.split(".")[1]] ?? "input";
const nodeLink = (name) => link(name, () => nodeChoice(name));
const groupLink = (name) => (groups.has(name) ? link(name, () => groupChoice(name)) : nodeLink(name));
const scores = records("scores");
const ranks = new Map(scores.map(({ source, target, rank }) => [`${source} ${target}`, rank]));
const rankOf = ({ source, target }) => ranks.get(`${source} ${target}`) ?? null;
const stopEdges = (stop) => (stop.found ? records("edges") : scores.filter(({ size }) => size !== null && size <= stop.size));

function signedBar(value, top) {
  const fill = element("i", { class: value < 0 ? "against" : "" });
  fill.style.cssText = `width: ${(50 * Math.abs(value)) / top}%; ${value < 0 ? "right" : "left"}: 50%`;
  return element("span", { class: "bar", "aria-hidden": "true" }, fill);
}

// A table that ends in each row's effect, the largest first. `cells(row)` gives the other columns.
function effectTable(id, title, header, rows, cells) {
  const top = largest(rows.map((row) => row.effect));
  const ranked = [...rows].sort((a, b) => Math.abs(b.effect) - Math.abs(a.effect));
  return titledTable(id, title, [...header, "effect", ""], ranked.map((row) => [...cells(row), withError(row, "effect"), signedBar(row.effect, top)]));
}

// The two effects of a group or a node, each under its name. The first is of one size of circuit.
function effectLines(facts) {
  const line = (id, words, name, meaning) =>
    isMissing(facts[name]) ? "" : element("p", { id }, `Effect in ${words}: `, element("strong", {}, withError(facts, name)), element("span", { class: "note" }, ` ${meaning}`));
  return [
    chosenStop().found ? line("in-circuit", "the circuit", "effect", "lost when it leaves the circuit") : "",
    line("in-model", "the whole model", "model_effect", "lost when it alone takes its corrupt output"),
  ];
}

// Its title, and then its parts.
function groupPanel(group) {
  const stop = chosenStop();
  const members = sorted(records("nodes"), "-effect").filter((node) => node.group === group.group);
  const present = new Set(stopEdges(stop).map(({ source }) => source));
  const own = (node) => (stop.found ? withError(node, "effect") : present.has(node.label) ? "yes" : "no");
  const rows = members.map((node) => [nodeLink(node.label), own(node), withError(node, "model_effect")]);
  const connections = stop.found ? records("group_edges") : [];
  const side = (id, title, end, other) =>
    effectTable(id, title, [other === "source" ? "from" : "to", "written at", "into"], connections.filter((edge) => edge[end] === group.group), (edge) => [
      edge[other] === group.group ? "itself" : groupLink(edge[other]),
      isMissing(edge.position) ? "several" : readable(String(edge.position)),
      edge.kind,
    ]);
  return [
    capital(group.group),
    stop.found ? element("p", {}, `${capital(group.name)}.`) : "",
    ...effectLines(group),
    ...titledTable("members", "Its nodes", ["node", stop.found ? "effect in the circuit" : "at this size", "in the whole model"], rows),
    ...side("incoming", "It reads", "target", "source"),
    ...side("outgoing", "It feeds", "source", "target"),
  ];
}

function nodeEdges(label) {
  const stop = chosenStop();
  const edges = stopEdges(stop);
  function side(id, title, header, own, other) {
    const cells = (edge) => [nodeLink(nodeOf(edge[other])), inputOf(edge.target)];
    if (stop.exact) return effectTable(id, title, header, own, cells);
    const ranked = sorted(own.map((edge) => ({ ...edge, rank: rankOf(edge) })), "rank");
    return titledTable(id, title, [...header, "rank"], ranked.map((edge) => [...cells(edge), cell(edge.rank, "int")]));
  }
  const tables = [
    ...side("incoming", "It reads", ["from", "into"], edges.filter((edge) => nodeOf(edge.target) === label), "source"),
    ...side("outgoing", "It feeds", ["to", "into"], edges.filter((edge) => edge.source === label), "target"),
  ];
  const among = edges.length < stop.size ? `the first ${edges.length} of these ${stop.size}` : `these ${stop.size}`;
  if (!tables.length) return [note(`${label} has no edge among ${among}.`)];
  const meaning = stop.exact ? "An edge's effect is what is lost when it alone leaves the circuit." : "A rank is the search's estimate of an edge's worth, with 1 the best. No effect was measured.";
  return [...tables, note(`${meaning}${edges.length < stop.size ? ` Only ${among} are listed.` : ""}`)];
}

function nodePositions(label) {
  const rows = records("position_effects").filter((row) => row.label === label);
  const table = effectTable("node-positions", "Effect in the whole model, by position", ["position"], rows, (row) => [positionWords(row.position)]);
  return rows.length ? [...table, note(data.notes.positions)] : [];
}

// Its title, and then its parts.
function nodePanel(label) {
  if (!inModel(label)) return [label, element("p", {}, noSuchNode(label))];
  const facts = nodeFacts(label);
  // A task's own name for a position may have a comma in it, and so not survive being split.
  const others = (facts.acts_at ?? "").split(", ").filter((at) => at !== String(facts.position) && (isIndex(at) || tokensAt(at).length));
  const where = isMissing(facts.position) ? [] : ["It acts at ", positionWords(facts.position)];
  if (!isMissing(facts.attends_to)) where.push(", and from there it looks at ", positionWords(facts.attends_to));
  where.push(...others.flatMap((at, index) => [index ? ", " : ". It also acts at ", positionWords(at)]), where.length ? ". " : "");
  const patched = records("patch_head").find((row) => row.label === label);
  const attention = element("button", { type: "button", class: "link" }, "See its attention.");
  attention.addEventListener("click", () => focusOn(revealResult(["pair"])));
  return [
    label + (facts.role ? `: ${spoken(facts.role)}` : ""),
    element("p", { id: "node-facts" }, ...(chosenStop().found ? where : []), isHead(label) && Object.keys(data.pairs).length ? attention : ""),
    ...effectLines(facts),
    patched ? element("p", { id: "restores" }, `In the map of patching: ${withError(patched, "effect")}`, element("span", { class: "note" }, " restored by its clean output in the corrupt run")) : "",
    ...nodeEdges(label),
    ...nodePositions(label),
  ];
}

function otherSizeNote() {
  if (chosenStop().found) return "";
  const back = foundStop ? [" ", link(`Return to the circuit of ${counted(foundStop.size, "edge")}.`, () => ({ size: String(foundStop.size) }))] : [];
  return element("p", { class: "note" }, "At this size only the faithfulness was measured, and no group or effect within the circuit.", ...back);
}

// From a node to its group, and from a group to the whole circuit.
function stepOut() {
  const { group } = nodeFacts(state.node);
  const inPanel = byId("detail").contains(document.activeElement);
  go(groupChoice(groups.has(group) && isGrouped() ? group : ""));
  if (inPanel) focusOn(byId("detail"));
}

function panelView() {
  for (const button of byId("account").querySelectorAll("button")) {
    button.addEventListener("click", () => follow(groupChoice(button.dataset.group)));
  }
  addEventListener("keydown", (event) => event.key === "Escape" && (state.node || state.group) && stepOut());

  view(["group", "node", "size"], () => {
    const [stop, { group }] = [chosenStop(), nodeFacts(state.node)];
    const trail = [link("The circuit", () => groupChoice("")), ...(groups.has(group) ? [groupLink(group)] : [])];
    const whole = [stop.found || !foundStop ? "In words" : `A circuit of ${counted(stop.size, "edge")}`];
    const [title, ...parts] = state.node ? nodePanel(state.node) : state.group ? groupPanel(groups.get(state.group)) : whole;
    showPanel(state.node || state.group ? trail : [], title, otherSizeNote(), ...parts);
    byId("account").hidden ||= Boolean(foundStop && !stop.found);
  });
}

// A node's panel: what it does, its edges at the chosen size, and its effect by position.

function nodeEdges(label) {
  const stop = chosenStop();
  const scored = () => stop.edges.map(([source, node, input, score]) => ({ source, target: input ? `${node}.${input}` : node, score }));
  const edges = stop.exact ? records("edges") : scored();
  const inputName = (target) => ({ q: "query", k: "key", v: "value" })[target.split(".")[1]] ?? "input";
  function side(id, title, header, own, other) {
    const cells = (edge) => [nodeLink(nodeOf(edge[other])), inputName(edge.target)];
    if (stop.exact) return effectTable(id, title, header, own, cells);
    return titledTable(id, title, [...header, "score (an estimate)"], sorted(own, "-score").map((edge) => [...cells(edge), fixed(edge.score)]));
  }
  const tables = [
    ...side("incoming", "It reads", ["from", "into"], edges.filter((edge) => nodeOf(edge.target) === label), "source"),
    ...side("outgoing", "It feeds", ["to", "into"], edges.filter((edge) => edge.source === label), "target"),
  ];
  const among = edges.length < stop.size ? `the strongest ${edges.length} of these ${stop.size}` : `these ${stop.size}`;
  if (!tables.length) return [note(`${label} has no edge among ${among}.`)];
  const meaning = stop.exact ? "An edge's effect is what is lost when it alone leaves the circuit." : "A score is the search's estimate of an edge's worth, and is not an effect.";
  return [...tables, note(`${meaning}${edges.length < stop.size ? ` Only ${among} are listed.` : ""}`)];
}

function nodePositions(label) {
  const rows = records("position_effects").filter((row) => row.label === label);
  const table = effectTable("node-positions", "Effect in the whole model, by position", ["position"], rows, (row) => [positionWords(row.position)]);
  return rows.length ? [...table, note(data.notes.positions)] : [];
}

// A task's own name for a position may have a comma in it, and so not survive being split.
const isPosition = (position) => isIndex(position) || Object.hasOwn(data.example?.positions ?? {}, position);

// Its title, and then its parts.
function nodePanel(label) {
  if (!inModel(label)) return [label, element("p", {}, noSuchNode(label))];
  const facts = nodeFacts(label);
  const others = (facts.acts_at ?? "").split(", ").filter((at) => at && at !== String(facts.position) && isPosition(at));
  const where = isMissing(facts.position) ? [] : ["It acts at ", positionWords(facts.position)];
  if (!isMissing(facts.attends_to)) where.push(", and from there it looks at ", positionWords(facts.attends_to));
  where.push(...others.flatMap((at, index) => [index ? ", " : ". It also acts at ", positionWords(at)]), where.length ? ". " : "");
  const patched = records("patch_head").find((row) => row.label === label);
  const attention = isHead(label) && Object.keys(data.pairs).length ? link("See its attention.", () => byId("attention-title").scrollIntoView()) : "";
  return [
    label + (facts.role ? `: ${spoken(facts.role)}` : ""),
    element("p", { id: "node-facts" }, ...(chosenStop().found ? where : []), attention),
    ...effectLines(facts),
    patched ? element("p", { id: "restores" }, `In the map of patching: ${withError(patched, "effect")}`, element("span", { class: "note" }, " restored by its clean output in the corrupt run")) : "",
    ...nodeEdges(label),
    ...nodePositions(label),
  ];
}

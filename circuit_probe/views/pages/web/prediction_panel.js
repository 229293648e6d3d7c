// The chosen node of one prediction: its effect, what feeds it, what it feeds, and its examples.

const links = unpacked(data.links); // The edges, strongest first, with each end's row.
const examples = unpacked(data.examples);
const isFlow = ({ kind }) => kind === "value" || kind === "input";
const percent = (share) => `${fixed(100 * share, 0)}%`;
const titled = (title, ...children) => [element("h4", {}, title), ...children];

function nodeLink(row) {
  const link = element("button", { type: "button", class: "link" }, nodeName(row));
  link.addEventListener("click", () => {
    chooseNode(row);
    byId("chosen").focus({ preventScroll: true }); // The link itself is gone.
  });
  return link;
}

function nodeFacts(row) {
  if (row === LOGITS) return [element("p", {}, `The value is ${signed(data.subject.value)}. Choose a node, here or in the picture, to follow it back.`)];
  const { kind, effect, flow, activation, attends_to: key, attention, position } = nodes[row];
  const active = kind === "neuron" || kind === "feature" ? ` Its activation is ${fixed(activation, 2)}.` : "";
  const without = `with it at its mean, the value is ${signed(data.subject.value - effect)}`;
  const facts = [element("p", {}, element("strong", {}, `Effect ${signed(effect)}`), `: ${without}. Its flow is ${signed(flow)}.${active}`)];
  if (kind === "head") facts.push(element("p", {}, "It looks most at ", tokenChip(words[key].token), `[${key}], with ${percent(attention)} of its attention.`));
  if (data.promotes[row].length) {
    const indirect = position === words.length - 1 ? "" : note("That is at its own position. It reaches this prediction only through later heads.");
    facts.push(element("p", { id: "promotes" }, "Its write promotes ", ...data.promotes[row].map(tokenChip)), indirect);
  }
  return facts;
}

function fedBy(row) {
  const all = links.filter((link) => link.end === row && isFlow(link));
  if (!all.length) return nodes[row].kind === "token" ? [] : titled("What feeds it", note("It cannot be made linear, so its flow is not traced further."));
  const listed = all.filter(({ start, weight }) => start !== null && Math.abs(weight) >= 0.005).slice(0, data.listed);
  const [bias, other] = ["bias", "other"].map((name) => all.find(({ source }) => source === name).weight);
  const total = row === LOGITS ? data.subject.value - data.subject.logit_cap : nodes[row].flow;
  const rows = listed.map(({ start, weight }) => [nodeLink(start), signed(weight)]);
  const unlisted = total - bias - other - listed.reduce((sum, { weight }) => sum + weight, 0);
  if (Math.abs(unlisted) >= 0.005) rows.push(["the rest of the nodes here", signed(unlisted)]);
  rows.push(["all weaker nodes", signed(other)], ["biases and means", signed(bias)]);
  return titled("What feeds it", simpleTable(["source", "flow"], rows));
}

function steeredBy(row) {
  const rows = ["query", "key"].flatMap((kind) =>
    links
      .filter((link) => link.end === row && link.kind === kind && Math.abs(link.weight) >= 0.02)
      .slice(0, data.listed / 2)
      .map(({ start, weight }) => [nodeLink(start), kind, percent(weight)]),
  );
  if (nodes[row]?.kind !== "head") return [];
  const meaning = "Each source's share of how far that key's score stands above the others. The rest is from positions, biases, means and weaker nodes.";
  return titled("Why it looks there", ...(rows.length ? [simpleTable(["source", "into its", "share"], rows), note(meaning)] : [note("No node here steers it.")]));
}

function feeds(row) {
  if (row === LOGITS) return [];
  const out = links.filter(({ start }) => start === row);
  const flows = out.filter((link) => isFlow(link) && Math.abs(link.weight) >= 0.005);
  const steers = out.filter((link) => !isFlow(link) && Math.abs(link.weight) >= 0.02);
  const rows = [
    ...flows.slice(0, data.listed).map(({ end, kind, weight }) => [nodeLink(end), kind, signed(weight)]),
    ...steers.slice(0, data.listed / 2).map(({ end, kind, weight }) => [nodeLink(end), kind, percent(weight)]),
  ];
  return titled("What it feeds", rows.length ? simpleTable(["target", "into its", "flow or share"], rows) : note("Only weaker nodes."));
}

function topExamples(row) {
  const own = examples.filter(({ label }) => label === nodes[row]?.label);
  const rows = own.map(({ context, token, activation }) => [readable(context), tokenChip(token), fixed(activation, 2)]);
  return own.length ? titled("Top examples in the corpus", simpleTable(["context", "token", "activation"], rows)) : [];
}

function predictionPanel() {
  view(["node"], () => {
    const row = chosenRow();
    const kind = ["head", "neuron", "feature"].includes(nodes[row]?.kind) ? `${nodes[row].kind} ` : "";
    const name = kind + nodeName(row);
    show("chosen", name[0].toUpperCase() + name.slice(1));
    const parts = { facts: nodeFacts, "fed-by": fedBy, "steered-by": steeredBy, feeds, examples: topExamples };
    for (const [id, part] of Object.entries(parts)) show(id, ...part(row));
  });
}

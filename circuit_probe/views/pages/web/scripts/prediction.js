// One prediction: its figure, the chosen node's panel, and the flow from each token.
// A node is known by its row in the table of nodes, and the logits by LOGITS.

const LOGITS = -1;
const [nodes, words, examples] = ["nodes", "tokens", "examples"].map(records);
const links = unpacked(data.links); // The edges, largest first, with each end's row.
const nodeKey = (row) => (row === LOGITS ? "logits" : `${nodes[row].label}@${nodes[row].position}`);
const rowOf = (key) => nodes.findIndex((_, row) => nodeKey(row) === key);
const signed = (value) => (fixed(value, 2).startsWith("-") ? "" : "+") + fixed(value, 2).replace("-", "−");
const percent = (share) => `${fixed(100 * share, 0)}%`;
const isFlow = ({ kind }) => kind === "value" || kind === "input";
const isListed = ({ start, weight }) => start !== null && Math.abs(weight) >= data.leastFlow;

function nodeName(row) {
  if (row === LOGITS) return "the logits";
  const { label, kind, token, position } = nodes[row];
  return `${kind === "token" ? "token" : `${label} at`} ${visible(token)} [${position}]`;
}

// Choosing a node that the slider hides moves the slider to show it.
function choiceOf(row) {
  const stop = data.stops.find(({ size }) => size >= Math.max(row + 1, Number(state.size)));
  return { size: String(stop.size), node: nodeKey(row) };
}

const nodeLink = (row) => link(nodeName(row), () => choiceOf(row));

function predictionFigure() {
  const sizes = data.stops.map(({ size }) => String(size));
  slider("size", sizes, String(data.first), "node", (size) => (rowOf(state.node) < Number(size) ? {} : { node: "logits" }));
  field("node", "logits", ["logits", ...nodes.map((_, row) => nodeKey(row))], "detail");
  view(["size"], () => show("size-readout", `The ${state.size} of ${nodes.length} with the largest effects.`));
  figureView({
    follows: ["size"],
    drawing: () => data.stops[sizes.indexOf(state.size)].drawing,
    choose: (key) => go(choiceOf(rowOf(key))),
    marks: ["node"],
    isChosen: (key) => key === state.node && key !== "logits",
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    update({ node: "logits" });
    byId("figure").querySelector('[data-key="logits"]').focus();
  });
}

function gaze({ attends_to: key, attention, bos_attention: resting }) {
  const rests = resting > attention ? [`It rests on the BOS, with ${percent(resting)} of its attention. Of the other tokens, it`] : ["It"];
  return element("p", {}, ...rests, ` gives ${percent(attention)} to `, tokenChip(words[key].token), `[${key}], and no more to another${isMissing(resting) ? " after the BOS" : ""}.`);
}

function nodeFacts(row) {
  const { kind, effect, flow, activation, position, promotes } = nodes[row];
  const active = kind === "neuron" || kind === "feature" ? ` Its activation is ${fixed(activation, 2)}.` : "";
  const without = `with it at its mean, the lead is ${signed(data.subject.value - effect)}`;
  const facts = [element("p", {}, element("strong", {}, `Effect ${signed(effect)}`), `: ${without}. Its flow is ${signed(flow)}.${active}`)];
  if (kind === "head") facts.push(gaze(nodes[row]));
  if (promotes.length) {
    const indirect = position === words.length - 1 ? "" : note("That is at its own position. It reaches this prediction only through later heads.");
    facts.push(element("p", { id: "promotes" }, "Its write promotes ", ...promotes.map(tokenChip)), indirect);
  }
  return element("div", { id: "facts" }, ...facts);
}

// These rows sum to the node's flow.
function fedBy(row) {
  const all = links.filter((edge) => edge.end === row && isFlow(edge));
  if (!all.length) return nodes[row].kind === "token" ? [] : [note("It cannot be made linear, so its flow is not traced further.")];
  const listed = all.filter(isListed).slice(0, data.listed);
  const bias = all.find(({ source }) => source === "bias").weight;
  const total = row === LOGITS ? data.subject.value - data.subject.logit_cap : nodes[row].flow;
  const others = total - bias - listed.reduce((sum, { weight }) => sum + weight, 0);
  const rows = listed.map(({ start, weight }) => [nodeLink(start), signed(weight)]);
  rows.push(["all other nodes", signed(others)], [row === LOGITS ? "the logits' own bias" : "its own bias", signed(bias)]);
  return titledTable("fed-by", row === LOGITS ? "What feeds the logits" : "What feeds it", ["source", "flow"], rows);
}

function steering(id, title, row, own, other) {
  const edges = links.filter((edge) => edge[own] === row && edge.steers);
  const table = titledTable(id, title, [own === "end" ? "source" : "head", "input", "share"], edges.map((edge) => [nodeLink(edge[other]), edge.kind, percent(edge.weight)]));
  const meaning = "A share is of how far the score of the head's strongest key stands above the others. It is over 100% where other sources pull the other way.";
  return edges.length ? [...table, note(meaning)] : [];
}

function feeds(row) {
  const flows = links.filter((edge) => edge.start === row && isFlow(edge) && isListed(edge)).slice(0, data.listed);
  return titledTable("feeds", "What it feeds", ["target", "flow"], flows.map(({ end, weight }) => [nodeLink(end), signed(weight)]));
}

function topExamples(row) {
  const own = examples.filter(({ label }) => label === nodes[row].label);
  const rows = own.map(({ context, token, activation }) => [readable(context), tokenChip(token), fixed(activation, 2)]);
  return titledTable("examples", "Top examples in the corpus", ["context", "token", "activation"], rows);
}

function predictionPanel() {
  view(["node"], () => {
    const row = rowOf(state.node);
    if (row === LOGITS) return showPanel([], "In words", ...fedBy(row));
    const kind = ["head", "neuron", "feature"].includes(nodes[row].kind) ? `${nodes[row].kind} ` : "";
    showPanel(
      [link("The prediction", () => choiceOf(LOGITS))],
      capital(kind + nodeName(row)),
      nodeFacts(row),
      ...fedBy(row),
      ...steering("steered-by", "What steers it there", row, "end", "start"),
      ...feeds(row),
      ...steering("steers", "What it steers", row, "start", "end"),
      ...topExamples(row),
    );
  });
}

function tokenFlows() {
  const total = (positions) => positions.reduce((sum, at) => sum + words[at].flow, 0);
  const runs = folded(words.length, (at) => words[at].role === "template" && at < words.length - 1);
  const scale = centredScale(runs.map(({ positions }) => total(positions)));
  const chips = runs.map(({ positions, hidden }) => {
    const chip = hidden ? foldChip(positions.map((at) => words[at].token)) : tokenChip(words[positions[0]].token);
    chip.classList.toggle("piece", !hidden && words[positions[0]].piece !== words[positions[0]].token);
    chip.title = `${hidden ? chip.title : `Position ${positions[0]}`}: ${signed(total(positions))}`;
    scale.paint(chip, total(positions));
    return chip;
  });
  show("prompt", ...chips);
  show("prompt-legend", scale.legend("flow"));
  const { bias, untraced, logit_cap: cap, value } = data.subject;
  const terms = [["the tokens", total([...words.keys()])], ["all biases together", bias]];
  terms.push(...[["untraced", untraced], ["the logits' cap", cap]].filter(([, amount]) => amount));
  show("prompt-sum", `The lead, ${signed(value)}, is the sum of: ${terms.map(([name, amount]) => `${name} ${signed(amount)}`).join("; ")}.`);
}

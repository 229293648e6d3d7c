// The panel beside the figure. It shows the account, or the group or the node that is open.

const groups = new Map(records("groups").map((group) => [group.group, group]));
// What was measured of the circuit's nodes, and of those that it leaves out.
const measuredNodes = new Map([...records("left_out"), ...records("nodes")].map((node) => [node.label, node]));
const nodeFacts = (label) => measuredNodes.get(label) ?? {};
const nodeOf = (target) => target.split(".")[0];
const isHead = (label) => /^L\d+H\d+$/.test(label);
const inModel = (label) => ["embed", "logits", ...data.modelNodes].includes(label);
const noSuchNode = (label) => `The model has no such ${isHead(label) ? "head" : "node"} as ${label}.`;

const IN_CIRCUIT = "lost when it leaves the circuit";
const IN_MODEL = "lost when it alone takes its corrupt output";

function choiceFields() {
  const shownIn = data.stops.length ? "detail" : "attention-title";
  field("group", "", [...groups.keys()], shownIn);
  field("node", "", (value) => /^\w{1,20}$/.test(value), shownIn);
}

const openGroup = (group) => go({ group, node: "", token: "" });
const openNode = (node) => go({ group: "", node, token: "" });

// Following a link redraws the panel, link and all, so the focus moves to the panel's heading.
function link(text, follow) {
  const button = element("button", { type: "button", class: "link" }, text);
  button.addEventListener("click", () => (follow(), button.isConnected || byId("chosen").focus({ preventScroll: true })));
  return button;
}

const nodeLink = (name) => link(name, () => openNode(nodeOf(name)));
const groupLink = (name) => (groups.has(name) ? link(name, () => openGroup(name)) : nodeLink(name));

function signedBar(value, top) {
  const fill = element("i", { class: value < 0 ? "against" : "" });
  fill.style.cssText = `width: ${(50 * Math.abs(value)) / top}%; ${value < 0 ? "right" : "left"}: 50%`;
  return element("span", { class: "bar", "aria-hidden": "true" }, fill);
}

function titledTable(id, title, header, rows) {
  const box = element("div", { id, class: "scroll short", tabindex: 0, role: "region", "aria-label": title }, simpleTable(header, rows));
  return rows.length ? [element("h4", {}, title), box] : [];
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
  return [chosenStop().found ? line("in-circuit", "the circuit", "effect", IN_CIRCUIT) : "", line("in-model", "the whole model", "model_effect", IN_MODEL)];
}

function otherSizeNote() {
  if (chosenStop().found) return "";
  const back = foundStop ? [" ", link(`Return to the circuit of ${counted(foundStop.size, "edge")}.`, () => go({ size: String(foundStop.size) }))] : [];
  return element("p", { class: "note" }, "At this size only the faithfulness was measured, and no group or effect within the circuit.", ...back);
}

// From a node to its group, and from a group to the whole circuit.
function stepOut() {
  const { group } = nodeFacts(state.node);
  if (state.node || state.group) openGroup(groups.has(group) && !byId("by-group")?.hidden ? group : "");
  if (!state.group) reveal(byId("circuit"));
}

function panelView() {
  for (const button of byId("account").querySelectorAll("button")) {
    button.addEventListener("click", () => (openGroup(button.dataset.group), byId("chosen").focus({ preventScroll: true })));
  }
  addEventListener("keydown", (event) => event.key === "Escape" && (state.node || state.group) && stepOut());

  view(["group", "node", "size"], () => {
    const [stop, { group }] = [chosenStop(), nodeFacts(state.node)];
    const trail = [link("The circuit", () => openGroup("")), ...(groups.has(group) ? [" › ", groupLink(group)] : []), " ›"];
    const whole = [stop.found || !foundStop ? "In words" : `A circuit of ${counted(stop.size, "edge")}`];
    const [title, ...parts] = state.node ? nodePanel(state.node) : state.group ? groupPanel(groups.get(state.group)) : whole;
    show("trail", ...(state.node || state.group ? trail : []));
    show("chosen", title);
    show("panel", otherSizeNote(), ...parts);
    byId("account").hidden = Boolean(state.node || state.group || (foundStop && !stop.found));
  });
}

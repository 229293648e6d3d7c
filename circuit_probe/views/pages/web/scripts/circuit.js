// A task's circuit: its figure, the slider that changes its size, and the curve of those sizes.
// A *stop* is one of the slider's sizes, with the drawing of its edges.

const groups = new Map(records("groups").map((group) => [group.group, group]));
// What was measured of the circuit's nodes, and of those that it leaves out.
const measuredNodes = new Map([...records("left_out"), ...records("nodes")].map((node) => [node.label, node]));
const nodeFacts = (label) => measuredNodes.get(label) ?? {};
const isHead = (label) => /^L\d+H\d+$/.test(label);
const inModel = (label) => ["embed", "logits", ...data.modelNodes].includes(label);
const noSuchNode = (label) => `The model has no such ${isHead(label) ? "head" : "node"} as ${label}.`;

const chosenStop = () => data.stops.find((stop) => String(stop.size) === state.size);
const foundStop = data.stops.find((stop) => stop.found);
// The groups were measured at one size, so any other is drawn edge by edge.
const isGrouped = () => Boolean(data.groups) && state.edges === "0" && chosenStop().found;
const groupChoice = (group) => ({ node: "", token: "", group });
const nodeChoice = (node) => ({ group: "", token: "", node });

function choiceFields() {
  const shownIn = data.stops.length ? "detail" : "attention-title";
  field("group", "", [...groups.keys()], shownIn);
  field("node", "", (value) => /^\w{1,20}$/.test(value), shownIn);
}

function circuitFigure() {
  if (data.groups) {
    checkbox("edges", false, "circuit");
    view(["edges", "size"], () => ([byId("edges").checked, byId("edges").disabled] = [!isGrouped(), !chosenStop().found]));
  }
  figureView({
    follows: ["edges", "size"],
    drawing: () => (isGrouped() ? data.groups : chosenStop().drawing),
    choose: (key, kind) => go(kind === "group" ? groupChoice(key) : nodeChoice(key)),
    marks: ["group", "node"],
    isChosen(key) {
      if (isGrouped()) return key === (state.node ? (nodeFacts(state.node).group ?? state.node) : state.group);
      return state.node ? key === state.node : nodeFacts(key).group === state.group;
    },
  });
}

function sizeControl() {
  const curve = records("curve");
  const points = data.stops.map(({ size }) => ({ size, ...curve.find((row) => row.size === size) }));
  const sizes = data.stops.map(({ size }) => String(size));
  slider("size", sizes, String((foundStop ?? data.stops.at(-1)).size), "edge");
  if (curve.length) curveChart(points.filter((point) => !isMissing(point.faithfulness)));

  view(["size"], () => {
    const point = points[sizes.indexOf(state.size)];
    const error = isMissing(point.error) ? "" : `, mean error on a pair ${fixed(point.error)}`;
    const measured = isMissing(point.faithfulness) ? "" : `: held-out faithfulness ${withError(point, "faithfulness")}${error}`;
    show("size-readout", element("strong", {}, counted(point.size, "edge") + (chosenStop().found ? " (the circuit)" : "")), `${measured}.`);
  });
}

function curveChart(points) {
  const reach = ({ faithfulness, faithfulness_sem }) => [faithfulness - faithfulness_sem, faithfulness + faithfulness_sem];
  const across = { name: "Edges kept", values: points.map(({ size }) => size), log: true };
  const up = { name: "Faithfulness", values: [0, 1, ...points.flatMap(reach)] };
  let dots;
  chart("curve", 220, across, up, (x, y) => {
    dots = points.map((point) => shape("circle", { class: "dot", cx: x(point.size), cy: y(point.faithfulness), r: 4 }));
    return [
      shape("path", { class: "guide", d: `M50 ${y(1)}H372` }),
      shape("polyline", { class: "line", points: points.map((point) => `${x(point.size)},${y(point.faithfulness)}`).join(" ") }),
      ...points.map((point) => shape("path", { class: "line", d: `M${x(point.size)} ${reach(point).map(y).join("V")}` })),
      ...dots,
    ];
  });
  dots.forEach((dot, index) => dot.addEventListener("click", () => go({ size: String(points[index].size) })));
  view(["size"], () => dots.forEach((dot, index) => dot.classList.toggle("chosen", String(points[index].size) === state.size)));
}

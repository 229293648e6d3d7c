// The slider that changes the circuit's size, and the measured curve of size against faithfulness.
// A *stop* is one of the slider's sizes, with the diagram of its edges.

const chosenStop = () => data.stops.find((stop) => String(stop.size) === state.size);
const foundStop = data.stops.find((stop) => stop.found);
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function sizeControl() {
  const curve = records("curve");
  const points = data.stops.map(({ size }) => ({ size, ...curve.find((row) => row.size === size) }));
  const sizes = data.stops.map(({ size }) => String(size));
  field("size", String((foundStop ?? data.stops.at(-1)).size), sizes, "circuit");
  byId("size").max = sizes.length - 1;
  byId("size").addEventListener("input", () => update({ size: sizes[byId("size").value] }));
  if (curve.length) curveChart(points.filter((point) => !isMissing(point.faithfulness)));

  view(["size"], () => {
    const point = points[sizes.indexOf(state.size)];
    byId("size").value = sizes.indexOf(state.size);
    byId("size").ariaValueText = counted(point.size, "edge");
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

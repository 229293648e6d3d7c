// The measured curve of size against faithfulness, and the slider that moves along it.

const chosenStop = () => data.stops.find((stop) => String(stop.size) === state.size);

function sizeControl() {
  const [curve, own] = [records("curve"), records("checks").find((row) => row.condition === "circuit")];
  const points = data.stops.map(({ size, found }) => ({ size, ...curve.find((row) => row.size === size), ...(found ? own : {}) }));
  const sizes = data.stops.map(({ size }) => String(size));
  field("size", sizes.at(data.stops.findIndex((stop) => stop.found)), sizes);
  byId("size").max = sizes.length - 1;
  byId("size").addEventListener("input", () => update({ size: sizes[byId("size").value] }));

  const reach = ({ faithfulness, faithfulness_sem }) => [faithfulness - faithfulness_sem, faithfulness + faithfulness_sem];
  const across = { name: "Edges kept", values: points.map(({ size }) => size), log: true };
  const up = { name: "Faithfulness", values: [0, 1, ...points.flatMap(reach)] };
  let dots;
  chart("curve", 190, across, up, (x, y) => {
    dots = points.map((point) => shape("circle", { class: "dot", cx: x(point.size), cy: y(point.faithfulness), r: 4 }));
    return [
      shape("path", { class: "guide", d: `M50 ${y(1)}H372` }),
      shape("polyline", { class: "line", points: points.map((point) => `${x(point.size)},${y(point.faithfulness)}`).join(" ") }),
      ...points.map((point) => shape("path", { class: "line", d: `M${x(point.size)} ${reach(point).map(y).join("V")}` })),
      ...dots,
    ];
  });
  dots.forEach((dot, index) => dot.addEventListener("click", () => update({ size: sizes[index] })));

  view(["size"], () => {
    const index = sizes.indexOf(state.size);
    const point = points[index];
    byId("size").value = index;
    byId("size").ariaValueText = `${point.size} edges`;
    dots.forEach((dot, i) => dot.classList.toggle("chosen", i === index));
    const error = isMissing(point.error) ? "" : `, mean error on a pair ${fixed(point.error)}`;
    const name = `${point.size} edge${point.size === 1 ? "" : "s"}${chosenStop().found ? " (the circuit)" : ""}`;
    show("size-readout", element("strong", {}, name), `: held-out faithfulness ${withError(point, "faithfulness")}${error}.`);
  });
}

// Colour scales that colour-blind readers can tell apart, and their legends.

const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const RED_BLUE = [[178, 24, 43], [239, 138, 98], [247, 247, 247], [103, 169, 207], [33, 102, 172]];
const ORANGES = [[250, 250, 250], [253, 190, 90], [200, 80, 0]];

function colourScale(stops, low, high) {
  function rgb(value) {
    const place = Math.min(Math.max((value - low) / (high - low), 0), 1) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    return stops[below].map((from, i) => Math.round(from + (stops[below + 1][i] - from) * (place - below)));
  }

  function paint(node, value) {
    const [r, g, b] = isMissing(value) ? [190, 190, 190] : rgb(value);
    node.style.background = `rgb(${r}, ${g}, ${b})`;
    node.style.color = 0.3 * r + 0.59 * g + 0.11 * b > 125 ? "black" : "white";
  }

  function legend(name) {
    const ramp = element("i", { "aria-hidden": "true" });
    ramp.style.background = `linear-gradient(to right, ${stops.map((stop) => `rgb(${stop})`)})`;
    return element("p", { class: "legend" }, element("span", {}, fixed(low, 2), ramp, fixed(high, 2)), name);
  }

  return { rgb, paint, legend, high };
}

const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value) || 0), 1e-9);
const centredScale = (values) => colourScale(RED_BLUE, -largest(values), largest(values));

// Every diagram: a `Drawing` of views/diagrams/, as SVG. A box's key says what a click on it opens.

const PIXELS = [1.3, 1.9]; // The least and the most for each point. Below the least, a figure scrolls.

function drawnWord({ text, x, y, size, colour, ...flags }) {
  const style = ["bold", "mono", "left", "halo"].filter((name) => flags[name]).join(" ");
  return shape("text", { x, y, "font-size": size, fill: colour ?? "#1c1c1c", class: style }, text);
}

function drawnRectangle({ x, y, width, height, radius = 0, fill = "white", dashed }) {
  return shape("rect", { x, y, width, height, rx: radius, fill, ...(dashed ? { "stroke-dasharray": "2 1.5" } : {}) });
}

const ends = ({ source, target }) => (source ? { class: "arrow", "data-source": source, "data-target": target } : {});
const tooltip = (title) => (title ? shape("title", {}, title) : "");

function drawnArrow({ path, head, colour, width, opacity = 1, dashed, title, ...arrow }) {
  const line = { d: path, fill: "none", stroke: colour, "stroke-width": width, ...(dashed ? { "stroke-dasharray": "3 1.5" } : {}) };
  return shape("g", { opacity, ...ends(arrow) }, tooltip(title), shape("path", line), head ? shape("polygon", { points: head, fill: colour }) : "");
}

function drawnBox(box) {
  const opens = box.kind ? { role: "button", "data-kind": box.kind, "data-key": box.key, "aria-label": box.title ?? box.key } : {};
  return shape("g", { class: "box", ...opens }, tooltip(box.title), drawnRectangle(box), ...(box.words ?? []).map(drawnWord));
}

// The page's figure shows `drawing()`, and is drawn again when a field in `follows` changes.
// `choose(key, kind)` is called for a box, and `isChosen(key)` depends on the fields in `marks`.
function figureView({ follows = [], drawing, choose, marks, isChosen }) {
  const [svg, frame] = [byId("figure"), byId("figure").parentNode];
  const sayIfItScrolls = () => (byId("figure-scrolls").hidden = frame.scrollWidth <= frame.clientWidth + 1);
  let buttons = [];

  function scrollTo(box) {
    const [own, room] = [box, frame].map((each) => each.getBoundingClientRect());
    if (own.left < room.left || own.right > room.right) frame.scrollLeft += (own.left + own.right - room.left - room.right) / 2;
  }

  view(follows, () => {
    const { width, height, bands = [], arrows = [], boxes = [], words = [] } = drawing();
    const drawn = boxes.map(drawnBox);
    filled(svg, { viewBox: `0 0 ${width} ${height}`, style: `min-width: ${PIXELS[0] * width}px; max-width: ${PIXELS[1] * width}px` }, []);
    show("figure", ...bands.map(drawnRectangle), ...arrows.map(drawnArrow), ...drawn, ...words.map((word) => shape("g", ends(word), drawnWord(word))));
    buttons = drawn.filter((box) => box.dataset.kind);
    spatialKeys(buttons, (index) => choose(buttons[index].dataset.key, buttons[index].dataset.kind));
    const strongest = drawn[boxes.findIndex((box) => box.strongest)];
    if (strongest) scrollTo(strongest);
    sayIfItScrolls();
  });

  view([...follows, ...marks], () => {
    const chosen = buttons.filter((box) => isChosen(box.dataset.key));
    for (const box of buttons) box.setAttribute("aria-pressed", chosen.includes(box));
    for (const arrow of svg.querySelectorAll(".arrow")) {
      const own = [arrow.dataset.source, arrow.dataset.target].some(isChosen);
      arrow.classList.toggle("own", own);
      arrow.classList.toggle("faded", chosen.length > 0 && !own);
    }
    if (chosen.length && !chosen.includes(document.activeElement)) scrollTo(chosen[0]);
  });
  addEventListener("resize", sayIfItScrolls);
}

// Fills the panel beside the figure. `trail` has links back out of what is open, if anything is.
function showPanel(trail, title, ...parts) {
  show("trail", ...trail.flatMap((link) => [link, " › "]));
  show("chosen", title);
  show("panel", ...parts);
  byId("account").hidden = trail.length > 0;
  byId("detail").classList.toggle("open", trail.length > 0);
  byId("detail").scrollTop = 0;
}

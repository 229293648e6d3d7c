// The score map, and the panel for the head that is chosen in it.

const SCORES = { induction: "Induction", previous_token: "Previous-token", duplicate_token: "Duplicate-token" };

function scoreBar(value, chance) {
  const bar = element("span", { class: "bar", "aria-hidden": "true" }, element("i"), element("b"));
  bar.children[0].style.width = `${100 * (value ?? 0)}%`;
  bar.children[1].style.left = `${100 * (chance ?? 0)}%`;
  return bar;
}

function scoreTable(title, head) {
  const rows = Object.entries(SCORES).map(([name, label]) => {
    const [value, sem, chance] = ["", "_sem", "_chance"].map((suffix) => head[name + suffix]);
    return [label, fixed(value) + (sem === null ? "" : ` ± ${fixed(sem)}`), fixed(chance), scoreBar(value, chance)];
  });
  return element("div", { class: "scroll" }, simpleTable([title, "score", "chance", ""], rows));
}

function explore(heads) {
  const sets = { "random repeats": heads };
  if (data.tables.prompt_scores) sets["your prompts"] = records("prompt_scores");
  const trigrams = records("skip_trigrams");
  const showAttention = attentionView(data.prompts);
  const perLayer = heads.at(-1).head + 1;

  const cells = heads.map((head) => element("button", { type: "button", "data-head": head.label }));
  const axis = (text) => element("span", { class: "axis" }, text);
  const map = byId("map");
  map.style.gridTemplateColumns = `auto repeat(${perLayer}, minmax(23px, 48px))`;
  map.append(axis(""), ...heads.slice(0, perLayer).map((head) => axis(`H${head.head}`)));
  heads.forEach((head, index) => map.append(...(head.head ? [] : [axis(`L${head.layer}`)]), cells[index]));

  const choices = Object.keys(sets).flatMap((set) => Object.keys(SCORES).map((name) => [set, name]));
  byId("score").append(...choices.map(([set, name]) => element("option", {}, `${SCORES[name]}, on ${set}`)));

  function paint() {
    const [set, name] = choices[byId("score").selectedIndex];
    cells.forEach((button, index) => {
      const value = sets[set][index][name];
      button.style.background = value === null ? "#d9d9d9" : `rgb(${viridis(value)})`;
      button.style.color = value > 0.5 ? "black" : "white";
      button.textContent = value >= 0.3 ? fixed(value, 2).replace(/^0/, "").replace("1.00", "1.0") : "";
      button.title = `${heads[index].label}: ${fixed(value)}`;
      button.setAttribute("aria-label", button.title);
    });
  }

  function choose(index) {
    const head = heads[index];
    markChosen(cells, index);
    byId("chosen").textContent = head.label + (head.role ? `: ${SCORES[head.role].toLowerCase()} head` : "");
    byId("scores").replaceChildren(...Object.entries(sets).map(([set, rows]) => scoreTable(`On ${set}`, rows[index])));
    byId("copying").textContent =
      head.copying === null
        ? "No copying score can be read for this head."
        : `Copying score ${fixed(head.copying)} (1 raises the token it attends to; −1 lowers it).`;
    showAttention(head.label);
    const columns = ["source", "destination", "output", "qk", "ov", "score"];
    const own = trigrams.filter((row) => row.label === head.label);
    byId("trigrams").replaceChildren(
      own.length ? simpleTable(columns, own.map((row) => columns.map((c) => cell(c, row[c])))) : "None.",
    );
  }

  byId("score").addEventListener("change", paint);
  roving(cells, perLayer, choose);
  paint();
  choose(heads.reduce((best, head, index) => (head.induction > heads[best].induction ? index : best), 0));
}

if (byId("map")) explore(records("heads"));

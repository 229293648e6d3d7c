// The map of heads, and what is known of the one that is chosen in it.

const CRITERIA = {
  direct_logit: ["Direct logit", "what it adds to the logit of the token that induction predicts"],
  loss_change: ["Loss change", "the rise in the loss on repeats, in nats, when it alone is ablated"],
};
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const criteria = Object.keys(CRITERIA).filter((name) => heads.some((head) => !isMissing(head[name])));

function headMap() {
  const all = records("prompt_scores");
  const sets = {
    repeats: ["on random repeats", () => heads],
    ...(all.length ? { prompts: ["on your prompts", () => all] } : {}),
    prompt: ["on the chosen prompt", () => heads.map((_, index) => promptScores(chosenPrompt(), index))],
  };
  const options = Object.entries(sets).flatMap(([set, [where]]) => SCORES.map((name) => [`${set}.${name}`, `${capital(spoken(name))}, ${where}`]));
  picker("score", [...options, ...criteria.map((name) => [`repeats.${name}`, CRITERIA[name][0]])]);

  const best = heads.reduce((a, b) => (b.induction > a.induction ? b : a));
  field("head", best.label, heads.map((head) => head.label), "detail");
  const cells = heads.map((head) => ({ row: `L${head.layer}`, column: `H${head.head}` }));
  const buttons = heatGrid("map", cells, (index, apply) => apply({ head: heads[index].label }));
  buttons.forEach((button, index) => (button.dataset.head = heads[index].label));

  view(["head"], () => markChosen(buttons, headIndex()));
  view(["score", "prompt"], () => {
    const [set, name] = state.score.split(".");
    const values = sets[set][1]().map((row) => row[name]);
    const scale = name in CRITERIA ? centredScale(values) : colourScale(VIRIDIS, 0, 1);
    buttons.forEach((button, i) => paintCell(button, scale, values[i], `${heads[i].label}: ${fixed(values[i])}`));
    const meaning = CRITERIA[name]?.[1] ?? "the share of attention on the score's targets";
    show("map-legend", scale.legend(meaning + (values.some(isMissing) ? "; grey has no value" : "")));
  });
}

function scoreTable(title, head) {
  const rows = SCORES.map((name) => {
    const bar = element("span", { class: "bar", "aria-hidden": "true" }, element("i"), element("b"));
    bar.children[0].style.width = `${100 * (head[name] || 0)}%`;
    bar.children[1].style.left = `${100 * (head[`${name}_chance`] || 0)}%`;
    return [capital(spoken(name)), withError(head, name), fixed(head[`${name}_chance`]), bar];
  });
  return element("div", { class: "scroll" }, simpleTable([title, "score", "chance", ""], rows));
}

function copyingSentence(head) {
  if (isMissing(head.copying)) return "No copying score can be read for this head.";
  const effective = isMissing(head.copying_effective) ? "" : `, or ${fixed(head.copying_effective)} with the first MLP counted`;
  return `Copying score ${fixed(head.copying)}${effective} (1 raises the token it attends to; −1 lowers it).`;
}

function headDetail() {
  const [own, trigrams] = ["prompt_scores", "skip_trigrams"].map(records);
  view(["head"], () => {
    const head = heads[headIndex()];
    show("chosen", head.label + (head.role ? `: ${spoken(head.role)}${head.role === "suppressor" ? "" : " head"}` : ""));
    if (head.borderline) byId("chosen").append(" (borderline)");
    show("scores", scoreTable("On random repeats", head), own.length ? scoreTable("On your prompts", own[headIndex()]) : "");
    const measured = criteria.filter((name) => !isMissing(head[name]));
    show("criteria", ...measured.map((name) => element("p", {}, `${CRITERIA[name][0]} ${withError(head, name)}: ${CRITERIA[name][1]}.`)));
    show("copying", copyingSentence(head));
    const columns = ["source", "destination", "output", "qk", "ov", "score"];
    const rows = trigrams.filter((row) => row.label === head.label).map((row) => columns.map((c) => cell(row[c], kindsOf("skip_trigrams")[c])));
    byId("trigram-note").hidden = head.layer > 0;
    byId("too-deep").hidden = head.layer === 0;
    show("trigrams", rows.length ? simpleTable(columns, rows) : "");
  });
  view(["head", "prompt"], () => {
    const scores = promptScores(chosenPrompt(), headIndex());
    show("prompt-scores", `On this prompt: ${SCORES.map((name) => `${spoken(name)} ${fixed(scores[name])}`).join(", ")}.`);
  });
}

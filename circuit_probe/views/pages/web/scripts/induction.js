// The prompts of an induction report: each one's scores, and the chosen head's attention on it.

const SCORES = ["induction", "previous_token", "duplicate_token"];
const heads = records("heads");
const headIndex = () => heads.findIndex((head) => head.label === state.head);
const chosenPrompt = () => data.prompts[Number(state.prompt)];

// Stored by head, then by score.
function promptScores(prompt, head) {
  prompt.unpacked ??= bytes(prompt.scores);
  const scores = data.scores.map((name, i) => [name, prompt.unpacked.getFloat32(4 * (head * data.scores.length + i), true)]);
  return Object.fromEntries(scores);
}

function promptViews() {
  picker("prompt", data.prompts.map(({ text }, index) => [String(index), `${index}: ${excerpt(text, 44)}`]), "0", { token: "" }, "attention");
  attentionFields(false, data.recordings, "attention");
  attentionPanel("", ["head", "prompt"], () => ({
    recording: data.recordings[Number(state.prompt)],
    head: state.head,
    text: chosenPrompt().text,
    absent: "To keep this file small, it has no attention for this prompt.",
  }));
  view(["prompt"], () => show("prompt-note", chosenPrompt().note));
  view(["head"], () => show("each-head", state.head));
  view(["head", "prompt"], () => {
    const scores = promptScores(chosenPrompt(), headIndex());
    show("prompt-scores", `On this prompt: ${SCORES.map((name) => `${spoken(name)} ${fixed(scores[name])}`).join(", ")}.`);
  });

  const kinds = { prompt_index: "int", prompt: "text", label: "text", ...Object.fromEntries(SCORES.map((name) => [name, "float"])), note: "text" };
  const row = (prompt, index) => ({
    prompt_index: index,
    prompt: prompt.text,
    label: state.head,
    ...promptScores(prompt, headIndex()),
    note: prompt.note,
  });
  dataTable("prompts", kinds, () => data.prompts.map(row), { follows: ["head"], chooses: "prompt" });
}

// The map of heads, and what is known of the one that is chosen in it.

const CRITERIA = {
  direct_logit: ["Direct logit", "what it adds to the logit of the token that induction predicts"],
  loss_change: ["Loss change", "the rise in the loss on repeats, in nats, when it alone is ablated"],
};
const criteria = Object.keys(CRITERIA).filter((name) => heads.some((head) => !isMissing(head[name])));

function inductionFigure() {
  const isHead = (key) => heads.some(({ label }) => label === key);
  figureView({ drawing: () => data.drawing, choose: (head) => isHead(head) && follow({ head }), marks: [], isChosen: () => false });
}

function headMap() {
  const all = records("prompt_scores");
  const sets = {
    repeats: ["on random repeats", () => heads],
    ...(all.length ? { prompts: ["on your prompts", () => all] } : {}),
    ...(data.prompts.length ? { prompt: ["on the chosen prompt", () => heads.map((_, index) => promptScores(chosenPrompt(), index))] } : {}),
  };
  const options = Object.entries(sets).flatMap(([set, [where]]) => SCORES.map((name) => [`${set}.${name}`, `${capital(spoken(name))}, ${where}`]));
  picker("score", [...options, ...criteria.map((name) => [`repeats.${name}`, CRITERIA[name][0]])], undefined, {}, "map");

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
    if (!byId("trigrams")) return;
    byId("trigram-note").hidden = head.layer > 0;
    byId("too-deep").hidden = head.layer === 0;
    show("trigrams", rows.length ? simpleTable(columns, rows) : "");
  });
}

// The loss on each token of the chosen prompt, with and without the induction heads.

// The table's tokens as the attention view shows them, with whole characters for bytes.
const lossToken = (row, ahead, tag) => promptToken(data.recordings[row.prompt_index], row.position + ahead, tag);
const LOSS_TOKENS = { token: (row) => lossToken(row, 0), next_token: (row) => lossToken(row, 1) };

function lossView() {
  const all = records("token_losses");
  const names = { loss_change: "Rise without the induction heads", loss: "Loss", loss_ablated: "Loss without the induction heads" };
  picker("loss", Object.entries(names).filter(([name]) => name in all[0]), undefined, {}, "losses");

  view(["prompt", "loss", "template"], () => {
    const isFolded = (row) => state.template === "0" && data.recordings[row.prompt_index].template.includes(row.position + 1);
    const rows = all.filter((row) => String(row.prompt_index) === state.prompt && !isFolded(row));
    show("loss-readout", rows.length ? note("Point at a token, tap it or use the arrow keys, to read its number.") : "");
    if (!rows.length) return show("losses", note("This file has no losses for this prompt."));
    const values = rows.map((row) => row[state.loss]);
    const scale = state.loss === "loss_change" ? centredScale(values) : colourScale(ORANGES, 0, largest(values));
    const chips = rows.map((row) => lossToken(row, 1, "button"));
    function read(index) {
      markChosen(chips, index);
      show("loss-readout", lossToken(rows[index], 1), ` at position ${rows[index].position + 1}: ${fixed(values[index])} nats.`);
    }
    chips.forEach((chip, index) => {
      chip.title = `${fixed(values[index])} nats. ${chip.title}`.trim();
      chip.classList.toggle("marked", rows[index].induction_predicts);
      chip.addEventListener("mousemove", () => read(index));
      scale.paint(chip, values[index]);
    });
    arrowKeys(chips, 1, read);
    markChosen(chips, -1);
    const mean = (predicts) => {
      const some = values.filter((_, index) => rows[index].induction_predicts === predicts);
      return `${fixed(some.reduce((a, b) => a + b, 0) / some.length)} on the ${some.length}`;
    };
    show(
      "losses",
      element("div", { class: "tokens", role: "group", "aria-label": "Tokens predicted" }, ...chips),
      scale.legend("nats, in predicting that token"),
      note(`Mean: ${mean(true)} underlined tokens, which induction predicts, and ${mean(false)} others.`),
    );
  });
}

// The task's pairs: each one's metric, and a head's attention on its two prompts.

const pairs = records("pairs");
const chosenPair = () => pairs.find((pair) => String(pair.prompt_index) === state.pair);

// The chosen node. Until there is one, the strongest head of the open group or of all stands in.
const strongestHeads = ["nodes", "patch_head"].flatMap((name) => sorted(records(name), "-effect")).filter(({ label }) => isHead(label));
const shownHead = () => state.node || ((strongestHeads.find(({ group }) => group === state.group) ?? strongestHeads[0])?.label ?? "");

function whyNoAttention(head) {
  if (!head || !Object.keys(data.pairs).length) return "";
  if (!inModel(head)) return noSuchNode(head);
  return isHead(head) ? `To keep this file small, it has no attention of ${head} on this pair.` : `${head} has no attention. Choose a head.`;
}

function pairSide(side, other) {
  const [pair, head] = [data.pairs[state.pair], shownHead()];
  const shown = { head, text: chosenPair()[`${side}_prompt`] ?? "", absent: whyNoAttention(head) };
  if (!pair) return shown;
  const { position } = nodeFacts(head);
  const named = Object.hasOwn(pair.positions, position) ? pair.positions[position] : pair.positions.end;
  const query = isIndex(position) ? Number(position) + (position < 0 ? pair.positions.end + 1 : 0) : named;
  const marked = differing(pair[side].tokens, pair[other].tokens);
  const own = { recording: pair[side], twin: pair[other], fromTwin: pair.twins[side], marked };
  return { ...shown, ...own, query: side === "clean" ? query : pair.twins.corrupt[query] };
}

function pairAttention() {
  const options = sorted(pairs, "prompt_index").map((pair) => [String(pair.prompt_index), `${pair.prompt_index}: ${excerpt(pair.clean_prompt ?? "", 60)}`]);
  const first = pairs.find((pair) => pair.prompt_index === data.example?.prompt_index) ?? pairs[0];
  picker("pair", options, String(first.prompt_index), { token: "" }, "attention-title");
  if (byId("weighted")) {
    attentionFields(false, Object.values(data.pairs).map(({ clean }) => clean), "attention-title");
    view(["group", "node"], () => show("attention-title", isHead(shownHead()) && inModel(shownHead()) ? `Attention of ${shownHead()}` : "Attention"));
  }
  attentionPanel("clean-", ["group", "node", "pair"], () => pairSide("clean", "corrupt"));
  attentionPanel("corrupt-", ["group", "node", "pair"], () => pairSide("corrupt", "clean"));
  view(["pair"], () => {
    const pair = chosenPair();
    const words = { clean: "clean", corrupt: "corrupt", circuit: `with the circuit of ${counted(foundStop?.size ?? 0, "edge")} alone` };
    const metrics = Object.keys(words).filter((name) => !isMissing(pair[name])).map((name) => `${fixed(pair[name])} ${words[name]}`);
    show("pair-readout", `The metric is ${metrics.join(", ")}. ${pair.held_out ? "This pair was held out." : "This pair was not held out."}`);
  });
}

function pairChart() {
  const [other, name] = "circuit" in pairs[0] ? ["circuit", "Metric of the circuit found"] : ["corrupt", "Corrupt metric"];
  const measured = pairs.filter((pair) => !isMissing(pair[other]));
  const values = measured.flatMap((pair) => [pair.clean, pair[other]]);
  const [low, high] = [Math.min, Math.max].map((pick) => pick(...values));
  let dots;
  chart("pair-chart", 300, { name: "Clean metric of the whole model", values }, { name, values }, (x, y) => {
    dots = measured.map((pair) => {
      const dot = { class: `dot${pair.held_out ? "" : " seen"}`, cx: x(pair.clean), cy: y(pair[other]), r: 4, "data-pair": pair.prompt_index };
      return shape("circle", dot, shape("title", {}, `${pair.prompt_index}: ${excerpt(pair.clean_prompt ?? "", 100)}`));
    });
    return [shape("path", { class: "guide", d: `M${x(low)} ${y(low)}L${x(high)} ${y(high)}` }), ...dots];
  });
  for (const dot of dots) dot.addEventListener("click", () => follow({ token: "", pair: dot.dataset.pair }));
  view(["pair"], () => dots.forEach((dot) => dot.classList.toggle("chosen", dot.dataset.pair === state.pair)));
}

// A map of one table of patching: layers by heads, or nodes by positions.

function patchingMap(name) {
  const rows = records(name);
  const byPosition = "position" in rows[0];
  const place = ({ position, token }) => (!isIndex(position) || isMissing(token) ? readable(String(position)) : `${position} ${visible(token)}`);
  const cells = rows.map((row) => (byPosition ? { row: row.label, column: place(row) } : { row: `L${row.layer}`, column: `H${row.head}` }));
  const titles = rows.map((row) => `${row.label}${byPosition ? ` at ${place(row)}` : ""}: ${withError(row, "effect")}`);

  // A head is a node of the circuit. Any other cell is only read.
  const choice = byPosition ? `cell.${name}` : "node";
  const keys = rows.map((row, index) => (byPosition ? String(index) : row.label));
  if (byPosition) field(choice, "", keys, name);
  const changes = (index) => (byPosition ? { [choice]: keys[index] } : nodeChoice(keys[index]));
  const buttons = heatGrid(name, cells, (index, apply) => (byPosition || apply === update ? update : follow)(changes(index)));
  const scale = centredScale(rows.map((row) => row.effect));
  rows.forEach(({ effect, effect_sem }, index) => {
    const noise = !isMissing(effect) && Math.abs(effect) <= 2 * effect_sem;
    paintCell(buttons[index], scale, noise ? effect / 8 : effect, titles[index]);
    buttons[index].classList.toggle("pale", noise);
    if (isMissing(effect)) buttons[index].style.background = "none";
  });
  show(`${name}-legend`, scale.legend("share of the gap"));
  view([choice], () => {
    markChosen(buttons, keys.indexOf(state[choice]));
    show(`${name}-readout`, titles[keys.indexOf(state[choice])] ?? "Choose a cell to read it.");
  });
}

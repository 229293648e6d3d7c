// The task's pairs: each one's metric, and a head's attention on its two prompts.

const pairs = records("pairs");
const isHead = (label) => /^L\d+H/.test(label);
const chosenPair = () => pairs.find((pair) => String(pair.prompt_index) === state.pair);

// With no node chosen, the circuit's strongest head stands in.
const standIn = [...sorted(records("nodes"), "-effect"), ...sorted(records("patch_head"), "-effect")].find(({ label }) => isHead(label));
const shownHead = () => state.node || (standIn?.label ?? "");

function pairSide(side) {
  const [pair, head] = [data.pairs[state.pair], shownHead()];
  const { position } = nodeFacts(head);
  const tokens = pair?.clean.tokens ?? [];
  const index = pair?.positions[position] ?? Number.parseInt(position);
  return {
    recording: pair?.[side],
    head,
    text: chosenPair()[`${side}_prompt`],
    query: isMissing(index) ? undefined : index < 0 ? tokens.length + index : index,
    marked: [...tokens.keys()].filter((i) => tokens[i] !== pair.corrupt.tokens[i]),
    absent: !head ? "" : isHead(head) ? `To keep this file small, it has no attention of ${head} on this pair.` : `${head} has no attention. Choose a head.`,
  };
}

function pairAttention() {
  const inOrder = sorted(pairs, "prompt_index");
  const options = inOrder.map((pair) => [String(pair.prompt_index), `${pair.prompt_index}: ${excerpt(pair.clean_prompt, 60)}`]);
  picker("pair", options, Object.keys(data.pairs)[0], { token: "" });
  attentionFields(false);
  for (const side of ["clean", "corrupt"]) attentionPanel(`${side}-`, ["node", "pair"], () => pairSide(side));
  view(["node"], () => show("attention-title", shownHead() ? `Attention of ${shownHead()}` : "Attention"));
  view(["pair"], () => {
    const pair = chosenPair();
    const metrics = ["clean", "corrupt", "circuit"].filter((name) => name in pair).map((name) => `${fixed(pair[name])} ${name === "circuit" ? "with the circuit alone" : name}`);
    show("pair-readout", `The metric is ${metrics.join(", ")}. ${pair.held_out ? "This pair was held out." : "This pair was not held out."}`);
  });
}

function pairChart() {
  const [other, name] = "circuit" in pairs[0] ? ["circuit", "Metric of the circuit"] : ["corrupt", "Corrupt metric"];
  const values = pairs.flatMap((pair) => [pair.clean, pair[other]]);
  const [low, high] = [Math.min, Math.max].map((pick) => pick(...values));
  let dots;
  chart("pair-chart", 300, { name: "Clean metric of the whole model", values }, { name, values }, (x, y) => {
    dots = pairs.map((pair) => {
      const dot = { class: `dot${pair.held_out ? "" : " seen"}`, cx: x(pair.clean), cy: y(pair[other]), r: 4, "data-pair": pair.prompt_index };
      return shape("circle", dot, shape("title", {}, `${pair.prompt_index}: ${excerpt(pair.clean_prompt, 100)}`));
    });
    return [shape("path", { class: "guide", d: `M${x(low)} ${y(low)}L${x(high)} ${y(high)}` }), ...dots];
  });
  for (const dot of dots) dot.addEventListener("click", () => update({ pair: dot.dataset.pair, token: "" }));
  view(["pair"], () => dots.forEach((dot) => dot.classList.toggle("chosen", dot.dataset.pair === state.pair)));
}

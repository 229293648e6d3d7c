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
  const query = isMissing(position) ? undefined : indexOf(position, pair.positions, pair.clean.tokens.length);
  const marked = differing(pair[side].tokens, pair[other].tokens);
  return { ...shown, recording: pair[side], twin: pair[other], marked, query: side === "clean" ? query : pair.twins[query] };
}

function pairAttention() {
  const options = sorted(pairs, "prompt_index").map((pair) => [String(pair.prompt_index), `${pair.prompt_index}: ${excerpt(pair.clean_prompt ?? "", 60)}`]);
  const first = pairs.find((pair) => pair.prompt_index === data.example?.prompt_index) ?? pairs[0];
  picker("pair", options, String(first.prompt_index), { token: "" }, "attention-title");
  if (byId("weighted")) {
    attentionFields(false);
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
  for (const dot of dots) dot.addEventListener("click", () => go({ pair: dot.dataset.pair, token: "" }));
  view(["pair"], () => dots.forEach((dot) => dot.classList.toggle("chosen", dot.dataset.pair === state.pair)));
}

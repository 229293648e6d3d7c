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
  attentionFields(false);
  attentionPanel("", ["head", "prompt"], () => ({
    recording: data.recordings[Number(state.prompt)],
    head: state.head,
    text: chosenPrompt().text,
    absent: "To keep this file small, it has no attention for this prompt.",
  }));
  view(["prompt"], () => show("prompt-note", chosenPrompt().note));
  view(["head"], () => show("each-head", state.head));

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

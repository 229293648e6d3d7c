// The notebook view of recorded patterns.

if (data.recordings.length) {
  const labels = [...new Set(data.recordings.flatMap((recording) => recording.heads))];
  labels.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  picker("head", labels.map((label) => [label, label]));
  picker("prompt", data.recordings.map(({ index, text }) => [String(index), `${index}: ${excerpt(text, 44)}`]), undefined, { token: "" });
  attentionFields(data.weighted, data.recordings);
  attentionPanel("", ["head", "prompt"], () => {
    const recording = data.recordings.find(({ index }) => String(index) === state.prompt);
    const absent = `${state.head} was not recorded on this prompt: its forward pass stopped early.`;
    return { recording, head: state.head, text: recording.text, absent };
  });
}

// The frame is sandboxed, so it asks the notebook for its height.
const askForRoom = () => parent.postMessage(Math.ceil(document.body.getBoundingClientRect().height), "*");
new ResizeObserver(askForRoom).observe(document.body);
addEventListener("message", askForRoom);

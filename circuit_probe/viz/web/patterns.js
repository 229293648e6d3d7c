// The notebook view of recorded patterns.

if (data.prompts.length) {
  const labels = Object.keys(data.prompts[0].heads).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  byId("head").append(...labels.map((label) => element("option", {}, label)));
  byId("weighted").checked = data.weighted;
  const show = attentionView(data.prompts);
  byId("head").addEventListener("change", () => show(byId("head").value));
  show(labels[0]);
}

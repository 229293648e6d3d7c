// The loss on each token of the chosen prompt, with and without the induction heads.

// The table's tokens as the attention view shows them, with whole characters for bytes.
const lossToken = (row, ahead, tag) => promptToken(data.recordings[row.prompt_index], row.position + ahead, tag);
const LOSS_TOKENS = { token: (row) => lossToken(row, 0), next_token: (row) => lossToken(row, 1) };

function lossView() {
  const all = records("token_losses");
  const names = { loss_change: "Rise without the induction heads", loss: "Loss", loss_ablated: "Loss without the induction heads" };
  picker("loss", Object.entries(names).filter(([name]) => name in all[0]));

  view(["prompt", "loss"], () => {
    const rows = all.filter((row) => String(row.prompt_index) === state.prompt);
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

// The loss on each token of the chosen prompt, with and without the induction heads.

function lossView() {
  const all = records("token_losses");
  const names = { loss_change: "Rise without the induction heads", loss: "Loss", loss_ablated: "Loss without the induction heads" };
  picker("loss", Object.entries(names).filter(([name]) => name in all[0]));

  view(["prompt", "loss"], () => {
    const rows = all.filter((row) => String(row.prompt_index) === state.prompt);
    if (!rows.length) return show("losses", note("This file has no losses for this prompt."));
    const { tokens } = data.recordings[Number(state.prompt)];
    const values = rows.map((row) => row[state.loss]);
    const scale = state.loss === "loss_change" ? centredScale(values) : colourScale(ORANGES, 0, largest(values));
    const chips = rows.map((row, index) => {
      const chip = element("span", { title: `${fixed(values[index])} nats`, class: row.induction_predicts ? "marked" : "" }, visible(tokens[row.position + 1]));
      scale.paint(chip, values[index]);
      return chip;
    });
    const mean = (predicts) => {
      const some = values.filter((_, index) => rows[index].induction_predicts === predicts);
      return `${fixed(some.reduce((a, b) => a + b, 0) / some.length)} on the ${some.length}`;
    };
    show(
      "losses",
      element("div", { class: "tokens" }, ...chips),
      scale.legend("nats, in predicting that token"),
      note(`Mean: ${mean(true)} underlined tokens, which induction predicts, and ${mean(false)} others.`),
    );
  });
}

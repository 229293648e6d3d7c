// The task, stated by one of its pairs; and a position in words, by way of that pair.

const MOST_PLAIN_TOKENS = 24; // A longer stretch with nothing marked in it is left out.

const isIndex = (position) => /^-?\d+$/.test(String(position));
const tokensAt = (position) => data.example?.clean.filter((_, index) => String(data.example.names[index]) === String(position)) ?? [];

// The positions of `own` that differ from its twin. Twins of two lengths are matched at both ends.
function differing(own, twin) {
  if (own.length === twin.length) return [...own.keys()].filter((i) => own[i] !== twin[i]);
  const start = own.findIndex((token, i) => token !== twin[i]);
  const end = own.findLastIndex((token, i) => token !== twin[i + twin.length - own.length]);
  return [...own.keys()].filter((i) => start >= 0 && start <= i && i <= end);
}

// Such as "io (␣Mary)" or "position 2 (␣Mary)".
function positionWords(position) {
  if (isMissing(position)) return "several";
  const name = isIndex(position) ? `position ${position}` : position === "unnamed" ? "unnamed tokens" : readable(position);
  const tokens = position === "unnamed" ? [] : tokensAt(position);
  return element("span", {}, name, ...(tokens.length === 1 ? [" (", tokenChip(tokens[0]), ")"] : []));
}

function exampleLine(side, twin) {
  const { [side]: tokens, clean, names, roles } = data.example;
  const changed = differing(tokens, data.example[twin]);
  const nameAt = (index) => (side === "clean" && !isIndex(names[index]) && names[index] !== "unnamed" ? names[index] : "");
  const inClean = (index) => (index <= (changed[0] ?? -1) ? index : index + clean.length - tokens.length);
  const isTemplate = (index) => roles?.[inClean(index)] === "template";
  const marks = [...tokens.keys()].filter((index) => changed.includes(index) || nameAt(index) !== nameAt(index + 1 < tokens.length ? index + 1 : index));
  const isFar = (index) => ![0, tokens.length - 1, ...marks].some((mark) => Math.abs(mark - index) <= MOST_PLAIN_TOKENS / 2);
  const runs = folded(tokens.length, (index) => isFar(index) || (isTemplate(index) && !nameAt(index) && !changed.includes(index)));

  const spans = []; // A name stands once under all of its tokens.
  for (const { positions, hidden } of runs) {
    const [index, name] = [positions[0], nameAt(positions[0])];
    const own = { class: changed.includes(index) ? "marked" : "", title: `Position ${index}` };
    if (!hidden && !tokens[index]) continue; // The start of a character, which its last token shows.
    const chip = hidden ? foldChip(positions.map((at) => tokens[at])) : element("code", own, visible(tokens[index]));
    if (name && name === spans.at(-1)?.name) spans.at(-1).chips.push(chip);
    else spans.push({ name, chips: [chip] });
  }
  const drawn = spans.map(({ name, chips }) => element("span", {}, element("span", {}, ...chips), name ? element("small", {}, readable(name)) : ""));
  return [element("strong", {}, side), element("div", { id: `example-${side}`, class: "named-tokens" }, ...drawn)];
}

function exampleView() {
  show("example", ...exampleLine("clean", "corrupt"), ...exampleLine("corrupt", "clean"));
  const listed = (words, texts) =>
    texts.length ? [words, ...texts.slice(0, 4).flatMap((text) => [" ", tokenChip(text)]), texts.length > 4 ? ` and ${texts.length - 4} more. ` : ". "] : [];
  show("answers", ...listed("Answer:", data.example.answers), ...listed("Wrong:", data.example.wrong));
}

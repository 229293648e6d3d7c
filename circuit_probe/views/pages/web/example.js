// The task, stated by one of its pairs; and a position in words, by way of that pair.

const isIndex = (position) => /^-?\d+$/.test(String(position));

// Where a position lies in a prompt of `length` tokens, whose named positions are `named`.
const indexOf = (position, named, length) => (Object.hasOwn(named, position) ? named[position] : (Number(position) + length) % length);

// The positions of `own` that differ from its twin. Twins of two lengths are matched at both ends.
function differing(own, twin) {
  if (own.length === twin.length) return [...own.keys()].filter((i) => own[i] !== twin[i]);
  const start = own.findIndex((token, i) => token !== twin[i]);
  const end = own.findLastIndex((token, i) => token !== twin[i + twin.length - own.length]);
  return [...own.keys()].filter((i) => start >= 0 && start <= i && i <= end);
}

// Such as "io (␣Mary)" or "position 2 (␣Mary)".
function positionWords(position) {
  const name = isIndex(position) ? `position ${position}` : readable(position);
  const token = data.example?.clean[indexOf(position, data.example.positions, data.example.clean.length)];
  return element("span", {}, name, ...(token === undefined ? [] : [" (", tokenChip(token), ")"]));
}

const MOST_PLAIN_TOKENS = 24; // A longer stretch with nothing marked in it is left out.

function exampleLine(side, twin) {
  const tokens = data.example[side];
  const named = side === "clean" ? Object.entries(data.example.positions).filter(([name]) => !isIndex(name)) : [];
  const changed = differing(tokens, data.example[twin]);
  const marks = [0, tokens.length - 1, ...changed, ...named.map(([, index]) => index)];
  const shown = (index) => marks.some((mark) => Math.abs(mark - index) <= MOST_PLAIN_TOKENS / 2);
  const chips = tokens.flatMap((token, index) => {
    if (!shown(index)) return shown(index - 1) ? [element("span", {}, "…")] : [];
    const names = named.filter(([, at]) => at === index).map(([name]) => readable(name));
    const chip = element("code", { class: changed.includes(index) ? "marked" : "", title: `Position ${index}` }, visible(token));
    return [element("span", {}, chip, names.length ? element("small", {}, names.join(", ")) : "")];
  });
  return [element("strong", {}, side), element("div", { id: `example-${side}`, class: "named-tokens" }, ...chips)];
}

function exampleView() {
  show("example", ...exampleLine("clean", "corrupt"), ...exampleLine("corrupt", "clean"));
  const listed = (words, tokens) =>
    tokens?.length ? [words, ...tokens.slice(0, 4).flatMap((token) => [" ", tokenChip(token)]), tokens.length > 4 ? ` and ${tokens.length - 4} more. ` : ". "] : [];
  show("answers", ...listed("Answer:", data.example.answers), ...listed("Wrong:", data.example.wrong));
}

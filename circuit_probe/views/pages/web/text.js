// Numbers and tokens as they are written on the page.

const isMissing = (value) => value === null || value === undefined || Number.isNaN(value);
const fixed = (value, digits = 3) => (isMissing(value) ? "n/a" : value.toFixed(digits).replace(/^-(?=[0.]+$)/, ""));
const withError = (row, name) => fixed(row[name]) + (isMissing(row[`${name}_sem`]) ? "" : ` ± ${fixed(row[`${name}_sem`])}`);
const spoken = (name) => name.replace("_token", "-token").replaceAll("_", " ");

// What a font draws as nothing, or as a blank that would pass for a space.
const INVISIBLE = /(?![ \n\t])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]|^\p{M}/gu;

function readable(text) {
  return text.replace(INVISIBLE, (character) => {
    const code = character.codePointAt(0).toString(16);
    return code.length > 4 ? `\\U${code.padStart(8, "0")}` : `\\u${code.padStart(4, "0")}`;
  });
}

const visible = (token) => readable(token).replace(/[ \n\t]/g, (c) => ({ " ": "␣", "\n": "↵", "\t": "⇥" })[c]) || "∅";
const tokenChip = (token) => element("code", {}, visible(token));

// A token of a recorded prompt. One that is only some bytes of a character has a dashed box.
function promptToken(recording, index, tag = "code") {
  const node = element(tag, tag === "button" ? { type: "button", "data-position": index } : {}, visible(recording.tokens[index]));
  if (recording.pieces.includes(index)) filled(node, { class: "piece", title: "This token is only some of the bytes of the text shown." }, []);
  return node;
}

function excerpt(text, length) {
  const characters = [...text];
  return readable(characters.slice(0, length).join("")).replaceAll("\n", "↵") + (characters.length > length ? "…" : "");
}

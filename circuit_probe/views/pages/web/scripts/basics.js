// Making elements. Text enters the page only as text nodes, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const element = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (text) => element("p", { class: "note" }, text);

// Replaces an element's content. Appending would double it in a page that was saved once drawn.
const show = (id, ...children) => byId(id).replaceChildren(...children);

function simpleTable(header, rows) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, ...rows.map((cells) => line("td", cells)));
  return element("table", {}, element("thead", {}, line("th", header)), body);
}

const bytes = (base64) => new DataView(Uint8Array.from(atob(base64), (c) => c.charCodeAt(0)).buffer);

// Numbers and tokens as they are written on the page.

const isMissing = (value) => value === null || value === undefined || Number.isNaN(value);
const fixed = (value, digits = 3) => (isMissing(value) ? "n/a" : value.toFixed(digits).replace(/^-(?=[0.]+$)/, ""));
const withError = (row, name) => fixed(row[name]) + (isMissing(row[`${name}_sem`]) ? "" : ` ± ${fixed(row[`${name}_sem`])}`);
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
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

// The positions of a prompt, one by one, but with each stretch of hidden ones together.
function folded(length, isHidden) {
  const runs = [];
  for (let index = 0; index < length; index++) {
    const hidden = isHidden(index);
    if (hidden && runs.at(-1)?.hidden) runs.at(-1).positions.push(index);
    else runs.push({ positions: [index], hidden });
  }
  return runs;
}

const foldChip = (tokens) => element("code", { class: "fold", title: `${counted(tokens.length, "token")} (${excerpt(tokens.join(""), 300)})` }, "⋯");

function excerpt(text, length) {
  const characters = [...text];
  return readable(characters.slice(0, length).join("")).replaceAll("\n", "↵") + (characters.length > length ? "…" : "");
}

// Colour scales that colour-blind readers can tell apart, and their legends.

const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const RED_BLUE = [[178, 24, 43], [239, 138, 98], [247, 247, 247], [103, 169, 207], [33, 102, 172]];
const ORANGES = [[250, 250, 250], [253, 190, 90], [200, 80, 0]];

function colourScale(stops, low, high) {
  function rgb(value) {
    const place = Math.min(Math.max((value - low) / (high - low), 0), 1) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    return stops[below].map((from, i) => Math.round(from + (stops[below + 1][i] - from) * (place - below)));
  }

  function paint(node, value) {
    const [r, g, b] = isMissing(value) ? [190, 190, 190] : rgb(value);
    node.style.background = `rgb(${r}, ${g}, ${b})`;
    node.style.color = 0.3 * r + 0.59 * g + 0.11 * b > 125 ? "black" : "white";
  }

  function legend(name) {
    const ramp = element("i", { "aria-hidden": "true" });
    ramp.style.background = `linear-gradient(to right, ${stops.map((stop) => `rgb(${stop})`)})`;
    return element("p", { class: "legend" }, element("span", {}, fixed(low, 2), ramp, fixed(high, 2)), name);
  }

  return { rgb, paint, legend, high };
}

const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value) || 0), 1e-9);
const centredScale = (values) => colourScale(RED_BLUE, -largest(values), largest(values));

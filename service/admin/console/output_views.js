// Outputs as what they mean: ranked labels, embeddings, or the rows of a table.

import { toCsv } from "./csv.js";
import { badge, button, code, download, h, muted, table } from "./dom.js";
import { count, head, number, percent, tail } from "./format.js";
import { inline } from "./json.js";

const MOST_ROWS = 20;
const MOST_COLUMNS = 12;
const MOST_LABELS = 5;
const FIRST_VALUES = 8;

export const shapeOf = (value) => (Array.isArray(value) ? [value.length, ...shapeOf(value[0])] : []);
export const isRegular = (value, [size, ...rest] = shapeOf(value)) =>
  Array.isArray(value) ? value.length === size && value.every((item) => isRegular(item, rest)) : size === undefined;

const isMap = (value) => value !== null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON(value);
const isShare = (value) => typeof value === "number" && value >= 0 && value <= 1;
const valuesOf = (row) => [row].flat(Infinity);
const word = (value) => head(typeof value === "string" ? value : inline(value), 120);
// A large number keeps its whole part, and cents.
const rounded = (value) =>
  typeof value === "number" && value % 1
    ? String(Number(Math.abs(value) < 100 ? value.toPrecision(4) : value.toFixed(2)))
    : word(value);
const theRest = (shown, all, noun, end = "first") =>
  all > shown && muted(`The ${end} ${shown} of ${count(all, noun)}.`);

/** The highest scores first. NaN and the infinities come as strings, and NaN goes last. */
function ranking(scores, most, noun, write) {
  const rank = ([, score]) => (Number.isNaN(Number(score)) ? -Infinity : Number(score));
  const best = scores.toSorted((a, b) => rank(b) - rank(a)).slice(0, most);
  // A regression's scores have no scale to draw a bar on.
  const areShares = scores.every(([, score]) => isShare(score));
  const entry = ([label, score]) =>
    h(
      "li",
      {},
      h("span", { dir: "auto" }, label),
      h("span", {}, areShares ? write(score) : rounded(score)),
      areShares && h("meter", { value: score, "aria-hidden": "true" }),
    );
  return [h("ol", { class: "ranking plain" }, best.map(entry)), theRest(most, scores.length, noun, "top")];
}

/** One part for each row, under the text that it answers. */
function perRow(length, { texts }, show) {
  const caption = (index) => (texts?.length === length ? head(texts[index], 90) || "(empty)" : `Row ${index + 1}`);
  const parts = Array.from({ length: Math.min(length, MOST_ROWS) }, (_, index) =>
    h("li", {}, length > 1 && h("p", { class: "caption", dir: "auto" }, caption(index)), show(index)),
  );
  return [h("ul", { class: "answers plain" }, parts), theRest(MOST_ROWS, length, "row")];
}

function embeddings({ embedding }, asked) {
  return perRow(embedding.length, asked, (index) => {
    const values = embedding[index];
    const norm = Math.sqrt(values.reduce((sum, value) => sum + value * value, 0));
    const first = values.slice(0, FIRST_VALUES).map(rounded).join(", ");
    return [
      h("p", {}, `An embedding of ${count(values.length, "value")}, with the norm ${number(norm)}`),
      h("pre", {}, first, values.length > FIRST_VALUES && ", …"),
    ];
  });
}

function documents({ score }, { texts }) {
  const scores = score.map((each, index) => [[badge(String(index + 1)), head(texts[index], 160)], each]);
  return ranking(scores, MOST_ROWS, "document", rounded);
}

/** What an output holds for each row: a label, one score, or scores by label as from a ZipMap, or by position. */
function roleOf(name, rows) {
  if (!Array.isArray(rows) || !rows.length) return null;
  if (rows.every(isMap)) return "scores";
  const isSingle = rows.every((row) => valuesOf(row).length === 1);
  if (isSingle && /prob|score/i.test(name)) return "score";
  if (isSingle && /label/i.test(name)) return "label";
  const areShares = (row) => Array.isArray(row) && row.length > 1 && row.every(isShare);
  return /prob|score/i.test(name) && rows.every(areShares) ? "scores" : null;
}

function classes(outputs, asked) {
  const all = Object.entries(outputs).map(([name, rows]) => ({ name, rows, role: roleOf(name, rows) }));
  const length = all.find(({ role }) => role)?.rows.length;
  const shown = all.filter(({ role, rows }) => role && rows.length === length);
  if (shown.every(({ role }) => role === "score")) return null;
  const part = ({ name, role, rows }, index) => {
    const row = rows[index];
    // Under its own name, since nothing says that it is the label's probability.
    if (role === "score") return h("p", {}, code(tail(name, 40)), " ", rounded(valuesOf(row)[0]));
    const title = shown.filter((each) => each.role === role).length > 1 && h("p", {}, code(tail(name, 40)));
    if (role === "label") return [title, h("p", { class: "label" }, word(valuesOf(row)[0]))];
    const scores = Object.entries(row).map(([key, score]) => [isMap(row) ? word(key) : `Position ${key}`, score]);
    return [title, ranking(scores, MOST_LABELS, "label", percent)];
  };
  const content = perRow(length, asked, (index) => shown.map((output) => part(output, index)));
  return { content, isPartial: shown.length < all.length };
}

/** The first rows, after a row of the names that the server's CSV gives the columns. */
function cellsOf(outputs, length) {
  const columns = Object.entries(outputs).flatMap(([name, all]) => {
    const rows = all.slice(0, length).map((row) => (isMap(row) ? row : valuesOf(row)));
    // Rows may differ in their keys or their lengths.
    const keys = new Set(rows.values().flatMap(Object.keys));
    return [...keys].map((key) => [
      keys.size === 1 && !isMap(all[0]) ? name : `${name}.${key}`,
      ...rows.map((row) => (Object.hasOwn(row, key) ? row[key] : "")),
    ]);
  });
  return Array.from({ length: length + 1 }, (_, index) => columns.map((column) => column[index]));
}

function rowsTable(outputs, { fileName }) {
  const lengths = new Set(Object.values(outputs).map((rows) => Array.isArray(rows) && rows.length));
  const [length] = lengths;
  if (lengths.size !== 1 || !length) return null;
  const [allNames, ...rows] = cellsOf(outputs, Math.min(length, MOST_ROWS));
  const names = allNames.slice(0, MOST_COLUMNS).map((name) => tail(name, 32));
  const cells = rows.map((row, index) => [index + 1, ...row.slice(0, MOST_COLUMNS).map(rounded)]);
  const save = () => download(fileName.replace(/\.\w+$/, "-scored.csv"), toCsv(cellsOf(outputs, length)));
  const content = [
    h("p", { class: "row spread" }, count(length, "row"), button("Download as CSV", save)),
    h("div", { class: "scored", role: "group", "aria-label": "Rows", tabindex: 0 }, table(["Row", ...names], cells)),
    theRest(MOST_ROWS, length, "row"),
    theRest(MOST_COLUMNS, allNames.length, "column"),
  ];
  return { content };
}

/** Its `content`, and `isPartial` if that leaves out an output. Null if the outputs are only tensors. */
export function readableView(outputs, asked) {
  if (asked.task === "embed") return { content: embeddings(outputs, asked) };
  if (asked.task === "rerank") return { content: documents(outputs, asked) };
  return (asked.kind === "table" && rowsTable(outputs, asked)) || classes(outputs, asked);
}

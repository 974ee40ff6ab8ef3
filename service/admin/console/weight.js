// A weight's or a constant's range, histogram and values.

import { call, modelPath } from "./api.js";
import { button, facts, fill, h, muted, problem, svg, waiting } from "./dom.js";
import { count, figure } from "./format.js";
import { inline } from "./json.js";

const PAGE = 16;
// The server opens the model for each call, so one call brings many pages.
const BLOCK = 64 * PAGE;
const CHART = { width: 400, height: 80 };

const strides = (shape) => shape.map((_, axis) => shape.slice(axis + 1).reduce((a, b) => a * b, 1));

const indexAt = (offset, shape) => strides(shape).map((stride, axis) => Math.floor(offset / stride) % shape[axis]);

/** Of an index such as "[101, 7]", whose last axes may be left out. */
function offsetOf(text, shape) {
  const index = text.split(/[\s,[\]]+/).filter(Boolean);
  if (!index.length || !index.every((part, axis) => /^\d+$/.test(part) && Number(part) < shape[axis]))
    throw new Error(`An index runs from ${inline(shape.map(() => 0))} to ${inline(shape.map((size) => size - 1))}.`);
  return index.reduce((offset, part, axis) => offset + Number(part) * strides(shape)[axis], 0);
}

function binName({ edges }, at, isFloat) {
  if (isFloat) return `${figure(edges[at])} to ${figure(edges[at + 1])}`;
  const [first, last] = [BigInt(inline(edges[at])), BigInt(inline(edges[at + 1])) - 1n];
  return first === last ? `${first}` : `${first} to ${last}`;
}

function chart({ histogram, min, max }, isFloat) {
  const { counts } = histogram;
  const [width, most] = [CHART.width / counts.length, Math.max(...counts)];
  const bar = (amount, at) => {
    // A single outlier is worth seeing.
    const height = amount && Math.max(1.5, (CHART.height * amount) / most);
    return svg(
      "g",
      {},
      svg("title", {}, `${binName(histogram, at, isFloat)}: ${count(amount, "element")}`),
      svg("rect", { x: at * width, width, height: CHART.height, class: "target" }),
      svg("rect", { x: at * width + 0.5, y: CHART.height - height, width: width - 1, height }),
    );
  };
  const label = `Histogram. Most elements are in the bin ${binName(histogram, counts.indexOf(most), isFloat)}.`;
  const frame = { viewBox: `0 0 ${CHART.width} ${CHART.height}`, preserveAspectRatio: "none" };
  return h(
    "div",
    { class: "histogram" },
    svg("svg", { ...frame, role: "img", "aria-label": label }, counts.map(bar)),
    [min, max].map((end) => h("small", {}, isFloat ? figure(end) : inline(end))),
  );
}

function distribution({ dtype, statistics: found }) {
  const amount = (label, elements) => elements > 0 && [label, elements.toLocaleString("en")];
  const isOfFinite = found.nans + found.infinities > 0;
  return [
    h("h3", {}, "Distribution"),
    facts([
      found.histogram && [isOfFinite ? "Finite range" : "Range", `${inline(found.min)} to ${inline(found.max)}`],
      found.histogram && ["Mean", `${figure(found.mean)}, standard deviation ${figure(found.std)}`],
      amount("Zeros", found.zeros),
      amount("NaN", found.nans),
      amount("Infinite", found.infinities),
    ]),
    found.histogram && chart(found, dtype.includes("float")),
  ];
}

/** `read(offset)` gives the block of values that starts there. */
function pages({ dtype, shape, elements, values }, read) {
  const list = h("dl", { class: "elements", "aria-label": "Elements" });
  const [place, trouble] = [h("small", { "aria-live": "polite" }), h("div")];
  const previous = button("‹", () => show(start - PAGE), { "aria-label": "Previous values" });
  const next = button("›", () => show(start + PAGE), { "aria-label": "Next values" });
  const index = h("input", { "aria-label": "Index", placeholder: `Index, such as ${shape.map(() => 0).join(", ")}` });
  let [start, block, latest] = [0, { offset: 0, values }, 0];

  async function show(offset, isSought = false) {
    if (offset < 0 || offset >= elements) return;
    const [asked, first] = [++latest, offset - (offset % BLOCK)];
    list.ariaBusy = "true";
    const found = block.offset === first ? block : await read(first).catch((error) => error);
    if (asked !== latest) return;
    list.ariaBusy = null;
    fill(trouble, found instanceof Error && problem(found));
    if (found instanceof Error) return;
    [start, block] = [offset - (offset % PAGE), found];
    const shown = block.values.slice(start - first, start - first + PAGE);
    const entry = (value, at) =>
      h(
        "div",
        { "aria-current": isSought && start + at === offset && "true" },
        h("dt", {}, inline(indexAt(start + at, shape))),
        h("dd", {}, typeof value === "string" && dtype !== "string" ? value : inline(value)),
      );
    fill(list, shown.map(entry));
    // Wide enough that no number breaks across lines.
    const longest = Math.max(...block.values.map((value) => inline(value).length));
    list.style.columnWidth = `${inline(shape).length + longest + 3}ch`;
    fill(place, `${(start + 1).toLocaleString("en")} to ${(start + shown.length).toLocaleString("en")}`);
    // Not `disabled`, which would drop the keyboard's focus at the last page.
    previous.ariaDisabled = start === 0 ? "true" : null;
    next.ariaDisabled = start + PAGE >= elements ? "true" : null;
  }

  function onsubmit(event) {
    event.preventDefault();
    Promise.try(() => show(offsetOf(index.value, shape), true)).catch((error) => fill(trouble, problem(error)));
  }

  show(0);
  return [
    h("div", { class: "row spread" }, h("h3", {}, "Elements"), elements > PAGE && place),
    elements > PAGE && h("form", { class: "pager", onsubmit }, index, h("button", {}, "Go"), previous, next),
    trouble,
    list,
  ];
}

/** `which` has the `name`, and perhaps the `graph` or the `attribute`, that the route takes. */
export function weightView(ref, which) {
  const element = h("section", { class: "weight", "aria-label": `Contents of ${which.attribute ?? which.name}` });
  const read = (offset, statistics = false) =>
    call("GET", `${modelPath(ref)}/weight?${new URLSearchParams({ ...which, offset, limit: BLOCK, statistics })}`);

  async function load() {
    fill(element, waiting("Reading its values…"));
    try {
      const weight = await read(0, true);
      if (!weight.elements) fill(element, muted("It has no elements."));
      else fill(element, weight.statistics && distribution(weight), pages(weight, read));
    } catch (error) {
      fill(element, problem(error), button("Try again", load));
    }
  }

  load();
  return element;
}

// Builds the page. Strings always become text nodes, so nothing that a model says can be markup.

import { forPage } from "./advice.js";

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export const h = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces the children. Lists are flattened, and false and null are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);
export const code = (text) => h("code", {}, text);
export const muted = (...children) => h("p", { class: "muted" }, children);
export const badge = (text, kind = "") => h("span", { class: `badge ${kind}` }, text);
export const row = (...children) => h("div", { class: "row" }, children);

// Words in backticks, unless they lie within a user's quoted text.
const CODE = /(?<!\w)('(?:\\.|[^'\\])*')|`([^`]+)`/;

/** The server's messages begin in lower case, and have code in backticks. A name at the start keeps its case. */
const callout = (kind, text, attributes = {}) =>
  h(
    "p",
    { class: `callout ${kind}${/^[a-z]+ /.test(text) ? " capitalized" : ""}`, ...attributes },
    text.split(CODE).map((part, at) => (part && at % 3 === 2 ? code(part) : part)),
  );

export const problem = (error) => callout("bad", error.message, { role: "alert" });
export const warnings = (texts) => texts.map((text) => callout("warn", forPage(text)));
export const waiting = (text) => h("p", { class: "muted waiting", role: "status" }, text);

export const field = (label, control, hint) =>
  h("div", { class: "field" }, h("label", {}, h("span", {}, label), control), hint && h("small", {}, hint));

/** For a name that goes into a URL's path, where nothing, "." and ".." would mean another route. */
export const nameInput = (attributes) =>
  h("input", {
    required: true,
    spellcheck: "false",
    pattern: ".*[^.\\s].*",
    title: "A name, such as my-model",
    ...attributes,
  });

export const checkbox = (label, control) => h("label", { class: "check" }, control, label);

export const facts = (pairs) =>
  h(
    "dl",
    {},
    pairs.filter(Boolean).map(([term, ...details]) => [h("dt", {}, term), h("dd", {}, details)]),
  );

export const table = (heads, rows, attributes = {}) =>
  h(
    "table",
    attributes,
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        heads.map((head) => h("th", { scope: "col" }, head)),
      ),
    ),
    h(
      "tbody",
      {},
      rows.map((cells) =>
        h(
          "tr",
          {},
          cells.map((cell) => h("td", {}, cell)),
        ),
      ),
    ),
  );

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/plain" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

const latestWork = new WeakMap();

/** Shows what `work` gives, or why it failed. `work` gets a signal that fires once its result is not wanted. */
export async function showResult(element, doing, work) {
  clearResult(element);
  const { signal } = latestWork.set(element, new AbortController()).get(element);
  fill(element, waiting(doing));
  const result = await work(signal).catch(problem);
  if (!signal.aborted) fill(element, result).scrollIntoView({ block: "nearest" });
}

export function clearResult(element) {
  latestWork.get(element)?.abort();
  fill(element);
}

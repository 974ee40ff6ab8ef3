// A form for each edit. The server judges what is entered.

import { ask } from "./dialogs.js";
import { checkbox, field, h, muted } from "./dom.js";
import { tail } from "./format.js";
import { inline, parseTyped } from "./json.js";

const line = (attributes) => h("input", { spellcheck: "false", autocomplete: "off", ...attributes });
const lines = (rows) => h("textarea", { rows, spellcheck: "false" });

function json(text, name) {
  try {
    return parseTyped(text);
  } catch (error) {
    throw new Error(`${name} is not JSON (${error.message}).`);
  }
}

function numeric(text, name) {
  const value = Number(text);
  if (!Number.isFinite(value)) throw new Error(`${name} is not a number; write one as 12 or 0.01.`);
  return value;
}

// How each kind of field is made, filled and read. One that may be left empty has `empty`, which it then means.
const optional = (kind, empty) => ({ ...kind, empty });
const NAME = { control: line, show: String, read: (text) => text };
const NAME_OR_NONE = { ...optional(NAME, null), hint: "Empty detaches the edge." };
const BODY = { ...optional(NAME), hint: "The body of an If, Loop or Scan that is meant, as NODE/ATTRIBUTE." };
const NAMES = {
  control: () => lines(3),
  show: (names) => names.join("\n"),
  read: (text) => text.replace(/^\n+|\n+$/g, "").split("\n"),
  hint: "One on each line.",
};
const NUMBER = { control: () => line({ inputmode: "decimal" }), show: inline, read: numeric };
const TOLERANCE = {
  ...optional(NUMBER),
  hint: "The largest absolute difference, as 0.01. Empty sets no limit, so read the error in a dry run.",
};
const FLAG = { control: () => h("input", { type: "checkbox" }) };
const asJson = (hint) => ({ control: () => lines(3), show: inline, read: json, hint });
const oneOf = (...words) => ({
  control: () =>
    h(
      "select",
      {},
      words.map((word) => h("option", {}, word)),
    ),
  show: String,
  read: (text) => text,
});
const looksLikeJson = (text) => /^\s*([-\d[{"]|(true|false|null)\s*$)/.test(text);
const ATTRIBUTE = {
  ...asJson("JSON, or a bare word. null removes the attribute."),
  read: (text, name) => (looksLikeJson(text) ? json(text, name) : text.trim()),
};
const FRAGMENT = {
  control: () => lines(8),
  show: (value) => (typeof value === "string" ? value : inline(value)),
  read: (text, name) => (/^\s*\{\s*"/.test(text) ? json(text, name) : text),
  hint: 'ONNX text, such as p = Softmax (logits), or {"ref": "other:2"}.',
};

export const EDITS = {
  rename: ["Renames values.", { names: asJson('As {"old": "new"}.'), graph: BODY }],
  set_outputs: ["Any values become the outputs, and what none of them needs is dropped.", { outputs: NAMES }],
  extract: ["Keeps the subgraph between these values.", { inputs: optional(NAMES, []), outputs: NAMES }],
  set_input_shapes: [
    "Changes the shapes of inputs.",
    { shapes: asJson('As {"x": ["N", 4]}. A dimension is a number, a name or null.') },
  ],
  add_node: [
    "Adds a node.",
    {
      op_type: NAME,
      inputs: optional(NAMES),
      outputs: NAMES,
      attributes: optional(asJson('As {"axis": 1}.')),
      name: optional(NAME),
      domain: optional(NAME),
      graph: BODY,
    },
  ],
  remove_node: ["Drops a node. With bypass, its consumers read its first input.", { node: NAME, bypass: FLAG }],
  replace_input: ["Rewires one edge.", { node: NAME, index: NUMBER, value: NAME_OR_NONE }],
  set_attribute: ["Sets an attribute of a node.", { node: NAME, name: NAME, value: ATTRIBUTE }],
  set_initializer: [
    "Adds or replaces a weight.",
    { name: NAME, value: asJson("Nested arrays."), dtype: optional(NAME), graph: BODY },
  ],
  apply_fragment: [
    "Attaches a graph after the model.",
    {
      fragment: FRAGMENT,
      connect: optional(asJson(`Its inputs to the model's values, as {"x": "logits"}.`)),
      keep_outputs: FLAG,
    },
  ],
  prepend_fragment: [
    "Attaches a graph before the model.",
    { fragment: FRAGMENT, connect: optional(asJson(`The model's inputs to its outputs, as {"x": "scaled"}.`)) },
  ],
  infer_shapes: ["Infers every shape, with the input sizes that the weights imply.", {}],
  dynamic_batch: ["Frees a batch size that was fixed at export.", {}],
  optimize: ["Folds constants, drops no-ops and merges nodes.", {}],
  convert_opset: ["Moves to a newer or an older opset.", { opset: NUMBER }],
  to_float16: ["Computes in float16. Refused if an output moves by more than the tolerance.", { tolerance: TOLERANCE }],
  quantize: [
    "Stores weights in 8 bits. Refused if an output moves by more than the tolerance.",
    { tolerance: TOLERANCE, method: oneOf("auto", "per_token", "weights", "static", "dynamic") },
  ],
  tensorize_trees: [
    "Turns tree ensembles into operators that a GPU has.",
    { strategy: oneOf("auto", "gemm", "traversal") },
  ],
};

/** The edit as the user completes it, or undefined. */
export function askForEdit({ op, ...given }, action = "Queue") {
  const [purpose, kinds] = EDITS[op];
  const fields = Object.entries(kinds).map(([name, kind]) => ({ name, kind, control: kind.control() }));
  for (const { name, kind, control } of fields) {
    if (kind === FLAG) control.checked = given[name] === true;
    else if (given[name] !== undefined && given[name] !== kind.empty) control.value = kind.show(given[name]);
    if (kind === FLAG) continue;
    if ("empty" in kind) control.placeholder = "Optional";
    else control.required = true;
  }
  // The fields that came from the selection are rarely the ones to change.
  const isOpen = ({ name, control }) => name === "value" || (control.required && !control.value);
  fields.find(isOpen)?.control.setAttribute("autofocus", "");
  const read = ({ name, kind, control }) =>
    kind === FLAG
      ? control.checked || undefined
      : control.required || control.value.trim()
        ? kind.read(control.value, name)
        : kind.empty;
  return ask({
    title: op,
    body: [
      muted(purpose),
      fields.map(({ name, kind, control }) =>
        kind === FLAG ? checkbox(name, control) : field(name, control, kind.hint),
      ),
    ],
    action,
    submit: () => ({
      op,
      ...Object.fromEntries(fields.map((each) => [each.name, read(each)]).filter(([, value]) => value !== undefined)),
    }),
  });
}

export function askForRename(old, graph) {
  const name = line({ required: true, value: old, onfocus: () => name.select() });
  return ask({
    title: `Rename ${tail(old, 60)}`,
    body: field("New name", name),
    action: "Queue",
    submit: () => ({ op: "rename", names: { [old]: name.value.trim() }, ...(graph && { graph }) }),
  });
}

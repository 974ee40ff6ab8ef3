// What the side panel says of a node, a value, or the graph as a whole.

import { badge, button, code, facts, fill, h, muted, table } from "./dom.js";
import { count, head, shortest, typeOf } from "./format.js";
import { isBody, valueIn } from "./graph.js";
import { inline } from "./json.js";
import { weightView } from "./weight.js";

const MOST_LISTED = 100;
const LONGEST_UNFOLDED = 60;
const LARGEST_WEIGHTS = 5;

const elementsOf = ({ shape }) => shape?.reduce((total, size) => total * size, 1);

export const isNode = (item) => "op_type" in item;

export const linkTo = (bench, item, label = item.name) => button(label, () => bench.choose(item), { class: "link" });

function listed(items, show) {
  const rest = items.length - MOST_LISTED;
  return h(
    "ul",
    { class: "plain spaced" },
    items.slice(0, MOST_LISTED).map((item) => h("li", {}, show(item))),
    rest > 0 && h("li", {}, muted(`and ${count(rest, "other")}`)),
  );
}

function constantOf(bench, value) {
  const producer = bench.graph.nodes.get(value.producer);
  return producer?.op_type === "Constant" && !producer.domain ? Object.values(producer.attributes)[0] : undefined;
}

// By a value, or by an attribute's own object. A panel is drawn again often, and each view costs the server a reading.
const weightViews = new WeakMap();

/** The result of a dry run is not stored, so only the `text` that came with its graph can be shown. */
function viewOf(bench, item, key, which, text) {
  if (!bench.stored.has(item)) return text ? code(head(text, 20_000)) : muted("Save the edits to read its values.");
  return weightViews.get(key) ?? weightViews.set(key, weightView(bench.ref, which)).get(key);
}

/** All that a weight or a constant holds. A single element is in the graph's reply, and needs no call. */
function wholeContents(bench, value, elements) {
  const [few, { owner, attribute }] = [contents(bench, value), value.scope];
  if (few && (elements <= 1 || !bench.stored.has(value))) return few;
  return viewOf(bench, value, value, { name: value.name, ...(owner !== null && { graph: `${owner}/${attribute}` }) });
}

/** The elements of a small weight, or of a Constant's result. */
function contents(bench, value) {
  const held = constantOf(bench, value);
  const data = value.data ?? (held?.dtype || held?.first ? held.data : held);
  return data !== undefined && h("pre", {}, head(inline(value.dtype === "float64" ? data : shortest(data)), 600));
}

function valueEntry(bench, scope, name) {
  const value = valueIn(scope, name);
  if (!value) return muted(name || "left out");
  return [
    linkTo(bench, value),
    " ",
    h("span", { class: "muted type" }, typeOf(value)),
    " ",
    value.initializer && badge("weight"),
    contents(bench, value),
  ];
}

/** A long one is folded, since a tree ensemble has twenty lists. */
function plainAttribute(bench, node, name, held) {
  const items = held?.dtype ? held.data : held?.first ? undefined : held;
  const text = items === undefined ? null : inline(held?.dtype === "float64" ? items : shortest(items));
  if (text && text.length <= LONGEST_UNFOLDED) return held?.dtype ? [typeOf(held), " ", code(text)] : code(text);
  if (typeof held === "string")
    return h("details", {}, h("summary", {}, count(held.length, "character")), code(head(text, 20_000)));
  const whole = h("div");
  const ontoggle = () => fill(whole, viewOf(bench, node, held, { name: node.name, attribute: name }, text));
  return h("details", { ontoggle }, h("summary", {}, held.dtype ? typeOf(held) : count(held.length, "item")), whole);
}

function attribute(bench, node, name, held) {
  const scope = isBody(held) && bench.graph.scopeOf(held);
  if (!isBody(held)) return plainAttribute(bench, node, name, held);
  return scope ? button(`Open (${count(held.nodes.length, "node")})`, () => bench.showScope(scope)) : "removed";
}

function nodeDetails(bench, node) {
  const attributes = Object.entries(node.attributes);
  const values = (names) => listed(names, (name) => valueEntry(bench, node.scope, name));
  return [
    h("h2", {}, node.op_type, " ", node.domain && badge(node.domain)),
    h("p", {}, code(node.name)),
    node.module && muted("In ", code(node.module)),
    attributes.length > 0 && [
      h("h3", {}, "Attributes"),
      facts(attributes.map(([name, held]) => [name, attribute(bench, node, name, held)])),
    ],
    node.inputs.length > 0 && [h("h3", {}, "Inputs"), values(node.inputs)],
    h("h3", {}, "Outputs"),
    values(node.outputs),
  ];
}

function valueDetails(bench, value) {
  const { inputs, outputs } = value.scope.body;
  const isConstant = constantOf(bench, value) !== undefined;
  const isHeld = value.initializer || isConstant;
  const roles = [
    value.initializer && "Weight",
    isConstant && "Constant",
    inputs.includes(value.name) && "Input",
    outputs.includes(value.name) && "Output",
  ];
  const node = (name) => (bench.graph.nodes.has(name) ? linkTo(bench, bench.graph.nodes.get(name)) : code(name));
  const traced = bench.overlay.traced?.(value);
  const elements = isHeld && elementsOf(value);
  return [
    h("h2", {}, roles.filter(Boolean).join(", ") || "Value"),
    h("p", {}, code(value.name)),
    facts([
      ["Type", typeOf(value)],
      elements > 1 && ["Size", count(elements, "element")],
      value.producer !== null && ["Made by", node(value.producer)],
    ]),
    isHeld && wholeContents(bench, value, elements),
    traced && (!isHeld || inputs.includes(value.name)) && [h("h3", {}, "In the trace"), traced],
    value.consumers.length > 0 && [h("h3", {}, "Read by"), listed(value.consumers, node)],
  ];
}

function overview(bench) {
  const { main, reply } = bench.graph;
  const values = (names) => listed(names, (name) => valueEntry(bench, main, name));
  const weights = reply.values
    .filter((value) => value.initializer && !value.data)
    .sort((a, b) => elementsOf(b) - elementsOf(a))
    .slice(0, LARGEST_WEIGHTS);
  const metadata = Object.entries(reply.metadata).slice(0, MOST_LISTED);
  const operators = Object.entries(reply.op_counts).sort((a, b) => b[1] - a[1]);
  return [
    h("h2", {}, count(bench.graph.nodes.size, "node")),
    muted("Pick a node or an edge to see its details."),
    h("h3", {}, "Inputs"),
    values(reply.inputs),
    h("h3", {}, "Outputs"),
    values(reply.outputs),
    weights.length > 0 && [h("h3", {}, "Largest weights"), values(weights.map(({ name }) => name))],
    h("h3", {}, "Opsets"),
    facts(Object.entries(reply.opsets).map(([domain, version]) => [domain, String(version)])),
    metadata.length > 0 && [
      h("h3", {}, "Metadata"),
      facts(metadata.map(([key, text]) => [head(key, 100), head(text, 1000)])),
    ],
    h("h3", {}, "Operators"),
    table(
      ["Operator", "Nodes"],
      operators.map(([operator, nodes]) => [operator, String(nodes)]),
      { class: "ends-right" },
    ),
  ];
}

export const details = (bench, item) =>
  !item ? overview(bench) : isNode(item) ? nodeDetails(bench, item) : valueDetails(bench, item);

// What the side panel says of a node, a value, or the graph as a whole.

import { badge, button, code, facts, h, muted, table } from "./dom.js";
import { count, head, shortest, typeOf } from "./format.js";
import { isBody, valueIn } from "./graph.js";
import { inline } from "./json.js";

const MOST_LISTED = 100;
const LONGEST_UNFOLDED = 60;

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

/** The elements of a small weight, or of a Constant's result. */
function contents(bench, value) {
  const producer = bench.graph.nodes.get(value.producer);
  const [held] = producer?.op_type === "Constant" ? Object.values(producer.attributes) : [];
  const data = value.data ?? (held?.dtype ? held.data : held);
  return data !== undefined && h("pre", {}, head(inline(value.dtype === "float64" ? data : shortest(data)), 600));
}

function valueEntry(bench, scope, name) {
  const value = valueIn(scope, name);
  if (!value) return muted(name || "left out");
  return [
    linkTo(bench, value),
    " ",
    h("span", { class: "muted" }, typeOf(value)),
    " ",
    value.initializer && badge("weight"),
    contents(bench, value),
  ];
}

/** A long one is folded, since a tree ensemble has twenty lists. */
function plainAttribute(held) {
  const items = held?.dtype ? held.data : (held?.first ?? held);
  const text =
    items === undefined ? "" : inline(held?.dtype === "float64" ? items : shortest(items)) + (held?.first ? " …" : "");
  const isShort = text.length <= LONGEST_UNFOLDED && !held?.first;
  if (isShort) return held?.dtype ? [typeOf(held), " ", code(text)] : code(text);
  const label = held.dtype ? typeOf(held) : count(held.length, typeof held === "string" ? "character" : "item");
  return h("details", {}, h("summary", {}, label), code(head(text, 20_000)));
}

function attribute(bench, held) {
  const scope = isBody(held) && bench.graph.scopeOf(held);
  if (!isBody(held)) return plainAttribute(held);
  return scope ? button(`Open (${count(held.nodes.length, "node")})`, () => bench.showScope(scope)) : "removed";
}

function nodeDetails(bench, node) {
  const attributes = Object.entries(node.attributes);
  const values = (names) => listed(names, (name) => valueEntry(bench, node.scope, name));
  return [
    h("h2", {}, node.op_type, " ", node.domain && badge(node.domain)),
    h("p", {}, code(node.name)),
    attributes.length > 0 && [
      h("h3", {}, "Attributes"),
      facts(attributes.map(([name, held]) => [name, attribute(bench, held)])),
    ],
    node.inputs.length > 0 && [h("h3", {}, "Inputs"), values(node.inputs)],
    h("h3", {}, "Outputs"),
    values(node.outputs),
  ];
}

function valueDetails(bench, value) {
  const { inputs, outputs } = value.scope.body;
  const roles = [
    value.initializer && "Weight",
    inputs.includes(value.name) && "Input",
    outputs.includes(value.name) && "Output",
  ];
  const node = (name) => (bench.graph.nodes.has(name) ? linkTo(bench, bench.graph.nodes.get(name)) : code(name));
  const traced = bench.overlay.traced?.(value);
  const elements = value.initializer && value.shape.reduce((total, size) => total * size, 1);
  return [
    h("h2", {}, roles.filter(Boolean).join(", ") || "Value"),
    h("p", {}, code(value.name)),
    facts([
      ["Type", typeOf(value)],
      value.initializer && ["Size", count(elements, "element")],
      value.producer !== null && ["Made by", node(value.producer)],
    ]),
    traced ? [h("h3", {}, "In the trace"), traced] : contents(bench, value),
    value.consumers.length > 0 && [h("h3", {}, "Read by"), listed(value.consumers, node)],
  ];
}

function overview(bench) {
  const { main, reply } = bench.graph;
  const values = (names) => listed(names, (name) => valueEntry(bench, main, name));
  const metadata = Object.entries(reply.metadata).slice(0, MOST_LISTED);
  const operators = Object.entries(reply.op_counts).sort((a, b) => b[1] - a[1]);
  return [
    h("h2", {}, count(bench.graph.nodes.size, "node")),
    muted("Pick a node or an edge to see its details."),
    h("h3", {}, "Inputs"),
    values(reply.inputs),
    h("h3", {}, "Outputs"),
    values(reply.outputs),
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

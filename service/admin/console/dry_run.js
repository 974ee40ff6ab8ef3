// What a dry run found: as an overlay for the graph, and as a report.

import { forPage } from "./advice.js";
import { boxId } from "./diagram.js";
import { badge, button, code, facts, h, muted, table, warnings } from "./dom.js";
import { bytes, count, figure, number, percent, typeOf } from "./format.js";
import { Graph, valueIn } from "./graph.js";
import { linkTo } from "./inspector.js";
import { nameAfter } from "./queue.js";
import { failuresIn, gapsIn, needsDynamicBatch, verdictOn } from "./verdict.js";

const KINDS = ["added", "changed", "removed"];
const MOST_NAMES = 12;
const MOST_UNFOLDED = 4;
const MOST_FOLDED = 100;

/** Under the names of the reply's graph, which are the ones that the next queued edit needs. */
function diffOf({ graph, diff }) {
  const former = new Map(Object.entries(graph.saved_names).map(([name, saved]) => [saved, name]));
  const named = (names) => names.map((name) => former.get(name) ?? name);
  return { ...diff, nodes: { ...diff.nodes, added: named(diff.nodes.added), changed: named(diff.nodes.changed) } };
}

export function overlayOf(reply) {
  const [graph, diff, marks] = [new Graph(reply.graph), diffOf(reply), new Map()];
  const readers = [...diff.weights.added, ...diff.weights.changed].flatMap(
    (name) => graph.values.get(name)?.consumers ?? [],
  );
  for (const name of [...readers, ...diff.nodes.added, ...diff.nodes.changed]) {
    const node = graph.nodes.get(name);
    // A constant has no box, so its readers show the change.
    const shown = node?.op_type === "Constant" ? (valueIn(node.scope, node.outputs[0])?.consumers ?? []) : [];
    for (const each of [...shown, ...(node ? graph.enclosing(node) : [])]) marks.set(boxId("node", each), "changed");
  }
  for (const [kind, changes] of [
    ["node", diff.nodes],
    ["input", diff.inputs],
    ["output", diff.outputs],
  ]) {
    for (const change of KINDS) for (const name of changes[change]) marks.set(boxId(kind, name), change);
  }
  return { graph, diff, marks, legend: KINDS.map((kind) => [kind, kind]) };
}

function changeList(bench, graph, { nodes, weights, opsets }) {
  const entries = Object.entries({ nodes, weights, opsets }).flatMap(([part, changes]) =>
    KINDS.filter((kind) => changes[kind].length).map((kind) => {
      const source = kind === "removed" ? bench.stored : graph;
      const known = part === "opsets" ? null : part === "nodes" ? source?.nodes : source?.values;
      const show = (name) => {
        const item = known?.get(name);
        return h(
          "span",
          {},
          bench.stored && item && (kind !== "removed" || !item.scope.outer) ? linkTo(bench, item) : code(name),
        );
      };
      const { length } = changes[kind];
      const names = [
        h("div", { class: "names" }, changes[kind].slice(0, MOST_FOLDED).map(show)),
        length > MOST_FOLDED && muted(`and ${count(length - MOST_FOLDED, "other")}`),
      ];
      const folded = length > MOST_UNFOLDED && h("details", {}, h("summary", {}, count(length, "name")), names);
      return [`${part} ${kind}`, folded || names];
    }),
  );
  return entries.length ? facts(entries) : muted("No node or weight changes.");
}

/** Pairs each input or output with what the edits make of it, and keeps those that differ. */
function changedPorts(before, after, edits) {
  const unpaired = new Map(after.map((port) => [port.name, port]));
  const take = (name) => {
    const port = unpaired.get(name);
    unpaired.delete(name);
    return port;
  };
  const pairs = before.map((port) => [port, take(nameAfter(edits, port.name))]);
  return [...pairs, ...unpaired.values().map((port) => [undefined, port])].filter(
    ([was, now]) => JSON.stringify(was) !== JSON.stringify(now),
  );
}

function portChanges(parent, reply, edits) {
  const cell = (port) =>
    port
      ? [code(port.name), h("small", {}, typeOf(port), port.optional && ", optional")]
      : h("span", { class: "muted" }, "none");
  const rows = Object.entries({ inputs: "Input", outputs: "Output" }).flatMap(([side, label]) =>
    changedPorts(parent[side], reply[side], edits).map((pair) => [label, ...pair.map(cell)]),
  );
  if (!rows.length) return muted("They stay as they are.");
  return table(["Role", "Before", "After"], rows, { class: "port-changes", "aria-label": "Inputs and outputs" });
}

function judgedOn({ ok, reason, inputs, rows }, samples) {
  if (ok === null) return forPage(reason);
  if (inputs === "samples") return `Judged on ${count(rows, "row")} of ${samples.name}.`;
  const instead = samples.isChosen ? `, since the two versions do not both answer ${samples.name}` : "";
  return `Judged on ${count(rows, "made-up row")}${instead}. Real inputs can give other results.`;
}

function costs({ size, speed }) {
  const row = (name, before, after, show) => [
    name,
    show(before),
    show(after),
    before ? `×${number(after / before)}` : "",
  ];
  const rows = [
    size && row("Size", size.before_bytes, size.after_bytes, bytes),
    speed && row("Time", speed.before_ms, speed.after_ms, (time) => `${number(time)} ms`),
  ].filter(Boolean);
  const shapes = [...new Set(Object.values(speed?.shapes ?? {}).map((shape) => `[${shape.join(", ")}]`))];
  const inputs = shapes.length ? `, on inputs of ${shapes.slice(0, MOST_NAMES).join(" and ")}` : "";
  return [
    rows.length > 0 &&
      table(["Cost", "Before", "After", "Ratio"], rows, { class: "costs ends-right", "aria-label": "Size and speed" }),
    speed && h("small", {}, `Time is the CPU time of one run${inputs}.`),
  ];
}

function errorOf([name, { reason, max_abs_diff: gap, mismatches, elements, cosine, labels }]) {
  const title = h("h4", {}, "Error of ", code(name));
  if (reason || !(mismatches || gap)) return [title, muted(reason ?? `None, over ${count(elements, "element")}.`)];
  const share = (part, whole) =>
    `${part.toLocaleString("en")} of ${whole.toLocaleString("en")} (${percent(part / whole)})`;
  return [
    title,
    facts([
      gap !== null && ["Largest difference", figure(gap)],
      cosine && ["Least cosine", cosine.min.toFixed(5)],
      cosine && ["Mean cosine", cosine.mean.toFixed(5)],
      labels && [cosine ? "Highest score moves" : "Labels that change", share(labels.changed, labels.total)],
      ["Elements that differ", share(mismatches, elements)],
    ]),
  ];
}

function errors({ outputs }) {
  const isOff = ([, found]) => Boolean(found.mismatches || found.reason);
  const worstFirst = Object.entries(outputs).sort((left, right) => isOff(right) - isOff(left));
  const rest = worstFirst.length - MOST_NAMES;
  return [worstFirst.slice(0, MOST_NAMES).map(errorOf), rest > 0 && muted(`and ${count(rest, "other output")}`)];
}

const dynamicBatchOffer = (onclick) =>
  h(
    "p",
    { class: "callout warn" },
    "Setting a shape changes only what the model declares. The edit dynamic_batch also rewrites the constants that ",
    "hold the batch size, and checks the answers on several rows.",
    button("Use dynamic_batch instead", onclick),
  );

/** `edits` and `samples` are those that the dry run was given. */
export function report(bench, { graph, diff }, reply, { edits, samples, useDynamicBatch }) {
  const [parent, { comparison }] = [bench.model, reply];
  return [
    h("h3", {}, "Inputs and outputs"),
    portChanges(parent, reply, edits),
    h("h3", {}, `Compared with version ${parent.version}`),
    h("p", {}, badge(...verdictOn(reply, parent)), " ", [...failuresIn(reply), judgedOn(comparison, samples)].join(" ")),
    needsDynamicBatch(reply, edits) && dynamicBatchOffer(useDynamicBatch),
    costs(comparison),
    errors(comparison),
    warnings([...reply.warnings, ...gapsIn(reply, parent)]),
    h("h3", {}, "Inside the graph"),
    changeList(bench, graph, diff),
  ];
}

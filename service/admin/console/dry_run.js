// What a dry run found: as an overlay for the graph, and as a report.

import { boxId } from "./diagram.js";
import { badge, code, facts, h, muted, table, warnings } from "./dom.js";
import { count, number } from "./format.js";
import { Graph } from "./graph.js";
import { linkTo } from "./inspector.js";

const KINDS = ["added", "changed", "removed"];
const MOST_NAMES = 12;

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
    const shown = node?.op_type === "Constant" ? (graph.values.get(node.outputs[0])?.consumers ?? []) : [];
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

function changeList(bench, graph, diff) {
  const entries = Object.entries(diff).flatMap(([part, changes]) =>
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
      const rest = changes[kind].length - MOST_NAMES;
      return [
        `${part} ${kind}`,
        h("div", { class: "names" }, changes[kind].slice(0, MOST_NAMES).map(show)),
        rest > 0 && muted(`and ${count(rest, "other")}`),
      ];
    }),
  );
  return entries.length ? facts(entries) : muted("Nothing changes.");
}

function comparisonTable({ ok, inputs, outputs, reason }) {
  if (ok === null) return h("p", {}, badge("not compared"), " ", reason);
  const gap = (value) =>
    typeof value === "number" ? (value && value < 0.001 ? value.toExponential(1) : number(value)) : (value ?? "");
  const rows = Object.entries(outputs).map(([name, found]) => [
    code(name),
    found.reason ?? `${found.mismatches} of ${found.elements}`,
    found.labels ? `${found.labels.changed} of ${found.labels.total}` : "",
    found.cosine?.min.toFixed(5) ?? "",
    gap(found.max_abs_diff),
  ]);
  return [
    h(
      "p",
      {},
      ok ? badge("same answers", "good") : badge("answers differ", "warn"),
      inputs === "samples" ? " on the samples" : " on generated inputs",
    ),
    rows.length > 0 &&
      table(["Output", "Differing", "Changed labels", "Least cosine", "Largest gap"], rows, { class: "ends-right" }),
  ];
}

function costs({ size, speed }) {
  const change = (before, after, unit) => `${number(before)} → ${number(after)} ${unit}`;
  const [unit, name] = size?.before_bytes >= 2 ** 20 ? [2 ** 20, "MB"] : [2 ** 10, "KB"];
  return facts([
    ...(size ? [["Size", change(size.before_bytes / unit, size.after_bytes / unit, name)]] : []),
    ...(speed ? [["CPU time of a run", change(speed.before_ms, speed.after_ms, "ms")]] : []),
  ]);
}

export const report = (bench, { graph, diff }, { comparison, batching, warnings: cautions }) => [
  h("h3", {}, `Compared with version ${bench.model.version}`),
  comparisonTable(comparison),
  costs(comparison),
  warnings([
    ...cautions,
    ...(bench.model.batching.merging && !batching.merging
      ? [`Requests would no longer be merged: ${batching.reason}`]
      : []),
  ]),
  h("h3", {}, "Changes"),
  changeList(bench, graph, diff),
];

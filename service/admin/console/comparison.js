// A reply of /compare, as the Compare panel shows it. The version on show is `a`.

import { badge, code, facts, h, muted, table, warnings } from "./dom.js";
import { count, figure, head, tail } from "./format.js";
import { linkTo } from "./inspector.js";
import { inline } from "./json.js";

const KEPT = { recent: "recent request", disagreed: "disagreeing request" };

/** The server calls the two sides `a` and `b`. */
export const withRefs = (text, refs) => text.replace(/`([ab])`/g, (_, side) => refs[side]);

function inputsUsed({ samples_of, turns, generated }, { kept, samples }) {
  const given = kept ? count(turns, KEPT[kept]) : samples_of && `the samples of ${samples_of}`;
  if (!given) return `on made-up inputs${samples ? ", since neither has samples" : ""}`;
  return `on ${given}${generated.length ? `, with made-up ${generated.join(", ")}` : ""}`;
}

function outputTable(outputs, refs) {
  const amount = (elements) => elements.toLocaleString("en");
  const rows = Object.entries(outputs).map(([name, { reason, mismatches, elements, max_abs_diff: gap }]) => [
    code(tail(name, 40)),
    reason ? withRefs(reason, refs) : `${mismatches ? amount(mismatches) : "none"} of ${amount(elements)}`,
    gap === null ? "" : figure(gap),
  ]);
  return table(["Output", "Elements that differ", "Largest gap"], rows, { class: "ends-right" });
}

function divergence(bench, { first_divergence: first, turns }, refs, node) {
  const element = (value) => code(head(inline(value), 200));
  const turn = turns > 1 ? ` in run ${first.turn + 1} of ${turns}` : "";
  return [
    h("h3", {}, "First node that differs"),
    facts([
      [first.op_type, node ? linkTo(bench, node, first.node) : code(first.node)],
      first.node_in_b && first.node_in_b !== first.node && [`Name in ${refs.b}`, code(first.node_in_b)],
      first.reason && ["Difference", withRefs(first.reason, refs) + turn],
      first.position && ["First at", code(inline(first.position)), turn],
      first.position && [refs.a, element(first.a)],
      first.position && [refs.b, element(first.b)],
    ]),
  ];
}

/** A badge's text and kind. As for a dry run, green takes real inputs, and nothing that speaks against it. */
function verdictOn({ ok, outputs, warnings: cautions, samples_of, generated }, { kept, atol }) {
  if (!ok) return ["answers differ", "warn"];
  if (!Object.values(outputs).some(({ elements }) => elements)) return ["nothing to compare", "warn"];
  if (cautions.length) return ["check the warnings", "warn"];
  return [atol ? "within the tolerance" : "same answers", (kept || samples_of) && !generated.length ? "good" : ""];
}

/** `fields` are those of the request that chose its inputs and its tolerance, and `node` is the first that differs, in the graph. */
export function comparisonReport(bench, reply, fields, node) {
  const [a, b] = [reply.a, reply.b].map(({ model, version }) => `${model}:${version}`);
  const relative = reply.rtol ? ` plus ${figure(reply.rtol)} of their size` : "";
  return [
    h("h3", {}, `${a} and ${b}`),
    h("p", {}, badge(...verdictOn(reply, fields)), " ", inputsUsed(reply, fields)),
    warnings(reply.warnings.map((text) => withRefs(text, { a, b }))),
    outputTable(reply.outputs, { a, b }),
    muted(h("small", {}, `Both ran on the CPU. Floats agree within ${figure(reply.atol)}${relative}.`)),
    reply.first_divergence && divergence(bench, reply, { a, b }, node),
  ];
}

// What an edit's reply says about its result. It is "good" only if no field of the reply speaks against it.

import { count } from "./format.js";

const fails = (freed) => freed.error !== null;
// Only admission shows that each of several rows gets the answer that it gets alone.
const isProven = (freed, { batching }) => !fails(freed) && freed.axis === 0 && batching.mergeable;

/** What the comparison leaves open, beside the reply's own warnings. `parent` is the edited version's description. */
export function gapsIn(reply, parent) {
  const { ok, outputs, speed, freed_sizes: freedSizes } = reply.comparison;
  const gaps = freedSizes
    .filter((freed) => !fails(freed) && !isProven(freed, reply))
    .map(
      ({ input, shape }) =>
        `It now takes '${input}' as [${shape.join(", ")}], and nothing shows that it answers that correctly.`,
    );
  const untested = reply.outputs.filter(({ name }) => !outputs[name]?.elements && !outputs[name]?.reason);
  if (ok !== null && untested.length)
    gaps.push(`${count(untested.length, "output")} had nothing to compare with, such as '${untested[0].name}'.`);
  if (ok !== null && !speed) gaps.push("The comparison did not finish, so its speed and any new sizes are untried.");
  if (parent.batching.merging && !reply.batching.merging)
    gaps.push(`Requests would no longer be merged: ${reply.batching.reason}`);
  return gaps;
}

/** A badge's text and kind. */
export function verdictOn(reply, parent) {
  const { ok, inputs, freed_sizes: freedSizes } = reply.comparison;
  if (freedSizes.some(fails)) return ["fails at the new size", "bad"];
  if (ok === null) return ["not compared", "warn"];
  if (!ok) return ["answers differ", "warn"];
  if (reply.warnings.length || gapsIn(reply, parent).length) return ["check the warnings", "warn"];
  return ["same answers", inputs === "samples" ? "good" : ""];
}

export const failuresIn = ({ comparison }) =>
  comparison.freed_sizes.filter(fails).map(({ input, shape }) => `It fails if '${input}' is [${shape.join(", ")}].`);

/** What the user should read before the result gets traffic. */
export function doubtsAbout(reply, parent) {
  const { ok, reason } = reply.comparison;
  return [
    ...failuresIn(reply),
    ...(ok === null ? [`Its answers were not compared: ${reason}.`] : []),
    ...(ok === false ? [`Its answers differ from those of ${parent.name}:${parent.version}.`] : []),
    ...gapsIn(reply, parent),
  ];
}

/** Whether the result only declares a free batch size, over a graph that may still hold the old one. */
export const needsDynamicBatch = (reply, edits) =>
  !edits.some(({ op }) => op === "dynamic_batch") &&
  reply.comparison.freed_sizes.some((freed) => freed.axis === 0 && !isProven(freed, reply));

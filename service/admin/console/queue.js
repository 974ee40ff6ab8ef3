// A version's queued edits: where they are kept, and what they make of the graph's names.

import { parseTyped } from "./json.js";

const itemOf = ({ name, version, sha256 }) => `ortserve edits ${name}:${version} ${sha256}`;
// Those that the browser's storage had no room for.
const unstored = new Map();

export const queueOf = (model) =>
  unstored.get(itemOf(model)) ?? parseTyped(sessionStorage.getItem(itemOf(model)) ?? "[]");

/** Whether it will outlive a reload. */
export function keepQueue(model, edits) {
  const item = itemOf(model);
  unstored.delete(item);
  sessionStorage.removeItem(item);
  try {
    sessionStorage.setItem(item, JSON.stringify(edits));
  } catch {
    unstored.set(item, edits);
  }
  return !unstored.has(item);
}

/** A body as an edit's `graph` names it. The main graph has no name. */
export const pathOf = (scope) => (scope?.outer ? `${scope.owner}/${scope.attribute}` : undefined);

function renamed(name, { op, names, graph }, scope) {
  const applies = op === "rename" && (graph === undefined || graph === pathOf(scope));
  return applies && Object.hasOwn(names ?? {}, name) ? String(names[name]) : name;
}

/** `scope` holds the value, and is the main graph if it is left out. */
export const nameAfter = (edits, name, scope) => edits.reduce((now, edit) => renamed(now, edit, scope), name);

/** Puts dynamic_batch in place of the edits that only declared a free batch size. Their other sizes are kept. */
export function withDynamicBatch(edits, inputs) {
  const rest = edits.flatMap((edit, at) => {
    if (edit.op !== "set_input_shapes") return [edit];
    // The server counts required inputs first, as the description does.
    const former = new Map(inputs.map(({ name, shape }) => [nameAfter(edits.slice(0, at), name), shape]));
    const given = Array.isArray(edit.shapes)
      ? edit.shapes.map((shape, index) => [[...former.keys()][index], shape])
      : Object.entries(edit.shapes);
    const changes = given
      .map(([name, shape]) => {
        const first = former.get(name)?.[0];
        return [name, Number.isInteger(first) && shape?.length ? shape.with(0, first) : shape];
      })
      .filter(([name, shape]) => JSON.stringify(shape) !== JSON.stringify(former.get(name)));
    return changes.length ? [{ ...edit, shapes: Object.fromEntries(changes) }] : [];
  });
  return [...rest, { op: "dynamic_batch" }];
}

/** What a fragment does to them is known only from a dry run. */
export const outputsAfter = (edits, outputs) =>
  edits.reduce(
    (names, edit) =>
      ["set_outputs", "extract"].includes(edit.op) ? edit.outputs : names.map((name) => renamed(name, edit)),
    outputs,
  );

addEventListener("beforeunload", (event) => unstored.size && event.preventDefault());

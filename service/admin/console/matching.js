// Which nodes and values match what was typed, the best first.

import { isNode } from "./inspector.js";

const isLetter = (character) => /\p{L}/u.test(character);
const isDigit = (character) => /\d/.test(character);
const isSameRun = (a = "", b = "") => (isLetter(a) && isLetter(b)) || (isDigit(a) && isDigit(b));

/** Whether the word is more than a part of a longer word or number: "layer.1" is not, in "layer.11". */
function hasWhole(text, word) {
  for (let at = text.indexOf(word); at >= 0; at = text.indexOf(word, at + 1))
    if (!isSameRun(text[at - 1], word[0]) && !isSameRun(word.at(-1), text[at + word.length])) return true;
  return false;
}

const pathOf = (node) => `${node.name} ${node.module ?? ""}`;

/** Exporters give a weight a name such as val_295, so it is also known by its first reader. */
function textOf(graph, item) {
  if (isNode(item)) return `${pathOf(item)} ${item.op_type}`;
  const reader = graph.nodes.get(item.consumers[0]);
  return item.initializer ? `${item.name} weight ${reader ? pathOf(reader) : ""}` : item.name;
}

/** Each has all of the words, in any order. */
export function matching(graph, typed) {
  const phrase = typed.trim().toLowerCase();
  const words = phrase.split(/\s+/);
  const rankOf = (item, text) => [
    item.name.toLowerCase() !== phrase,
    words.filter((word) => !hasWhole(text, word)).length,
    // Nodes, then weights, then constants, then other values.
    isNode(item) ? 2 * (item.op_type === "Constant") : item.initializer ? 1 : 3,
  ];
  // The sort is stable, so equals stay in the graph's order.
  return graph.items
    .map((item) => ({ item, text: textOf(graph, item).toLowerCase() }))
    .filter(({ text }) => words.every((word) => text.includes(word)))
    .map(({ item, text }) => ({ item, rank: rankOf(item, text) }))
    .sort((a, b) => a.rank.map((part, at) => part - b.rank[at]).find(Boolean) ?? 0)
    .map(({ item }) => item);
}

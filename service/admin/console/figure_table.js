import { table } from "./dom.js";

/** On a narrow screen each row becomes a block, in which every cell repeats its head. */
export function figureTable(label, heads, rows) {
  const element = table(heads, rows, { class: "figures", "aria-label": label });
  for (const cell of element.querySelectorAll("td:not(:first-child)")) cell.dataset.head = heads[cell.cellIndex];
  return element;
}

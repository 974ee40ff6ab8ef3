// A diagram from afar, as a few paths: an element for each of ten thousand boxes would stall the page.

import { svg } from "./dom.js";

const rectangle = ({ area: { left, right, top, bottom } }) => `M${left},${top}H${right}V${bottom}H${left}Z`;
const line = ({ points }) => `M${points.map(({ x, y }) => `${Math.round(x)},${Math.round(y)}`).join("L")}`;

/** `markOf(box)` gives the class of a box that is to stand out, and those are drawn over the rest. */
export function outline(boxes, arrows, markOf) {
  const marked = Map.groupBy(boxes.filter(markOf), markOf);
  return [
    svg("path", { d: arrows.map(line).join(""), class: "lines" }),
    svg("path", { d: boxes.map(rectangle).join("") }),
    [...marked]
      .sort(([, a], [, b]) => b.length - a.length)
      .map(([mark, some]) => svg("path", { d: some.map(rectangle).join(""), class: `box ${mark}` })),
  ];
}

// Redraws a view that changes by itself, without taking away the focus, a selection or a click in progress.

import { h } from "./dom.js";

function merge(old, fresh) {
  const [had, wanted] = [[...old.childNodes], [...fresh.childNodes]];
  for (const [at, node] of wanted.entries()) {
    if (!had[at]) old.append(node);
    else if (had[at].cloneNode().isEqualNode(node.cloneNode())) merge(had[at], node);
    else had[at].replaceWith(node);
  }
  for (const node of had.slice(wanted.length)) node.remove();
}

/** Like `fill`, but an element with the same place and attributes stays, and so do its first listeners. */
export const patch = (element, ...children) => merge(element, h("div", {}, children));

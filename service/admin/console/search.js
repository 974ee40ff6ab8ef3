import { fill, h } from "./dom.js";
import { count, tail, typeOf } from "./format.js";
import { isNode } from "./inspector.js";
import { matching } from "./matching.js";

const MOST_MATCHES = 50;

function kindOf(item) {
  if (isNode(item)) return item.op_type + (item.module ? ` in ${tail(item.module, 48)}` : "");
  if (!item.initializer) return typeOf(item);
  return `weight, ${typeOf(item)}${item.consumers.length ? `, of ${tail(item.consumers[0], 48)}` : ""}`;
}

/** A combobox over the nodes and values of `graph()`, bodies included. */
export function searchBox(graph, onChoose) {
  const list = h("ul", { id: "matches", role: "listbox", "aria-label": "Matches", hidden: true, tabindex: -1 });
  const input = h("input", {
    type: "search",
    placeholder: "Find a node, value or weight",
    "aria-label": "Find a node or value",
    spellcheck: "false",
    role: "combobox",
    "aria-controls": "matches",
    "aria-expanded": "false",
    oninput: find,
    onfocus: find,
    onkeydown,
    onblur: () => open(false),
  });
  let [matches, active] = [[], 0];

  function open(isOpen) {
    list.hidden = !isOpen;
    input.ariaExpanded = String(isOpen);
  }

  function find() {
    if (!input.value.trim() || !graph()) return open(false);
    const found = matching(graph(), input.value);
    matches = found.slice(0, MOST_MATCHES);
    const option = (item, at) =>
      h(
        "li",
        { id: `match-${at}`, role: "option", title: item.name, onclick: () => choose(at) },
        h("code", {}, tail(item.name, 60)),
        h("small", {}, kindOf(item)),
      );
    const rest = found.length - matches.length;
    const note = !found.length ? "Nothing matches" : rest ? `and ${count(rest, "other")}` : null;
    fill(list, matches.map(option), note && h("li", { class: "muted", role: "presentation" }, note));
    open(true);
    activate(0);
  }

  function activate(at) {
    active = Math.max(0, Math.min(at, matches.length - 1));
    matches.forEach((_, each) => (list.children[each].ariaSelected = String(each === active)));
    input.setAttribute("aria-activedescendant", matches.length ? `match-${active}` : "");
    list.children[active].scrollIntoView({ block: "nearest" });
  }

  function choose(at) {
    open(false);
    if (matches[at]) onChoose(matches[at]);
  }

  function onkeydown(event) {
    if (list.hidden) return;
    if (event.key === "ArrowDown") activate(active + 1);
    else if (event.key === "ArrowUp") activate(active - 1);
    else if (event.key === "Enter") choose(active);
    else if (event.key === "Escape") open(false);
    else return;
    event.preventDefault();
  }

  // Or the input would lose its focus, and the list would close before the click.
  list.addEventListener("mousedown", (event) => event.preventDefault());
  return h("div", { class: "search" }, input, list);
}

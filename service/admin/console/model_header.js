import { aliasBadges } from "./aliases.js";
import { h } from "./dom.js";
import { go, modelLink } from "./routes.js";

const TABS = { versions: "Versions", graph: "Graph", edit: "Edit", try: "Try" };
const NEEDING_ONNX = ["graph", "edit"];

export function modelHeader({ name, kind, version, versions, aliases }, current) {
  const link = (tab) => (tab === "versions" ? modelLink(name) : modelLink(name, version, tab));
  const shown = Object.entries(TABS).filter(([tab]) => kind === "onnx" || !NEEDING_ONNX.includes(tab));
  const tabs = shown.map(([tab, label]) =>
    h("a", { id: `tab-${tab}`, href: link(tab), "aria-current": tab === current && "page" }, label),
  );
  const picker = h(
    "select",
    { id: "version", "aria-label": "Version", onchange: () => go(modelLink(name, picker.value, current)) },
    versions.toReversed().map((each) => h("option", { value: each, selected: each === version }, `Version ${each}`)),
  );
  return h(
    "div",
    { class: "model-header" },
    h("h1", { title: name }, name),
    h("nav", { "aria-label": "Views of the model" }, tabs),
    current !== "versions" && h("div", { class: "row" }, aliasBadges(aliases, version), picker),
  );
}

import { aliasBadges } from "./aliases.js";
import { badge, h } from "./dom.js";
import { go, modelLink } from "./routes.js";

const TABS = { versions: "Versions", graph: "Graph", edit: "Edit", try: "Try", compare: "Compare" };
const NEEDING_ONNX = ["graph", "edit", "compare"];
const KINDS = { python: "Python", ensemble: "ensemble" };

/** ONNX goes without saying. */
export const kindBadge = ({ kind }) => kind !== "onnx" && badge(KINDS[kind] ?? kind);

export const stepLink = ({ model, version }) =>
  h("a", { href: modelLink(model) }, version ? `${model}:${version}` : model);

export const stepLinks = ({ steps = [] }) =>
  steps.length > 0 && h("small", {}, "Steps: ", steps.map((step, at) => [at > 0 && ", ", stepLink(step)]));

export function modelHeader(model, current) {
  const { name, kind, version, versions, aliases } = model;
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
    kindBadge(model),
    h("nav", { "aria-label": "Views of the model" }, tabs),
    stepLinks(model),
    current !== "versions" && h("div", { class: "row" }, aliasBadges(aliases, version), picker),
  );
}

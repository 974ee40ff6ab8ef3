import { trafficOf } from "./aliases.js";
import { ROOT, describe, listModels } from "./api.js";
import { badge, button, fill, h, muted, row } from "./dom.js";
import { figureTable } from "./figure_table.js";
import { count } from "./format.js";
import { kindBadge, stepLinks } from "./model_header.js";
import { reasonNote, unless, whyNoChange } from "./rights.js";
import { modelLink } from "./routes.js";
import { chooseFiles, chooseFolder } from "./upload.js";

const firstSteps = () =>
  h(
    "section",
    { class: "empty" },
    h("h2", {}, "Upload your first model"),
    muted("Drop an ONNX file anywhere on this page, with its external weights if it has any."),
    unless(whyNoChange(), button("Choose files", chooseFiles, { class: "primary" })),
    " ",
    unless(whyNoChange(), button("Choose a folder", chooseFolder)),
    muted("Or from a terminal:"),
    h("pre", {}, `curl --data-binary @model.onnx ${ROOT}/models/my-model`),
  );

function cells(model) {
  const { live, ...others } = model.aliases;
  return [
    [row(h("a", { href: modelLink(model.name), class: "strong" }, model.name), kindBadge(model)), stepLinks(model)],
    live && trafficOf(live),
    String(model.versions.length),
    Object.keys(others).map((alias) => badge(alias)),
  ];
}

// The list has no steps. An ensemble that cannot be described is listed without them.
const withSteps = (model) => (model.kind === "ensemble" ? describe(model.name).catch(() => model) : model);

export async function modelsPage() {
  const [models, why] = [await Promise.all((await listModels()).map(withSteps)), whyNoChange()];
  if (!models.length) return h("div", { class: "page" }, h("h1", {}, "Models"), reasonNote(why), firstSteps());
  const list = h("div", { class: "card flush" });
  const filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter models", oninput: show });

  function show() {
    const shown = models.filter(({ name }) => name.toLowerCase().includes(filter.value.trim().toLowerCase()));
    fill(
      list,
      figureTable("Models", ["Model", "Live", "Versions", "Other aliases"], shown.map(cells)),
      !shown.length && muted("No model matches."),
    );
  }

  show();
  const hint = muted(`${count(models.length, "model")}.`, !why && " Drop an ONNX file on this page to add a model or a version.");
  const folder = unless(why, button("Upload a folder", chooseFolder));
  const heading = h("div", { class: "row spread" }, h("h1", {}, "Models"), row(filter, folder));
  return h("div", { class: "page" }, heading, reasonNote(why), list, hint);
}

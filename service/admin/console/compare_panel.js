// Runs this version and another on the same inputs, and marks the first node whose results differ.

import { shares } from "./aliases.js";
import { call, listModels } from "./api.js";
import { comparisonReport, withRefs } from "./comparison.js";
import { boxId } from "./diagram.js";
import { clearResult, field, fill, h, muted, problem, showResult } from "./dom.js";
import { details } from "./inspector.js";
import { reasonNote, whyNoInspection } from "./rights.js";
import { modelLink } from "./routes.js";

const INPUTS = {
  samples: { label: "Samples, if there are any", fields: { samples: true } },
  recent: { label: "Recent requests", fields: { kept: "recent" } },
  disagreed: { label: "Requests on which a shadow disagreed", fields: { kept: "disagreed" } },
  generated: { label: "Made-up inputs", fields: {} },
};

const option = (value, label, disabled = false) => h("option", { value, disabled }, label);
const group = (label, options) => options.length > 0 && h("optgroup", { label }, options);

/** What `model` can be compared with, as refs: its parent if that still exists, and then its live version, first. */
function candidates(model, models) {
  const refsOf = ({ name, versions }) => versions.toReversed().map((version) => `${name}:${version}`);
  const [self, live] = [model.version, shares(model.aliases.live)[0][0]].map((version) => `${model.name}:${version}`);
  const others = models.filter(({ name, kind }) => name !== model.name && kind === "onnx");
  const parent = [model, ...others].flatMap(refsOf).find((ref) => ref === model.parent);
  const own = refsOf(model).filter((ref) => ref !== self);
  const roles = (ref) => [ref === parent && "parent", ref === live && "live"].filter(Boolean).join(", ");
  return {
    own,
    foreign: [...(parent && !own.includes(parent) ? [parent] : []), ...others.map(({ name }) => name)],
    likeliest: parent ?? (own.includes(live) ? live : own[0]),
    labelOf: (ref) =>
      (own.includes(ref) ? `Version ${ref.slice(model.name.length + 1)}` : ref) + (roles(ref) && ` (${roles(ref)})`),
  };
}

export class ComparePanel {
  overlay = null;
  selection = h("section", { "aria-label": "Selection", class: "ruled" });
  #bench;
  #other = h("select", { required: true });
  #inputs = h("select");
  #tolerance = h("input", { type: "number", min: 0, step: "any", placeholder: "Rounding only" });
  #hint = h("small");
  #result = h("section", { "aria-label": "Result", "aria-live": "polite" });
  #form;
  #visits = 0;

  constructor(bench) {
    this.#bench = bench;
    const onsubmit = (event) => {
      event.preventDefault();
      this.#start();
    };
    this.#form = h(
      "form",
      { onsubmit, oninput: () => this.#forget(), hidden: true },
      field("Compare with", this.#other),
      field("Inputs", this.#inputs),
      field("Tolerance", this.#tolerance),
      h("button", { class: "primary" }, "Compare"),
    );
    this.#inputs.closest(".field").append(this.#hint);
    this.element = h("div", { class: "compare" }, h("h2", {}, "Compare"), this.#form, this.#result, this.selection);
  }

  /** A link may name the other side, by a version's number or by a ref. That comparison starts at once. */
  async visit(linked) {
    if (whyNoInspection()) return fill(this.#result, reasonNote(whyNoInspection()));
    const [{ model }, visit] = [this.#bench, ++this.#visits];
    const models = await listModels().catch((error) => error);
    if (visit !== this.#visits) return;
    if (models instanceof Error) return fill(this.#result, problem(models));
    const before = this.#choices();
    const asked = /^\d+$/.test(linked) ? `${model.name}:${linked}` : linked;
    this.#offerOthers(candidates(model, models), asked);
    this.#offerInputs(model);
    if (this.#choices() !== before) this.#forget();
    this.#form.hidden = !this.#other.options.length;
    if (this.#form.hidden)
      fill(this.#result, muted("There is nothing to compare with yet. Edit this version, or upload another."));
    else if (asked && !this.#result.hasChildNodes()) this.#start();
  }

  update() {
    const item = this.#bench.selected;
    fill(this.selection, item && details(this.#bench, item));
  }

  #choices() {
    return JSON.stringify([this.#other.value, this.#inputs.value]);
  }

  #offerOthers({ own, foreign, likeliest, labelOf }, asked) {
    const known = [...own, ...foreign];
    const chosen = asked || known.find((ref) => ref === this.#other.value) || likeliest || foreign[0];
    const options = (refs) => refs.map((ref) => option(ref, labelOf(ref)));
    fill(
      this.#other,
      asked && !known.includes(asked) ? option(asked, asked) : null,
      group("This model", options(own)),
      group("Other models", options(foreign)),
    ).value = chosen;
  }

  #offerInputs({ settings }) {
    const isOffered = (kind) => settings.keep_requests > 0 || !INPUTS[kind].fields.kept;
    const chosen = this.#inputs.value && isOffered(this.#inputs.value) ? this.#inputs.value : "samples";
    fill(
      this.#inputs,
      Object.entries(INPUTS).map(([kind, { label }]) => option(kind, label, !isOffered(kind))),
    ).value = chosen;
    fill(this.#hint, !isOffered("recent") && "To compare on real requests, turn on the model's setting keep_requests.");
  }

  #forget() {
    clearResult(this.#result);
    this.overlay = null;
    this.#bench.refresh();
  }

  #start() {
    const { name, version } = this.#bench.model;
    this.#forget();
    // So that the address can be shared. A name of digits alone would read as a version's number.
    const other = this.#other.value.includes(":") ? this.#other.value : `${this.#other.value}:live`;
    if (this.element.isConnected)
      history.replaceState(null, "", `${modelLink(name, version, "compare")}/${encodeURIComponent(other)}`);
    showResult(this.#result, "Running both versions…", (signal) => this.#compare(signal));
  }

  async #compare(signal) {
    const [bench, { fields }] = [this.#bench, INPUTS[this.#inputs.value]];
    const refs = { a: bench.ref, b: this.#other.value };
    const tolerance = this.#tolerance.value ? { atol: this.#tolerance.valueAsNumber, rtol: 0 } : {};
    const json = { a: { model: refs.a }, b: { model: refs.b }, ...fields, ...tolerance };
    const reply = await call("POST", "/compare", { json, signal }).catch((error) => {
      throw new Error(withRefs(error.message, refs));
    });
    await bench.loaded;
    signal.throwIfAborted();
    const node = reply.first_divergence && bench.stored?.nodeOfStep(reply.first_divergence.node);
    const differing = Object.entries(reply.outputs).filter(([, { mismatches, reason }]) => mismatches || reason);
    if (differing.length) {
      const marks = new Map(differing.map(([name]) => [boxId("output", name), "changed"]));
      if (node) marks.set(boxId("node", node.name), "culprit");
      const legend = [node && ["culprit", "first to differ"], ["changed", "output differs"]].filter(Boolean);
      this.overlay = { marks, legend };
      bench.refresh();
      if (node && this.element.isConnected) bench.choose(node);
    }
    return comparisonReport(bench, reply, { ...fields, ...tolerance }, node);
  }
}

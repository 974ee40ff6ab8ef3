import { call, modelPath } from "./api.js";
import { notify } from "./dialogs.js";
import { button, clearResult, code, download, fill, h, muted, row, showResult } from "./dom.js";
import { overlayOf, report } from "./dry_run.js";
import { EDITS, askForEdit, askForRename } from "./edit_forms.js";
import { EditSamples } from "./edit_samples.js";
import { count, head, shortest, tail, typeOf } from "./format.js";
import { isBody, valueIn } from "./graph.js";
import { isNode } from "./inspector.js";
import { inline } from "./json.js";
import { askForVersion } from "./new_version.js";
import { keepQueue, nameAfter, outputsAfter, pathOf, queueOf, withDynamicBatch } from "./queue.js";
import { reasonNote, unless, whyNoChange, whyNoInspection } from "./rights.js";
import { modelLink, wayOnward } from "./routes.js";
import { change } from "./sending.js";
import { doubtsAbout } from "./verdict.js";
import { toYaml } from "./yaml.js";

const MOST_OFFERS = 8;
const APPROXIMATIONS = ["quantize", "to_float16"];

// An offer is a label, and an edit for its form to start from. It follows the `pending` edits, which the graph lacks.
const nodeOffers = ({ name: node, inputs, attributes, scope }, pending) => [
  ["Remove", { op: "remove_node", node, bypass: inputs.length > 0 }],
  ...Object.entries(attributes)
    .slice(0, MOST_OFFERS)
    .map(([name, held]) => {
      // A body, or a list that the server has abridged, must not be sent back as it is shown.
      const isWhole = !isBody(held) && !held?.first && !(held?.dtype && !held.data);
      const value = held?.dtype ? { shape: held.shape, data: held.data } : shortest(held);
      return [`Set ${head(name, 20)}`, { op: "set_attribute", node, name, value: isWhole ? value : undefined }];
    }),
  ["New attribute", { op: "set_attribute", node }],
  ...inputs
    .slice(0, MOST_OFFERS)
    .map((value, index) => [
      `Rewire input ${index}`,
      { op: "replace_input", node, index, value: nameAfter(pending, value, valueIn(scope, value)?.scope) },
    ]),
];

function valueOffers({ name: drawn, shape, data, initializer, scope }, pending) {
  const [name, outputs] = [nameAfter(pending, drawn, scope), outputsAfter(pending, scope.body.outputs)];
  // Two bodies may each have a value of this name.
  const graph = pathOf(scope);
  const offers = [
    initializer && ["Replace the weight", { op: "set_initializer", name, value: data && { shape, data }, graph }],
    !scope.outer &&
      scope.body.inputs.includes(drawn) && ["Set its shape", { op: "set_input_shapes", shapes: { [name]: shape } }],
    !scope.outer &&
      !outputs.includes(name) && ["Add to the outputs", { op: "set_outputs", outputs: [...outputs, name] }],
    !scope.outer && ["Make it the only output", { op: "set_outputs", outputs: [name] }],
    ["Add a node after it", { op: "add_node", inputs: [name], graph }],
  ];
  return offers.filter(Boolean);
}

export class EditPanel {
  overlay = null;
  #bench;
  #edits;
  #dropped = null;
  #samples;
  selection = h("section", { "aria-label": "Selection" });
  #queue = h("div");
  #result = h("section", { class: "dry-run", "aria-label": "Dry run", "aria-live": "polite" });
  #operation = h(
    "select",
    { "aria-label": "Edit to add" },
    Object.keys(EDITS).map((op) => h("option", {}, op)),
  );

  constructor(bench) {
    this.#bench = bench;
    this.#edits = queueOf(bench.model);
    this.#samples = new EditSamples(bench.model, () => this.#forgetDryRun());
    const add = button("Add", () => this.#add(askForEdit({ op: this.#operation.value })));
    this.element = h(
      "div",
      {},
      this.selection,
      reasonNote(whyNoInspection() ?? whyNoChange()),
      bench.model.in_repository &&
        !whyNoChange() &&
        muted("This model is from the Triton repository, so Save makes a copy under another name."),
      h("h3", {}, "Queued edits"),
      row(this.#operation, add),
      this.#queue,
      this.#result,
    );
    this.#showQueue();
  }

  update() {
    const item = this.#bench.selected;
    if (!item)
      return fill(
        this.selection,
        h("h2", {}, "Edit"),
        muted("Pick a node or an edge to change it, or add an edit below. Saving makes a new version."),
      );
    const pending = this.overlay?.graph.has(item) ? [] : this.#edits;
    const offers = (isNode(item) ? nodeOffers : valueOffers)(item, pending).map(([label, edit]) =>
      button(label, () => this.#add(askForEdit(edit))),
    );
    const askForName = () => askForRename(nameAfter(pending, item.name, item.scope), pathOf(item.scope));
    const rename = !isNode(item) && button("Rename", () => this.#add(askForName()));
    fill(
      this.selection,
      h("h2", {}, isNode(item) ? item.op_type : typeOf(item)),
      h("p", {}, code(tail(item.name, 200))),
      row(rename, offers),
    );
  }

  async #add(asking) {
    const edit = await asking;
    if (edit) this.#replace([...this.#edits, edit]);
  }

  async #revise(at) {
    const edit = await askForEdit(this.#edits[at], "Update");
    if (edit) this.#replace(this.#edits.with(at, edit));
  }

  /** `dropped` is the list as it was, if this change lost an edit. */
  #replace(edits, dropped = null) {
    [this.#edits, this.#dropped] = [edits, dropped];
    this.#showQueue();
    this.#forgetDryRun();
    (this.#queue.querySelector(".primary:enabled") ?? this.#operation).focus();
    if (!keepQueue(this.#bench.model, edits))
      notify("The queue is too large for the browser to keep.", ["Save or export it before you reload this tab."]);
  }

  /** A dry run speaks only for the edits and the inputs that it was given. */
  #forgetDryRun() {
    this.overlay = null;
    clearResult(this.#result);
    this.#bench.refresh();
  }

  #showQueue() {
    const undo =
      this.#dropped &&
      muted(
        "An edit was dropped. ",
        button("Undo", () => this.#replace(this.#dropped)),
      );
    if (!this.#edits.length) return fill(this.#queue, undo ?? muted("None yet."));
    const tool = (sign, name, at, action, disabled = false) =>
      button(sign, action, { class: "quiet", title: name, "aria-label": `${name} edit ${at}`, disabled });
    const entry = ({ op, ...fields }, at, edits) =>
      h(
        "li",
        {},
        h(
          "div",
          { class: "row spread" },
          button(op, () => this.#revise(at), { class: "link", "aria-label": `Change edit ${at}: ${op}` }),
          h(
            "span",
            {},
            tool(
              "↑",
              "Move up",
              at,
              () => this.#replace(edits.toSpliced(at - 1, 2, edits[at], edits[at - 1])),
              at === 0,
            ),
            tool("×", "Drop", at, () => this.#replace(edits.toSpliced(at, 1), edits)),
          ),
        ),
        Object.entries(fields).map(([name, value]) =>
          h("small", {}, `${name}: `, code(head(typeof value === "string" ? value : inline(value), 200))),
        ),
      );
    fill(
      this.#queue,
      // From 0, as the server's errors count them.
      h("ol", { class: "queue", start: 0, "aria-label": "Queued edits" }, this.#edits.map(entry)),
      undo,
      !whyNoInspection() && this.#samples.element,
      row(
        unless(
          whyNoInspection(),
          button("Dry run", () => this.#dryRun(), { class: "primary" }),
        ),
        unless(
          whyNoChange(),
          button("Save", () => this.#save().catch((error) => notify("Nothing was saved.", [error.message]))),
        ),
        button("Export YAML", () => download("edits.yaml", toYaml(this.#edits))),
      ),
    );
  }

  #useDynamicBatch() {
    this.#replace(withDynamicBatch(this.#edits, this.#bench.model.inputs), this.#edits);
    this.#dryRun();
  }

  #dryRun() {
    const [edits, samples] = [this.#edits, this.#samples];
    showResult(this.#result, "Applying and comparing…", async (signal) => {
      const request = samples.with({ edits, dry_run: true, graph: true });
      const reply = await call("POST", `${modelPath(this.#bench.ref)}/edit`, { ...request, signal });
      await this.#bench.loaded;
      signal.throwIfAborted();
      const overlay = overlayOf(reply);
      // The drawing needs the version's own graph too.
      if (this.#bench.stored) this.overlay = overlay;
      this.#bench.refresh().then(() => this.#bench.reveal(...overlay.marks.keys()));
      return report(this.#bench, overlay, reply, { edits, samples, useDynamicBatch: () => this.#useDynamicBatch() });
    });
  }

  /** The server applies its default tolerance only to an edit that it activates, or to a dry run of one. */
  async #pastDefaultTolerance(edits) {
    if (!edits.some(({ op, tolerance }) => APPROXIMATIONS.includes(op) && tolerance == null)) return null;
    const request = this.#samples.with({ edits, dry_run: true, activate: true });
    return call("POST", `${modelPath(this.#bench.ref)}/edit`, request).then(
      () => null,
      ({ code, message }) =>
        new Error(
          code === "tolerance_exceeded"
            ? `Its error is too large: ${message.split("; ")[0]}. Try it on real inputs before it gets traffic.`
            : `Its error could not be checked against the default tolerance: ${message}`,
        ),
    );
  }

  async #save() {
    const [edits, onward, { ref, model }] = [this.#edits, wayOnward(), this.#bench];
    const saved = await askForVersion({
      title: `Save ${count(edits.length, "edit")} as a new version`,
      action: "Save",
      done: "saved",
      suggested: model.in_repository ? `${model.name}-edited` : model.name,
      send: (name) =>
        change("POST", `${modelPath(ref)}/edit`, {
          ...this.#samples.with({ edits, save_as: name, activate: false }),
          // The queue does too, and the server would make a second version of it.
          outlivesReload: true,
        }),
      whyNotLive: () => this.#pastDefaultTolerance(edits),
      doubts: (reply) => doubtsAbout(reply, model),
    });
    if (!saved) return;
    // The user may have closed the dialog, and queued more meanwhile.
    const isAll = JSON.stringify(queueOf(this.#bench.model)) === JSON.stringify(edits);
    if (isAll) this.#replace([]);
    if (isAll) onward(modelLink(saved.name, saved.version));
  }
}

import { call, modelPath } from "./api.js";
import { ask, notify } from "./dialogs.js";
import { button, checkbox, clearResult, code, download, field, fill, h, muted, row, showResult } from "./dom.js";
import { overlayOf, report } from "./dry_run.js";
import { EDITS, askForEdit, askForRename } from "./edit_forms.js";
import { count, head, tail, typeOf } from "./format.js";
import { isBody } from "./graph.js";
import { isNode } from "./inspector.js";
import { inline, parseTyped } from "./json.js";
import { go, modelLink } from "./routes.js";
import { toYaml } from "./yaml.js";

const MOST_OFFERS = 8;

// An offer is a label, and an edit for its form to start from.
const nodeOffers = ({ name: node, inputs, attributes }) => [
  ["Remove", { op: "remove_node", node, bypass: inputs.length > 0 }],
  ...Object.entries(attributes)
    .slice(0, MOST_OFFERS)
    .map(([name, held]) => {
      // A body, or a list that the server has abridged, must not be sent back as it is shown.
      const isWhole = !isBody(held) && !held?.first && !(held?.dtype && !held.data);
      const value = held?.dtype ? { shape: held.shape, data: held.data } : held;
      return [`Set ${head(name, 20)}`, { op: "set_attribute", node, name, value: isWhole ? value : undefined }];
    }),
  ["New attribute", { op: "set_attribute", node }],
  ...inputs
    .slice(0, MOST_OFFERS)
    .map((value, index) => [`Rewire input ${index}`, { op: "replace_input", node, index, value }]),
];

function valueOffers({ name, shape, data, initializer, scope }) {
  const { inputs, outputs } = scope.body;
  const offers = [
    initializer && ["Replace the weight", { op: "set_initializer", name, value: data && { shape, data } }],
    !scope.outer && inputs.includes(name) && ["Set its shape", { op: "set_input_shapes", shapes: { [name]: shape } }],
    !scope.outer &&
      !outputs.includes(name) && ["Add to the outputs", { op: "set_outputs", outputs: [...outputs, name] }],
    !scope.outer && ["Make it the only output", { op: "set_outputs", outputs: [name] }],
    ["Add a node after it", { op: "add_node", inputs: [name] }],
  ];
  return offers.filter(Boolean);
}

export class EditPanel {
  overlay = null;
  #bench;
  #edits;
  #selection = h("section", { "aria-label": "Selection" });
  #queue = h("div");
  #result = h("section", { "aria-label": "Dry run", "aria-live": "polite" });
  #operation = h(
    "select",
    { "aria-label": "Edit to add" },
    Object.keys(EDITS).map((op) => h("option", {}, op)),
  );

  constructor(bench) {
    this.#bench = bench;
    this.#edits = parseTyped(sessionStorage.getItem(this.#item) ?? "[]");
    const add = button("Add", () => this.#add(askForEdit({ op: this.#operation.value })));
    this.element = h(
      "div",
      {},
      this.#selection,
      h("h3", {}, "Queued edits"),
      row(this.#operation, add),
      this.#queue,
      this.#result,
    );
    this.#showQueue();
  }

  // The queue outlives a reload.
  get #item() {
    return `ortserve edits ${this.#bench.ref} ${this.#bench.model.sha256}`;
  }

  update() {
    const item = this.#bench.selected;
    if (!item)
      return fill(
        this.#selection,
        h("h2", {}, "Edit"),
        muted("Pick a node or an edge to change it, or add an edit below. Saving makes a new version."),
      );
    const offers = (isNode(item) ? nodeOffers : valueOffers)(item).map(([label, edit]) =>
      button(label, () => this.#add(askForEdit(edit))),
    );
    const rename = !isNode(item) && button("Rename", () => this.#add(askForRename(item.name)));
    fill(
      this.#selection,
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

  #replace(edits) {
    this.#edits = edits;
    // A dry run speaks only for the list that it was given.
    this.overlay = null;
    clearResult(this.#result);
    this.#showQueue();
    this.#bench.refresh();
    (this.#queue.querySelector(".primary") ?? this.#operation).focus();
    sessionStorage.setItem(this.#item, JSON.stringify(edits));
  }

  #showQueue() {
    if (!this.#edits.length) return fill(this.#queue, muted("None yet."));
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
            tool("×", "Drop", at, () => this.#replace(edits.toSpliced(at, 1))),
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
      row(
        button("Dry run", () => this.#dryRun(), { class: "primary" }),
        button("Save", () => this.#save()),
        button("Export YAML", () => download("edits.yaml", toYaml(this.#edits))),
      ),
    );
  }

  #send(options) {
    return call("POST", `${modelPath(this.#bench.ref)}/edit`, { json: { edits: this.#edits, ...options } });
  }

  #dryRun() {
    showResult(this.#result, "Applying and comparing…", async (isLatest) => {
      const reply = await this.#send({ dry_run: true, graph: true });
      if (!isLatest()) return null;
      const { marks } = (this.overlay = overlayOf(reply));
      this.#bench.refresh().then(() => this.#bench.reveal(...marks.keys()));
      return report(this.#bench, this.overlay, reply);
    });
  }

  async #save() {
    const name = h("input", { required: true, spellcheck: "false", value: this.#bench.model.name });
    const activate = h("input", { type: "checkbox" });
    const saved = await ask({
      title: `Save ${count(this.#edits.length, "edit")} as a new version`,
      body: [
        field("Model name", name, "A new model's first version is live at once."),
        checkbox("Send it all live traffic at once", activate),
      ],
      action: "Save",
      submit: () => this.#send({ save_as: name.value.trim(), activate: activate.checked }),
    });
    if (!saved) return;
    this.#replace([]);
    notify(`${saved.name} version ${saved.version} is saved.`);
    go(modelLink(saved.name));
  }
}

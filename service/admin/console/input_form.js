// The inputs of the Try panel: a choice of kind, and the fields of that kind.

import { button, field, fill, h, muted, problem, warnings } from "./dom.js";
import { head, tail, typeOf } from "./format.js";
import { changedInputs, hasTextTask, KINDS, kindOfFile, stringInput, suitedKind } from "./input_kinds.js";
import { inputsOf, storeInputs } from "./kept_inputs.js";
import { exampleInputs, jsonRequest } from "./requests.js";

const PREVIEW_PIXELS = 640;
// A longer file would make its text field slow.
const MOST_TEXT_FILE_MB = 4;
const FILES_TAKEN = "an image, a table, or an npy, npz, json or txt file";

let latest = null;

// In the capture phase, so that the page does not take the file for a model.
addEventListener(
  "drop",
  (event) => {
    const { files } = event.dataTransfer;
    if (!files.length || !latest?.element.isConnected || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    latest.take([...files]);
  },
  true,
);

/** On a canvas, since the page's policy lets an img show only the server's own files. */
function preview(file) {
  const holder = h("div", { class: "preview" });
  createImageBitmap(file).then(
    (bitmap) => {
      const scale = Math.min(1, PREVIEW_PIXELS / Math.max(bitmap.width, bitmap.height));
      const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
      const canvas = h("canvas", { width, height, role: "img", "aria-label": `Preview of ${file.name}` });
      canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
      fill(holder, canvas);
      bitmap.close();
    },
    () => fill(holder, muted("The browser cannot show this file as an image.")),
  );
  return holder;
}

export class InputForm {
  #model;
  #kept;
  #onChange;
  #choices;
  #fields = h("div");
  #notes = h("div");

  constructor(model, onChange) {
    [this.#model, this.#kept, this.#onChange] = [model, inputsOf(model.name), onChange];
    this.#choices = Object.keys(KINDS).map((value) =>
      h("input", { type: "radio", name: "kind", value, onchange: () => this.#redraw({ kind: value }) }),
    );
    const labels = this.#choices.map((choice) => {
      const reason = KINDS[choice.value].whyNot(model);
      return h("label", { class: reason && "unavailable", title: reason }, choice, KINDS[choice.value].label);
    });
    const kinds = h("div", { class: "kinds", role: "radiogroup", "aria-label": "Kind of input" }, labels);
    this.element = h("div", {}, kinds, this.#fields, this.#notes);
    this.#draw();
    latest = this;
  }

  get kind() {
    return this.#kept.kind ?? suitedKind(this.#model);
  }

  /** Whether there is something to send. */
  get isReady() {
    return !KINDS[this.kind].whyNot(this.#model) && (!KINDS[this.kind].types || this.kind in this.#kept.files);
  }

  get texts() {
    return stringInput(this.#model)?.shape?.length === 0 ? this.#kept.texts.slice(0, 1) : this.#kept.texts;
  }

  /** As requests.js describes it. It throws if the JSON is not valid. */
  request(texts = this.texts) {
    if (this.kind === "json") return jsonRequest(this.#json);
    if (this.kind !== "text") return this.#kept.files[this.kind];
    if (hasTextTask(this.#model)) {
      const items = this.#model.task === "rerank" ? texts.map((text) => [this.#kept.query, text]) : texts;
      return { field: "text", json: JSON.stringify(items) };
    }
    const { name, shape } = stringInput(this.#model);
    const rows = texts.map((text) => (shape ?? []).slice(1).reduce((inner) => [inner], text));
    return { field: "inputs", json: JSON.stringify({ [name]: shape?.length === 0 ? rows[0] : rows }) };
  }

  /** Takes chosen or dropped files. */
  async take([file, ...others]) {
    try {
      if (others.length) throw new Error("Try takes one file at a time.");
      const { kind, type } = kindOfFile(file) ?? {};
      if (!kind) return await this.#takeText(file);
      const { files, fileNames } = this.#kept;
      this.#redraw({
        kind,
        files: { ...files, [kind]: { file, type } },
        fileNames: { ...fileNames, [kind]: file.name },
      });
    } catch (error) {
      fill(this.#notes, problem(error));
    }
  }

  async #takeText(file) {
    const name = tail(file.name, 60);
    if (!/\.(json|txt)$/i.test(file.name))
      throw new Error(`Try cannot read ${name}; it takes ${FILES_TAKEN}. For a model, press “Upload a model”.`);
    if (file.size > MOST_TEXT_FILE_MB * 2 ** 20)
      throw new Error(`${name} is over ${MOST_TEXT_FILE_MB} MB, too long for a text field; send less, or an npz.`);
    const text = await file.text();
    if (/\.json$/i.test(file.name)) this.#redraw({ kind: "json", ...this.#typed(text) });
    else this.#redraw({ kind: "text", texts: [...this.#kept.texts.filter(Boolean), text] });
  }

  get #json() {
    return this.#kept.json ?? exampleInputs(this.#model.inputs) ?? "{}";
  }

  #typed(json, { version, inputs } = this.#model) {
    return { json, typedFor: { version, inputs } };
  }

  /** For inputs that the server has taken, and that therefore fit this version. */
  accept() {
    if (this.kind !== "json" || !this.#misfit().length) return;
    Object.assign(this.#kept, this.#typed(this.#kept.json));
    storeInputs(this.#model.name);
    fill(this.#notes);
  }

  #change(changes) {
    // The kind is kept too, so that a version which does not take it says so.
    Object.assign(this.#kept, { kind: this.kind }, changes);
    const isStored = storeInputs(this.#model.name);
    fill(this.#notes, this.#misfit(), !isStored && warnings(["These inputs are too long to be kept over a reload."]));
    this.#onChange();
  }

  #redraw(changes) {
    const hadFocus = this.#fields.contains(document.activeElement);
    this.#change(changes);
    this.#draw();
    if (hadFocus) [...this.#fields.querySelectorAll("textarea, button.choose")].at(-1)?.focus();
  }

  #draw() {
    for (const choice of this.#choices) choice.checked = choice.value === this.kind;
    const reason = KINDS[this.kind].whyNot(this.#model);
    if (reason) fill(this.#fields, h("p", { class: "callout warn" }, reason));
    else if (this.kind === "text") fill(this.#fields, this.#textFields());
    else fill(this.#fields, this.kind === "json" ? this.#jsonField() : this.#fileField());
    if (!this.#notes.hasChildNodes()) fill(this.#notes, this.#misfit());
  }

  #misfit() {
    const { typedFor } = this.#kept;
    const changed = this.kind === "json" && typedFor ? changedInputs(typedFor.inputs, this.#model.inputs) : [];
    if (!changed.length) return [];
    const text = `This was typed for version ${typedFor.version}, and may no longer fit. These inputs have changed: `;
    const restart = button("Start from an example", () => this.#redraw({ json: undefined, typedFor: undefined }));
    return [h("div", { class: "callout warn" }, h("p", {}, text, head(changed.join(", "), 200), "."), restart)];
  }

  #area(value, toChanges, attributes) {
    const area = h("textarea", { class: "growing", ...attributes, oninput: () => this.#change(toChanges(area.value)) });
    area.value = value;
    return area;
  }

  #jsonField() {
    const { inputs } = this.#model;
    const signature = head(inputs.map((input) => `${tail(input.name, 40)}: ${typeOf(input)}`).join("\n"), 400);
    const tooLarge = ". These are too large to fill in; Trace and Profile make up what is left out.";
    // An edit need not mend a misfit, so the warning stays until the server takes the inputs.
    const typed = (json) => this.#typed(json, this.#misfit().length ? this.#kept.typedFor : this.#model);
    const area = this.#area(this.#json, typed, { spellcheck: "false" });
    return field("Inputs", area, signature + (exampleInputs(inputs) ? "" : tooLarge));
  }

  #textFields() {
    const [isRerank, kept] = [this.#model.task === "rerank", this.#kept];
    const noun = isRerank ? "Document" : "Text";
    const prose = (value, toChanges) => this.#area(value, toChanges, { class: "growing prose", dir: "auto" });
    const fields = this.texts.map((text, index, { length }) => {
      const label = `${noun} ${index + 1}`;
      const remove = () => this.#redraw({ texts: kept.texts.toSpliced(index, 1) });
      return h(
        "div",
        { class: "removable" },
        field(
          label,
          prose(text, (value) => ({ texts: kept.texts.with(index, value) })),
        ),
        length > 1 && button("Remove", remove, { class: "quiet", "aria-label": `Remove ${label.toLowerCase()}` }),
      );
    });
    const add = () => this.#redraw({ texts: [...kept.texts, ""] });
    return [
      isRerank &&
        field(
          "Query",
          prose(kept.query, (query) => ({ query })),
        ),
      fields,
      stringInput(this.#model)?.shape?.length !== 0 &&
        button(`Add a ${noun.toLowerCase()}`, add, { class: "quiet add" }),
    ];
  }

  #fileField() {
    const { types, hint } = KINDS[this.kind];
    const [file, name] = [this.#kept.files[this.kind]?.file, this.#kept.fileNames[this.kind]];
    const accept = Object.keys(types).map((suffix) => `.${suffix}`);
    const choose = () => {
      const input = h("input", { type: "file", accept, onchange: () => this.take([...input.files]) });
      input.click();
    };
    return h(
      "div",
      { class: "file" },
      file && this.kind === "image" && preview(file),
      file && h("p", { class: "strong" }, name),
      !file && name && h("p", {}, `Choose ${name} again: a reload keeps no file.`),
      h("p", {}, button(file ? "Choose another" : "Choose a file", choose, { class: "choose" }), " or drop one here"),
      h("small", {}, hint(this.#model)),
    );
  }
}

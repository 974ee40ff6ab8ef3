// The inputs on which an edit is calibrated and compared: the version's own, an npz, or requests that the model kept.

import { field, fill, h } from "./dom.js";

const SOURCES = {
  own: ["This version's samples, or made-up inputs", "the version's samples"],
  file: ["An npz file"],
  recent: ["Recent requests", "recent requests"],
  disagreed: ["Requests on which a shadow disagreed", "the requests on which a shadow disagreed"],
};

export class EditSamples {
  #source;
  #file = h("input", { type: "file", accept: ".npz" });
  #details = h("div");

  /** `onchange` is called whenever other inputs are chosen. */
  constructor(model, onchange) {
    const keeps = model.settings.keep_requests > 0;
    const option = ([value, [label]]) => {
      const disabled = !keeps && value !== "own" && value !== "file";
      return h("option", { value, disabled }, disabled ? `${label} (keep_requests is off)` : label);
    };
    this.#source = h("select", { onchange: () => this.#explain() }, Object.entries(SOURCES).map(option));
    this.element = h("div", { class: "edit-samples", onchange }, field("Judge it on", this.#source), this.#details);
  }

  #explain() {
    const stored = "Saving stores them as the new version's samples.";
    const { value } = this.#source;
    if (value === "file") fill(this.#details, field("Samples", this.#file, `One array for each input. ${stored}`));
    else fill(this.#details, value !== "own" && h("small", {}, stored));
  }

  /** For a sentence. */
  get name() {
    return SOURCES[this.#source.value][1] ?? this.#file.files[0]?.name;
  }

  get isChosen() {
    return this.#source.value !== "own";
  }

  /** The options of a call that sends this request with the chosen inputs. */
  with(request) {
    const { value } = this.#source;
    if (value !== "file") return { json: value === "own" ? request : { ...request, kept: value } };
    if (!this.#file.files.length) throw new Error("Choose an npz file of samples, or judge it on other inputs.");
    const body = new FormData();
    // The time is fixed, so that a retry is the same request.
    body.append("request", new File([JSON.stringify(request)], "request.json", { lastModified: 0 }));
    body.append("samples", this.#file.files[0]);
    return { body, identity: request };
  }
}

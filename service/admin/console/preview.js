// The part of a dialog that asks the server what moving an alias would break.

import { call, modelPath } from "./api.js";
import { fill, h, muted, problem, waiting, warnings } from "./dom.js";

// A check that hangs must not stand in the way of a rollback.
const TIMEOUT_MS = 20_000;

export const aliasPath = (model, alias) => `${modelPath(model.name)}/aliases/${encodeURIComponent(alias)}`;

/** Its form cannot be sent until the answer is on show, nor at all if the server would refuse the move. */
export class Preview {
  element = h("div");
  #model;
  #asking = new AbortController();

  constructor(model) {
    this.#model = model;
  }

  /** `json` is the alias's new target. */
  async show(alias, json) {
    this.clear();
    const { signal } = this.#asking;
    fill(this.element, waiting("Checking what this would break…"));
    // By then the dialog is open.
    queueMicrotask(() => signal.aborted || this.#block(true));
    const [result, isRefused] = await call("POST", `${aliasPath(this.#model, alias)}/check`, {
      json,
      signal,
      timeout: TIMEOUT_MS,
    }).then(
      (reply) => [
        reply.warnings.length ? warnings(reply.warnings) : muted("The server found nothing that would break."),
      ],
      (error) =>
        error.code === "breaking_change"
          ? [problem(error), true]
          : [warnings([`This could not be checked: ${error.message}`])],
    );
    if (signal.aborted) return;
    fill(this.element, result);
    this.#block(Boolean(isRefused));
  }

  clear() {
    this.#asking.abort();
    this.#asking = new AbortController();
    fill(this.element);
    this.#block(false);
  }

  #block(isBlocked) {
    const submit = this.element.closest("form")?.querySelector("[type=submit]");
    if (submit) submit.disabled = isBlocked;
  }
}

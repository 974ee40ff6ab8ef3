import { button, fill, h, problem, warnings } from "./dom.js";

const NOTICE_MS = 5000;

/**
 * Resolves to what `submit` gives, or to undefined if the user cancels. A failure is shown, and the form stays as it is.
 * `submit` gets a signal that fires when the dialog closes. The server finishes what it was sent, so closing the
 * dialog meanwhile still gives the result, or a notice of the failure.
 */
export function ask({ title, body, action, dangerous = false, submit }) {
  // A double click asks twice.
  if ([...document.querySelectorAll("dialog[open]")].some((open) => open.ariaLabel === title)) return Promise.resolve();
  const failure = h("div");
  const confirm = h("button", { type: "submit", class: dangerous ? "danger" : "primary" }, action);
  const cancel = button("Cancel", () => dialog.close());
  const closed = new AbortController();
  let submitted;

  async function attempt() {
    [confirm.ariaDisabled, cancel.textContent] = ["true", "Close"];
    fill(failure, h("small", { class: "working" }, "Working… Closing this does not undo it."));
    try {
      const result = await Promise.try(submit, closed.signal);
      dialog.close();
      return result;
    } catch (error) {
      if (dialog.open) fill(failure, problem(error));
      else if (error.name !== "AbortError") notify(`Failed: ${title}`, [error.message]);
    } finally {
      [confirm.ariaDisabled, cancel.textContent] = [null, "Cancel"];
    }
  }

  function onsubmit(event) {
    event.preventDefault();
    if (!confirm.ariaDisabled) submitted = attempt();
  }

  const form = h("form", { onsubmit }, h("h2", {}, title), body, failure, h("footer", {}, cancel, confirm));
  const dialog = h("dialog", { "aria-label": title }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      closed.abort();
      dialog.remove();
      resolve(submitted);
    }),
  );
}

/** One with cautions stays until it is dismissed, or replaced by the next. */
export function notify(text, cautions = []) {
  const dismiss = () => notice.remove();
  const close = button("×", dismiss, { class: "quiet", "aria-label": "Dismiss" });
  const notice = h("div", { class: "notice" }, h("div", {}, h("p", {}, text), warnings(cautions)), close);
  fill(document.getElementById("notices"), notice);
  if (!cautions.length) setTimeout(dismiss, NOTICE_MS);
}

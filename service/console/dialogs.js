import { button, fill, h, problem, warnings } from "./dom.js";

const NOTICE_MS = 5000;

/**
 * Resolves to what `submit` gives, or to undefined if the user cancels. A failure is shown, and the form stays as it is.
 * `submit` gets a signal that fires when the dialog closes.
 */
export function ask({ title, body, action, dangerous = false, submit }) {
  const failure = h("div");
  const confirm = h("button", { type: "submit", class: dangerous ? "danger" : "primary" }, action);
  const cancel = button("Cancel", () => dialog.close());
  const closed = new AbortController();
  let result;

  async function onsubmit(event) {
    event.preventDefault();
    if (confirm.ariaDisabled) return;
    confirm.ariaDisabled = "true";
    fill(failure);
    try {
      result = await submit(closed.signal);
      dialog.close();
    } catch (error) {
      fill(failure, problem(error));
    } finally {
      confirm.ariaDisabled = null;
    }
  }

  const form = h("form", { onsubmit }, h("h2", {}, title), body, failure, h("footer", {}, cancel, confirm));
  const dialog = h("dialog", { "aria-label": title }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      closed.abort();
      dialog.remove();
      resolve(result);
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

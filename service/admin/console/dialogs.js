import { button, fill, h, problem, warnings } from "./dom.js";
import { go } from "./routes.js";

const NOTICE_MS = 5000;

const openDialogs = () => [...document.querySelectorAll("dialog[open]")];

/**
 * Resolves to what `submit` gives, or to undefined if the user cancels. A failure is shown, and the form stays as it is.
 * `submit` gets a signal that fires when the dialog closes. The server finishes what it was sent, so closing the
 * dialog meanwhile still gives the result, or a notice of the failure.
 */
export function ask({ title, body, action, decline = "Cancel", dangerous = false, isChange = true, submit }) {
  // A double click asks twice.
  if (openDialogs().some((open) => open.ariaLabel === title)) return Promise.resolve();
  const failure = h("div");
  // The second half of a double click was meant for what lay there before.
  const onclick = (event) => event.detail > 1 && event.preventDefault();
  const confirm = h("button", { type: "submit", class: dangerous ? "danger" : "primary", onclick }, action);
  const cancel = button(decline, (event) => event.detail > 1 || dialog.close());
  const closed = new AbortController();
  let submitted;
  let mayBeDone = false;

  async function attempt() {
    [confirm.ariaDisabled, cancel.textContent] = ["true", "Close"];
    fill(failure, h("small", { class: "working" }, isChange ? "Working… Closing this does not undo it." : "Checking…"));
    try {
      const result = await Promise.try(submit, closed.signal);
      mayBeDone = false;
      dialog.close();
      return result;
    } catch (error) {
      mayBeDone ||= isChange && (error.isUnanswered || error.code === "already_applied");
      if (dialog.open) fill(failure, problem(error));
      else if (error.name !== "AbortError") notify(`Failed: ${title}`, [error.message]);
    } finally {
      [confirm.ariaDisabled, cancel.textContent] = [null, mayBeDone ? "Close" : decline];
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
      // The page must show what has become of a change whose reply was lost.
      submitted?.then(() => mayBeDone && go());
    }),
  );
}

export function closeDialogs() {
  for (const dialog of openDialogs()) dialog.close();
}

function show(kind, text, cautions) {
  const [notices, dismiss] = [document.getElementById("notices"), () => notice.remove()];
  const close = button("×", dismiss, { class: "quiet", "aria-label": "Dismiss" });
  const notice = h("div", { class: `notice ${kind}` }, h("div", {}, h("p", {}, text), warnings(cautions)), close);
  for (const old of [...notices.children])
    if (old.matches(".done") || old.textContent === notice.textContent) old.remove();
  notices.append(notice);
  notices.scrollTop = notices.scrollHeight;
  if (!cautions.length) setTimeout(dismiss, NOTICE_MS);
}

/** Of what has succeeded. It gives way to the next notice, and fades by itself unless it has cautions. */
export const notifyDone = (text, cautions = []) => show("done", text, cautions);

/** Of what has gone wrong. With its `reasons`, it stays until it is dismissed. */
export const notify = (text, reasons = []) => show("failed", text, reasons);

// What this caller may do, so that the page offers nothing that the server would refuse.

import { forPage } from "./advice.js";
import { call, listModels } from "./api.js";
import { button, h } from "./dom.js";
import { changeKey } from "./key.js";

const IN_REPOSITORY = { message: "This model is served from the Triton repository, so change it in its folder there." };

let refusals = {};

const adminKey = (why) => ({ reason: why.message, isAdmin: true });

/** Before a page is drawn. Resolves to a text that differs whenever the rights do. */
export async function loadRights(signal) {
  refusals = await call("GET", "/access", { signal });
  if (refusals.predict) {
    // This asks for the key, or throws the reason why no page can be shown.
    await listModels();
    refusals = await call("GET", "/access", { signal });
  }
  return JSON.stringify(refusals);
}

function reason(refusal, needing) {
  if (!refusal) return null;
  if (refusal.code === "read_only") return { message: "This server is read-only, so nothing can be changed here." };
  if (refusal.code === "invalid_key" || (refusal.code === "admin_required" && refusals.key === "predict"))
    return { message: `${needing} need the admin key.`, wantsKey: true };
  return { message: `${needing} are not allowed from here: ${forPage(refusal.error)}.` };
}

/** Why a model cannot be changed, or null. Without a model: why none can be added. */
export const whyNoChange = (model) => (model?.in_repository ? IN_REPOSITORY : reason(refusals.change, "Changes"));

/** Why graphs, weights, dry runs, traces and comparisons are refused, or null. They change nothing. */
export const whyNoInspection = () => reason(refusals.inspect, "Graphs, dry runs and traces");

/** Before files are sent: asks for the key if that is what is missing, and throws any other reason. */
export async function requireChange() {
  await loadRights();
  const why = whyNoChange();
  if (why?.wantsKey && (await changeKey(adminKey(why)))) return requireChange();
  if (why) throw new Error(why.message);
}

/** Disables a button, an input or a whole fieldset if there is a reason, and returns it. */
export const unless = (why, control) =>
  why ? Object.assign(control, { disabled: true, title: why.message }) : control;

/** The reason in words, or null. A view shows it once, near what it has disabled. */
export const reasonNote = (why) =>
  why &&
  h(
    "p",
    { class: "callout locked", role: "note" },
    h("span", {}, why.message),
    why.wantsKey && button("Enter the key", () => changeKey(adminKey(why))),
  );

// The part of a dialog that says which model gets a new version, whether that takes traffic, and what it pushes out.

import { shares, trafficOf } from "./aliases.js";
import { describe, listModels } from "./api.js";
import { button, checkbox, field, fill, h, muted, nameInput, warnings } from "./dom.js";
import { reasonNote, whyNoChange } from "./rights.js";

/** The versions that `keep_versions` deletes once there is another: all but the newest, and those with an alias. */
function doomedBy({ versions, aliases, rollout, settings }, activate) {
  const keep = settings.keep_versions;
  if (keep === "all") return [];
  const staying = Object.entries(aliases).filter(([alias]) => !activate || alias !== "live");
  const kept = staying.flatMap(([, target]) => shares(target).map(([version]) => version));
  if (!activate && rollout?.state === "running") kept.push(rollout.version);
  return versions.slice(0, Math.max(0, versions.length + 1 - keep)).filter((version) => !kept.includes(version));
}

function deletionWarning({ name, settings }, doomed) {
  const which = `${doomed.length > 1 ? "versions" : "version"} ${doomed.join(", ")}`;
  const text = `A new version deletes ${which} for good, since keep_versions is ${settings.keep_versions} for ${name}.`;
  return warnings(doomed.length ? [text] : []);
}

/**
 * `shown` is the model on the page, which is one click away.
 * `read()` resolves to the `name`, its `known` versions, whether to `activate`, and the versions that are `doomed`.
 */
export async function destination(suggested, shown) {
  const existing = new Map((await listModels()).map((model) => [model.name, model]));
  const input = nameInput({ value: suggested, list: "model-names", autocomplete: "off", autofocus: true, oninput: explain });
  const names = h(
    "datalist",
    { id: "model-names" },
    [...existing.keys()].map((value) => h("option", { value })),
  );
  const activate = h("input", { type: "checkbox", onchange: warn });
  const [effect, deletion] = [h("div"), h("div")];
  const typed = () => input.value.trim();
  // The named model's description, its request, and the versions that the user has been told will go.
  let [model, described, doomed] = [null, null, []];

  function warn() {
    doomed = model ? doomedBy(model, activate.checked) : [];
    fill(deletion, model && deletionWarning(model, doomed));
  }

  async function look(name) {
    const found = existing.has(name) ? await describe(name).catch(() => null) : null;
    if (name !== typed()) return;
    model = found;
    warn();
  }

  function useShown() {
    input.value = shown;
    input.focus();
    explain();
  }

  function explain() {
    // A tick was meant for the model that was named then.
    [activate.checked, model] = [false, null];
    const named = existing.get(typed());
    const offer =
      existing.has(shown) && !whyNoChange(existing.get(shown)) && button(`Add it to ${shown} instead`, useShown);
    if (!named) fill(effect, muted("A new model answers requests as soon as it is checked."), offer);
    else if (named.in_repository)
      fill(effect, reasonNote(whyNoChange(named)), muted("Use another name to make a copy."));
    else
      fill(
        effect,
        muted(`This model exists, and gets a new version. Its requests go to ${trafficOf(named.aliases.live)}.`),
        checkbox("Send it all live traffic at once", activate),
      );
    input.setCustomValidity(named?.in_repository ? "Use another name." : "");
    warn();
    described = look(typed());
  }

  async function read() {
    const told = doomed;
    await described;
    if (doomed.some((version) => !told.includes(version)))
      throw new Error("Read the warning above, and confirm again.");
    return { name: typed(), known: existing.get(typed())?.versions ?? [], activate: activate.checked, doomed };
  }

  explain();
  await described;
  return { fields: [field("Model name", input), names, effect, deletion], read };
}

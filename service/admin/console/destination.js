// The part of a dialog that says which model gets a new version, whether that takes traffic, and what else it does.

import { trafficOf } from "./aliases.js";
import { describe, listModels } from "./api.js";
import { button, checkbox, field, fill, h, muted, nameInput, warnings } from "./dom.js";
import { deletions, pruned, withLive } from "./retention.js";
import { reasonNote, whyNoChange } from "./rights.js";

const modelsByName = async () => new Map((await listModels()).map((model) => [model.name, model]));

/** The description once there is another version. */
function extended(model, activate) {
  const next = model.versions.at(-1) + 1;
  const stored = { ...model, versions: [...model.versions, next] };
  return activate ? withLive(stored, next) : stored;
}

const sideEffects = (model, activate) => [
  ...(model.unloaded ? ["This model is unloaded. A new version loads it, so it will answer requests again."] : []),
  ...deletions("A new version", extended(model, activate)),
];

/**
 * `shown` is the model on the page, which is one click away.
 * `read()` gives the `name`, that model as it was `before`, whether to `activate`, and the versions that the user
 * has agreed to have `deleted`. `verify()` throws if the dialog did not say what holds now, and then it does.
 */
export async function destination(suggested, shown) {
  let existing = await modelsByName();
  const input = nameInput({ value: suggested, list: "model-names", autocomplete: "off", autofocus: true, oninput: rename });
  const names = h(
    "datalist",
    { id: "model-names" },
    [...existing.keys()].map((value) => h("option", { value })),
  );
  const activate = h("input", { type: "checkbox", onchange: warn });
  const [effect, cautions] = [h("div"), h("div")];
  const typed = () => input.value.trim();
  // The named model's description, once it has come.
  let model = null;

  function warn() {
    fill(cautions, model && warnings(sideEffects(model, activate.checked)));
  }

  async function look() {
    const name = typed();
    const found = existing.has(name) ? await describe(name).catch(() => null) : null;
    if (name !== typed()) return;
    model = found;
    warn();
  }

  function useShown() {
    input.value = shown;
    input.focus();
    rename();
  }

  function explain() {
    const named = existing.get(typed());
    const offer =
      existing.has(shown) && !whyNoChange(existing.get(shown)) && button(`Add it to ${shown} instead`, useShown);
    if (!named) fill(effect, muted("A new model answers requests as soon as it is checked."), offer);
    else if (named.in_repository)
      fill(effect, reasonNote(whyNoChange(named)), muted("Use another name to make a copy."));
    else
      fill(
        effect,
        muted(`This model exists, and gets a new version. Requests now go to ${trafficOf(named.aliases.live)}.`),
        checkbox("Send it all live traffic at once", activate),
      );
    input.setCustomValidity(named?.in_repository ? "Use another name." : "");
  }

  function rename() {
    // A tick was meant for the model that was named then.
    [activate.checked, model] = [false, null];
    explain();
    warn();
    return look();
  }

  async function verify() {
    const said = () => effect.textContent + cautions.textContent;
    const told = said();
    existing = await modelsByName();
    explain();
    await look();
    if (said() !== told) throw new Error(`Nothing was sent. Read what is now said of ${typed()}, and confirm again.`);
  }

  const read = () => ({
    name: typed(),
    before: existing.get(typed()),
    activate: activate.checked,
    deleted: model ? pruned(extended(model, activate.checked)) : [],
  });

  await rename();
  return { fields: [field("Model name", input), names, effect, cautions], verify, read };
}

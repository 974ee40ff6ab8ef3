// The changes that move traffic or delete data. Each is confirmed first.

import { shares, trafficOf } from "./aliases.js";
import { modelPath } from "./api.js";
import { ask, notifyDone } from "./dialogs.js";
import { field, fill, h, nameInput, warnings } from "./dom.js";
import { count } from "./format.js";
import { Preview, aliasPath } from "./preview.js";
import { deletions } from "./retention.js";
import { wayOnward } from "./routes.js";
import { change } from "./sending.js";

/** A dialog for a change: `request` sends it, `done` words its reply, and then the page is drawn again, or `next`. */
export async function confirmed({ request, done, next, ...dialog }) {
  const onward = wayOnward();
  let wasSent = false;
  function submit() {
    wasSent = true;
    return request();
  }
  const reply = await ask({ ...dialog, submit });
  if (reply) notifyDone(done(reply), reply.warnings);
  // After a refusal too, since somebody else may have changed the model.
  if (wasSent) onward(reply ? next : undefined);
}

// So that what the user confirmed is what the page showed.
const unchanged = (model) => ({ "If-Match": model.etag });
const setAlias = (model, alias, json) => change("PUT", aliasPath(model, alias), { json, headers: unchanged(model) });
const nowLive = ({ name, aliases }) => `${name} now answers from ${trafficOf(aliases.live)}.`;

// Giving all the traffic to the oldest version of a canary ends it.
const precedesLive = (live, version) => shares(live.aliases.live).every(([other]) => version <= other);

export const moveVerb = (live, { version }) => (precedesLive(live, version) ? "Roll back" : "Promote");

export function makeLive(live, target) {
  const [action, preview] = [moveVerb(live, target), new Preview(live)];
  preview.show("live", { version: target.version });
  return confirmed({
    title: `${action} to version ${target.version}?`,
    body: [
      h(
        "p",
        {},
        `All requests for ${live.name} will go to version ${target.version}, instead of ${trafficOf(live.aliases.live)}.`,
      ),
      preview.element,
    ],
    action,
    request: () => setAlias(live, "live", { version: target.version }),
    done: nowLive,
  });
}

/** The version that answers what a canary leaves: the heaviest of the others, if there is one. */
export const baselineFor = (live, { version }) => shares(live.aliases.live).find(([other]) => other !== version)?.[0];

export function canary(live, target) {
  const baseline = baselineFor(live, target);
  const current = new Map(shares(live.aliases.live)).get(target.version);
  const value = current ? Number((100 * current).toFixed(2)) : 10;
  const share = h("input", { type: "number", min: 0.01, max: 99.99, step: 0.01, required: true, value });
  const split = (percent) => ({ weights: { [baseline]: 100 - percent, [target.version]: percent } });
  const preview = new Preview(live);
  // What breaks does not depend on the share.
  preview.show("live", split(10));
  return confirmed({
    title: `Canary of version ${target.version}`,
    body: [
      h("p", {}, `Requests for ${live.name} now go to ${trafficOf(live.aliases.live)}.`),
      field("Percent of requests", share, `Version ${baseline} answers the rest.`),
      preview.element,
    ],
    action: "Set the weight",
    request: () => setAlias(live, "live", split(share.valueAsNumber)),
    done: nowLive,
  });
}

export function addAlias(model, target) {
  const [{ version }, effect, preview] = [target, h("div"), new Preview(model)];
  const alias = nameInput({ placeholder: "staging", title: "A name, such as staging", oninput: explain });

  function explain() {
    const name = alias.value.trim();
    preview.clear();
    if (!Object.hasOwn(model.aliases, name)) return fill(effect);
    const move = `Requests for ${model.name}:${name} will go to version ${version}, instead of ${trafficOf(model.aliases[name])}.`;
    fill(effect, warnings([move]));
    preview.show(name, { version });
  }

  return confirmed({
    title: `Name version ${version}`,
    body: [field("Alias", alias, `Callers reach it as ${model.name}:ALIAS.`), effect, preview.element],
    action: "Set the alias",
    request: () => setAlias(model, alias.value.trim(), { version }),
    done: () => `${model.name}:${alias.value.trim()} is version ${version}.`,
  });
}

export function deleteAlias(model, alias) {
  const aliases = Object.fromEntries(Object.entries(model.aliases).filter(([name]) => name !== alias));
  const losses = deletions("This", { ...model, aliases });
  return confirmed({
    title: `Delete the alias ${alias}?`,
    body: [
      h("p", {}, `Requests for ${model.name}:${alias} will fail.`, !losses.length && " Its versions stay."),
      warnings(losses),
    ],
    action: "Delete",
    dangerous: true,
    request: () => change("DELETE", aliasPath(model, alias), { headers: unchanged(model) }),
    done: () => `The alias ${alias} is deleted.`,
  });
}

export const deleteVersion = ({ name, version }) =>
  confirmed({
    title: `Delete version ${version}?`,
    body: h("p", {}, `Requests for ${name}:${version} will fail. This cannot be undone.`),
    action: "Delete",
    dangerous: true,
    request: () => change("DELETE", modelPath(`${name}:${version}`)),
    done: () => `Version ${version} is deleted.`,
  });

export function deleteModel(model) {
  const { name, versions } = model;
  const typed = h("input", { required: true, spellcheck: "false", autocomplete: "off" });
  return confirmed({
    title: `Delete ${name}?`,
    body: [
      h(
        "p",
        {},
        `Its ${count(versions.length, "version")} will be deleted, and its requests will fail. This cannot be undone.`,
      ),
      field("Type the model's name", typed),
    ],
    action: "Delete",
    dangerous: true,
    request() {
      if (typed.value.trim() !== name) throw new Error(`Type ${name} to delete it.`);
      return change("DELETE", `${modelPath(name)}?all=true`, { headers: unchanged(model) });
    },
    done: () => `${name} is deleted.`,
    next: "#/",
  });
}

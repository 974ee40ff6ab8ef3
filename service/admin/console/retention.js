// Which versions `keep_versions` would delete, so that a dialog can say so first. As `prune` in catalog/changes.py.

import { aliased } from "./aliases.js";

/** The candidate and the baseline, if a rollout is running. */
export const inRollout = ({ rollout }) => (rollout?.state === "running" ? [rollout.version, rollout.baseline] : []);

/** The versions that get traffic, or may at any moment. */
export const inUse = (model) => [...aliased(model.aliases), ...inRollout(model)];

/** Those past the limit and not in use. `model` is a description, as it would be after a change. */
export function pruned(model) {
  const [keep, used] = [model.settings.keep_versions, inUse(model)];
  return keep === "all" ? [] : model.versions.slice(0, -keep).filter((version) => !used.includes(version));
}

/** The description once all of live is on this version, which ends a rollout. */
export const withLive = (model, version) => ({
  ...model,
  aliases: { ...model.aliases, live: { version } },
  rollout: null,
});

/** A sentence on what `cause` deletes, in a list, or an empty list. */
export function deletions(cause, after) {
  const versions = pruned(after);
  const which = `${versions.length > 1 ? "versions" : "version"} ${versions.join(", ")}`;
  const why = `keep_versions is ${after.settings.keep_versions} for ${after.name}`;
  return versions.length ? [`${cause} deletes ${which} for good, since ${why}.`] : [];
}

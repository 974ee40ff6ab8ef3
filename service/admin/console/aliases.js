import { badge } from "./dom.js";
import { percent } from "./format.js";

/** Each version's share of an alias, the largest first. */
export function shares(target) {
  const weights = Object.entries(target.weights ?? { [target.version]: 1 });
  const total = weights.reduce((sum, [, weight]) => sum + weight, 0);
  return weights.map(([version, weight]) => [Number(version), weight / total]).sort((a, b) => b[1] - a[1]);
}

/** The versions that any alias names. */
export const aliased = (aliases) => Object.values(aliases).flatMap((target) => shares(target).map(([version]) => version));

export const trafficOf = (target) =>
  shares(target)
    .map(([version, share]) => `version ${version}${share < 1 ? ` (${percent(share)})` : ""}`)
    .join(", ");

export const aliasBadges = (aliases, version) =>
  Object.entries(aliases).flatMap(([alias, target]) =>
    shares(target)
      .filter(([named]) => named === version)
      .map(([, share]) => badge(share < 1 ? `${alias} ${percent(share)}` : alias, alias === "live" ? "good" : "")),
  );

export const modelLink = (name, version, tab = "graph") =>
  `#/models/${encodeURIComponent(name)}${version ? `/${version}/${tab}` : ""}`;

export const compareLink = (name, version, other) =>
  `${modelLink(name, version, "compare")}/${encodeURIComponent(`${name}:${other}`)}`;

export const liveLink = (name) => `#/live${name ? `/${encodeURIComponent(name)}` : ""}`;

export function shownModel() {
  const [, section, name] = location.hash.split("/");
  return section === "models" ? name : undefined;
}

/** For after a slow change: it leads to the change's result, unless the user has turned to something else meanwhile. */
export function wayOnward() {
  const from = location.hash;
  return (link) => go(location.hash === from && !document.querySelector("dialog[open]") ? link : undefined);
}

/** Draws the page afresh, even if it is the current one. */
export function go(link = location.hash) {
  if (link === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = link;
}

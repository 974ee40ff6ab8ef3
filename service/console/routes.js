export const modelLink = (name, version, tab = "graph") =>
  `#/models/${encodeURIComponent(name)}${version ? `/${version}/${tab}` : ""}`;

/** Draws the page afresh, even if it is the current one. */
export function go(link = location.hash) {
  if (link === location.hash) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = link;
}

// What was given to Try for each model, so that one request can be tried on several versions.

const itemOf = (name) => `ortserve inputs ${name}`;
const kept = new Map();

/**
 * Has the chosen `kind`, the typed `texts`, `query` and `json`, the version and inputs that the JSON was `typedFor`,
 * and the `fileNames` and `files` by kind. All but the files outlive a reload, and nothing outlives the tab.
 */
export function inputsOf(name) {
  if (!kept.has(name)) {
    const stored = JSON.parse(sessionStorage.getItem(itemOf(name)) ?? "{}");
    kept.set(name, { texts: [""], query: "", fileNames: {}, ...stored, files: {} });
  }
  return kept.get(name);
}

/** After a change. Returns whether it will outlive a reload. */
export function storeInputs(name) {
  sessionStorage.removeItem(itemOf(name));
  try {
    sessionStorage.setItem(itemOf(name), JSON.stringify({ ...kept.get(name), files: undefined }));
    return true;
  } catch {
    return false;
  }
}

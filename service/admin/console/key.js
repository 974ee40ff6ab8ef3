import { ask } from "./dialogs.js";
import { field, h } from "./dom.js";
import { go } from "./routes.js";

const ITEM = "ortserve key";
let asking = null;

export const currentKey = () => sessionStorage.getItem(ITEM) ?? "";

/** Whether the user gave one. Calls that are refused together share one dialog. */
export function askForKey(reason) {
  asking ??= show(reason).finally(() => (asking = null));
  return asking;
}

export const changeKey = async () => (await askForKey()) && go();

function show(reason) {
  // A header can carry nothing else.
  const input = h("input", { type: "password", autocomplete: "off", pattern: "[ -~]*", title: "A key is ASCII text" });
  input.value = currentKey();
  // Or a pasted key would be added to the hidden old one.
  input.addEventListener("focus", () => input.select());
  return ask({
    title: reason ? "This server needs a key" : "Key",
    body: [
      reason && h("p", { class: "callout warn" }, reason),
      field("Key", input, "The admin key opens everything. It is kept until this tab closes."),
    ],
    action: "Use this key",
    submit() {
      sessionStorage.setItem(ITEM, input.value.trim());
      return true;
    },
  });
}

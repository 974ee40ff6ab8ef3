import { ask } from "./dialogs.js";
import { field, h } from "./dom.js";
import { exchange } from "./exchange.js";
import { go } from "./routes.js";

const ITEM = "ortserve key";
let asking = null;

export const currentKey = () => sessionStorage.getItem(ITEM) ?? "";

/**
 * Whether the user gave one. Calls that are refused together share one dialog.
 * `need` has the `reason` to show, and `isAdmin` if only that key will do.
 */
export function askForKey(need) {
  asking ??= show(need).finally(() => (asking = null));
  return asking;
}

/** Like `askForKey`, and then the page is drawn with the new rights. */
export async function changeKey(need) {
  const isGiven = await askForKey(need);
  if (isGiven) go();
  return isGiven;
}

async function check(key, need) {
  if (!key && need) throw new Error("Enter the key.");
  const reply = await exchange("GET", "/access", { key });
  if (reply.status !== 200) throw new Error(`The key could not be checked: the reply was ${reply.status}.`);
  const rights = JSON.parse(reply.responseText);
  // Where the server wants no key, a gateway before it may.
  const isWanted = [rights.predict, rights.inspect].some((refusal) => refusal?.code === "invalid_key");
  if (rights.key === "wrong" && isWanted) throw new Error("That key is wrong: the server does not know it. Check it, and enter it again.");
  if (need?.isAdmin && rights.key === "predict")
    throw new Error("That key may only predict. This needs the admin key.");
}

function show(need) {
  // A header can carry nothing else.
  const input = h("input", { type: "password", autocomplete: "off", pattern: "[ -~]*", title: "A key is ASCII text" });
  input.value = currentKey();
  // Or a pasted key would be added to the hidden old one.
  input.addEventListener("focus", () => input.select());
  return ask({
    title: need ? `Enter the ${need.isAdmin ? "admin " : ""}key` : "Key",
    body: [
      need && h("p", {}, need.reason),
      field("Key", input, "The admin key opens everything. It is kept until this tab closes."),
    ],
    action: "Use this key",
    isChange: false,
    async submit() {
      const key = input.value.trim();
      await check(key, need).catch((error) => {
        input.focus();
        input.select();
        throw error;
      });
      sessionStorage.setItem(ITEM, key);
      return true;
    },
  });
}

// The public HTTP API, which is all that the console uses.

import { forPage } from "./advice.js";
import { exchange, unanswered } from "./exchange.js";
import { parseReply } from "./json.js";
import { askForKey, currentKey } from "./key.js";

export { ROOT } from "./exchange.js";

export const modelPath = (ref) => `/models/${encodeURIComponent(ref)}`;

// These may hold what a Python model wrote, which is shown whole.
const MODELS_OWN_WORDS = ["python_failed", "python_unavailable"];

const errorOf = ({ error, code }) =>
  Object.assign(new Error(MODELS_OWN_WORDS.includes(code) ? error : forPage(error)), { code });

function refusalIn(reply) {
  const refusal =
    reply.getResponseHeader("Content-Type") === "application/json" && JSON.parse(reply.responseText || "0");
  if (typeof refusal?.error === "string") return errorOf(refusal);
  const message = `A proxy answered ${reply.status} ${reply.statusText} in the server's place; see its log.`;
  return reply.status < 500 ? new Error(message) : unanswered("no_answer", message);
}

/** What to ask the user for, if another key would end this refusal. */
function keyNeeded({ code, message }, key) {
  if (code === "invalid_key")
    return { reason: key ? "The server does not accept the key that this tab has." : "This server needs a key." };
  return code === "admin_required" && key && { reason: message, isAdmin: true };
}

/** The successful reply. A refusal is thrown with the server's message, unless a key can be had that ends it. */
export async function send(method, path, options = {}) {
  for (;;) {
    const key = currentKey();
    const reply = await exchange(method, path, { ...options, key });
    if (reply.status < 300) return reply;
    const refusal = refusalIn(reply);
    const need = keyNeeded(refusal, key);
    // Another call may have asked for one meanwhile.
    if (!need || (key === currentKey() && !(await askForKey(need)))) throw refusal;
  }
}

export async function call(method, path, { json, ...options } = {}) {
  const reply = await send(method, path, json ? { body: JSON.stringify(json), ...options } : options);
  return parseReply(reply.responseText);
}

export const listModels = async () => (await call("GET", "/models")).models;

export async function describe(ref) {
  const reply = await send("GET", modelPath(ref));
  return { ...parseReply(reply.responseText), etag: reply.getResponseHeader("ETag") };
}

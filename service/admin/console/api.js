// The public HTTP API, which is all that the console uses.

import { parseReply } from "./json.js";
import { askForKey, currentKey } from "./key.js";

/** With the server's `root_path`. */
export const ROOT = new URL("..", import.meta.url).href.replace(/\/$/, "");

export const modelPath = (ref) => `/models/${encodeURIComponent(ref)}`;

const unanswered = (code, message) => Object.assign(new Error(message), { code, isUnanswered: true });

/** Not by fetch, which reports no progress of an upload. */
function exchange(method, path, { body, headers = {}, onProgress, signal, timeout = 0 }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open(method, ROOT + path);
    request.timeout = timeout;
    if (currentKey()) request.setRequestHeader("Authorization", `Bearer ${currentKey()}`);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    if (onProgress) request.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
    request.onload = () => resolve(request);
    request.onerror = request.ontimeout = () =>
      reject(unanswered("no_answer", "The server did not answer; check that it is running, and try again."));
    request.onabort = () => reject(new DOMException("Cancelled.", "AbortError"));
    signal?.addEventListener("abort", () => request.abort());
    request.send(body);
  });
}

function refusalIn(reply) {
  const refusal =
    reply.getResponseHeader("Content-Type") === "application/json" && JSON.parse(reply.responseText || "0");
  if (typeof refusal?.error === "string") return refusal;
  return { error: `A proxy answered ${reply.status} ${reply.statusText} in the server's place; see its log.` };
}

/** The successful reply. A refusal is thrown with the server's own message, unless a key can be had that ends it. */
export async function send(method, path, options = {}) {
  for (;;) {
    const key = currentKey();
    const reply = await exchange(method, path, options);
    if (reply.status < 300) return reply;
    const { error, code } = refusalIn(reply);
    const wantsKey = code === "invalid_key" || (code === "admin_required" && key);
    // Another call may have asked for one meanwhile.
    if (!wantsKey || (key === currentKey() && !(await askForKey(error))))
      throw Object.assign(new Error(error), { code });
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

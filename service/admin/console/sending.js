// Sends a change so that it is made once, however often it is asked for.

import { call } from "./api.js";

const RETRY_MS = [300, 1500];

const ITEM = "ortserve unsettled changes";
// By request: its Idempotency-Key, and its `reply` while that is awaited. One whose reply was lost stays here.
const unsettled = new Map(JSON.parse(sessionStorage.getItem(ITEM) ?? "[]"));

function keepUnsettled() {
  const kept = [...unsettled].filter(([, { outlivesReload }]) => outlivesReload);
  sessionStorage.removeItem(ITEM);
  try {
    sessionStorage.setItem(ITEM, JSON.stringify(kept.map(([id, entry]) => [id, { ...entry, reply: null }])));
  } catch {
    // There is no room, so they last only until a reload.
  }
}

// Not randomUUID, which a page has only on HTTPS or loopback.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

const partsOf = (form) => [...form].map(([part, file]) => [part, file.name, file.size, file.lastModified]);

async function withRetries(request, pauses) {
  for (const pause of pauses) {
    try {
      return await request();
    } catch (error) {
      if (error.code !== "no_answer") throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
  return request();
}

/**
 * Like `call`. The same change, asked for again before its outcome is known, is the same request to the server.
 * A lost reply is fetched again by itself, unless that means sending files again.
 * A form is known by the names, sizes and times of its files. `identity` tells apart changes that otherwise look alike.
 * With `outlivesReload`, it is still the same request after the tab is reloaded.
 */
export function change(method, path, options = {}) {
  const id = JSON.stringify([
    method,
    path,
    options.headers,
    options.json ?? options.identity,
    options.body && partsOf(options.body),
  ]);
  const entry = unsettled.get(id) ?? { key: newKey(), outlivesReload: options.outlivesReload };
  unsettled.set(id, entry);
  keepUnsettled();

  async function attempt() {
    const headers = { ...options.headers, "Idempotency-Key": entry.key };
    try {
      const reply = await withRetries(() => call(method, path, { ...options, headers }), options.body ? [] : RETRY_MS);
      // From here on, asking for an earlier change again means making it again.
      for (const [other, { reply: awaited }] of unsettled) if (other === id || !awaited) unsettled.delete(other);
      return reply;
    } catch (error) {
      if (error.isUnanswered) {
        error.message = `${error.message.split("; ")[0]}, so this may or may not be done. Trying again will not do it twice.`;
      }
      throw error;
    } finally {
      entry.reply = null;
      keepUnsettled();
    }
  }

  entry.reply ??= attempt();
  return entry.reply;
}

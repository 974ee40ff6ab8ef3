// One request and its reply, or the news that none is coming.

/** With the server's `root_path`. */
export const ROOT = new URL("..", import.meta.url).href.replace(/\/$/, "");

// An upload or an edit may rightly take minutes, so it is the server's health check that has a time limit.
const QUIET_MS = 5000;
const HEALTH_CHECK_MS = 10_000;

let lastHeard = 0;
let checking = null;

const hear = () => {
  lastHeard = performance.now();
};

/** An error after which it is not known whether the server did what was asked. */
export const unanswered = (code, message) => Object.assign(new Error(message), { code, isUnanswered: true });

/** Any sign of life counts, since a large upload may leave no room for the check itself. */
async function isAlive() {
  const [start, patience] = [performance.now(), new AbortController()];
  const timer = setTimeout(() => patience.abort(), HEALTH_CHECK_MS);
  try {
    await fetch(`${ROOT}/healthz`, { cache: "no-store", signal: patience.signal });
  } catch {
    // A server that is shutting down takes no new connection, but still finishes its work.
  } finally {
    clearTimeout(timer);
  }
  return lastHeard >= start || !patience.signal.aborted;
}

function watch(request, onHang) {
  const timer = setInterval(async () => {
    checking ??= isAlive().finally(() => {
      checking = null;
    });
    if (!(await checking)) onHang();
  }, QUIET_MS);
  request.addEventListener("loadend", () => clearInterval(timer));
}

/** Not by fetch, which reports no progress of an upload. */
export function exchange(method, path, { key, body, headers = {}, onProgress, signal, timeout = 0 }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open(method, ROOT + path);
    request.timeout = timeout;
    if (key) request.setRequestHeader("Authorization", `Bearer ${key}`);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    request.onprogress = hear;
    request.upload.onprogress = ({ loaded, total }) => {
      hear();
      onProgress?.(loaded, total);
    };
    request.onload = () => resolve(request);
    request.onerror = request.ontimeout = () =>
      reject(unanswered("no_answer", "The server did not answer; check that it is running, and try again."));
    request.onabort = () => reject(new DOMException("Cancelled.", "AbortError"));
    signal?.addEventListener("abort", () => request.abort());
    watch(request, () => {
      reject(unanswered("server_hangs", "The server has stopped answering; check on it, and try again."));
      request.abort();
    });
    request.send(body);
  });
}

// The Live page: it polls the server, and keeps two minutes of each model's traffic.

import { call, listModels, modelPath, send } from "./api.js";
import { button, h, muted, problem, waiting } from "./dom.js";
import { count } from "./format.js";
import { liveCard } from "./live_card.js";
import { interval, parseMetrics, rolloutState } from "./metrics.js";
import { patch } from "./patch.js";
import { reasonNote, whyNoChange } from "./rights.js";
import { go, liveLink } from "./routes.js";
import { Traffic } from "./traffic.js";

const INTERVAL_MS = 2000;
const TIMEOUT_MS = 10_000;
const MOST_MODELS = 50;
const NO_MODEL = { name: "", versions: [], aliases: {} };

// These outlive the page, which is drawn afresh after each change.
let traffic = new Map();
let last = null;
const seenRunning = new Set();

/** Without `series`, it records a gap. A model that is not among `models` is forgotten. */
function record(models, series) {
  const [before, at] = [last, performance.now()];
  last = series && { series, at };
  traffic = new Map(models.map(({ name }) => [name, traffic.get(name) ?? new Traffic()]));
  for (const [name, each] of traffic)
    each.add(series && before && interval(series.get(name), before.series.get(name), (at - before.at) / 1000));
}

/** The models to show, each with its rollout's `state`, and how many are left out. */
function choose(models, series, only) {
  const wanted = models
    .filter(({ name }) => (only ? name === only : name || traffic.get(name).isBusy))
    .map((model) => ({ ...model, state: rolloutState(series.get(model.name)) }));
  const interest = ({ name, state }) => 2 * (state === "running" || seenRunning.has(name)) + traffic.get(name).isBusy;
  return [wanted.sort((a, b) => interest(b) - interest(a)).slice(0, MOST_MODELS), wanted.length - MOST_MODELS];
}

/** Among all models, an ended rollout shows in full only to those who saw it run. */
async function withRollout(model, only, options) {
  if (model.state === "running") seenRunning.add(model.name);
  if (!model.state || !(only || seenRunning.has(model.name))) return model;
  const rollout = await call("GET", `${modelPath(model.name)}/rollout`, options).catch((error) => {
    // The model has just been deleted, or the store is down. Its traffic is still worth seeing.
    if (error.isUnanswered || !error.code) throw error;
  });
  return { ...model, rollout };
}

/** Of all models, or `only` of the one with that name. */
export async function livePage(signal, only) {
  const [list, status] = [h("div"), h("div")];
  const options = { timeout: TIMEOUT_MS, signal };
  let shown = [];
  if (last && performance.now() - last.at > TIMEOUT_MS) [traffic, last] = [new Map(), null];

  function draw(...remarks) {
    patch(status, remarks);
    patch(
      list,
      shown.map((model) => liveCard(model, traffic.get(model.name))),
    );
  }

  async function refresh() {
    const [listed, metrics] = await Promise.all([listModels(), send("GET", "/metrics", options)]);
    const [models, series, isFirst] = [[...listed, NO_MODEL], parseMetrics(metrics.responseText), !last];
    record(models, series);
    const [chosen, rest] = choose(models, series, only);
    shown = await Promise.all(chosen.map((model) => withRollout(model, only, options)));
    draw(
      !shown.length && muted(only ? `There is no model ${only}.` : "There are no models yet."),
      rest > 0 && muted(`${count(rest, "more model")} not shown; those with a rollout or traffic come first.`),
    );
    return isFirst;
  }

  async function poll() {
    if (signal.aborted) return;
    try {
      await refresh();
    } catch (error) {
      if (signal.aborted) return;
      // The last figures would pass for the present ones.
      shown = shown.filter(({ name }) => traffic.has(name)).map(({ rollout, ...model }) => model);
      record(shown, null);
      // Another try would only bring back the prompt that the user has dismissed.
      if (error.code === "invalid_key") return draw(problem(error), button("Try again", () => go()));
      draw(problem(error), waiting("Trying again…"));
    }
    setTimeout(poll, INTERVAL_MS);
  }

  setTimeout(poll, (await refresh()) ? INTERVAL_MS / 4 : INTERVAL_MS);
  return h(
    "div",
    { class: "page live" },
    h("div", { class: "row spread" }, h("h1", {}, "Live"), only && h("a", { href: liveLink() }, "All models")),
    muted("Traffic on this replica over the last ten seconds. The lines show up to two minutes."),
    reasonNote(whyNoChange()),
    status,
    list,
  );
}

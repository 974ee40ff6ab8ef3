// One model on the Live page: its totals, each of its versions, and its rollout.

import { aliasBadges } from "./aliases.js";
import { badge, h, row, svg } from "./dom.js";
import { figureTable } from "./figure_table.js";
import { measured, number, percent } from "./format.js";
import { kindBadge } from "./model_header.js";
import { inRollout, inUse } from "./retention.js";
import { rolloutPanel, stateBadge } from "./rollout.js";
import { startButton } from "./rollout_start.js";
import { liveLink, modelLink } from "./routes.js";

// From this share of failures on, a version is called out above the table.
const ALARMING = 0.5;

const TILES = [
  { key: "rate", title: "Requests a second", note: ({ errors }) => errors > 0 && `${percent(errors)} fail` },
  { key: "p50", title: "Median latency, ms", note: ({ p99 }) => p99 !== null && `p99 ${number(p99)}` },
  { key: "batch", title: "Rows in a batch" },
  { key: "queue", title: "Rows queued" },
];

function sparkline(values) {
  const most = Math.max(...values) || 1;
  const step = (value, at) => {
    const place = `${at},${21 - (20 * value) / most}`;
    return value === null ? "" : at && values[at - 1] !== null ? `L${place}` : `M${place}h0`;
  };
  const attributes = {
    class: "sparkline",
    viewBox: `0 0 ${Math.max(values.length - 1, 1)} 22`,
    preserveAspectRatio: "none",
    "aria-hidden": "true",
  };
  return svg("svg", attributes, svg("path", { d: values.map(step).join("") }));
}

function tile({ key, title, note }, history) {
  const latest = history.at(-1);
  return h(
    "div",
    { role: "group", "aria-label": title },
    h("small", {}, title),
    h("p", {}, h("strong", {}, measured(latest[key])), " ", note && h("small", {}, note(latest))),
    sparkline(history.map((each) => each[key])),
  );
}

function alarm({ version, requests, failures, statuses }) {
  const part = failures === requests ? "every request" : "many requests";
  const text = `: ${number(failures)} of ${number(requests)} in the last ten seconds, with status ${statuses.join(", ")}.`;
  return h("p", { class: "callout bad" }, h("strong", {}, `Version ${version} fails ${part}`), text);
}

const HEADS = ["Version", "Share", "Requests/s", "Errors", "Median, ms", "p99, ms"];

/** Those that an alias or a rollout names, and any other that callers ask for by number. */
function versionTable(model, traffic) {
  const { name, versions, aliases, rollout } = model;
  const named = new Set(inUse(model));
  const shown = versions
    .map((version) => ({ version, ...traffic.ofVersion(version) }))
    .filter(({ version, requests }) => requests || named.has(version));
  const total = shown.reduce((sum, { requests }) => sum + requests, 0);
  const cells = ({ version, requests, rate, errors, p50, p99 }) => [
    row(
      h("a", { href: modelLink(name, version) }, `Version ${version}`),
      aliasBadges(aliases, version),
      version === inRollout(model)[0] && badge(rollout.step ? "candidate" : "shadow"),
    ),
    total ? percent(requests / total) : "–",
    measured(rate),
    errors ? badge(percent(errors), errors >= ALARMING ? "bad" : "warn") : measured(errors, percent),
    measured(p50),
    measured(p99),
  ];
  return [
    shown.filter(({ errors }) => errors >= ALARMING).map(alarm),
    figureTable("Versions", HEADS, shown.map(cells)),
  ];
}

/** `model` is from the list, with its latest rollout's `state`, and that `rollout`'s status if it is to be shown. */
export function liveCard(model, traffic) {
  const { name, state, rollout } = model;
  const title = name ? h("a", { href: modelLink(name) }, name) : "Requests that reached no model";
  const ended = state && !rollout && h("a", { href: liveLink(name) }, stateBadge(state, "rollout "));
  return h(
    "section",
    { class: "card", "aria-label": name || "No model" },
    h(
      "div",
      { class: "row spread" },
      row(h("h2", {}, title), name && kindBadge(model), ended),
      state !== "running" && startButton(model),
    ),
    h(
      "div",
      { class: "tiles" },
      TILES.map((each) => tile(each, traffic.history)),
    ),
    name && h("div", {}, versionTable(model, traffic)),
    rollout && rolloutPanel(model, rollout),
  );
}

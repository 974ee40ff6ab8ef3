// A rollout's status: its steps, how far the current one is, and how the two versions compare.

import { forPage } from "./advice.js";
import { describe, modelPath } from "./api.js";
import { confirmed } from "./changes.js";
import { notify } from "./dialogs.js";
import { badge, button, facts, h, muted, row, warnings } from "./dom.js";
import { figureTable } from "./figure_table.js";
import { count, figure, measured, number, percent } from "./format.js";
import { deletions, withLive } from "./retention.js";
import { unless, whyNoChange } from "./rights.js";
import { compareLink, liveLink } from "./routes.js";
import { change } from "./sending.js";

const TONES = { running: "busy", promoted: "good", rolled_back: "bad", cancelled: "" };

export const stateBadge = (state, prefix = "") => badge(prefix + state.replace("_", " "), TONES[state]);

const stepName = (share) => (share ? percent(share) : "Shadow");
const sentence = (text) => `${forPage(text).replace(/^./, (first) => first.toUpperCase())}.`;
const part = (some, all) => (all ? `${percent(some / all)} (${number(some)})` : "–");

/** One line, for a page that does not follow the rollout. `rollout` is from the model's description. */
export function rolloutNote({ name, rollout }) {
  if (!rollout) return null;
  const { version, state, step, reason } = rollout;
  const isRunning = state === "running";
  const now = `Version ${version} is being rolled out, and ${step ? `gets ${percent(step)} of live` : "is a shadow"}.`;
  return h(
    "p",
    { class: isRunning ? "callout busy" : "muted" },
    isRunning ? now : [stateBadge(state, `rollout of version ${version} `), sentence(reason)],
    " ",
    h("a", { href: liveLink(name) }, isRunning ? "Follow the rollout" : "See its figures"),
  );
}

async function cancel(name) {
  const model = await describe(name);
  const { version, baseline } = model.rollout;
  const losses = deletions("This", withLive(model, baseline));
  await confirmed({
    title: `End the rollout of ${name} now?`,
    body: [
      h(
        "p",
        {},
        `All of live goes back to version ${baseline}.`,
        !losses.length && ` Version ${version} stays stored.`,
      ),
      warnings(losses),
    ],
    action: "End the rollout",
    dangerous: true,
    request: () => change("DELETE", `${modelPath(name)}/rollout`, { identity: model.etag }),
    done: (status) => `The rollout is cancelled, and ${name} answers from version ${status.baseline}.`,
  });
}

function stepList({ steps, step, state, holding, figures, step_requests }) {
  function item(share) {
    if (share < step || (share === step && (holding || state === "promoted"))) return ["good", "passed", 1];
    if (share > step) return ["", state === "running" ? "to come" : "not reached", 0];
    const { requests } = figures.candidate;
    const progress = `${number(requests)} of ${count(step_requests, "request")}`;
    return [TONES[state], state === "running" ? progress : state.replace("_", " "), requests / step_requests];
  }
  const items = steps.map((share) => {
    const [tone, note, done] = item(share);
    return h(
      "li",
      { class: tone, "aria-current": share === step && "step" },
      h("progress", { value: Math.min(done, 1), "aria-hidden": "true" }),
      h("strong", {}, stepName(share)),
      h("small", {}, note),
    );
  });
  return h("ol", { class: "plain rollout-steps", "aria-label": "Steps" }, items);
}

function stepTable({ version, baseline, figures, state, step }) {
  // Where one version answers copies, only the runs are timed, so these are less than the latencies above.
  const timed = step > 0 && step < 1 ? "" : " run";
  const cells = (role, shown) => {
    const { requests, errors, median_ms, p90_ms } = figures[role];
    return [
      `Version ${shown}, ${role}`,
      number(requests),
      part(errors, requests),
      measured(median_ms),
      measured(p90_ms),
    ];
  };
  const heads = [
    state === "running" ? "In this step" : "In its last step",
    "Requests",
    "Errors",
    `Median${timed}, ms`,
    `p90${timed}, ms`,
  ];
  return figureTable("This step", heads, [cells("baseline", baseline), cells("candidate", version)]);
}

function disagreement({ comparison, steps, max_disagreement }) {
  const { requests, disagreements, changed_labels, new_nans, max_abs_diff, dropped } = comparison;
  if (!requests) return !steps[0] && muted("No request has been answered by both versions, so none is compared.");
  const limit = max_disagreement === null ? "not limited" : `limit ${percent(max_disagreement)}`;
  return facts([
    [
      "Answers that disagree",
      h("strong", {}, percent(disagreements / requests)),
      ` (${number(disagreements)} of ${count(requests, "copied request")}; ${limit})`,
    ],
    ["Changed labels", part(changed_labels, requests)],
    ["New NaNs", part(new_nans, requests)],
    ["Largest difference", figure(max_abs_diff)],
    dropped > 0 && ["Copies dropped under load", number(dropped)],
  ]);
}

const limits = ({ step_requests, step_s, max_error_rate, max_slowdown }) =>
  h(
    "small",
    {},
    `Each step takes ${count(step_requests, "request")} and at least ${number(step_s)} s. The candidate may fail ` +
      `${percent(max_error_rate)} more, and take ${number(max_slowdown)} times as long. All replicas count here.`,
  );

export function rolloutPanel(model, status) {
  const { name, kind, versions } = model;
  const { version, baseline, state } = status;
  const isRunning = state === "running";
  const isComparable = kind === "onnx" && versions.includes(version) && versions.includes(baseline);
  const askToCancel = () => cancel(name).catch((error) => notify("The rollout was not cancelled.", [error.message]));
  return h(
    "section",
    { class: "rollout", "aria-label": `Rollout of ${name}` },
    h(
      "div",
      { class: "row spread" },
      row(h("h3", {}, `Rollout of version ${version}`), stateBadge(state)),
      row(
        isComparable && h("a", { href: compareLink(name, version, baseline) }, `Compare with version ${baseline}`),
        isRunning && unless(whyNoChange(model), button("Cancel the rollout", askToCancel, { class: "risky" })),
      ),
    ),
    stepList(status),
    h("p", { class: isRunning ? "muted" : `callout ${TONES[state] || "locked"}` }, sentence(status.reason)),
    warnings(status.warnings.map(sentence)),
    stepTable(status),
    disagreement(status),
    limits(status),
  );
}

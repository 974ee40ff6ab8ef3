// The dialog that starts a rollout. Its defaults and limits come from the server's schema.

import { shares } from "./aliases.js";
import { call, describe, modelPath } from "./api.js";
import { confirmed } from "./changes.js";
import { notify } from "./dialogs.js";
import { button, field, fill, h, warnings } from "./dom.js";
import { Preview } from "./preview.js";
import { deletions, withLive } from "./retention.js";
import { unless, whyNoChange } from "./rights.js";
import { liveLink } from "./routes.js";
import { change } from "./sending.js";

// A `scale` of 100 shows a share as a percentage.
const NUMBERS = [
  { key: "step_requests", label: "Requests in each step", hint: "That the candidate must get." },
  { key: "step_s", label: "Seconds in each step", hint: "The least time." },
  { key: "max_error_rate", label: "Most errors, %", hint: "Beyond those of the live version.", scale: 100 },
  { key: "max_slowdown", label: "Most slowdown", hint: "As a multiple of its latency." },
  { key: "max_disagreement", label: "Most disagreement, %", hint: "If empty, it is only reported.", scale: 100 },
];

// Without the noise of binary fractions, as in 0.07 × 100.
const times = (value, factor) => Number((value * factor).toPrecision(12));

async function requestSchema() {
  const { paths } = await call("GET", "/openapi.json");
  return paths["/models/{name}/rollout"].post.requestBody.content["application/json"].schema.properties;
}

function numberField({ key, label, hint, scale = 1 }, schema) {
  const { type, minimum, maximum } = schema.anyOf?.[0] ?? schema;
  const isOptional = schema.default == null;
  const input = h("input", {
    type: "number",
    min: times(minimum, scale),
    max: times(maximum, scale),
    step: type === "integer" ? 1 : "any",
    required: !isOptional,
    value: isOptional ? null : times(schema.default, scale),
  });
  return { key, element: field(label, input, hint), read: () => (input.value ? times(input.value, 1 / scale) : null) };
}

function stepsField({ default: steps, maxItems, items }) {
  const [least, most] = [100 * items.minimum, 100 * items.maximum];
  const value = steps.map((share) => times(share, 100)).join(", ");
  const input = h("input", { required: true, value, oninput: check });
  const typed = () => input.value.match(/[^\s,%]+/g)?.map(Number) ?? [];

  function check() {
    const all = typed();
    const isRising = all.every((each, at) => each >= least && each <= most && (!at || each > all[at - 1]));
    const remedy = `Give up to ${maxItems} rising numbers from ${least} to ${most}, such as ${value}.`;
    input.setCustomValidity(isRising && all.length && all.length <= maxItems ? "" : remedy);
  }

  const hint = "At 0 the candidate is a shadow, and answers only copies. It is promoted after a step at 100.";
  const read = () => typed().map((each) => times(each, 0.01));
  return { key: "steps", element: field("Steps, in % of live", input, hint), read };
}

async function start(name, suggested) {
  const [model, schema] = await Promise.all([describe(name), requestSchema()]);
  const others = model.versions.filter((each) => each !== model.version).toReversed();
  const options = others.map((each) => h("option", { value: each, selected: each === suggested }, `Version ${each}`));
  const [candidate, preview] = [h("select", { required: true, onchange: check }, options), new Preview(model)];
  const [steps, numbers] = [stepsField(schema.steps), NUMBERS.map((each) => numberField(each, schema[each.key]))];
  const losses = h("div");

  function check() {
    fill(
      losses,
      warnings(deletions("Its promotion", withLive(model, Number(candidate.value)))),
      warnings(deletions("A rollback", withLive(model, model.version))),
    );
    // Whatever the steps are, the candidate must be fit for a canary.
    preview.show("live", { weights: { [model.version]: 1, [candidate.value]: 1 } });
  }

  function request() {
    const json = Object.fromEntries([steps, ...numbers].map(({ key, read }) => [key, read()]));
    if (json.max_disagreement !== null && json.steps[0])
      throw new Error("Disagreement is judged in the shadow, so begin the steps with 0, or leave its limit empty.");
    json.version = Number(candidate.value);
    return change("POST", `${modelPath(name)}/rollout`, { json, headers: { "If-Match": model.etag } });
  }

  check();
  await confirmed({
    title: `Start a rollout of ${name}`,
    body: [
      h("p", {}, `The candidate takes over from version ${model.version} step by step, or is rolled back at a limit.`),
      field("Candidate", candidate),
      preview.element,
      losses,
      steps.element,
      h(
        "div",
        { class: "field-pairs" },
        numbers.map(({ element }) => element),
      ),
    ],
    action: "Start",
    request,
    done: ({ version }) => `The rollout of ${name}:${version} has begun.`,
    next: liveLink(name),
  });
}

/** Null if no rollout could start. Without a `version`, the dialog suggests the newest. */
export function startButton(model, version) {
  const { name, versions, aliases, in_repository } = model;
  if (in_repository || versions.length < 2) return null;
  if (shares(aliases.live).filter(([, share]) => share).length > 1)
    return version ? null : h("small", {}, "A rollout can start once live is on one version.");
  const open = () => start(name, version).catch((error) => notify("No rollout can be started.", [error.message]));
  const named = version ? { id: `Roll out ${version}`, "aria-label": `Roll out: version ${version}` } : {};
  return unless(whyNoChange(model), button(version ? "Roll out" : "Start a rollout", open, named));
}

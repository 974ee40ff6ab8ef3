import { forPage } from "./advice.js";
import { aliasBadges, shares, trafficOf } from "./aliases.js";
import { describe } from "./api.js";
import {
  addAlias,
  baselineFor,
  canary,
  deleteAlias,
  deleteModel,
  deleteVersion,
  makeLive,
  moveVerb,
} from "./changes.js";
import { badge, button, code, facts, fill, h, muted, row, showResult, table, warnings } from "./dom.js";
import { bytes, count, head, moment, typeOf } from "./format.js";
import { stepLink } from "./model_header.js";
import { queueOf } from "./queue.js";
import { inRollout, inUse } from "./retention.js";
import { reasonNote, unless, whyNoChange } from "./rights.js";
import { rolloutNote } from "./rollout.js";
import { startButton } from "./rollout_start.js";
import { compareLink, liveLink, modelLink } from "./routes.js";

const VERSIONS_AT_ONCE = 20;

const ports = (list) =>
  list.map((port) =>
    h("div", {}, code(port.name), " ", h("span", { class: "muted" }, typeOf(port), port.optional && ", optional")),
  );

function verdict({ merging, mergeable, paddable }) {
  if (merging)
    return mergeable ? badge(paddable ? "merged, padded" : "merged", "good") : badge("merged by force", "warn");
  return badge(mergeable ? "merging off" : "not merged");
}

const devices = (model) =>
  model.devices.length ? model.devices.map((device) => badge(device)) : badge("no device", "bad");

const step = ({ inputs, outputs, ...target }) =>
  h(
    "div",
    {},
    stepLink(target),
    " ",
    h("span", { class: "muted" }, `${Object.values(inputs).join(", ")} → ${Object.values(outputs).join(", ")}`),
  );

const serving = (model) => [
  facts([
    ...(model.steps.length ? [["Steps", model.steps.map(step)]] : []),
    ["Inputs", ports(model.inputs)],
    ["Outputs", ports(model.outputs)],
    [
      "Device",
      devices(model),
      !model.loaded && badge("not loaded"),
      model.fallback_reason && muted(forPage(model.fallback_reason)),
    ],
    ["Batching", verdict(model.batching), muted(forPage(model.batching.reason))],
  ]),
  warnings(model.warnings),
];

function lineage({ name, kind, in_repository, parent, edits, versions }) {
  if (in_repository) return `From the Triton repository (${kind})`;
  if (!parent) return "Uploaded";
  const [source, version] = parent.split(":");
  const isDeleted = source === name && !versions.includes(Number(version));
  const operations = [...new Set(edits.map(({ op }) => op))].join(", ");
  return [
    "From ",
    isDeleted ? `${parent} (deleted)` : h("a", { href: modelLink(source, version) }, parent),
    operations && [" by ", code(head(operations, 80))],
  ];
}

function actions(live, model) {
  const action = (label, change, kind) =>
    unless(
      whyNoChange(live),
      button(label, change, {
        class: kind,
        id: `${label} ${model.version}`,
        "aria-label": `${label}: version ${model.version}`,
      }),
    );
  return row(
    !inRollout(live).length && live.version !== model.version && startButton(live, model.version),
    live.aliases.live.version !== model.version && action(moveVerb(live, model), () => makeLive(live, model)),
    baselineFor(live, model) && action("Canary", () => canary(live, model)),
    action("Alias", () => addAlias(live, model)),
    !inUse(live).includes(model.version) && action("Delete", () => deleteVersion(model), "risky"),
  );
}

function comparison(live, { name, kind, version }) {
  const other = baselineFor(live, { version });
  const link = h("a", { href: compareLink(name, version, other) }, `Compare with version ${other}`);
  return kind === "onnx" && other && [" · ", link];
}

function queued(model) {
  const { length } = queueOf(model);
  return length > 0 && h("a", { href: modelLink(model.name, model.version, "edit") }, count(length, "queued edit"));
}

const versionCard = (live, model) =>
  h(
    "li",
    { class: "card", "aria-label": `Version ${model.version}` },
    h(
      "div",
      { class: "row spread" },
      row(
        h("h3", {}, h("a", { href: modelLink(model.name, model.version) }, `Version ${model.version}`)),
        aliasBadges(live.aliases, model.version),
        inRollout(live)[0] === model.version && badge("candidate", "busy"),
        queued(model),
      ),
      actions(live, model),
    ),
    muted(
      lineage(model),
      model.size_bytes !== null && ` · ${bytes(model.size_bytes)}`,
      ` · ${moment(model.created)} · `,
      h("code", { title: `SHA-256 ${model.sha256}` }, model.sha256.slice(0, 10)),
      comparison(live, model),
    ),
    h(
      "details",
      { open: model.version === live.version || model.version === live.versions.at(-1) },
      h("summary", {}, "Signature, device and batching"),
      serving(model),
    ),
  );

/** The newest and those in use, and the others on request. */
async function versionList(live) {
  const [list, more, cards] = [h("ol", { class: "plain" }), h("div"), new Map()];
  const newestFirst = live.versions.toReversed();
  const hidden = () => newestFirst.filter((each) => !cards.has(each));

  /** Resolves to the button for the rest. */
  async function add(also = []) {
    const numbers = new Set([...hidden().slice(0, VERSIONS_AT_ONCE), ...also]);
    const models = await Promise.all(numbers.values().map((each) => describe(`${live.name}:${each}`)));
    for (const model of models) cards.set(model.version, versionCard(live, model));
    fill(
      list,
      newestFirst.map((each) => cards.get(each)),
    );
    const { length } = hidden();
    const showMore = () => showResult(more, "Loading…", () => add());
    return length > 0 && button(`Show older (${count(length, "version")})`, showMore);
  }

  return [list, fill(more, await add(inUse(live)))];
}

function aliasTable(model) {
  const rows = Object.entries(model.aliases).map(([alias, target]) => [
    code(`${model.name}:${alias}`),
    h("a", { href: modelLink(model.name, shares(target)[0][0]) }, trafficOf(target)),
    alias !== "live" &&
      unless(
        whyNoChange(model),
        button("Delete", () => deleteAlias(model, alias), { class: "risky", "aria-label": `Delete: alias ${alias}` }),
      ),
  ]);
  return h(
    "div",
    { class: "card flush" },
    table(["Alias", "Answers from", h("span", { class: "unseen" }, "Actions")], rows, { class: "ends-right" }),
  );
}

export const versionsPage = async (live) =>
  h(
    "div",
    { class: "page" },
    reasonNote(whyNoChange(live)),
    h("div", { class: "row spread" }, h("h2", {}, "Traffic"), h("a", { href: liveLink(live.name) }, "Watch the traffic")),
    rolloutNote(live),
    aliasTable(live),
    h("h2", {}, "Versions"),
    await versionList(live),
    h("p", {}, unless(whyNoChange(live), button("Delete this model", () => deleteModel(live), { class: "risky" }))),
  );

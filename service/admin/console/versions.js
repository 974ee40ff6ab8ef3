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
import { count, head, moment, typeOf } from "./format.js";
import { queueOf } from "./queue.js";
import { modelLink } from "./routes.js";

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

const step = ({ model, version, inputs, outputs }) =>
  h(
    "div",
    {},
    h("a", { href: modelLink(model) }, version ? `${model}:${version}` : model),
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
      model.fallback_reason && muted(model.fallback_reason),
    ],
    ["Batching", verdict(model.batching), muted(model.batching.reason)],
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
    button(label, change, {
      class: kind,
      id: `${label} ${model.version}`,
      "aria-label": `${label}: version ${model.version}`,
    });
  const isAliased = aliasBadges(live.aliases, model.version).length > 0;
  return row(
    live.aliases.live.version !== model.version && action(moveVerb(live, model), () => makeLive(live, model)),
    baselineFor(live, model) && action("Canary", () => canary(live, model)),
    action("Alias", () => addAlias(live, model)),
    !isAliased && action("Delete", () => deleteVersion(model), "risky"),
  );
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
        queued(model),
      ),
      !model.in_repository && actions(live, model),
    ),
    muted(
      lineage(model),
      ` · ${moment(model.created)} · `,
      h("code", { title: `SHA-256 ${model.sha256}` }, model.sha256.slice(0, 10)),
    ),
    h(
      "details",
      { open: model.version === live.version || model.version === live.versions.at(-1) },
      h("summary", {}, "Signature, device and batching"),
      serving(model),
    ),
  );

/** The newest first, and then the older ones on request. */
async function versionList(live, numbers) {
  const shown = await Promise.all(numbers.slice(0, VERSIONS_AT_ONCE).map((each) => describe(`${live.name}:${each}`)));
  const [rest, more] = [numbers.slice(VERSIONS_AT_ONCE), h("div")];
  const showMore = () => showResult(more, "Loading…", () => versionList(live, rest));
  if (rest.length) fill(more, button(`Show older (${count(rest.length, "version")})`, showMore));
  return [
    h(
      "ol",
      { class: "plain" },
      shown.map((model) => versionCard(live, model)),
    ),
    more,
  ];
}

function aliasTable(model) {
  const rows = Object.entries(model.aliases).map(([alias, target]) => [
    code(`${model.name}:${alias}`),
    h("a", { href: modelLink(model.name, shares(target)[0][0]) }, trafficOf(target)),
    alias !== "live" &&
      button("Delete", () => deleteAlias(model, alias), { class: "risky", "aria-label": `Delete: alias ${alias}` }),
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
    h("h2", {}, "Traffic"),
    aliasTable(live),
    h("h2", {}, "Versions"),
    await versionList(live, live.versions.toReversed()),
    !live.in_repository &&
      h(
        "p",
        {},
        button("Delete this model", () => deleteModel(live), { class: "risky" }),
      ),
  );

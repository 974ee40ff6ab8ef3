import { answer } from "./answer.js";
import { call, modelPath } from "./api.js";
import { boxId } from "./diagram.js";
import { notify } from "./dialogs.js";
import { badge, button, code, download, field, fill, h, muted, row, showResult, table, warnings } from "./dom.js";
import { count, head, number, tail, typeOf } from "./format.js";
import { details, isNode, linkTo } from "./inspector.js";
import { inline } from "./json.js";
import { bodyWith, exampleInputs, snippets } from "./requests.js";

const SLOWEST_LISTED = 10;

// By a model and its signature, so that one request can be tried on several versions.
const typed = new Map();

function snippet(title, text) {
  const block = h("pre", { "aria-label": title }, text);
  // The clipboard is only for HTTPS and localhost, and a selection serves elsewhere.
  const copy = () =>
    navigator.clipboard
      ? navigator.clipboard.writeText(text).then(() => notify("Copied."))
      : getSelection().selectAllChildren(block);
  return [
    h(
      "div",
      { class: "row spread" },
      h("h3", {}, title),
      button("Copy", copy, { class: "quiet", "aria-label": `Copy ${title}` }),
    ),
    block,
  ];
}

function summary(value) {
  const range = value.min != null && value.min !== "NaN" && `from ${inline(value.min)} to ${inline(value.max)}`;
  const notes = [typeOf(value), range, value.non_finite > 0 && `${value.non_finite} not finite`].filter(Boolean);
  return h("li", {}, code(value.name), muted(notes.join(", ")), h("pre", {}, head(inline(value.first), 300)));
}

export class TryPanel {
  overlay = null;
  #bench;
  #inputs = h("textarea", { class: "growing", spellcheck: "false" });
  #result = h("section", { "aria-label": "Result", "aria-live": "polite" });
  selection = h("section", { "aria-label": "Selection", class: "ruled" });
  #call = h("section", { "aria-label": "The same call", class: "ruled" });
  // Of the last trace or profile, by node.
  #steps = new Map();
  #times = new Map();

  constructor(bench) {
    this.#bench = bench;
    const example = exampleInputs(bench.model.inputs);
    const form = JSON.stringify([bench.model.name, bench.model.inputs]);
    this.#inputs.value = typed.get(form) ?? example ?? "{}";
    this.#inputs.addEventListener("input", () => {
      typed.set(form, this.#inputs.value);
      this.#showCall();
    });
    const signature = bench.model.inputs.map((input) => `${tail(input.name, 40)}: ${typeOf(input)}`).join("\n");
    const hint =
      head(signature, 400) +
      (example ? "" : ". These are too large to fill in; Trace and Profile make up what is left out.");
    const action = (label, doing, work, attributes) =>
      button(label, () => showResult(this.#result, doing, work), attributes);
    this.element = h(
      "div",
      {},
      h("h2", {}, "Try"),
      field("Inputs", this.#inputs, hint),
      row(
        action("Predict", "Predicting…", (signal) => this.#predict(signal), { class: "primary" }),
        bench.model.kind === "onnx" && [
          action("Trace", "Running node by node…", (signal) => this.#trace(signal)),
          action("Profile", "Timing each node…", (signal) => this.#profile(signal)),
        ],
      ),
      this.#result,
      this.selection,
      this.#call,
    );
  }

  update() {
    const item = this.#bench.selected;
    const [step, time] = item && isNode(item) ? [this.#steps.get(item.name), this.#times.get(item.name)] : [];
    const values = (title, list) =>
      list.length > 0 && [h("h3", {}, title), h("ul", { class: "plain spaced" }, list.map(summary))];
    const traced = step && [
      h("h2", {}, step.op_type),
      h("p", {}, code(step.node)),
      values("Read", step.inputs),
      values("Gave", step.outputs),
    ];
    fill(
      this.selection,
      item && (traced ?? details(this.#bench, item)),
      time !== undefined && h("p", {}, `It took ${number(time)} ms.`),
    );
    this.#showCall();
  }

  #showCall() {
    const { curl, python, body, needsFile } = snippets(this.#bench.ref, this.#inputs.value);
    fill(
      this.#call,
      snippet("curl", curl),
      snippet("Python", python),
      needsFile && button("Save request.json", () => download("request.json", body)),
    );
  }

  #paint(overlay, steps = new Map(), times = new Map()) {
    [this.overlay, this.#steps, this.#times] = [overlay, steps, times];
    this.#bench.refresh();
  }

  async #predict(signal) {
    this.#paint(null);
    const [body, started] = [bodyWith({ model: this.#bench.ref }, this.#inputs.value), performance.now()];
    return answer(await call("POST", "/predict", { body, signal }), performance.now() - started);
  }

  async #run(options, signal) {
    this.#paint(null);
    const [device = "cpu"] = this.#bench.model.devices;
    const body = bodyWith({ outputs: [], device, ...options }, this.#inputs.value);
    const reply = await call("POST", `${modelPath(this.#bench.ref)}/run`, { body, signal });
    await this.#bench.loaded;
    signal.throwIfAborted();
    const madeUp = reply.generated.length ? [`These inputs were made up: ${reply.generated.join(", ")}.`] : [];
    return { ...reply, cautions: warnings([...madeUp, ...reply.warnings]) };
  }

  #nodeLink(name) {
    const node = this.#bench.stored?.nodeOfStep(name);
    return node ? linkTo(this.#bench, node, tail(name, 32)) : code(tail(name, 32));
  }

  /** The boxes that stand for a step: its node's, and those of the nodes around it. */
  #boxesOf(name) {
    const node = this.#bench.stored?.nodeOfStep(name);
    return node ? this.#bench.stored.enclosing(node).map((each) => boxId("node", each)) : [];
  }

  #origin(failures) {
    // An earlier infinity may be meant, as a mask's is.
    const nan = failures.find(({ found }) => found === "NaN");
    if (!nan) return failures[0];
    // Inside a body the server cannot tell the two apart, so a NaN that leaves one is followed in.
    return (
      failures.find(
        ({ node, found }) => found.includes("NaN") && node && this.#boxesOf(node).includes(boxId("node", nan.node)),
      ) ?? nan
    );
  }

  async #trace(signal) {
    const { failures, steps, cautions } = await this.#run({ steps: true, assert: { sane_floats: true } }, signal);
    const first = this.#origin(failures);
    const later = steps
      .filter(({ outputs }) => outputs.some((value) => value.non_finite))
      .flatMap(({ node }) => this.#boxesOf(node));
    const marks = new Map([
      ...later.map((id) => [id, "tainted"]),
      ...(first?.node ? this.#boxesOf(first.node) : []).map((id) => [id, "culprit"]),
    ]);
    const legend = first
      ? [
          ["culprit", `first ${first.found.includes("NaN") ? first.found : "infinity"}`],
          ["tainted", "not finite"],
        ]
      : [];
    this.#paint({ marks, legend }, new Map(steps.map((step) => [step.node, step])));
    const culprit = first?.node && this.#bench.stored?.nodeOfStep(first.node);
    if (culprit) this.#bench.choose(culprit);
    const verdict = first
      ? h("p", { class: "callout bad" }, first.message)
      : h("p", {}, badge("all finite", "good"), ` in ${count(steps.length, "node")}. Pick one to see its values.`);
    return [h("h3", {}, "Trace"), verdict, cautions];
  }

  async #profile(signal) {
    const { profile, cautions } = await this.#run({ profile: true }, signal);
    const timed = profile.filter(({ time_ms }) => time_ms !== null).sort((a, b) => b.time_ms - a.time_ms);
    const total = timed.reduce((sum, { time_ms }) => sum + time_ms, 0);
    const heat = new Map();
    for (const { node, time_ms } of timed.toReversed())
      for (const id of this.#boxesOf(node)) heat.set(id, time_ms / (timed[0].time_ms || 1));
    this.#paint(
      {
        heat,
        legend: [
          ["cool", "quick"],
          ["hot", "slowest"],
        ],
      },
      new Map(),
      new Map(timed.map(({ node, time_ms }) => [node, time_ms])),
    );
    const rows = timed
      .slice(0, SLOWEST_LISTED)
      .map(({ node, time_ms }) => [
        this.#nodeLink(node),
        number(time_ms),
        `${Math.round((100 * time_ms) / (total || 1))}%`,
      ]);
    return [
      h("h3", {}, "Profile"),
      muted(
        `${number(total)} ms in ${count(timed.length, "node")}, unfused. Predictions run an optimized graph, which is faster.`,
      ),
      table(["Slowest nodes", "ms", "Share"], rows, { class: "ends-right" }),
      cautions,
    ];
  }
}

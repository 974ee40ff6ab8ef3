import { answer } from "./answer.js";
import { call, modelPath } from "./api.js";
import { boxId } from "./diagram.js";
import { notifyDone } from "./dialogs.js";
import { badge, button, clearResult, code, download, fill, h, muted, row, showResult, table, warnings } from "./dom.js";
import { count, head, number, percent, tail, typeOf } from "./format.js";
import { InputForm } from "./input_form.js";
import { hasTextTask } from "./input_kinds.js";
import { details, isNode, linkTo } from "./inspector.js";
import { inline } from "./json.js";
import { encoded, snippets } from "./requests.js";
import { reasonNote, unless, whyNoInspection } from "./rights.js";

const SLOWEST_LISTED = 10;

function snippet(title, text) {
  const block = h("pre", { "aria-label": title }, text);
  // The clipboard is only for HTTPS and localhost, and a selection serves elsewhere.
  const copy = () =>
    navigator.clipboard
      ? navigator.clipboard.writeText(text).then(() => notifyDone("Copied."))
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
  const rest = value.elements - value.first.length;
  const more = rest > 0 && ` and ${rest.toLocaleString("en")} more`;
  return [muted(notes.join(", ")), h("pre", {}, head(inline(value.first), 300), more)];
}

/** What an edge held, from the steps that gave or read it. */
function tracedValue(steps, { name, producer, consumers, scope, initializer }) {
  if (initializer) return null;
  if (scope.outer) return muted("A trace keeps no values from inside an If, a Loop or a Scan.");
  const ports = [steps.get(producer)?.outputs, ...consumers.map((node) => steps.get(node)?.inputs)].flat();
  const found = ports.find((value) => value?.name === name);
  return found && summary(found);
}

export class TryPanel {
  overlay = null;
  #bench;
  #form;
  #actions = h("div");
  #result = h("section", { "aria-label": "Result", "aria-live": "polite" });
  selection = h("section", { "aria-label": "Selection", class: "ruled" });
  #call = h("section", { "aria-label": "The same call", class: "ruled" });
  // Of the last trace or profile, by node.
  #steps = new Map();
  #times = new Map();

  constructor(bench) {
    this.#bench = bench;
    this.#form = new InputForm(bench.model, () => this.#onChange());
    this.element = h(
      "div",
      { class: "try" },
      h("h2", {}, "Try"),
      this.#form.element,
      this.#actions,
      this.#result,
      this.selection,
      this.#call,
    );
    this.#showActions();
  }

  update() {
    const item = this.#bench.selected;
    const [step, time] = item && isNode(item) ? [this.#steps.get(item.name), this.#times.get(item.name)] : [];
    const entry = (value) => h("li", {}, code(value.name), summary(value));
    const values = (title, list) =>
      list.length > 0 && [h("h3", {}, title), h("ul", { class: "plain spaced" }, list.map(entry))];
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

  /** Nothing that was said of other inputs stays, and a reply that is on its way is dropped. */
  #onChange() {
    clearResult(this.#result);
    this.#showActions();
    if (this.overlay) this.#paint(null);
    else this.#showCall();
  }

  #showActions() {
    const hasNodes = this.#bench.model.kind === "onnx";
    const whyNoTrace = whyNoInspection();
    const action = (label, doing, work, attributes) =>
      button(label, () => showResult(this.#result, doing, work), { disabled: !this.#form.isReady, ...attributes });
    fill(
      this.#actions,
      row(
        action("Predict", "Predicting…", (signal) => this.#predict(signal), { class: "primary" }),
        hasNodes && [
          unless(whyNoTrace, action("Trace", "Running node by node…", (signal) => this.#trace(signal))),
          unless(whyNoTrace, action("Profile", "Timing each node…", (signal) => this.#profile(signal))),
        ],
      ),
      hasNodes && reasonNote(whyNoTrace),
    );
  }

  #showCall() {
    let request;
    try {
      request = this.#form.isReady && this.#form.request();
    } catch {
      // Text that is not JSON would be code in the Python snippet.
      return fill(this.#call, muted("The call is shown as curl and Python once the inputs are JSON."));
    }
    if (!request) return fill(this.#call);
    const { curl, python, toSave } = snippets(this.#bench.ref, request);
    return fill(
      this.#call,
      snippet("curl", curl),
      snippet("Python", python),
      request.file && muted("Run them in the folder that has the file."),
      toSave && button("Save request.json", () => download("request.json", toSave)),
    );
  }

  #paint(overlay, steps = new Map(), times = new Map()) {
    [this.overlay, this.#steps, this.#times] = [overlay, steps, times];
    this.#bench.refresh();
  }

  async #predict(signal) {
    this.#paint(null);
    const [{ model, ref }, { kind, texts }, request] = [this.#bench, this.#form, this.#form.request()];
    const { query, body, headers } = await encoded(request, { model: ref });
    const started = performance.now();
    const reply = await call("POST", `/predict${query}`, { body, headers, signal });
    const tookMs = performance.now() - started;
    this.#form.accept();
    return answer(reply, tookMs, kind === "text" ? { kind, texts, task: model.task } : { kind, fileName: request.file?.name });
  }

  async #run({ sane_floats, ...options }, signal) {
    this.#paint(null);
    const [{ model, ref }, { kind, texts }] = [this.#bench, this.#form];
    // Each text is a run of its own, and the graph can show one.
    const hasOthers = kind === "text" && hasTextTask(model) && texts.length > 1;
    const request = this.#form.request(hasOthers ? texts.slice(0, 1) : texts);
    const asserted = sane_floats && (request.file ? { sane_floats } : { assert: { sane_floats } });
    const fields = { outputs: [], device: model.devices[0] ?? "cpu", ...options, ...asserted };
    const { query, body, headers } = await encoded(request, fields);
    const reply = await call("POST", `${modelPath(ref)}/run${query}`, { body, headers, signal });
    await this.#bench.loaded;
    signal.throwIfAborted();
    this.#form.accept();
    const cautions = [
      reply.generated.length > 0 && `These inputs were made up: ${reply.generated.join(", ")}.`,
      ...reply.warnings,
    ];
    const note = hasOthers && muted(`This is for the first ${model.task === "rerank" ? "document" : "text"} only.`);
    return { ...reply, cautions: [note, warnings(cautions.filter(Boolean))] };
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
    const { failures, turns, cautions, ...ran } = await this.#run({ steps: true, sane_floats: true }, signal);
    const first = this.#origin(failures);
    // An npz may hold several turns.
    const turn = turns && (first?.turn ?? turns.length - 1);
    const { steps, summary: ports } = turns ? turns[turn] : ran;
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
    const byNode = new Map(steps.map((step) => [step.node, step]));
    this.#paint({ marks, legend, traced: (value) => tracedValue(byNode, value) }, byNode);
    const culprit = first?.node && this.#bench.stored?.nodeOfStep(first.node);
    if (culprit) this.#bench.choose(culprit);
    const mayBeMeant = first && !first.found.includes("NaN") && !ports.outputs.some((value) => value.non_finite);
    const verdict = first
      ? [
          h("p", { class: `callout ${mayBeMeant ? "warn" : "bad"}` }, first.message),
          mayBeMeant && muted("No node gives a NaN and the outputs are finite, so this may be meant, as in a mask."),
        ]
      : h("p", {}, badge("all finite", "good"), ` in ${count(steps.length, "node")}. Pick a node or an edge to see its values.`);
    return [h("h3", {}, "Trace"), verdict, turns && muted(`The values are those of turn ${turn}.`), cautions];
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
        percent(time_ms / (total || 1)),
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

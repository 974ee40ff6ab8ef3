// One version's graph, with the panel of the Graph, Edit, Try or Compare tab beside it.

import { call, modelPath } from "./api.js";
import { Canvas } from "./canvas.js";
import { ComparePanel } from "./compare_panel.js";
import { boxId, diagramOf, withRemoved } from "./diagram.js";
import { button, fill, h, problem, waiting } from "./dom.js";
import { EditPanel } from "./edit_panel.js";
import { tail } from "./format.js";
import { Graph, valueIn } from "./graph.js";
import { details, isNode } from "./inspector.js";
import { reasonNote, whyNoInspection } from "./rights.js";
import { searchBox } from "./search.js";
import { TryPanel } from "./try_panel.js";

class GraphPanel {
  element = h("div");
  selection = this.element;

  constructor(bench) {
    this.bench = bench;
  }

  update() {
    fill(this.element, this.bench.graph ? details(this.bench, this.bench.selected) : reasonNote(whyNoInspection()));
  }
}

const LEAST_SEEN_PIXELS = 160;
const PANELS = { graph: GraphPanel, edit: EditPanel, try: TryPanel, compare: ComparePanel };

/**
 * A panel has an `element`, the part of it that shows the `selection`, and `update()`.
 * It may have `visit(linked)`, which is called each time it is opened, with the last part of the address.
 * It may have an `overlay` for the drawing: `marks` and `heat` by a box's id,
 * a `legend` of classes and their meanings, a `graph` to show in place of the version's own,
 * and `traced(value)`, which gives the elements that show what a value held in a run, or nothing.
 */
export class Workbench {
  selected = null;
  // The version's own, and the one on show. Both are null until the server has sent it.
  stored = null;
  graph = null;
  #scope = null;
  #panels = new Map();
  #panel = null;
  #canvas = new Canvas((item) => this.#onPick(item));
  #status = h("div", { class: "over centre" });
  #legend = h("div", { class: "over legend" });
  #path = h("span");
  #side = h("aside", { class: "side", "aria-label": "Details", tabindex: -1 });
  #element;
  #shown = Promise.resolve();

  constructor(model) {
    this.model = model;
    this.ref = `${model.name}:${model.version}`;
    const zoom = (label, name, action) => button(label, action, { "aria-label": name, title: name });
    const toolbar = h(
      "div",
      { class: "toolbar" },
      searchBox(
        () => this.graph,
        async (item) => {
          await this.choose(item);
          this.showSelection();
          this.#canvas.element.focus();
        },
      ),
      this.#path,
      zoom("−", "Zoom out", () => this.#canvas.viewport.zoom(0.8)),
      zoom("+", "Zoom in", () => this.#canvas.viewport.zoom(1.25)),
      zoom("Fit", "Fit the graph", () => this.#canvas.fit()),
    );
    const stage = h("div", { class: "stage" }, this.#canvas.element, this.#status, this.#legend);
    // Without a graph, the panel has the page to itself.
    const hasGraph = model.kind === "onnx" && !whyNoInspection();
    const drawing = hasGraph && h("section", { "aria-label": "Graph" }, toolbar, stage);
    this.#element = h("div", { class: hasGraph ? "bench" : "bench alone" }, drawing, this.#side);
    this.loaded = hasGraph ? this.#load() : Promise.resolve();
  }

  open(tab, linked) {
    if (!this.#panels.has(tab))
      this.#panels.set(tab, new (Object.hasOwn(PANELS, tab) ? PANELS[tab] : GraphPanel)(this));
    this.#panel = this.#panels.get(tab);
    fill(this.#side, this.#panel.element);
    this.refresh();
    this.#panel.visit?.(linked);
    return this.#element;
  }

  close() {
    this.#canvas.close();
  }

  get overlay() {
    return this.#panel.overlay ?? {};
  }

  /** After a change to the panel's overlay. Resolves once that is drawn. */
  refresh() {
    const { graph = this.stored, marks, heat, legend = [] } = this.overlay;
    if (graph !== this.graph) {
      const keepsPlace = this.#scope === this.graph?.main;
      this.graph = graph;
      this.showScope(graph.main, keepsPlace);
    }
    this.#canvas.paint(marks, heat);
    fill(
      this.#legend,
      legend.map(([kind, meaning]) => h("span", { class: kind }, meaning)),
    );
    this.#panel.update();
    return this.#shown;
  }

  showScope(scope, keepsPlace = false) {
    this.#scope = scope;
    this.#select(null);
    const owner = scope.outer && this.graph.nodes.get(scope.owner);
    fill(
      this.#path,
      owner && button(`↑ Leave ${scope.attribute} of ${tail(owner.name, 24)}`, () => this.choose(owner)),
    );
    fill(this.#status, waiting("Laying out…"));
    const isPreview = scope === this.graph.main && this.graph !== this.stored;
    const diagram = isPreview ? withRemoved(diagramOf(scope), diagramOf(this.stored.main)) : diagramOf(scope);
    this.#shown = this.#canvas.show(diagram, keepsPlace).then(
      () => fill(this.#status),
      (error) => fill(this.#status, problem(error)),
    );
    return this.#shown;
  }

  /** Selects a node or a value, and brings it into view. */
  async choose(item) {
    const isOnShow = item.scope === this.#scope || (item.scope === this.stored.main && this.#scope === this.graph.main);
    await (isOnShow ? this.#shown : this.showScope(item.scope));
    this.#select(item);
    // A weight or a constant has no box, and is seen at its first reader.
    const value = isNode(item) ? valueIn(item.scope, item.outputs[0]) : item;
    const nodes = [isNode(item) ? item.name : item.producer, ...(value?.consumers ?? [])].map((name) =>
      boxId("node", name),
    );
    this.reveal(...(isNode(item) ? [] : [boxId("input", item.name), boxId("output", item.name)]), ...nodes);
  }

  /** Scrolls the panel to it, if its heading is out of sight. */
  showSelection() {
    const [part, side] = [this.#panel.selection, this.#side].map((element) => element.getBoundingClientRect());
    if (part.top < side.top || part.top > side.bottom - LEAST_SEEN_PIXELS)
      this.#side.scrollTop += part.top - side.top - 16;
  }

  reveal(...ids) {
    this.#canvas.reveal(...ids);
  }

  async #load() {
    fill(this.#status, waiting("Reading the graph…"));
    try {
      this.stored = new Graph(await call("GET", `${modelPath(this.ref)}/graph`));
      this.refresh();
    } catch (error) {
      fill(
        this.#status,
        problem(error),
        button("Try again", () => (this.loaded = this.#load())),
      );
    }
  }

  #onPick(drawn) {
    const [graph, scope] = drawn?.removed ? [this.stored, this.stored.main] : [this.graph, this.#scope];
    this.#select(drawn && (drawn.kind === "node" ? graph.nodes.get(drawn.name) : valueIn(scope, drawn.name)));
    if (this.selected) this.showSelection();
  }

  #select(item) {
    const hadFocus = this.#side.contains(document.activeElement);
    this.selected = item;
    this.#canvas.select(!item ? {} : isNode(item) ? { box: boxId("node", item.name) } : { value: item.name });
    this.#panel.update();
    if (hadFocus && !this.#side.contains(document.activeElement)) this.#side.focus();
  }
}

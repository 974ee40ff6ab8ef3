// Draws a diagram. Only what is in view has elements, so a graph's size does not slow the page.

import { LINE_HEIGHT } from "./diagram.js";
import { fill, h, svg } from "./dom.js";
import { outline } from "./outline.js";
import { Viewport } from "./viewport.js";

const READABLE_SCALE = 0.8;
const TEXT_SCALE = 0.4;
const OUTLINE_SCALE = 0.1;
const LEGEND_PIXELS = 44;
const PAN_PIXELS = 120;
const DIRECTIONS = { ArrowUp: [0, -1], ArrowDown: [0, 1], ArrowLeft: [-1, 0], ArrowRight: [1, 0] };

const asIs = { createScriptURL: (url) => url };
const scripts = globalThis.trustedTypes?.createPolicy("layout", asIs) ?? asIs;
const LAYOUT = scripts.createScriptURL(new URL("layout.js", import.meta.url).href);

function extent(points) {
  const area = { left: Infinity, right: -Infinity, top: Infinity, bottom: -Infinity };
  for (const { x, y, width = 0, height = 0 } of points) {
    area.left = Math.min(area.left, x - width / 2);
    area.right = Math.max(area.right, x + width / 2);
    area.top = Math.min(area.top, y - height / 2);
    area.bottom = Math.max(area.bottom, y + height / 2);
  }
  return area;
}

const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

function curve([first, ...rest]) {
  const bends = rest
    .slice(0, -1)
    .map(({ x, y }, at) => `Q${x},${y} ${(x + rest[at + 1].x) / 2},${(y + rest[at + 1].y) / 2}`);
  return `M${first.x},${first.y}${bends.join("")}L${rest.at(-1).x},${rest.at(-1).y}`;
}

function boxElement({ kind, name, title, lines, x, y, width, height }) {
  const text = (content, at) =>
    svg("text", { x: width / 2, y: 18 + LINE_HEIGHT * at, class: at ? "line" : "title" }, content);
  return svg(
    "g",
    { transform: `translate(${x - width / 2},${y - height / 2})`, [`data-${kind}`]: name },
    svg("title", {}, name),
    svg("rect", { width, height, rx: kind === "node" ? 6 : height / 2 }),
    [title, ...lines].map(text),
  );
}

function arrowElement({ name, label, labelAt, points }) {
  const d = curve(points);
  return svg(
    "g",
    { "data-value": name },
    svg("title", {}, name),
    svg("path", { d, class: "target" }),
    svg("path", { d, "marker-end": "url(#arrowhead)" }),
    labelAt && svg("text", { x: labelAt.x, y: labelAt.y + 4 }, label),
  );
}

export class Canvas {
  #boxes = new Map();
  #arrows = [];
  #drawn = new Map();
  #marks = new Map();
  #heat = new Map();
  #selected = {};
  #worker = null;
  #isPlanned = false;
  #isFramed = true;
  #layers = { arrows: svg("g"), boxes: svg("g"), outline: svg("g", { class: "outline" }) };
  #drawing;
  #onPick;

  /** `onPick` gets the box or the arrow that the user chose, or null. */
  constructor(onPick) {
    this.#onPick = onPick;
    const head = {
      id: "arrowhead",
      viewBox: "0 0 8 8",
      refX: 7,
      refY: 4,
      markerWidth: 8,
      markerHeight: 8,
      markerUnits: "userSpaceOnUse",
      orient: "auto",
    };
    this.#drawing = svg(
      "svg",
      { "aria-hidden": "true", onclick: (event) => event.target === this.#drawing && this.#onBackground(event) },
      svg("marker", head, svg("path", { d: "M0,1L8,4L0,7Z" })),
      Object.values(this.#layers),
    );
    const label = "Graph. Arrow keys move between nodes, and with Shift they pan. Plus and minus zoom.";
    const attributes = { class: "canvas", tabindex: 0, role: "application", "aria-label": label };
    this.element = h("div", { ...attributes, onkeydown: (event) => this.#onKey(event) }, this.#drawing);
    this.viewport = new Viewport(this.element, () => this.#plan());
  }

  /**
   * Resolves once it is laid out, and never if another diagram or `close` comes first.
   * With `keepsPlace`, the box nearest the centre that both diagrams have stays where it is.
   */
  async show({ boxes, arrows }, keepsPlace) {
    this.close();
    const places = new Map(boxes.map(({ id }, at) => [id, at]));
    const worker = (this.#worker = new Worker(LAYOUT, { type: "module" }));
    worker.postMessage({
      boxes,
      arrows: arrows.map((arrow) => ({ ...arrow, from: places.get(arrow.from), to: places.get(arrow.to) })),
    });
    const { data: placed } = await new Promise((resolve, reject) => {
      worker.onmessage = resolve;
      worker.onerror = ({ message }) =>
        reject(new Error(`The graph could not be laid out (${message ?? "its script did not load"}).`));
    }).finally(() => worker.terminate());
    const anchor = keepsPlace && this.#nearest(places);
    this.#boxes = new Map(placed.boxes.map((box) => [box.id, { ...box, area: extent([box]) }]));
    this.#arrows = placed.arrows.map((arrow, at) => {
      const label = arrow.labelAt ? [{ ...arrow.labelAt, width: arrow.width, height: 12 }] : [];
      return { ...arrow, from: arrows[at].from, to: arrows[at].to, area: extent([...arrow.points, ...label]) };
    });
    this.#drawn.clear();
    Object.values(this.#layers).forEach((layer) => fill(layer));
    if (anchor) {
      const { x, y } = this.#boxes.get(anchor.id);
      this.viewport.moveTo(this.viewport.x + x - anchor.x, this.viewport.y + y - anchor.y);
    } else this.#isFramed = false;
    this.#draw();
  }

  #nearest(ids, point = this.viewport) {
    const distance = ({ x, y }) => Math.hypot(x - point.x, y - point.y);
    return [...this.#boxes.values()].filter(({ id }) => ids.has(id)).sort((a, b) => distance(a) - distance(b))[0];
  }

  /** An outline has nothing to pick, so a click there leads in. */
  #onBackground({ clientX, clientY }) {
    if (this.viewport.scale >= OUTLINE_SCALE) return this.#onPick(null);
    const point = new DOMPoint(clientX, clientY).matrixTransform(this.#drawing.getScreenCTM().inverse());
    this.reveal(this.#nearest(this.#boxes, point).id);
  }

  close() {
    this.#worker?.terminate();
  }

  /** Both are by a box's id: a class, and a share from 0 to 1. */
  paint(marks = new Map(), heat = new Map()) {
    [this.#marks, this.#heat] = [marks, heat];
    this.#restyle();
  }

  /** `box` is an id, and `value` the name that arrows carry. */
  select({ box, value }) {
    this.#selected = { box, value };
    this.#restyle();
  }

  /** Brings the first of these boxes that exists into view. */
  reveal(...ids) {
    const box = ids.map((id) => this.#boxes.get(id)).find(Boolean);
    if (!box) return;
    const { left, right, top, bottom: edge } = this.viewport.bounds;
    const bottom = edge - LEGEND_PIXELS / this.viewport.scale;
    const isInView = left < box.area.left && box.area.right < right && top < box.area.top && box.area.bottom < bottom;
    if (!isInView || this.viewport.scale < TEXT_SCALE)
      this.viewport.moveTo(box.x, box.y, Math.max(READABLE_SCALE, this.viewport.scale));
  }

  fit(least) {
    const boxes = [...this.#boxes.values()];
    if (boxes.length)
      this.viewport.frame(extent([...boxes, ...this.#arrows.flatMap(({ points }) => points)]), boxes[0].x, least);
  }

  #restyle() {
    fill(this.#layers.outline);
    this.#plan();
  }

  #plan() {
    if (this.#isPlanned) return;
    this.#isPlanned = true;
    requestAnimationFrame(() => {
      this.#isPlanned = false;
      this.#draw();
    });
  }

  #draw() {
    if (!this.element.clientWidth) return;
    if (!this.#isFramed) this.fit(READABLE_SCALE);
    this.#isFramed = true;
    const { bounds, scale } = this.viewport;
    this.#drawing.setAttribute(
      "viewBox",
      [bounds.left, bounds.top, bounds.right - bounds.left, bounds.bottom - bounds.top].join(" "),
    );
    this.#drawing.classList.toggle("far", scale < TEXT_SCALE);
    const isOutline = scale < OUTLINE_SCALE;
    this.#drawing.classList.toggle("outlined", isOutline);
    if (isOutline) return this.#drawOutline();
    for (const arrow of this.#arrows) {
      const isSelected = arrow.name === this.#selected.value || [arrow.from, arrow.to].includes(this.#selected.box);
      this.#update(arrow, bounds, this.#layers.arrows, arrowElement, ["arrow", isSelected && "selected"]);
    }
    for (const box of this.#boxes.values()) {
      const isSelected = box.id === this.#selected.box || (box.kind !== "node" && box.name === this.#selected.value);
      const classes = [
        "box",
        box.kind,
        this.#marks.get(box.id),
        this.#heat.has(box.id) && "timed",
        isSelected && "selected",
      ];
      this.#update(box, bounds, this.#layers.boxes, boxElement, classes)?.style.setProperty(
        "--heat",
        this.#heat.get(box.id) ?? 0,
      );
    }
  }

  #drawOutline() {
    if (this.#layers.outline.hasChildNodes()) return;
    const markOf = ({ id, kind, removed }) =>
      this.#marks.get(id) ??
      ((removed && "removed") ||
        (id === this.#selected.box && "selected") ||
        (this.#heat.get(id) > 0.5 && "hot") ||
        (kind !== "node" && kind));
    fill(this.#layers.outline, outline([...this.#boxes.values()], this.#arrows, markOf));
  }

  #update(item, bounds, layer, create, classes) {
    let element = this.#drawn.get(item);
    if (!overlap(item.area, bounds)) {
      element?.remove();
      this.#drawn.delete(item);
      return null;
    }
    if (!element) {
      this.#drawn.set(item, (element = layer.appendChild(create(item))));
      element.addEventListener("click", () => this.#onPick(item));
    }
    const names = [...classes, item.removed && "removed"].filter(Boolean).join(" ");
    if (element.getAttribute("class") !== names) element.setAttribute("class", names);
    return element;
  }

  #onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const [right, down] = DIRECTIONS[event.key] ?? [];
    if (right !== undefined && event.shiftKey) this.viewport.pan(right * PAN_PIXELS, down * PAN_PIXELS);
    else if (right !== undefined) this.#step(right, down);
    else if (event.key === "+" || event.key === "=") this.viewport.zoom(1.25);
    else if (event.key === "-") this.viewport.zoom(0.8);
    else if (event.key === "0") this.fit();
    else if (event.key === "Escape") this.#onPick(null);
    else return;
    event.preventDefault();
  }

  /** Up and down follow an arrow. Left and right go through all the boxes, in the graph's order. */
  #step(right, down) {
    const boxes = [...this.#boxes.values()];
    const { box, value } = this.#selected;
    const at = boxes.findIndex((each) => each.id === box || (each.kind !== "node" && each.name === value));
    const [near, far] = down > 0 ? ["from", "to"] : ["to", "from"];
    const followed = this.#arrows.find((arrow) => (at < 0 ? arrow.name === value : arrow[near] === boxes[at].id));
    const next = down && followed ? this.#boxes.get(followed[far]) : boxes[at < 0 ? 0 : at + right];
    if (!next) return;
    this.#onPick(next);
    this.reveal(next.id);
  }
}

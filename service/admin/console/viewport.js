// Pan and zoom, by pointer, wheel and pinch.

const LEAST_SCALE = 0.1;
const MOST_SCALE = 2.5;
const MARGIN = 40;
const DRAG_PIXELS = 4;

const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);

export class Viewport {
  // The point of the drawing at the centre, so that a resize moves nothing.
  x = 0;
  y = 0;
  scale = 1;
  // Lower for a drawing that would not fit otherwise.
  #least = LEAST_SCALE;
  // The last event of each pointer that is down.
  #pointers = new Map();
  #element;
  #onChange;

  constructor(element, onChange) {
    [this.#element, this.#onChange] = [element, onChange];
    element.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });
    element.addEventListener("pointerdown", (event) => this.#onPress(event));
    new ResizeObserver(onChange).observe(element);
  }

  get bounds() {
    const [across, down] = [this.#element.clientWidth / 2 / this.scale, this.#element.clientHeight / 2 / this.scale];
    return { left: this.x - across, right: this.x + across, top: this.y - down, bottom: this.y + down };
  }

  moveTo(x, y, scale = this.scale) {
    Object.assign(this, { x, y, scale: Math.min(MOST_SCALE, Math.max(this.#least, scale)) });
    this.#onChange();
  }

  /** In pixels of the screen. */
  pan(right, down) {
    this.moveTo(this.x + right / this.scale, this.y + down / this.scale);
  }

  /** About a point that is so many pixels from the centre. */
  zoom(factor, right = 0, down = 0) {
    this.pan(right, down);
    this.moveTo(this.x, this.y, this.scale * factor);
    this.pan(-right, -down);
  }

  #fitting({ left, right, top, bottom }) {
    const room = (pixels) => Math.max(1, pixels - 2 * MARGIN, 0.85 * pixels);
    const [width, height] = [room(this.#element.clientWidth), room(this.#element.clientHeight)];
    return Math.min(1.15, width / (right - left), height / (bottom - top));
  }

  /** All of the area if it fits at `least`, or else its top, about `x`. */
  frame(area, x, least = 0) {
    const [{ left, right, top, bottom }, { clientWidth: width, clientHeight: height }] = [area, this.#element];
    const scale = Math.max(least, this.#fitting(area));
    this.#least = Math.min(LEAST_SCALE, this.#fitting(area));
    const y = Math.min((top + bottom) / 2, top + (height / 2 - MARGIN) / scale);
    this.moveTo((right - left) * scale <= width ? (left + right) / 2 : x, y, scale);
  }

  #onWheel(event) {
    event.preventDefault();
    // A pinch arrives as a wheel with Ctrl.
    if (!event.ctrlKey && !event.metaKey) return this.pan(event.deltaX, event.deltaY);
    this.#zoomAt(event, Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 100));
  }

  #zoomAt({ clientX, clientY }, factor) {
    const { x, y, width, height } = this.#element.getBoundingClientRect();
    this.zoom(factor, clientX - x - width / 2, clientY - y - height / 2);
  }

  #onPress(press) {
    if (press.button !== 0) return;
    const dragging = new AbortController();
    const listen = (type, listener) => addEventListener(type, listener, { signal: dragging.signal });
    this.#pointers.set(press.pointerId, press);
    listen("pointermove", (move) => {
      const last = this.#pointers.get(press.pointerId);
      if (move.pointerId !== press.pointerId || (last === press && distance(move, press) < DRAG_PIXELS)) return;
      // The click that ends a drag then lands on the element itself, and picks nothing.
      this.#element.setPointerCapture(press.pointerId);
      const other = this.#pointers.values().find((each) => each !== last);
      if (other) this.#zoomAt(other, (distance(move, other) || 1) / (distance(last, other) || 1));
      else this.pan(last.clientX - move.clientX, last.clientY - move.clientY);
      this.#pointers.set(press.pointerId, move);
    });
    for (const type of ["pointerup", "pointercancel"])
      listen(type, ({ pointerId }) => {
        if (pointerId !== press.pointerId) return;
        this.#pointers.delete(pointerId);
        dragging.abort();
      });
  }
}

// What Live has measured of one model.

import { figures } from "./metrics.js";

const POINTS = 60;
// Ten seconds, so that a small canary has some requests to be judged by.
const RECENT_INTERVALS = 5;

export class Traffic {
  /** The whole model's figures at each reading, the latest last. */
  history = [];
  #recent = [];

  /** Without an interval there is a gap, and nothing from before it counts. */
  add(interval) {
    this.#recent = interval ? [...this.#recent, interval].slice(-RECENT_INTERVALS) : [];
    this.history = [...this.history, figures(this.#recent)].slice(-POINTS);
  }

  get isBusy() {
    return this.history.some(({ rate, queue }) => rate || queue);
  }

  ofVersion(version) {
    return figures(this.#recent, version);
  }
}

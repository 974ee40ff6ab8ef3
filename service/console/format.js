export const dimensions = (shape) => (shape.length ? shape.map((size) => size ?? "?").join("×") : "scalar");

export const typeOf = ({ dtype, shape }) => [dtype, shape && dimensions(shape)].filter(Boolean).join(" ") || "unknown";

export const number = (value) =>
  value.toLocaleString("en", Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });

export const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;

/** Keeps the end, where exporters put what tells names apart. */
export const tail = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

export const head = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

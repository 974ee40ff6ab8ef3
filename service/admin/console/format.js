export const dimensions = (shape) => (shape.length ? shape.map((size) => size ?? "?").join("×") : "scalar");

export const typeOf = ({ dtype, shape }) =>
  (dtype ?? "unknown") + (shape ? ` [${shape.map((size) => size ?? "?").join(", ")}]` : "");

/** With the fewest digits that still mean the same float32, if it is one. */
export function shortest(value) {
  if (Array.isArray(value)) return value.map(shortest);
  if (typeof value !== "number" || Number.isInteger(value)) return value;
  const candidates = [6, 7, 8, 9].map((digits) => Number(value.toPrecision(digits)));
  return candidates.find((each) => Math.fround(each) === value) ?? value;
}

export const number = (value) =>
  value.toLocaleString("en", Math.abs(value) >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });

/** With the digits that it takes for a share between 0 and 1 to read as neither 0% nor 100%. */
export function percent(share) {
  if (share <= 0.99 || share >= 1) return `${number(100 * share)}%`;
  const decimals = Math.min(1 - Math.floor(Math.log10(100 - 100 * share)), 14);
  return `${Number((100 * share).toFixed(decimals))}%`;
}

/** A number of any size, in brief. What is no number, such as "Infinity", stays as it is. */
export function figure(value) {
  if (typeof value !== "number") return value?.rawJSON ?? value;
  const [rounded, size] = [Number(value.toPrecision(4)), Math.abs(value)];
  if (size && (size < 1e-3 || size >= 1e6)) return rounded.toExponential();
  return size >= 1000 ? number(value) : String(rounded);
}

export function bytes(size) {
  const power = [1, 2, 3].filter((each) => size >= 1024 ** each).length;
  return `${number(size / 1024 ** power)} ${["B", "KB", "MB", "GB"][power]}`;
}

/** A dash for what has not been measured. */
export const measured = (value, format = number) => (value === null ? "–" : format(value));

export const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;

/** Keeps the end, where exporters put what tells names apart. */
export const tail = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

export const head = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

// A prediction's reply, as the Try panel shows it.

import { button, code, download, h, muted, warnings } from "./dom.js";
import { dimensions, head, number, tail } from "./format.js";
import { inline, pretty } from "./json.js";
import { isRegular, readableView, shapeOf } from "./output_views.js";

const LONGEST_ANSWER = 4000;
const LEAST_FOR_AN_OUTPUT = 200;

function asJson(reply) {
  const outputs = Object.entries(reply.outputs).map(([name, value]) => ({ name, value, text: inline(value) }));
  // Each is cut by itself, so that a long one hides no other.
  const room = Math.max(LEAST_FOR_AN_OUTPUT, Math.floor(LONGEST_ANSWER / outputs.length));
  const lines = outputs.map(({ name, text }) => `  ${JSON.stringify(name)}: ${head(text, room)}`);
  const cut = outputs.filter(({ text }) => text.length > room);
  return [
    h("pre", { "aria-label": "Outputs", tabindex: 0 }, `{\n${lines.join(",\n")}\n}`),
    cut.map(({ name, value }) =>
      muted(
        code(tail(name, 40)),
        Array.isArray(value) && isRegular(value) && ` (${dimensions(shapeOf(value))})`,
        " is cut short.",
      ),
    ),
    cut.length > 0 && button("Save the whole answer", () => download("answer.json", pretty(reply))),
  ];
}

function truncation({ truncated = [] }, { task }) {
  const [noun, positions] = [task === "rerank" ? "Document" : "Text", truncated.map((index) => index + 1).join(", ")];
  const subject = truncated.length > 1 ? `${noun}s ${positions} were` : `${noun} ${positions} was`;
  const limit = `the model's limit of tokens${task === "rerank" ? ", which counts the query too" : ""}`;
  return truncated.length ? [`${subject} truncated to ${limit}. The answer is for the part that fits.`] : [];
}

/** `asked` has the `kind` of input, the `task` that answered it, any `texts`, and a table's `fileName`. */
export function answer(reply, tookMs, asked) {
  const view = readableView(reply.outputs, asked);
  return [
    h("h3", {}, "Answer"),
    muted(
      `Version ${reply.version} on ${reply.device}, in ${number(Math.round(tookMs * 10) / 10)} ms with the round trip.`,
    ),
    warnings([...(reply.fallback_reason ? [reply.fallback_reason] : []), ...truncation(reply, asked)]),
    view
      ? [view.content, h("details", { open: view.isPartial }, h("summary", {}, "As JSON"), asJson(reply))]
      : asJson(reply),
  ];
}

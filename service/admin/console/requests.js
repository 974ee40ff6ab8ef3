// Try's requests: inputs made up from a signature, and the call for the page, for curl and for Python.
// A request is a `file` with its media `type`, or the `json` text of a body's `field`.

import { ROOT } from "./api.js";
import { pretty } from "./json.js";
import { currentKey } from "./key.js";

// More would make the text field slow.
const MOST_ELEMENTS = 200_000;
const FREE_SIZE = 8;
const LONGEST_INLINE_BODY = 2000;

const sizesOf = ({ shape }) =>
  (shape ?? [1]).map((size, axis) => (typeof size === "number" ? size : axis ? FREE_SIZE : 1));

const nested = ([size, ...rest], element) => (size === undefined ? element : Array(size).fill(nested(rest, element)));

function example({ dtype, shape }) {
  const [, container, inner] = /^(seq|map)\((.*)\)$/.exec(dtype) ?? [];
  if (container === "seq") return [example({ dtype: inner, shape: null })];
  if (container === "map") return { [inner.startsWith("string") ? "key" : 0]: 0.5 };
  const sizes = sizesOf({ shape });
  if (sizes.includes(0)) return { shape: sizes, data: [] };
  // 1 is a valid token, and keeps a mask open.
  return nested(sizes, { string: "text", bool: true }[dtype] ?? (dtype.includes("float") ? 0.5 : 1));
}

/** As JSON, or null if they would be too large. */
export function exampleInputs(inputs) {
  const required = inputs.filter(({ optional }) => !optional);
  const elements = required.reduce((total, input) => total + sizesOf(input).reduce((a, b) => a * b, 1), 0);
  return elements > MOST_ELEMENTS
    ? null
    : pretty(Object.fromEntries(required.map((input) => [input.name, example(input)])));
}

/** The inputs go as they were typed, so that the server judges them, NaN tokens and long integers included. */
export function jsonRequest(inputs) {
  const json = inputs.trim() ? inputs : "{}";
  // The server would count a fault's place in the whole body, and take what follows a stray brace for more fields.
  try {
    JSON.parse(json.replace(/NaN|Infinity/g, (token) => "1".repeat(token.length)));
  } catch (error) {
    throw new Error(`The inputs are not JSON (${error.message}).`);
  }
  return { field: "inputs", json };
}

/** The `query`, `body` and `headers` that send a request with these other fields. */
export async function encoded({ file, type, field, json }, fields) {
  if (!file) return { query: "", body: `${JSON.stringify(fields).slice(0, -1)},"${field}":${json}}` };
  // Otherwise this would look like a server that does not answer.
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error(`${file.name} has changed or moved since it was chosen; choose it again.`);
  });
  return { query: `?${new URLSearchParams(fields)}`, body: file, headers: { "Content-Type": type } };
}

const PYTHON_WORDS = {
  true: "True",
  false: "False",
  null: "None",
  NaN: '"NaN"',
  Infinity: '"Infinity"',
  "-Infinity": '"-Infinity"',
};
const STRING_OR_WORD = /"(?:[^"\\]|\\.)*"|true|false|null|NaN|-?Infinity/g;

// The one escape of JSON that Python lacks.
const pythonString = (text) => text.replace(/\\./g, (escape) => (escape === "\\/" ? "/" : escape));

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function jsonBody(ref, { field, json }) {
  const oneLine = json
    .trim()
    .replace(/([[{])\s*\n\s*|\s*\n\s*([\]}])/g, "$1$2")
    .replace(/\s*\n\s*/g, " ");
  return `{"model": ${JSON.stringify(ref)}, "${field}": ${oneLine}}`;
}

/** A file is read from the current folder. So is a long JSON body, which is then returned as `toSave`. */
export function snippets(ref, request) {
  const { file, type } = request;
  const body = !file && jsonBody(ref, request);
  const toSave = !file && request.json.length > LONGEST_INLINE_BODY && body;
  const path = file?.name ?? (toSave && "request.json");
  const url = `${ROOT}/predict${file ? `?model=${ref}` : ""}`;
  const curl = [
    `curl ${shellWord(url)}`,
    currentKey() && '-H "Authorization: Bearer $ORTSERVE_PREDICT_KEY"',
    type && `-H 'Content-Type: ${type}'`,
    path ? `--data-binary ${shellWord(`@${path}`)}` : `-d ${shellWord(body)}`,
  ];
  const headers = [
    currentKey() && '"Authorization": "Bearer " + os.environ["ORTSERVE_PREDICT_KEY"]',
    type && `"Content-Type": "${type}"`,
  ].filter(Boolean);
  const python = [
    currentKey() && "import os\n",
    "import requests\n\nreply = requests.post(\n",
    `    ${JSON.stringify(url)},\n`,
    headers.length > 0 && `    headers={${headers.join(", ")}},\n`,
    path
      ? `    data=open(${JSON.stringify(path)}, "rb"),\n`
      : `    json=${body.replace(STRING_OR_WORD, (found) => PYTHON_WORDS[found] ?? pythonString(found))},\n`,
    ")\nprint(reply.json())",
  ];
  return { curl: curl.filter(Boolean).join(" \\\n  "), python: python.filter(Boolean).join(""), toSave };
}

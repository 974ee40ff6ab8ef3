// The kinds of input that Try takes, and which of them suit a model.

import { head, tail } from "./format.js";

const TEXT_TASKS = ["embed", "rerank", "classify"];

const required = (model) => model.inputs.filter(({ optional }) => !optional);
const isTensor = ({ dtype }) => !dtype.includes("(");
const isFixed = (size) => typeof size === "number";

export const hasTextTask = (model) => TEXT_TASKS.includes(model.task);

/** The model's only required input, if each of its rows can be one text. */
export function stringInput(model) {
  const [input, ...others] = required(model);
  const holdsTexts = input?.dtype === "string" && !input.shape?.slice(1).some((size) => isFixed(size) && size !== 1);
  return holdsTexts && !others.length ? input : null;
}

function whyNoTask(model, what, files) {
  if (model.task) return `This model takes no ${what}, since its task is ${model.task}.`;
  if (model.kind !== "onnx") return `This model takes no ${what}: only an ONNX model can come with ${files}.`;
  if (model.settings.task === "none") return `This model takes no ${what}, since its setting “task” is none.`;
  return `This model takes no ${what}. For that, it must come in a folder with ${files} and a config.json for a known task.`;
}

function whyNoText(model) {
  if (hasTextTask(model) || stringInput(model)) return null;
  return model.inputs.some(({ dtype }) => dtype === "string")
    ? "This model takes more than one text for each row. Give its strings with its other inputs, in a table or as JSON."
    : whyNoTask(model, "text", "a tokenizer.json");
}

function whyNoTable(model) {
  if (!required(model).length) return "This model has no input that a column could feed.";
  const hasRows = ({ shape }) =>
    !shape || shape.length === 1 || (shape.length === 2 && (isFixed(shape[1]) || model.settings.columns));
  const odd = required(model).find((input) => !(isTensor(input) && hasRows(input)));
  return odd && `This model takes no table, since its input “${tail(odd.name, 40)}” is not a fixed number of columns.`;
}

function whyNoArrays(model) {
  if (!model.inputs.length) return "This model has no inputs.";
  const odd = required(model).find((input) => !isTensor(input));
  return odd && `An npy or npz file cannot hold the input “${tail(odd.name, 40)}”, which is a ${odd.dtype}.`;
}

function tableHint(model) {
  const columns = ({ name, shape }) => (shape?.[1] > 1 ? `${name}.0 to ${name}.${shape[1] - 1}` : name);
  const names = model.settings.columns ?? required(model).map(columns);
  return `CSV, Parquet or Arrow, with the columns: ${head(names.join(", "), 400)}`;
}

/** `whyNot` gives the reason why a model does not take the kind. A kind of file has the media type of each suffix. */
export const KINDS = {
  text: { label: "Text", whyNot: whyNoText },
  image: {
    label: "Image",
    whyNot: (model) => model.task !== "classify_image" && whyNoTask(model, "image", "a preprocessor_config.json"),
    hint: () => "JPEG, PNG or WebP",
    // The server goes by the bytes.
    types: { jpg: "image/jpeg", jpeg: "image/jpeg", jfif: "image/jpeg", png: "image/png", webp: "image/webp" },
  },
  table: {
    label: "Table",
    whyNot: whyNoTable,
    hint: tableHint,
    types: {
      csv: "text/csv",
      tsv: "text/csv",
      parquet: "application/vnd.apache.parquet",
      arrow: "application/vnd.apache.arrow.file",
      arrows: "application/vnd.apache.arrow.stream",
    },
  },
  arrays: {
    label: "NumPy",
    whyNot: whyNoArrays,
    hint: (model) => `${required(model).length > 1 ? "An" : "An npy, or an"} npz with an array for each input`,
    types: { npy: "application/x-npy", npz: "application/x-npz" },
  },
  json: { label: "JSON", whyNot: () => null },
};

export function suitedKind(model) {
  if (!whyNoText(model)) return "text";
  if (model.task === "classify_image") return "image";
  // As skl2onnx exports a pipeline over a data frame.
  const areColumns = required(model).length > 1 && required(model).every(({ shape }) => shape?.[1] === 1);
  return (model.settings.columns || areColumns) && !whyNoTable(model) ? "table" : "json";
}

/** The kind of a file and its media type, by its suffix, or undefined. */
export function kindOfFile({ name }) {
  const suffix = /\.(\w+)$/.exec(name)?.[1].toLowerCase();
  const found = Object.entries(KINDS).find(([, { types = {} }]) => Object.hasOwn(types, suffix));
  return found && { kind: found[0], type: found[1].types[suffix] };
}

/** The names of the inputs for which values that fitted `before` may not fit `now`. */
export function changedInputs(before, now) {
  const takes = (input, old) =>
    input.dtype === old.dtype &&
    (!input.shape ||
      (input.shape.length === old.shape?.length &&
        input.shape.every((size, axis) => !isFixed(size) || size === old.shape[axis])));
  const lost = before.filter((old) => !now.some((input) => input.name === old.name && takes(input, old)));
  const added = now.filter((input) => !input.optional && !before.some(({ name }) => name === input.name));
  return [...lost, ...added].map(({ name }) => name);
}

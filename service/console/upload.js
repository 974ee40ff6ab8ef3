import { call, listModels, modelPath } from "./api.js";
import { ask, notify } from "./dialogs.js";
import { checkbox, field, fill, h, muted, table } from "./dom.js";
import { number } from "./format.js";
import { go, modelLink } from "./routes.js";

const ROLES = { model: "The model", data: "External weights", samples: "Sample inputs" };

const size = (bytes) => (bytes < 2 ** 20 ? `${Math.ceil(bytes / 2 ** 10)} KB` : `${number(bytes / 2 ** 20)} MB`);

function roleOf(file, files) {
  // A lone file goes as the model whatever its name, and the server says what it really is.
  if (files.length === 1 || /\.(onnx|onnxtxt|onnxtext)$/i.test(file.name)) return "model";
  return /\.npz$/i.test(file.name) ? "samples" : "data";
}

function suggestedName(file) {
  const [, section, shown] = location.hash.split("/");
  if (section === "models" && shown) return shown;
  return file.name
    .replace(/\.[^.]*$/, "")
    .replace(/[^A-Za-z0-9._-]+/g, "-")
    .replace(/^[._-]+/, "");
}

async function offer(files) {
  const models = files.filter((file) => roleOf(file, files) === "model");
  if (models.length !== 1) {
    notify("Nothing was uploaded.", [
      `${models.length} of these files end in .onnx; choose one model, with its weights and samples.`,
    ]);
    return;
  }
  const existing = new Set((await listModels()).map(({ name }) => name));
  const name = h("input", { required: true, spellcheck: "false", value: suggestedName(models[0]), oninput: explain });
  const activate = h("input", { type: "checkbox" });
  const [effect, status] = [h("div"), h("div", { role: "status" })];

  function explain() {
    const asVersion = [
      muted("This model exists, so the upload becomes its next version."),
      checkbox("Send it all live traffic at once", activate),
    ];
    fill(
      effect,
      existing.has(name.value.trim()) ? asVersion : muted("A new model answers requests as soon as it is checked."),
    );
  }

  function onProgress(sent, total) {
    if (sent < total)
      fill(status, h("progress", { value: sent, max: total }), muted(`${size(sent)} of ${size(total)}`));
    else fill(status, h("progress"), muted("Checking and warming the model. This goes on even if you cancel."));
  }

  async function submit(signal) {
    const body = new FormData();
    for (const file of files) body.append(roleOf(file, files), file);
    const isNew = !existing.has(name.value.trim());
    const path = `${modelPath(name.value.trim())}?activate=${!isNew && activate.checked}`;
    return call("POST", path, { body, onProgress, signal }).finally(() => fill(status));
  }

  explain();
  const listed = table(
    ["File", "Is", "Size"],
    files.map((file) => [file.name, ROLES[roleOf(file, files)], size(file.size)]),
  );
  const uploaded = await ask({
    title: "Upload",
    body: [listed, field("Model name", name), effect, status],
    action: "Upload",
    submit,
  });
  if (!uploaded) return;
  notify(`${uploaded.name} version ${uploaded.version} is ready.`);
  go(modelLink(uploaded.name));
}

function receive(list) {
  if (list.length) offer([...list]).catch((error) => notify("Nothing was uploaded.", [error.message]));
}

export function chooseFiles() {
  const input = h("input", { type: "file", multiple: true, onchange: () => receive(input.files) });
  input.click();
}

export function acceptDrops() {
  const highlight = (isOn) => document.body.classList.toggle("dropping", isOn);
  const isFree = () => !document.querySelector("dialog[open]");
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    highlight(isFree());
  });
  addEventListener("dragleave", (event) => event.relatedTarget || highlight(false));
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    highlight(false);
    if (isFree()) receive(event.dataTransfer.files);
  });
}

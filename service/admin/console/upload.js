import { modelPath } from "./api.js";
import { notify } from "./dialogs.js";
import { button, field, fill, h, muted, table } from "./dom.js";
import { bytes, count } from "./format.js";
import { filesIn, modelsAmong, partsOf, suggestedName } from "./model_files.js";
import { askForVersion } from "./new_version.js";
import { requireChange } from "./rights.js";
import { modelLink, shownModel, wayOnward } from "./routes.js";
import { change } from "./sending.js";

const ROLES = { model: "The model", data: "External weights", samples: "Sample inputs" };

function listing(parts, leftOut) {
  const rows = Object.entries(Object.groupBy(parts, ({ part }) => part)).map(([part, group]) => [
    group.length > 3
      ? h("span", { title: group.map(({ name }) => name).join("\n") }, count(group.length, "file"))
      : group.map(({ path }) => h("div", {}, path)),
    ROLES[part] ?? "Tokenizer and configuration",
    bytes(group.reduce((sum, { file }) => sum + file.size, 0)),
  ]);
  const folderInstead = ({ target }) => {
    target.closest("dialog").close();
    chooseFolder();
  };
  return [
    table(["File", "Is", "Size"], rows, { class: "files ends-right" }),
    leftOut > 0 && h("small", {}, `${count(leftOut, "other file")} will not be sent. `),
    !parts.some(({ part }) => part === "assets") &&
      h(
        "small",
        {},
        "For text or images, a model needs its tokenizer or preprocessor. ",
        button("Choose its folder", folderInstead, { class: "link prose" }),
      ),
  ];
}

async function upload(name, parts, status, closed) {
  const [body, sending] = [new FormData(), new AbortController()];
  let hasArrived = false;
  // The server finishes an upload that has arrived, so from then on its reply is awaited.
  closed.addEventListener("abort", () => hasArrived || sending.abort());

  function onProgress(sent, total) {
    hasArrived = sent === total;
    if (hasArrived)
      fill(status, h("progress"), muted("Checking and warming the model. This goes on if you close the dialog."));
    else
      fill(
        status,
        h("progress", { value: sent, max: total }),
        muted(`${bytes(sent)} of ${bytes(total)}. Close the dialog to stop.`),
      );
  }

  // Again, since a browser sends the whole body before it reads a refusal.
  await requireChange();
  for (const { part, file, name } of parts) body.append(part, file, name);
  const options = { body, onProgress, signal: sending.signal };
  return change("POST", `${modelPath(name)}?activate=false`, options).finally(() => fill(status));
}

async function offer(files, folder) {
  await requireChange();
  const models = modelsAmong(files, folder);
  if (!models.length)
    throw new Error(folder ? "It has no .onnx file, at its top or in onnx/." : "None of these files ends in .onnx.");
  if (models.length > 1 && !folder)
    throw new Error(`${models.length} of these files end in .onnx; choose one model, with its weights and samples.`);
  const [listed, status, onward] = [h("div"), h("div", { role: "status" }), wayOnward()];
  const picker = h(
    "select",
    { onchange: show },
    models.map(({ path }) => h("option", {}, path)),
  );
  const parts = () => partsOf(models[picker.selectedIndex], files, folder);

  function show() {
    fill(listed, listing(parts(), files.length - parts().length));
  }

  show();
  const uploaded = await askForVersion({
    title: `Upload ${folder ?? models[0].path}`,
    action: "Upload",
    done: "ready",
    suggested: suggestedName(models[0], folder),
    shown: shownModel(),
    above: [models.length > 1 && field("Model file", picker), listed],
    below: status,
    send: (name, closed) => upload(name, parts(), status, closed),
  });
  if (uploaded) onward(modelLink(uploaded.name));
}

async function receive(found, folder) {
  let what = folder;
  try {
    const files = await found;
    what ??= files.length === 1 ? files[0].path : `${files[0].path} and ${count(files.length - 1, "other file")}`;
    await offer(files, folder);
  } catch (error) {
    notify(`Failed: Upload ${what}`, [error.message]);
  }
}

const receiveFiles = (list) => list.length && receive([...list].map((file) => ({ file, path: file.name })));

export function chooseFiles() {
  const input = h("input", { type: "file", multiple: true, onchange: () => receiveFiles(input.files) });
  input.click();
}

export function chooseFolder() {
  function onchange() {
    const files = [...input.files].map((file) => ({ file, path: file.webkitRelativePath.replace(/^[^/]*\//, "") }));
    if (files.length) receive(files, files[0].file.webkitRelativePath.split("/")[0]);
  }
  const input = h("input", { type: "file", webkitdirectory: true, onchange });
  input.click();
}

export function acceptDrops() {
  const highlight = (isOn) => document.body.classList.toggle("dropping", isOn);
  const isFree = () => !document.querySelector("dialog[open]");
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    highlight(isFree() && !event.defaultPrevented);
    event.preventDefault();
  });
  addEventListener("dragleave", (event) => event.relatedTarget || highlight(false));
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    // A part of the page may have taken the files for itself.
    const isTaken = event.defaultPrevented;
    event.preventDefault();
    highlight(false);
    if (isTaken || !isFree()) return;
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry());
    const folder = entries.find((entry) => entry?.isDirectory);
    if (!folder) receiveFiles(event.dataTransfer.files);
    else if (entries.length === 1) receive(filesIn(folder), folder.name);
    else notify(`Failed: Upload ${folder.name}`, ["Drop one model's folder by itself, or only files."]);
  });
}

import { describe } from "./api.js";
import { closeDialogs } from "./dialogs.js";
import { button, fill, h, problem, row } from "./dom.js";
import { changeKey } from "./key.js";
import { livePage } from "./live.js";
import { modelHeader } from "./model_header.js";
import { modelsPage } from "./models.js";
import { loadRights, whyNoChange } from "./rights.js";
import { go } from "./routes.js";
import { acceptDrops, chooseFiles } from "./upload.js";
import { versionsPage } from "./versions.js";
import { Workbench } from "./workbench.js";

const main = document.getElementById("main");
let visit = new AbortController();
// Kept from one tab of a version to the next, with its layout and its forms.
let bench = null;
let drawnHash = null;
let drawnRights = null;

async function applyRights(signal) {
  const rights = await loadRights(signal);
  if (rights === drawnRights) return;
  bench?.close();
  [bench, drawnRights] = [null, rights];
  const why = whyNoChange();
  Object.assign(document.getElementById("upload"), { disabled: Boolean(why), title: why?.message ?? "" });
}

async function page([section, name, version, tab = "graph", linked], signal) {
  await applyRights(signal);
  if (section === "live") return livePage(signal, name);
  if (section !== "models" || !name) return modelsPage();
  const model = await describe(version ? `${name}:${version}` : name);
  if (!version) return [modelHeader(model, "versions"), await versionsPage(model)];
  signal.throwIfAborted();
  if (model.kind !== "onnx") tab = "try";
  if (bench?.ref !== `${model.name}:${model.version}` || bench.model.sha256 !== model.sha256) {
    bench?.close();
    bench = new Workbench(model);
  }
  bench.model = model;
  return [modelHeader(model, tab), bench.open(tab, linked)];
}

async function draw() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const parts = location.hash.split("/").slice(1);
  main.ariaBusy = "true";
  const content = await Promise.try(() => page(parts.map(decodeURIComponent), signal)).catch((error) =>
    h(
      "div",
      { class: "page" },
      problem(error),
      row(
        button("Try again", () => go()),
        h("a", { href: "#/" }, "All models"),
      ),
    ),
  );
  if (signal.aborted) return;
  const [focused, hadFocus] = [document.activeElement.id, main.contains(document.activeElement)];
  fill(main, content);
  main.ariaBusy = null;
  if (location.hash !== drawnHash) main.scrollTop = 0;
  drawnHash = location.hash;
  if (hadFocus) (document.getElementById(focused) ?? main).focus({ preventScroll: true });
  document.title = `${main.querySelector("h1")?.textContent ?? "Console"} · ortserve`;
  document.getElementById("to-live").ariaCurrent = parts[0] === "live" ? "page" : null;
  document.getElementById("to-models").ariaCurrent = parts[0] === "live" ? null : "page";
}

document.getElementById("upload").addEventListener("click", chooseFiles);
document.getElementById("key").addEventListener("click", () => changeKey());
// Only the browser's own event means that the user has left the page that a dialog was about.
addEventListener("hashchange", (event) => event.isTrusted && closeDialogs());
addEventListener("hashchange", draw);
acceptDrops();
draw();

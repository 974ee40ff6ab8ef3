import { describe } from "./api.js";
import { fill, h, problem } from "./dom.js";
import { askForKey } from "./key.js";
import { livePage } from "./live.js";
import { modelHeader } from "./model_header.js";
import { modelsPage } from "./models.js";
import { go } from "./routes.js";
import { acceptDrops, chooseFiles } from "./upload.js";
import { versionsPage } from "./versions.js";
import { Workbench } from "./workbench.js";

const main = document.getElementById("main");
let visit = new AbortController();
// Kept from one tab of a version to the next, with its layout and its forms.
let bench = null;

async function page([section, name, version, tab = "graph"], signal) {
  if (section === "live") return livePage(signal);
  if (section !== "models" || !name) return modelsPage();
  const model = await describe(version ? `${name}:${version}` : name);
  if (!version) return [modelHeader(model, "versions"), await versionsPage(model)];
  signal.throwIfAborted();
  if (bench?.ref !== `${model.name}:${model.version}`) {
    bench?.close();
    bench = new Workbench(model);
  }
  return [modelHeader(model, tab), bench.open(tab)];
}

async function draw() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const parts = location.hash.split("/").slice(1);
  const content = await Promise.try(() => page(parts.map(decodeURIComponent), signal)).catch((error) =>
    h("div", { class: "page" }, problem(error), h("p", {}, h("a", { href: "#/" }, "All models"))),
  );
  if (signal.aborted) return;
  const [focused, hadFocus] = [document.activeElement.id, main.contains(document.activeElement)];
  fill(main, content);
  if (hadFocus) (document.getElementById(focused) ?? main).focus();
  document.title = `${main.querySelector("h1")?.textContent ?? "Console"} · ortserve`;
  document.getElementById("to-live").ariaCurrent = parts[0] === "live" ? "page" : null;
  document.getElementById("to-models").ariaCurrent = parts[0] === "live" ? null : "page";
}

document.getElementById("upload").addEventListener("click", chooseFiles);
document.getElementById("key").addEventListener("click", async () => (await askForKey()) && go());
addEventListener("hashchange", draw);
acceptDrops();
draw();

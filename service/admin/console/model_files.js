// Which of the chosen files make up a model. Each is a `file` with its `path`, which in a folder starts below it.

const MODEL = /\.(onnx|onnxtxt|onnxtext)$/i;
// As in core/assets.py.
const CONFIGURATION =
  /^(config|tokenizer|tokenizer_config|special_tokens_map|preprocessor_config|modules|sentence_.*_config|config_sentence_transformers)\.json$/;
const PREPROCESSOR = /^(tokenizer|tokenizer_config|preprocessor_config)\.json$/;
// Of a sentence-transformers module, such as 1_Pooling.
const MODULE = /^\d+_\w+\/config\.json$/;
// What else lies in a model's folder, such as the same weights for other libraries.
const NO_WEIGHTS =
  /^\.|\.(json|txt|md|ya?ml|py|npz|png|jpe?g|model|safetensors|h5|msgpack|ot|pth?|gguf)$|^pytorch_model|^training_args|^LICENSE/i;

const folderOf = ({ path }) => path.slice(0, path.lastIndexOf("/") + 1);
const stemOf = ({ file }) => file.name.replace(/\.[^.]*$/, "");

/** The likeliest first. In a folder they lie at the top, or else in onnx/. */
export function modelsAmong(files, folder) {
  // A lone file goes as the model whatever its name, and the server says what it really is.
  if (files.length === 1 && !folder) return files;
  const within = (place) => files.filter((each) => folderOf(each) === place && /^[^.]/.test(each.file.name));
  const [top, exported] = ["", "onnx/"].map((place) => within(place).filter(({ path }) => MODEL.test(path)));
  const rank = (model) => (stemOf(model).toLowerCase() === "model" ? "" : model.path);
  return (top.length ? top : exported).toSorted((a, b) => rank(a).localeCompare(rank(b)));
}

/** The files to send with this model, each with its `part` of the upload and its `name` there. */
export function partsOf(model, files, folder) {
  const isBeside = (each) => folderOf(each) === folderOf(model);
  const isNear = (each) => !folderOf(each) || isBeside(each);
  const hasAssets = files.some((each) => isNear(each) && PREPROCESSOR.test(each.file.name));
  const rivals = files.filter((each) => each !== model && MODEL.test(each.path));

  function partOf(each) {
    const { path, file } = each;
    if (MODULE.test(path) || (isNear(each) && CONFIGURATION.test(file.name))) return hasAssets && "assets";
    if (!folder && /\.npz$/i.test(path)) return "samples";
    const isAnothers = rivals.some((rival) => path.startsWith(rival.path));
    return isBeside(each) && !isAnothers && !(folder && NO_WEIGHTS.test(file.name)) && "data";
  }

  const others = files
    .filter((each) => each !== model)
    .map((each) => ({ ...each, part: partOf(each), name: MODULE.test(each.path) ? each.path : each.file.name }))
    .filter(({ part }) => part)
    // Of two assets with one name, that at the top comes last and counts.
    .toSorted((a, b) => folderOf(b).length - folderOf(a).length);
  const distinct = [...new Map(others.map((each) => [each.name, each])).values()];
  return [{ ...model, part: "model", name: model.file.name }, ...distinct.sort((a, b) => a.name.localeCompare(b.name))];
}

export const suggestedName = (model, folder) =>
  (folder ?? stemOf(model)).replace(/[^A-Za-z0-9._-]+/g, "-").replace(/^[._-]+/, "");

/** The files of a dropped folder, down to those of its own folders. */
export async function filesIn(directory, above = "") {
  const [reader, found] = [directory.createReader(), []];
  for (;;) {
    const entries = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!entries.length) return found;
    for (const entry of entries) {
      const path = above + entry.name;
      if (entry.isFile) found.push({ path, file: await new Promise((resolve, reject) => entry.file(resolve, reject)) });
      else if (!above && !path.startsWith(".")) found.push(...(await filesIn(entry, `${path}/`)));
    }
  }
}

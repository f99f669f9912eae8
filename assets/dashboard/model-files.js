// Which of the files that were dropped or chosen make a model. It follows the server's choice
// (src/checkpoint/selection.rs), so that optimiser states and spare copies of the weights are never sent.

/** @import { Parcel } from "./upload.js" */
/** @typedef {{folder: string, file: File}} Found */

const ARCHIVE = /\.(tar|tar\.gz|tgz|tar\.zst|zip)$/i;
const WEIGHTS = /\.(safetensors|bin|pt|pth|gguf)$/i;
const NOT_WEIGHTS =
  /^(optim|scheduler|scaler|training_args|rng_state|random_states|mmproj|imatrix|openvino|value_head|non_lora_trainables)|optim_states/i;
const BESIDE_WEIGHTS = new Set([
  "config.json",
  "adapter_config.json",
  "quantize_config.json",
  "quant_config.json",
  "tokenizer.json",
  "tokenizer_config.json",
  "tokenizer.model",
  "vocab.json",
  "vocab.txt",
  "merges.txt",
  "added_tokens.json",
  "special_tokens_map.json",
  "README.md",
]);

/** @param {string} name */
const isLitter = (name) => name.startsWith("._") || ["__MACOSX", ".git", ".cache", ".no_exist"].includes(name);
/** @param {File} file */
const isWeights = ({ name }) => WEIGHTS.test(name) && !NOT_WEIGHTS.test(name);
/** @param {File} file */
const isWholeWeights = (file) => isWeights(file) && !file.name.startsWith("adapter_model.");
/** @param {File} file */
const marksModel = (file) =>
  /^(adapter_)?config\.json$/.test(file.name) || (isWeights(file) && /gguf$/i.test(file.name));

/**
 * @param {Found[]} found
 * @returns {Parcel}
 */
export function modelFiles(found) {
  const [first] = found;
  if (first && found.length === 1 && ARCHIVE.test(first.file.name))
    return { name: first.file.name, files: [first.file] };

  const clean = found.filter(({ folder, file }) => ![...folder.split("/"), file.name].some(isLitter));
  const folder = modelFolder(clean);
  const beside = clean.filter((entry) => entry.folder === folder).map(({ file }) => file);
  const hasSafetensors =
    beside.some(({ name }) => name === "config.json") &&
    beside.some((file) => isWholeWeights(file) && /safetensors$/i.test(file.name));
  const files = beside.filter((file) => {
    if (hasSafetensors && isWholeWeights(file)) return /safetensors$/i.test(file.name);
    return isWeights(file) || BESIDE_WEIGHTS.has(file.name) || /\.(index\.json|tiktoken)$/.test(file.name);
  });
  const weights = files.find(isWeights);
  if (!weights) throw new Error("There are no weights here: no .safetensors, .bin, .pt, .pth or .gguf file.");
  return { name: folder.split("/").at(-1) || weights.name, files };
}

/** @param {Found[]} found The model is in the shallowest folder with a config or a GGUF. */
function modelFolder(found) {
  /** @param {string} folder */
  const depth = (folder) => folder.split("/").filter(Boolean).length;
  const folders = [...new Set(found.filter(({ file }) => marksModel(file)).map(({ folder }) => folder))];
  const least = Math.min(...folders.map(depth));
  const [only, ...rivals] = folders.filter((folder) => depth(folder) === least);
  if (only === undefined)
    throw new Error("There is no config.json or .gguf file here. Choose the model's whole folder.");
  if (rivals.length > 0)
    throw new Error(`There are several models here, such as ${only} and ${rivals[0]}. Choose one.`);
  return only;
}

/** @param {Iterable<File>} files From a file input. */
export const chosen = (files) =>
  [...files].map((file) => ({ folder: file.webkitRelativePath.split("/").slice(0, -1).join("/"), file }));

/** @param {DataTransfer} transfer It must be read before the drop's handler returns. */
export async function dropped(transfer) {
  const entries = [...transfer.items].flatMap((item) => item.webkitGetAsEntry() ?? []);
  if (!entries.some((entry) => entry.isDirectory)) return chosen(transfer.files);
  return (await Promise.all(entries.map(walk))).flat();
}

/**
 * @param {FileSystemEntry} entry
 * @returns {Promise<Found[]>}
 */
async function walk(entry) {
  if (isLitter(entry.name)) return [];
  if (entry.isFile) {
    /** @type {File} */
    const file = await new Promise((resolve, reject) =>
      /** @type {FileSystemFileEntry} */ (entry).file(resolve, reject),
    );
    return [{ folder: entry.fullPath.split("/").slice(1, -1).join("/"), file }];
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  const found = [];
  // A reader gives a folder's entries a batch at a time.
  for (;;) {
    /** @type {FileSystemEntry[]} */
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (batch.length === 0) return found.flat();
    found.push(...(await Promise.all(batch.map(walk))));
  }
}

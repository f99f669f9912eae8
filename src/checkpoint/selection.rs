//! Which of the files in a folder, an archive or a Hub repository make the model.
//!
//! The choice is part of a model's identity: the digest covers exactly these files.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use itertools::Itertools;
use serde_json::Value;

use super::{
    ModelFiles, SourceFile,
    container::Container,
    files::{
        ADAPTER_CONFIG, ADDED_TOKENS, CARD, CONFIG, MERGES, PACKING_CONFIGS, SPECIAL_TOKENS, TOKENIZER,
        TOKENIZER_CONFIG, TOKENIZER_MODEL, VOCAB, WORD_PIECES,
    },
    packing::Packing,
};
use crate::domain::{Result, ensure, fail};

pub type Listing = BTreeSet<String>;

/// The forms of a tokenizer, most exact first, beside `*.tiktoken`.
const TOKENIZERS: [&[&str]; 4] = [&[TOKENIZER], &[TOKENIZER_MODEL], &[VOCAB, MERGES], &[WORD_PIECES]];

/// What trainers and converters leave beside the weights, by the start of the name.
const NOT_WEIGHTS: [&str; 11] = [
    "optim",
    "scheduler",
    "scaler",
    "training_args",
    "rng_state",
    "random_states",
    "mmproj",
    "imatrix",
    "openvino",
    "value_head",
    "non_lora_trainables",
];

/// Weights in packings that are not read, by the end of the file's name.
const OTHER_FORMATS: [(&str, &str); 12] = [
    (".onnx", "ONNX"),
    (".h5", "Keras"),
    (".keras", "Keras"),
    (".msgpack", "Flax"),
    (".tflite", "TensorFlow Lite"),
    (".npz", "NumPy"),
    (".nemo", "NeMo"),
    (".engine", "TensorRT"),
    (".ckpt", "a trainer's own checkpoint"),
    (".distcp", "a distributed PyTorch checkpoint"),
    ("openvino_model.bin", "OpenVINO"),
    ("params.json", "the config of Meta's or Mistral's own layout"),
];

fn is_litter(path: &str) -> bool {
    path.split('/').any(|part| part.starts_with("._") || part == "__MACOSX" || part == ".git" || part == ".cache")
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn container(path: &str) -> Option<Container> {
    let name = file_name(path).to_ascii_lowercase();
    let is_other = NOT_WEIGHTS.iter().any(|start| name.starts_with(start)) || name.contains("optim_states");
    Container::of(&name).filter(|_| !is_litter(path) && !is_other)
}

fn is_adapter(name: &str) -> bool {
    name.starts_with("adapter_model.")
}

/// Whether a file of an upload could be part of a model.
pub fn worth_keeping(path: &str) -> bool {
    let name = file_name(path);
    let mut known = TOKENIZERS.concat().into_iter().chain(PACKING_CONFIGS).chain([
        CONFIG,
        ADAPTER_CONFIG,
        TOKENIZER_CONFIG,
        ADDED_TOKENS,
        SPECIAL_TOKENS,
        CARD,
    ]);
    // A Hub cache keeps its files under their hashes, and links to them.
    let is_blob = path.strip_suffix(name).is_some_and(|folder| folder.ends_with("blobs/"));
    let by_name = known.contains(&name) || name.ends_with(".index.json") || name.ends_with(".tiktoken");
    !is_litter(path) && (by_name || is_blob || container(name).is_some())
}

/// The folder of an archive that holds the model, with its final slash: the shallowest with a config or a GGUF.
pub fn model_folder<'a>(paths: impl IntoIterator<Item = &'a str>) -> Result<&'a str> {
    let paths = paths.into_iter().filter(|path| !is_litter(path) && !path.contains(".no_exist/")).collect_vec();
    let folder_of = |path: &'a str| &path[..path.len() - file_name(path).len()];
    let depth = |folder: &&str| folder.matches('/').count();
    let marks =
        |path: &&&str| [CONFIG, ADAPTER_CONFIG].contains(&file_name(path)) || container(path) == Some(Container::Gguf);
    match paths.iter().filter(marks).map(|path| folder_of(path)).unique().min_set_by_key(depth).as_slice() {
        [] => Ok(paths.iter().map(|path| folder_of(path)).min_by_key(depth).unwrap_or("")),
        [only] => Ok(only),
        several => fail!(BadUpload, "the upload holds several models ({}); send one at a time", several.join(", ")),
    }
}

/// For `NAME-00002-of-00003.END`: what all the shards of its set share, and their number.
fn shard_set(name: &str) -> Option<(&str, usize)> {
    let (start, end) = name.rsplit_once("-of-")?;
    Some((start.rsplit_once('-')?.0, end.split('.').next()?.parse().ok()?))
}

/// The names in a listing that make one model with the GGUF `name`.
pub fn gguf_parts(listing: &Listing, name: &str) -> Listing {
    let together =
        |other: &&String| *other == name || (shard_set(name).is_some() && shard_set(other) == shard_set(name));
    listing.iter().filter(|other| container(other) == Some(Container::Gguf)).filter(together).cloned().collect()
}

/// As in transformers, a Hub repository that holds an adapter is that adapter over the base that it names.
pub fn as_on_the_hub(mut listing: Listing) -> Listing {
    if listing.contains(ADAPTER_CONFIG) && listing.iter().any(|name| is_adapter(name)) {
        listing.retain(|name| is_adapter(name) || container(name).is_none());
    }
    listing
}

struct Selector<'a, F> {
    listing: &'a Listing,
    fetch: F,
    files: ModelFiles,
}

/// Picks the model's files from a listing. `fetch` makes a listed file available on this machine.
pub fn select(listing: &Listing, fetch: impl FnMut(&str) -> Result<PathBuf>) -> Result<ModelFiles> {
    let mut selector = Selector { listing, fetch, files: ModelFiles::default() };
    let (adapters, weights): (Vec<&str>, Vec<&str>) =
        listing.iter().map(String::as_str).filter(|name| container(name).is_some()).partition(|name| is_adapter(name));
    let adapter = adapters.into_iter().min_by_key(|name| container(name)).filter(|_| listing.contains(ADAPTER_CONFIG));
    // As in transformers, safetensors come before pickles. A GGUF needs no config, and beside an adapter is an export.
    let usable = |kind: &Container| if *kind == Container::Gguf { adapter.is_none() } else { listing.contains(CONFIG) };
    let kind = weights.iter().filter_map(|name| container(name)).filter(usable).min();
    if let Some(name) = adapter {
        selector.add(ADAPTER_CONFIG)?;
        selector.files.adapter = vec![selector.add(name)?];
    }
    match kind {
        Some(kind) => {
            selector.add_weights(kind, weights.into_iter().filter(|name| container(name) == Some(kind)).collect())?
        }
        None if adapter.is_some() => {}
        None => refuse(listing)?,
    }
    if kind != Some(Container::Gguf) {
        selector.add_tokenizer()?;
    }
    if listing.contains(CARD) {
        selector.files.card = (selector.fetch)(CARD).and_then(|path| SourceFile::open(CARD, &path)).ok().map(Arc::new);
    }
    Ok(selector.files)
}

/// Says why a listing holds no model.
fn refuse(listing: &Listing) -> Result<()> {
    for (ending, format) in OTHER_FORMATS {
        if let Some(name) = listing.iter().find(|name| name.ends_with(ending)) {
            fail!(UnsupportedFormat, "{name} is {format}, which is not supported; save the model with save_pretrained");
        }
    }
    ensure!(
        !listing.contains(ADAPTER_CONFIG),
        MissingFile,
        "there is an {ADAPTER_CONFIG} but no adapter_model.safetensors"
    );
    ensure!(listing.contains(CONFIG), MissingFile, "there is no {CONFIG}; name or send the model's whole folder");
    if let Some(index) = listing.iter().find(|name| name.ends_with(".index.json")) {
        fail!(MissingFile, "there is a {index}, but none of its shards")
    }
    fail!(MissingFile, "there is no model.safetensors, nor any other file of weights")
}

impl<F: FnMut(&str) -> Result<PathBuf>> Selector<'_, F> {
    fn add(&mut self, name: &str) -> Result<Arc<SourceFile>> {
        let file = Arc::new(SourceFile::open(name, &(self.fetch)(name)?)?);
        self.files.by_name.insert(name.into(), file.clone());
        Ok(file)
    }

    fn add_listed<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let listing = self.listing;
        names.into_iter().filter(|name| listing.contains(*name)).try_for_each(|name| self.add(name).map(drop))
    }

    fn add_tokenizer(&mut self) -> Result<()> {
        let tiktoken = self.listing.iter().find(|name| name.ends_with(".tiktoken")).map(|name| vec![name.as_str()]);
        let form = TOKENIZERS.iter().find(|form| self.listing.contains(form[0])).map(|form| form.to_vec()).or(tiktoken);
        let extras =
            if self.listing.contains(TOKENIZER) || form.is_none() { &[][..] } else { &[ADDED_TOKENS, SPECIAL_TOKENS] };
        self.add_listed(form.into_iter().flatten().chain([TOKENIZER_CONFIG]).chain(extras.iter().copied()))
    }

    fn add_weights(&mut self, kind: Container, found: Vec<&str>) -> Result<()> {
        let whole = if kind == Container::Safetensors { "model.safetensors" } else { "pytorch_model.bin" };
        let index = format!("{whole}.index.json");
        let mut indexed = None;
        if kind != Container::Gguf {
            self.add(CONFIG)?;
            if self.files.packing_settings()?.is_null() {
                self.add_listed(PACKING_CONFIGS)?;
            }
            // Refuse an unknown packing before fetching gigabytes of it.
            Packing::read(self.files.packing_settings()?)?;
            if self.listing.contains(&index) && !found.contains(&whole) {
                self.add(&index)?;
                indexed = Some(shards(&index, &self.files.json(&index)?)?);
            }
        }
        let missing = indexed.iter().flatten().find(|name| !self.listing.contains(*name));
        let chosen = match (&indexed, missing) {
            (Some(named), None) => named.iter().map(String::as_str).collect(),
            // A converter that shards anew often copies the old index along.
            (Some(named), Some(missing)) => match one_set(whole, found) {
                Ok(set) if set.iter().all(|name| !named.contains(*name)) => set,
                _ => fail!(MissingFile, "{index} names the shard {missing}, which is missing"),
            },
            (None, _) => one_set(whole, found)?,
        };
        self.files.weights = chosen.into_iter().map(|name| self.add(name)).try_collect()?;
        Ok(())
    }
}

fn shards(name: &str, index: &Value) -> Result<Listing> {
    let Some(map) = index["weight_map"].as_object() else { fail!(BadCheckpoint, "{name} has no weight_map") };
    let shards: BTreeSet<&str> = map.values().filter_map(Value::as_str).collect();
    if let Some(shard) = shards.iter().find(|shard| container(shard).is_none() || shard.contains(['/', '\\'])) {
        fail!(BadCheckpoint, "{name} names {shard:.200}, which is not a file of weights beside it");
    }
    ensure!(!shards.is_empty(), BadCheckpoint, "{name} names no shard");
    Ok(shards.into_iter().map(Into::into).collect())
}

/// The file `whole`, or else the only weights, or else the numbered shards of one set.
fn one_set<'a>(whole: &'a str, found: Vec<&'a str>) -> Result<Vec<&'a str>> {
    if found.contains(&whole) {
        let is_rival = |name: &&&str| shard_set(name).is_some_and(|(start, _)| whole.split('.').next() == Some(start));
        if let Some(rival) = found.iter().find(is_rival) {
            fail!(BadCheckpoint, "there are two sets of weights, {whole} and {rival}; remove the stale one");
        }
        return Ok(vec![whole]);
    }
    match found.iter().map(|name| shard_set(name)).all_equal_value() {
        Ok(Some((start, count))) if count != found.len() => {
            fail!(MissingFile, "only {} of the {count} shards of {start} are there; fetch the others", found.len())
        }
        Ok(set) if set.is_some() || found.len() == 1 => Ok(found),
        _ => fail!(
            BadCheckpoint,
            "there are several sets of weights ({}) and no index to choose between them; keep one, or name one GGUF file",
            found.iter().take(6).join(", ")
        ),
    }
}

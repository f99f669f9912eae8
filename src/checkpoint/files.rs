//! Which of the files in a folder, an archive or a Hub repository make the model.
//!
//! The choice is part of a model's identity: the digest covers exactly these files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use itertools::Itertools;
use serde_json::Value;

use super::SourceFile;
use crate::domain::{Code, Result, ensure, fail};

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The most that a config, index or tokenizer may take. Real tokenizers reach 35 MB.
const MAX_SMALL_FILE: u64 = 128 << 20;

/// Weights in packings that are not read, by the end of the file's name.
const OTHER_FORMATS: &[(&str, &str)] = &[
    ("adapter_config.json", "a LoRA adapter"),
    (".gguf", "GGUF"),
    (".bin", "a PyTorch pickle"),
    (".pt", "a PyTorch pickle"),
    (".pth", "a PyTorch pickle"),
    (".onnx", "ONNX"),
    (".h5", "Keras"),
    (".msgpack", "Flax"),
];

fn is_litter(path: &str) -> bool {
    path.split('/').any(|part| part.starts_with("._") || part == "__MACOSX" || part == ".git")
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") && !is_litter(name)
}

/// Whether a file of an upload could be part of a model.
pub fn worth_keeping(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    !is_litter(path) && (is_weights(name) || [CONFIG, TOKENIZER, TOKENIZER_CONFIG, INDEX].contains(&name))
}

/// The folder of an archive that holds the model, with its final slash: the shallowest with a config.
pub fn model_folder<'a>(paths: impl IntoIterator<Item = &'a str>) -> Result<&'a str> {
    let paths = paths.into_iter().filter(|path| !is_litter(path)).collect_vec();
    let folder_of = |path: &'a str| &path[..path.rfind('/').map_or(0, |slash| slash + 1)];
    let depth = |folder: &&str| folder.matches('/').count();
    let configured = paths.iter().filter(|path| path.strip_prefix(folder_of(path)) == Some(CONFIG));
    match configured.map(|path| folder_of(path)).min_set_by_key(depth).as_slice() {
        [] => Ok(paths.iter().map(|path| folder_of(path)).min_by_key(depth).unwrap_or("")),
        [only] => Ok(only),
        several => fail!(BadUpload, "the upload holds several models ({}); send one at a time", several.join(", ")),
    }
}

/// Picks the model's files from a listing. `fetch` makes a listed file available on this machine.
pub fn select(listing: &BTreeSet<String>, mut fetch: impl FnMut(&str) -> Result<PathBuf>) -> Result<ModelFiles> {
    if !listing.iter().any(|name| is_weights(name)) || !listing.contains(CONFIG) {
        refuse_other_formats(listing)?;
    }
    ensure!(listing.contains(CONFIG), MissingFile, "there is no {CONFIG}; name or send the model's whole folder");
    let mut files = ModelFiles(BTreeMap::new());
    let mut add = |files: &mut ModelFiles, name: &str| -> Result<()> {
        files.0.insert(name.into(), Arc::new(SourceFile::open(name, &fetch(name)?)?));
        Ok(())
    };
    add(&mut files, CONFIG)?;
    // Refuse an unknown architecture before fetching gigabytes of it.
    super::Spec::read(&files.json(CONFIG)?)?;
    let weights = if listing.contains(INDEX) && !listing.contains(WEIGHTS) {
        add(&mut files, INDEX)?;
        shards(&files.json(INDEX)?, listing)?
    } else {
        unindexed_weights(listing)?
    };
    let extras = [TOKENIZER, TOKENIZER_CONFIG].into_iter().filter(|name| listing.contains(*name));
    for name in extras.chain(weights.iter().map(String::as_str)) {
        add(&mut files, name)?;
    }
    Ok(files)
}

fn refuse_other_formats(listing: &BTreeSet<String>) -> Result<()> {
    for (ending, format) in OTHER_FORMATS {
        if let Some(name) = listing.iter().find(|name| name.ends_with(ending) && *name != "training_args.bin") {
            fail!(UnsupportedFormat, "{name} is {format}, which is not supported; save the whole model as safetensors");
        }
    }
    Ok(())
}

fn shards(index: &Value, listing: &BTreeSet<String>) -> Result<Vec<String>> {
    let Some(map) = index["weight_map"].as_object() else { fail!(BadCheckpoint, "{INDEX} has no weight_map") };
    let names: BTreeSet<&str> = map.values().filter_map(Value::as_str).collect();
    for name in &names {
        ensure!(
            is_weights(name) && !name.contains('/'),
            BadCheckpoint,
            "{INDEX} names {name:?}, which is not a safetensors file beside it"
        );
        ensure!(listing.contains(*name), MissingFile, "{INDEX} names the shard {name}, which is missing");
    }
    Ok(names.into_iter().map(Into::into).collect())
}

/// `model.safetensors`, or else the only weights, or else the numbered shards of one set.
fn unindexed_weights(listing: &BTreeSet<String>) -> Result<Vec<String>> {
    let found = listing.iter().filter(|name| is_weights(name)).cloned().collect_vec();
    ensure!(!found.is_empty(), MissingFile, "there is no {WEIGHTS}, nor any other safetensors file");
    let shard_set = |name: &String| {
        let (start, total) = name.rsplit_once("-of-")?;
        Some((start.rsplit_once('-')?.0.to_owned(), total.to_owned()))
    };
    if listing.contains(WEIGHTS) {
        let rival = found.iter().find(|name| name.starts_with("model-") && shard_set(name).is_some());
        if let Some(rival) = rival {
            fail!(BadCheckpoint, "there are two sets of weights, {WEIGHTS} and {rival}; remove the stale one");
        }
        return Ok(vec![WEIGHTS.into()]);
    }
    ensure!(
        found.len() == 1 || matches!(found.iter().map(shard_set).all_equal_value(), Ok(Some(_))),
        BadCheckpoint,
        "there are several sets of weights ({}) and no {INDEX} to choose between them",
        found.iter().take(4).join(", ")
    );
    Ok(found)
}

/// The open files of one model, by name.
#[derive(Clone)]
pub struct ModelFiles(BTreeMap<String, Arc<SourceFile>>);

impl ModelFiles {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<SourceFile>> {
        self.0.values()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.iter().try_for_each(|file| file.check_unchanged())
    }

    pub(super) fn weights(&self) -> impl Iterator<Item = &Arc<SourceFile>> {
        self.iter().filter(|file| is_weights(&file.name))
    }

    pub(super) fn small(&self, name: &str) -> Result<String> {
        let Some(file) = self.0.get(name) else { fail!(MissingFile, "there is no {name}; put it beside the weights") };
        ensure!(file.size() <= MAX_SMALL_FILE, TooLarge, "{name} is over the limit of {} MiB", MAX_SMALL_FILE >> 20);
        let bytes = file.read(0, file.size() as usize)?;
        refuse_lfs_pointer(name, &bytes)?;
        let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!damaged, BadCheckpoint, "{name} is not UTF-8 text");
        Ok(text.into_owned())
    }

    pub(super) fn json(&self, name: &str) -> Result<Value> {
        serde_json::from_str(&self.small(name)?)
            .map_err(|error| Code::BadCheckpoint.because(format!("{name} is not valid JSON: {error}")))
    }
}

pub(super) fn refuse_lfs_pointer(name: &str, start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        BadCheckpoint,
        "{name} is a Git LFS pointer, not the file itself; run `git lfs pull`"
    );
    Ok(())
}

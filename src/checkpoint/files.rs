//! The open files of one model.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use regex::{Captures, Regex};
use serde_json::Value;

use super::{SourceFile, adapter::AdapterConfig};
use crate::domain::{Code, Result, ensure, fail};

pub const CONFIG: &str = "config.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// Where older GPTQ and AWQ tools keep their settings.
pub const PACKING_CONFIGS: [&str; 2] = ["quantize_config.json", "quant_config.json"];
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const TOKENIZER_MODEL: &str = "tokenizer.model";
pub const VOCAB: &str = "vocab.json";
pub const MERGES: &str = "merges.txt";
pub const WORD_PIECES: &str = "vocab.txt";
pub const CARD: &str = "README.md";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";

/// The most that a tokenizer may take. Real ones reach 35 MB.
const MAX_SMALL_FILE: u64 = 128 << 20;

/// The most that a config or an index may take. Real ones reach 14 MB, and parsing takes many times that.
const MAX_JSON_FILE: u64 = 24 << 20;

#[derive(Clone, Default)]
pub struct ModelFiles {
    pub(super) by_name: BTreeMap<String, Arc<SourceFile>>,
    pub(super) weights: Vec<Arc<SourceFile>>,
    pub(super) adapter: Vec<Arc<SourceFile>>,
    /// It is no part of the model's identity.
    pub card: Option<Arc<SourceFile>>,
    /// The files of the model that an adapter changes, where they are not beside it.
    base: Option<Arc<Self>>,
}

impl ModelFiles {
    /// Its own files, without a base's.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<SourceFile>> {
        self.by_name.values()
    }

    /// Every file that the model is read from.
    pub fn with_base(&self) -> impl Iterator<Item = &Arc<SourceFile>> {
        self.iter().chain(self.base.iter().flat_map(|base| base.iter()))
    }

    pub fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.with_base().try_for_each(|file| file.check_unchanged())
    }

    /// For an adapter that came without its base: what it calls the base, and the Hub revision if it gives one.
    pub fn wanted_base(&self) -> Result<Option<(String, Option<String>)>> {
        if self.adapter.is_empty() {
            return Ok(None);
        }
        let config = AdapterConfig::read(self)?;
        match (
            config.base_model_name_or_path.filter(|name| !["", ".", "./"].contains(&name.as_str())),
            self.weights.first(),
        ) {
            // Unsloth once wrote its own name as the revision.
            (Some(name), None) => Ok(Some((name, config.revision.filter(|revision| revision != "unsloth")))),
            (None, Some(_)) => Ok(None),
            (None, None) => fail!(MissingFile, "{ADAPTER_CONFIG} names no base model; give base_model_name_or_path"),
            (Some(_), Some(whole)) => fail!(
                BadCheckpoint,
                "there are two sets of weights, an adapter and {}. If the adapter is merged into it, remove {ADAPTER_CONFIG}; if it is the adapter's base, set base_model_name_or_path to \".\"",
                whole.name
            ),
        }
    }

    pub fn over(self, base: &Self) -> Result<Self> {
        ensure!(
            base.adapter.is_empty(),
            UnsupportedFormat,
            "the adapter's base is itself an adapter; merge that one first"
        );
        Ok(Self { base: Some(Arc::new(base.clone())), ..self })
    }

    /// The files that hold the config and the weights.
    pub(super) fn body(&self) -> &Self {
        self.base.as_deref().unwrap_or(self)
    }

    fn limited(&self, name: &str, limit: u64) -> Result<Vec<u8>> {
        let Some(file) = self.by_name.get(name) else {
            fail!(MissingFile, "there is no {name}; put it beside the weights")
        };
        ensure!(file.size() <= limit, TooLarge, "{name} is over the limit of {} MiB", limit >> 20);
        let bytes = file.read(0, file.size() as usize)?;
        refuse_lfs_pointer(name, &bytes).map(|()| bytes)
    }

    pub(super) fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        self.limited(name, MAX_SMALL_FILE)
    }

    pub(super) fn text(&self, name: &str) -> Result<String> {
        decode(name, &self.bytes(name)?).map(Cow::into_owned)
    }

    /// Python writes `Infinity` and `NaN` bare. They are read as transformers 5 writes them: `{"__float__": "NaN"}`.
    pub(super) fn json(&self, name: &str) -> Result<Value> {
        static BARE: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("the pattern is valid"));
        let bytes = self.limited(name, MAX_JSON_FILE)?;
        let text = decode(name, &bytes)?;
        let quote = |found: &Captures<'_>| {
            found.get(1).map_or_else(|| found[0].into(), |bare| format!(r#"{{"__float__": "{}"}}"#, bare.as_str()))
        };
        serde_json::from_str(&text)
            .or_else(|_| serde_json::from_str(&BARE.replace_all(&text, quote)))
            .map_err(|error| Code::BadCheckpoint.because(format!("{name} is not valid JSON: {error}")))
    }

    /// config.json, or null where a GGUF stands in for it.
    pub(super) fn config(&self) -> Result<Value> {
        if self.has(CONFIG) { self.json(CONFIG) } else { Ok(Value::Null) }
    }

    /// How the weights are packed, or null. MLX's own key is the fuller one.
    pub(super) fn packing_settings(&self) -> Result<Value> {
        let config = self.config()?;
        let own = [
            &config["quantization"],
            &config["quantization_config"],
            &config["compression_config"],
            &config["text_config"]["quantization_config"],
        ];
        match (
            own.into_iter().find(|settings| settings.is_object()),
            PACKING_CONFIGS.iter().find(|name| self.has(name)),
        ) {
            (Some(settings), _) => Ok(settings.clone()),
            (None, Some(name)) => self.json(name),
            (None, None) => Ok(Value::Null),
        }
    }
}

fn decode<'a>(name: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>> {
    let (text, _, damaged) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!damaged, BadCheckpoint, "{name} is not UTF-8 text");
    Ok(text)
}

pub(super) fn refuse_lfs_pointer(name: &str, start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        BadCheckpoint,
        "{name} is a Git LFS pointer, not the file itself; run `git lfs pull`"
    );
    Ok(())
}

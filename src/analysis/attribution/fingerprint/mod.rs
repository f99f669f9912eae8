//! What is kept of a reference so that suspects can be matched without its weights.
//!
//! | Tensors | Hold | Since |
//! | --- | --- | --- |
//! | `neurons.LAYER.index`, `.input`, `.output` | The sampled neurons and their responses, a column a word | 1 |
//! | `alignment.embeddings` | The common words' embedding rows, up to scale | 1 |
//! | `neurons.LAYER.reads`, `.writes` | The sampled neurons' own weights, each up to scale | 2 |
//! | `head.rows` | The drawn words' rows of the output head, times the final norm's gain | 2 |
//! | `patches.LAYER.NAME` | A patch of each matrix; the layer after the last is the embedding and the head | 2 |
//! | `attention.LAYER` | The attention sketch | 2 |

mod check;
mod compute;

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    attention_sketch,
    patches::{Patch, Patches},
    responses::{NeuronRows, Responses, WordRows},
};
use crate::{
    analysis::bundle::Bundle,
    checkpoint::{Checkpoint, NormKind, Outline},
    domain::{Digest, Progress, Result, Rows, ensure},
};

pub const FINGERPRINT_VERSION: u32 = 2;

/// Words are drawn from this many of the commonest.
pub const COMMON_WORDS: usize = 4096;

#[derive(Serialize, Deserialize)]
struct Description {
    version: u32,
    model: Digest,
    seed: Digest,
    outline: Outline,
    neurons: NeuronSection,
    alignment: AlignmentSection,
    /// The shapes of the patches' matrices, a map a layer.
    #[serde(default)]
    patches: Vec<BTreeMap<String, (usize, usize)>>,
    /// Of every weight, by a name that no packaging changes.
    #[serde(default)]
    checksums: BTreeMap<String, u32>,
    /// Whether only the embedding and the MLPs could be read.
    #[serde(default)]
    recognised: bool,
}

#[derive(Serialize, Deserialize)]
struct NeuronSection {
    /// In the order drawn.
    words: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct AlignmentSection {
    /// Commonest first.
    words: Vec<String>,
    scale: f32,
}

pub struct Fingerprint {
    file: Bundle<Description>,
    columns: HashMap<String, usize>,
}

impl Fingerprint {
    pub fn read(bytes: Bytes) -> Result<Self> {
        Self::new(Bundle::read(bytes)?)
    }

    /// Leaves the tensors in their file, since a search of a large library reads little of each.
    pub fn open(path: std::path::PathBuf) -> Result<Self> {
        Self::new(Bundle::open(path)?)
    }

    fn new(file: Bundle<Description>) -> Result<Self> {
        let version = file.description.version;
        ensure!(
            (1..=FINGERPRINT_VERSION).contains(&version),
            UnsupportedFormat,
            "a fingerprint has version {version}; upgrade Forebear to read it"
        );
        let columns = file.description.neurons.words.iter().cloned().zip(0..).collect();
        Ok(Self { file, columns })
    }

    pub fn bytes(&self) -> usize {
        self.file.bytes()
    }

    pub fn version(&self) -> u32 {
        self.file.description.version
    }

    /// The digest of the model that it was made from.
    pub fn model(&self) -> Digest {
        self.file.description.model
    }

    pub fn outline(&self) -> &Outline {
        &self.file.description.outline
    }

    pub(super) fn words(&self) -> &[String] {
        &self.file.description.neurons.words
    }

    pub(super) fn column(&self, word: &str) -> Option<usize> {
        self.columns.get(word).copied()
    }

    /// The indices of a layer's sampled neurons.
    pub(super) fn neurons(&self, layer: usize) -> Result<Vec<u32>> {
        self.file.indices(&format!("neurons.{layer}.index"))
    }

    /// The responses of a layer's first `count` sampled neurons to the words in `columns`.
    ///
    /// The stored output is already free of the input over all stored words. Freeing it again over
    /// these gives what the raw response would, since either way only multiples of the input go.
    pub(super) fn responses(&self, layer: usize, count: usize, columns: &[usize]) -> Result<Responses> {
        let side = |side: &str| -> Result<Rows> {
            let stored = self.file.first_rows(&format!("neurons.{layer}.{side}"), count)?;
            Ok(Rows::new(
                stored.iter().flat_map(|row| columns.iter().map(|&column| row[column])).collect(),
                columns.len(),
            ))
        };
        Ok(Responses::new(side("input")?, side("output")?))
    }

    /// Whether it has what version 2 added.
    pub fn has_rows(&self) -> bool {
        self.version() >= 2
    }

    pub(super) fn rows(&self, layer: usize, count: usize) -> Result<NeuronRows> {
        let side = |side: &str| self.file.first_rows(&format!("neurons.{layer}.{side}"), count);
        Ok(NeuronRows { reads: side("reads")?, writes: side("writes")? })
    }

    pub(super) fn has_head(&self) -> bool {
        self.file.has("head.rows")
    }

    /// They were centred, if at all, before they were stored.
    pub(super) fn head(&self, columns: &[usize]) -> Result<WordRows> {
        Ok(WordRows::new(self.file.rows("head.rows", columns.iter().copied())?, NormKind::Rms))
    }

    pub(super) fn common_words(&self) -> &[String] {
        &self.file.description.alignment.words
    }

    /// Of the common words at these places, up to scale.
    pub(super) fn embedding_rows(&self, places: &[usize]) -> Result<Rows> {
        self.file.rows("alignment.embeddings", places.iter().copied())
    }

    pub(super) fn patches(&self, layer: usize) -> Result<Patches> {
        let shapes = self.file.description.patches.get(layer).into_iter().flatten();
        shapes
            .map(|(name, &shape)| {
                Ok((name.clone(), Patch { shape, values: self.file.matrix(&format!("patches.{layer}.{name}"))? }))
            })
            .collect()
    }

    pub(super) fn sketch_words(&self) -> &[String] {
        &self.common_words()[..self.common_words().len().min(attention_sketch::WORDS)]
    }

    pub(super) fn sketch(&self, layer: usize) -> Result<Option<Vec<f32>>> {
        let name = format!("attention.{layer}");
        self.file.has(&name).then(|| Ok(self.file.matrix(&name)?.into_values())).transpose()
    }

    /// Whether every weight that can be compared is the same, to the precision of bf16.
    pub(super) fn holds_the_weights_of(&self, suspect: &Checkpoint, progress: &Progress) -> Result<bool> {
        let (ours, Description { checksums: theirs, outline, recognised, .. }) =
            (suspect.checksums(progress)?, &self.file.description);
        let (partial, resized) =
            (*recognised || suspect.spec.recognised, outline.vocabulary != suspect.outline().vocabulary);
        let same = |name: &String| match (ours.get(name), theirs.get(name)) {
            _ if resized && matches!(name.as_str(), "embedding" | "head") => true,
            (Some(ours), Some(theirs)) => ours == theirs,
            // A bias of zeros is no bias.
            (ours, theirs) => partial || ours.or(theirs) == Some(&0),
        };
        Ok(ours.keys().chain(theirs.keys()).all(same))
    }
}

//! Turns a Hub id, a folder or an upload into named tensors, a spec and a tokenizer.

mod adapter;
mod architecture;
pub mod archive;
mod card;
mod container;
mod files;
pub mod folder;
pub mod hub;
mod packing;
mod precision;
mod selection;
mod source_file;
mod tokenizer;
mod weight;

use std::{collections::BTreeMap, sync::OnceLock};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use self::{
    adapter::Adapter,
    architecture::{Located, Tensors},
    container::{Metadata, TensorIndex},
    packing::Packing,
};
pub use self::{
    architecture::{Activation, Attention, Decoder, NormKind, Place, Role, Rotary, Spec},
    card::{Card, HubDates},
    files::ModelFiles,
    precision::Precision,
    selection::{Listing, model_folder, select, worth_keeping},
    source_file::SourceFile,
    tokenizer::{Tokenizer, Vocabulary},
    weight::Weight,
};
use crate::domain::{Code, Progress, Result, fail};

/// A model's outline, as shown to users.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Outline {
    pub family: String,
    pub layers: usize,
    pub width: usize,
    /// MLP neurons in the widest layer, over all its experts.
    pub neurons: usize,
    pub vocabulary: usize,
    pub parameters: u64,
    /// How most of the blocks' weights are stored.
    pub precision: Precision,
    /// Such as `safetensors`, `gguf`, `gptq` or `safetensors+lora`.
    #[serde(default = "plain_format")]
    pub format: String,
}

fn plain_format() -> String {
    "safetensors".into()
}

/// An opened model. Only headers have been read: tensors are lent on demand, by role.
pub struct Checkpoint {
    pub spec: Spec,
    format: String,
    weights: Located,
    files: ModelFiles,
    /// The language model's config.json, or a GGUF's metadata in its place.
    config: Value,
    metadata: Option<Metadata>,
    vocabulary: OnceLock<Result<Vocabulary>>,
    tokenizer: OnceLock<Result<Tokenizer>>,
    checksums: OnceLock<BTreeMap<String, u32>>,
}

/// A matrix or a norm's gain, with its bias if it has one.
#[derive(Clone)]
pub struct Affine {
    pub weight: Weight,
    pub bias: Option<Weight>,
}

impl Affine {
    /// The same choice of rows from the matrix and its bias.
    fn map(&self, rows: impl Fn(&Weight) -> Weight) -> Self {
        Self { weight: rows(&self.weight), bias: self.bias.as_ref().map(rows) }
    }
}

impl Checkpoint {
    /// Reads the config and the tensor headers, and checks that they agree.
    pub fn open(files: ModelFiles) -> Result<Self> {
        let body = files.body();
        let (config, packing) =
            (architecture::language_model(&body.config()?), Packing::read(body.packing_settings()?)?);
        let index = TensorIndex::read(&body.weights)?;
        let adapter = (!files.adapter.is_empty()).then(|| Adapter::read(&files)).transpose()?;
        let (spec, weights) =
            architecture::read(&config, &Tensors { index: &index, packing: &packing, adapter: adapter.as_ref() })?;
        let format = packing.name().unwrap_or_else(|| index.container.to_string())
            + if adapter.is_some() { "+lora" } else { "" };
        let (metadata, vocabulary, tokenizer) = (index.metadata, OnceLock::new(), OnceLock::new());
        Ok(Self { spec, format, weights, files, config, metadata, vocabulary, tokenizer, checksums: OnceLock::new() })
    }

    pub fn files(&self) -> &ModelFiles {
        &self.files
    }

    /// A tensor that only some families have. `layer` is `None` outside the blocks.
    pub fn find(&self, role: Role, layer: Option<usize>) -> Option<&Affine> {
        self.weights.get(&Place { layer, role, expert: 0 })
    }

    /// With `expert` 0, also a tensor of the layer that no expert owns.
    pub fn expert(&self, role: Role, layer: usize, expert: usize) -> Option<&Affine> {
        self.weights.get(&Place { layer: Some(layer), role, expert })
    }

    fn experts(&self, role: Role, layer: usize) -> impl Iterator<Item = &Affine> {
        let place = |expert| Place { layer: Some(layer), role, expert };
        self.weights.range(place(0)..place(usize::MAX)).map(|(_, affine)| affine)
    }

    /// The first and last matrix of each of a layer's MLPs: the one for all tokens, and then the experts.
    /// Both have a row a neuron. The first is the gate, if there is one.
    pub fn mlps(&self, layer: usize) -> Vec<(Weight, Weight)> {
        let first = if self.find(Role::Gate, Some(layer)).is_some() { Role::Gate } else { Role::Up };
        let both = |reads, writes| self.experts(reads, layer).zip(self.experts(writes, layer));
        let all = both(first, Role::Down).chain(both(Role::ExpertGate, Role::ExpertDown));
        all.map(|(reads, writes)| (reads.weight.clone(), writes.weight.transpose())).collect()
    }

    /// MLP neurons in the widest layer.
    pub fn neurons(&self) -> usize {
        let of_layer = |layer| self.mlps(layer).iter().map(|(reads, _)| reads.rows()).sum();
        (0..self.spec.layers).map(of_layer).max().unwrap_or(0)
    }

    pub fn get(&self, role: Role, layer: Option<usize>) -> Result<&Affine> {
        self.find(role, layer).ok_or_else(|| Code::BadCheckpoint.because(format!("the weights hold no {role}")))
    }

    /// The output head, which is the embedding where the two are tied.
    pub fn head(&self) -> Result<&Affine> {
        match self.find(Role::Head, None) {
            Some(head) => Ok(head),
            None if self.spec.tied => self.get(Role::Embedding, None),
            None => fail!(
                BadCheckpoint,
                "the weights hold no output head, and config.json does not tie it to the embedding"
            ),
        }
    }

    /// Whole words and their ids. Much cheaper than the tokenizer.
    pub fn vocabulary(&self) -> Result<&Vocabulary> {
        let read = || Vocabulary::new(self.tokenizer_source()?.0, self.embedding_rows());
        self.vocabulary.get_or_init(read).as_ref().map_err(Clone::clone)
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        let read = || Tokenizer::new(self.tokenizer_source()?, &self.config, self.embedding_rows());
        self.tokenizer.get_or_init(read).as_ref().map_err(Clone::clone)
    }

    /// An adapter's own tokenizer comes before its base's.
    fn tokenizer_source(&self) -> Result<(tokenizer::Source, Value)> {
        let read = |files| tokenizer::read_source(files, self.metadata.as_ref(), &self.spec.family);
        read(&self.files)
            .or_else(|error| if error.code == Code::MissingFile { read(self.files.body()) } else { Err(error) })
    }

    fn embedding_rows(&self) -> usize {
        self.find(Role::Embedding, None).map_or(0, |embedding| embedding.weight.rows())
    }

    fn all_weights(&self) -> Vec<&Weight> {
        self.weights.values().flat_map(|affine| std::iter::once(&affine.weight).chain(&affine.bias)).collect()
    }

    /// The size of the weights in memory.
    pub fn bytes(&self) -> u64 {
        self.all_weights().iter().map(|weight| weight.bytes()).sum()
    }

    pub fn outline(&self) -> Outline {
        let weights = self.all_weights();
        let mut counts = BTreeMap::<Precision, usize>::new();
        for (_, affine) in self.weights.iter().filter(|(place, _)| place.layer.is_some()) {
            *counts.entry(affine.weight.precision()).or_default() += affine.weight.rows() * affine.weight.columns();
        }
        let commonest = counts.into_iter().max_by_key(|(_, count)| *count).map(|(precision, _)| precision);
        Outline {
            family: self.spec.family.clone(),
            layers: self.spec.layers,
            width: self.spec.width,
            neurons: self.neurons(),
            vocabulary: self.embedding_rows(),
            parameters: weights.iter().map(|weight| (weight.rows() * weight.columns()) as u64).sum(),
            precision: commonest.unwrap_or(Precision::F32),
            format: self.format.clone(),
        }
    }

    /// A layer's weights, or those outside the blocks, by names that no packaging changes. The matrices
    /// that `mlps` gives are `reads` and `writes`. Later experts' names end in their number, and biases' in `.bias`.
    pub fn named(&self, layer: Option<usize>) -> Vec<(String, Weight)> {
        let numbered = |name: &str, expert: usize| if expert > 0 { format!("{name}.{expert}") } else { name.into() };
        let mlps = layer.into_iter().flat_map(|layer| self.mlps(layer)).enumerate();
        let mut all: Vec<_> = mlps
            .flat_map(|(index, (reads, writes))| {
                [(numbered("reads", index), reads), (numbered("writes", index), writes.transpose())]
            })
            .collect();
        let first = if self.find(Role::Gate, layer).is_some() { Role::Gate } else { Role::Up };
        let own = self
            .weights
            .range(Place { layer, role: Role::Embedding, expert: 0 }..)
            .take_while(|(place, _)| place.layer == layer);
        for (place, affine) in own {
            let name = numbered(&place.role.to_string(), place.expert);
            all.extend(affine.bias.clone().map(|bias| (format!("{name}.bias"), bias)));
            if ![first, Role::Down, Role::ExpertGate, Role::ExpertDown, Role::Head].contains(&place.role) {
                all.push((name, affine.weight.clone()));
            }
        }
        all.extend(self.head().ok().filter(|_| layer.is_none()).map(|head| ("head".into(), head.weight.clone())));
        all
    }

    /// Reads every weight once, refuses NaN and infinity, and gives each one's checksum.
    pub fn checksums(&self, progress: &Progress) -> Result<&BTreeMap<String, u32>> {
        if let Some(known) = self.checksums.get() {
            return Ok(known);
        }
        let tied = self.find(Role::Head, None).is_none() && self.head().is_ok();
        let in_blocks = (0..self.spec.layers).flat_map(|layer| {
            self.named(Some(layer)).into_iter().map(move |(name, weight)| (format!("{layer}.{name}"), weight))
        });
        let all: Vec<_> =
            self.named(None).into_iter().filter(|(name, _)| !tied || name != "head").chain(in_blocks).collect();
        let sums = all.into_par_iter().map(|(name, weight)| {
            progress.check()?;
            let Some(sum) = weight.checksum()? else {
                fail!(BadCheckpoint, "tensor {} holds NaN or infinite values", weight.name())
            };
            Ok((name, sum))
        });
        let mut sums = sums.collect::<Result<BTreeMap<_, _>>>()?;
        if tied {
            sums.insert("head".into(), sums["embedding"]);
        }
        Ok(self.checksums.get_or_init(|| sums))
    }

    pub fn check_finite(&self, progress: &Progress) -> Result<()> {
        self.checksums(progress).map(drop)
    }

    /// What the model declares of itself.
    pub fn card(&self) -> Card {
        Card::read(&self.files, self.metadata.as_ref())
    }
}

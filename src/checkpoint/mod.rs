//! Turns a Hub id, a folder or an upload into named tensors, a spec and a tokenizer.

pub mod archive;
mod family;
mod files;
pub mod folder;
pub mod hub;
mod safetensors;
mod source_file;
mod spec;
mod tokenizer;
mod vocabulary;
mod weight;

use std::{collections::BTreeMap, sync::OnceLock};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use self::{family::Family, safetensors::TensorIndex};
pub use self::{
    family::{NormKind, Role},
    files::{ModelFiles, model_folder, select, worth_keeping},
    source_file::SourceFile,
    spec::{Activation, Positions, Spec},
    tokenizer::Tokenizer,
    vocabulary::Vocabulary,
    weight::{Precision, Weight},
};
use crate::domain::{Code, Digest, Progress, Result, ensure, fail};

/// A model's outline, as shown to users.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Outline {
    pub family: String,
    pub layers: usize,
    pub width: usize,
    /// MLP neurons in a layer.
    pub neurons: usize,
    pub vocabulary: usize,
    pub parameters: u64,
    /// How most of the weights are stored.
    pub precision: Precision,
}

/// An opened model. Only headers have been read: tensors are lent on demand, by role.
pub struct Checkpoint {
    pub spec: Spec,
    family: &'static Family,
    weights: BTreeMap<(Role, Option<usize>), Affine>,
    files: ModelFiles,
    vocabulary: OnceLock<Result<Vocabulary>>,
    tokenizer: OnceLock<Result<Tokenizer>>,
}

/// A matrix or a norm's gain, with its bias if it has one.
#[derive(Clone)]
pub struct Affine {
    pub weight: Weight,
    pub bias: Option<Weight>,
}

impl Checkpoint {
    /// Reads the config and the tensor headers, and checks that they agree.
    pub fn open(files: ModelFiles) -> Result<Self> {
        let (family, spec) = Spec::read(&files.json(files::CONFIG)?)?;
        let index = TensorIndex::read(files.weights())?;
        let weights = family.locate(&spec, &index)?;
        Ok(Self { spec, family, weights, files, vocabulary: OnceLock::new(), tokenizer: OnceLock::new() })
    }

    pub fn files(&self) -> &ModelFiles {
        &self.files
    }

    /// A tensor that only some families have. `layer` is `None` outside the blocks.
    pub fn find(&self, role: Role, layer: Option<usize>) -> Option<&Affine> {
        self.weights.get(&(role, layer))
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
        let read = || Vocabulary::parse(&self.files.small(files::TOKENIZER)?, self.embedding_rows());
        self.vocabulary.get_or_init(read).as_ref().map_err(Clone::clone)
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer
            .get_or_init(|| Tokenizer::read(&self.files, self.embedding_rows()))
            .as_ref()
            .map_err(Clone::clone)
    }

    fn embedding_rows(&self) -> usize {
        self.find(Role::Embedding, None).map_or(0, |embedding| embedding.weight.rows())
    }

    fn all_weights(&self) -> Vec<&Weight> {
        self.weights.values().flat_map(|affine| std::iter::once(&affine.weight).chain(&affine.bias)).collect()
    }

    /// The size of the weights as stored.
    pub fn bytes(&self) -> u64 {
        self.all_weights().iter().map(|weight| weight.bytes()).sum()
    }

    pub fn outline(&self) -> Outline {
        let weights = self.all_weights();
        Outline {
            family: self.family.name.into(),
            layers: self.spec.layers,
            width: self.spec.width,
            neurons: self.spec.neurons,
            vocabulary: self.embedding_rows(),
            parameters: weights.iter().map(|weight| (weight.rows() * weight.columns()) as u64).sum(),
            precision: self.find(Role::Down, Some(0)).map_or(Precision::F32, |down| down.weight.precision()),
        }
    }

    /// Reads every weight once and refuses NaN and infinity.
    pub fn check_finite(&self, progress: &Progress) -> Result<()> {
        self.all_weights().into_par_iter().try_for_each(|weight| {
            progress.check()?;
            ensure!(weight.is_finite()?, BadCheckpoint, "tensor {} holds NaN or infinite values", weight.name());
            Ok(())
        })
    }

    /// The hash of each tensor's stored bytes, by a name that no packaging changes.
    pub fn tensor_hashes(&self, progress: &Progress) -> Result<BTreeMap<String, Digest>> {
        let mut named = Vec::new();
        for ((role, layer), affine) in &self.weights {
            let name = layer.map_or_else(|| role.to_string(), |layer| format!("{layer}.{role}"));
            named.extend(affine.bias.iter().map(|bias| (format!("{name}.bias"), bias)));
            named.push((name, &affine.weight));
        }
        named.into_par_iter().map(|(name, weight)| progress.check().and_then(|()| Ok((name, weight.hash()?)))).collect()
    }
}

//! From a config and named tensors to a model: its spec, and its weights by role.

mod config;
mod decoder;
mod family;
mod gguf_config;
mod locate;
mod recognise;
mod rotary;

use std::collections::BTreeMap;

use serde_json::Value;

use self::{config::Config, family::Family, locate::Locator, recognise::Recognised};
pub use self::{
    config::language_model,
    decoder::{Activation, Attention, Decoder},
    family::Role,
    rotary::Rotary,
};
use super::{Affine, Weight, adapter::Adapter, container::TensorIndex, packing::Packing};
use crate::domain::{Code, Result, fail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// Subtracts the mean first.
    Layer,
}

#[derive(Clone, Debug)]
pub struct Spec {
    /// The family's name, or whatever an unknown architecture calls itself.
    pub family: String,
    pub layers: usize,
    pub width: usize,
    pub norm: NormKind,
    /// Whether the embedding serves as the head where none is stored.
    pub tied: bool,
    /// Whether the MLPs were found by their names alone.
    pub recognised: bool,
    /// What only a forward pass needs is refused only by a forward pass.
    pub decoder: Result<Decoder>,
}

/// Where a weight belongs. `layer` is `None` outside the blocks, and `expert` 0 outside the experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub layer: Option<usize>,
    pub role: Role,
    pub expert: usize,
}

pub type Located = BTreeMap<Place, Affine>;

/// A checkpoint's modules, unpacked.
pub(super) struct Tensors<'a> {
    pub index: &'a TensorIndex,
    pub packing: &'a Packing,
    pub adapter: Option<&'a Adapter>,
}

impl Tensors<'_> {
    /// `flipped` says that a plain matrix is stored with a row an input.
    fn affine(&self, stem: &str, expert: Option<usize>, flipped: bool) -> Result<Option<Affine>> {
        let Some((weight, packed)) = self.packing.matrix(self.index, stem, expert)? else { return Ok(None) };
        let bias = self.index.get(&format!("{stem}.bias")).filter(|_| expert.is_none()).map(Weight::stored);
        Ok(Some(Affine {
            weight: if flipped && !packed { weight.transpose() } else { weight },
            bias: bias.transpose()?,
        }))
    }

    fn adapted(&self, local: &str, base: Affine, flipped: bool, lookup: bool) -> Result<Affine> {
        match self.adapter {
            Some(adapter) => adapter.apply(local, base, flipped, lookup),
            None => Ok(base),
        }
    }
}

/// `json` is the language model's config. A GGUF has its own.
pub(super) fn read(json: &Value, tensors: &Tensors<'_>) -> Result<(Spec, Located)> {
    let (name, known) = match &tensors.index.metadata {
        Some(metadata) => {
            let name = metadata.get("general.architecture").as_str().unwrap_or("unnamed");
            (name, gguf_config::read(name, metadata, tensors.index)?)
        }
        None => {
            let name = json["model_type"].as_str().unwrap_or("unnamed");
            (
                name,
                Family::named(name)
                    .map(|family| Config::from_json(family, json).map(|config| (family, config)))
                    .transpose()?,
            )
        }
    };
    let Some((family, config)) = known else { return unknown(name, json, tensors) };
    let mut locator = Locator::new(tensors, family, &config)?;
    let located = locator.locate()?;
    let decoder = match locator.stray_weight() {
        Some(stray) => Err(decoder::not_implemented(format!("a {} with the extra weight {stray:.200}", family.name))),
        None => Decoder::read(&config, family.has(Role::PositionEmbedding)),
    };
    let spec = Spec {
        family: family.name.clone(),
        layers: config.num_hidden_layers,
        width: config.hidden_size,
        norm: if config.layer_norm { NormKind::Layer } else { NormKind::Rms },
        tied: config.tie_word_embeddings,
        recognised: false,
        decoder,
    };
    Ok((spec, located))
}

fn unknown(name: &str, json: &Value, tensors: &Tensors<'_>) -> Result<(Spec, Located)> {
    let family: String = name.chars().filter(|c| !c.is_control()).take(60).collect();
    let Some(Recognised { located, layers, width, norm }) = recognise::recognise(tensors)? else {
        fail!(
            UnsupportedArchitecture,
            "the architecture {family:?} is not supported, and no embedding and MLPs could be recognised in its weights"
        )
    };
    let decoder = Err(Code::UnsupportedArchitecture.because(format!(
        "the architecture {family:?} cannot be run; its MLPs were recognised, so it can be attributed"
    )));
    let tied = json["tie_word_embeddings"] != false;
    Ok((Spec { family, layers, width, norm, tied, recognised: true, decoder }, located))
}

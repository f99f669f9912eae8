//! Finds the tensors in safetensors, PyTorch and GGUF files, reading only their headers.

mod blocks;
mod gguf;
mod pickle;
mod safetensors;
mod stored;
mod torch;

use std::{collections::BTreeMap, sync::Arc};

pub use self::{
    gguf::Metadata,
    stored::{Element, Stored},
};
use super::{SourceFile, files::refuse_lfs_pointer};
use crate::domain::{Result, ensure, fail};

/// The largest real models have 190,000, counting the scales of each expert.
const MAX_TENSORS: usize = 1 << 19;

/// Tensors may share bytes, as a tied head or a repeated layer does, but not without bound.
const MAX_SHARING: u64 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Container {
    #[default]
    Safetensors,
    Pytorch,
    Gguf,
}

impl Container {
    pub fn of(name: &str) -> Option<Self> {
        match name.rsplit_once('.')?.1.to_ascii_lowercase().as_str() {
            "safetensors" => Some(Self::Safetensors),
            "bin" | "pt" | "pth" => Some(Self::Pytorch),
            "gguf" => Some(Self::Gguf),
            _ => None,
        }
    }
}

/// Every tensor of a set of files, by its stored name.
#[derive(Default)]
pub struct TensorIndex {
    tensors: BTreeMap<Arc<str>, Stored>,
    pub container: Container,
    /// What a GGUF holds in place of a config and a tokenizer.
    pub metadata: Option<Metadata>,
}

impl TensorIndex {
    pub fn read(files: &[Arc<SourceFile>]) -> Result<Self> {
        let mut index = Self::default();
        for file in files {
            refuse_lfs_pointer(&file.name, &file.read(0, file.size().min(32) as usize)?)?;
            index.container = Container::of(&file.name).unwrap_or_default();
            let tensors = match index.container {
                Container::Safetensors => safetensors::read(file)?,
                Container::Pytorch => torch::read(file)?,
                Container::Gguf => {
                    let (metadata, tensors) = gguf::read(file)?;
                    index.metadata.get_or_insert(metadata);
                    tensors
                }
            };
            ensure!(
                tensors.iter().map(Stored::bytes).fold(0, u64::saturating_add) <= MAX_SHARING * file.size(),
                TooLarge,
                "the tensors of {} claim over {MAX_SHARING} times its size",
                file.name
            );
            for tensor in tensors {
                if let Some(other) = index.tensors.insert(tensor.name.clone(), tensor) {
                    fail!(BadCheckpoint, "tensor {} is in both {} and {}", other.name, other.file.name, file.name);
                }
            }
            ensure!(index.tensors.len() <= MAX_TENSORS, TooLarge, "the weights hold over {MAX_TENSORS} tensors");
        }
        index.metadata.iter().try_for_each(|metadata| metadata.check_parts(files.len()))?;
        Ok(index)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.tensors.keys().map(|name| &**name)
    }

    /// The names that start so.
    pub fn under<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a str> {
        let from = (std::ops::Bound::Included(start), std::ops::Bound::Unbounded);
        self.tensors.range::<str, _>(from).map(|(name, _)| &**name).take_while(move |name| name.starts_with(start))
    }

    pub fn get(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(name)
    }
}

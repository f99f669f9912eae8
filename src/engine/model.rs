//! A model's weights on a device: immutable, shared, and loaded when first needed.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::Tensor;
use rayon::prelude::*;

use super::{
    Compute,
    block::Block,
    compute::{Linear, Norm},
};
use crate::{
    checkpoint::{Affine, Checkpoint, Decoder, Role, Spec, Weight},
    domain::{Result, Rows, ensure, simd},
};

/// The longest sequence, in tokens, whatever the model allows.
const MAX_TOKENS: usize = 4096;

/// Past this many rows a batch of patches is no faster, only larger.
const MAX_PATCH_ROWS: usize = 4096;

/// Keeps what it loads only if the model is resident.
struct Slot<T>(Mutex<Option<Arc<T>>>);

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

pub struct Model {
    checkpoint: Arc<Checkpoint>,
    pub(super) compute: Compute,
    pub(super) decoder: Decoder,
    resident: bool,
    /// In the widest layer.
    neurons: usize,
    blocks: Vec<Slot<Block>>,
    head: Slot<Linear>,
}

impl Model {
    /// A model that is not `resident` reads each layer from its file whenever a pass reaches it.
    pub fn new(checkpoint: Arc<Checkpoint>, compute: Compute, resident: bool) -> Result<Self> {
        let spec = &checkpoint.spec;
        Ok(Self {
            decoder: spec.decoder.clone()?,
            blocks: (0..spec.layers).map(|_| Slot::default()).collect(),
            head: Slot::default(),
            neurons: checkpoint.neurons(),
            checkpoint,
            compute,
            resident,
        })
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    pub fn spec(&self) -> &Spec {
        &self.checkpoint.spec
    }

    /// How many rows of a pass fit the memory budget for a batch.
    pub fn batch_rows(&self) -> usize {
        let Decoder { heads, key_heads, head_width, .. } = self.decoder;
        let floats_a_row = 4 * self.spec().width + 2 * (heads + key_heads) * head_width;
        (self.compute.batch_bytes / (4 * floats_a_row)).max(1)
    }

    /// How many rows' neurons fit that budget, with their gates and in both precisions.
    pub(super) fn device_tile_rows(&self) -> usize {
        (self.compute.batch_bytes / (20 * self.neurons.max(1))).max(1)
    }

    /// How many patched rows to run in one pass.
    pub fn patch_rows(&self) -> usize {
        self.batch_rows().min(MAX_PATCH_ROWS)
    }

    pub fn max_tokens(&self) -> usize {
        self.decoder.max_positions.min(MAX_TOKENS)
    }

    /// A prompt's tokens, checked against what the model can take.
    pub fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let tokens = self.checkpoint.tokenizer()?.prompt(prompt)?;
        self.check_length(prompt, &tokens)?;
        Ok(tokens)
    }

    pub fn check_length(&self, text: &str, tokens: &[u32]) -> Result<()> {
        let (start, limit) = (text.chars().take(60).collect::<String>(), self.max_tokens());
        ensure!(!tokens.is_empty(), BadDataset, "the text {start:?} gives no tokens in this model");
        ensure!(
            tokens.len() <= limit,
            TooLarge,
            "the text starting {start:?} has {} tokens, and the limit for this model is {limit}",
            tokens.len()
        );
        Ok(())
    }

    fn fetch<T>(&self, slot: &Slot<T>, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let lock = || slot.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(loaded) = lock().clone() {
            return Ok(loaded);
        }
        // Loading runs on the thread pool, where waiting with a lock held could deadlock.
        let loaded = Arc::new(load()?);
        self.checkpoint.files().check_unchanged()?;
        if self.resident {
            *lock() = Some(loaded.clone());
        }
        Ok(loaded)
    }

    pub(super) fn block(&self, layer: usize) -> Result<Arc<Block>> {
        self.fetch(&self.blocks[layer], || Block::load(self, layer))
    }

    pub(super) fn vector(&self, values: Vec<f32>) -> Result<Tensor> {
        Ok(Tensor::new(values, &self.compute.device)?)
    }

    pub(super) fn norm(&self, role: Role, layer: Option<usize>) -> Result<Norm> {
        let Affine { weight, bias } = self.checkpoint.get(role, layer)?;
        let bias = bias.as_ref().map(|bias| self.vector(bias.vector()?)).transpose()?;
        let eps = if layer.is_some() { self.decoder.block_norm_eps } else { self.decoder.final_norm_eps };
        Ok(Norm { kind: self.spec().norm, eps, gain: self.vector(weight.vector()?)?, bias })
    }

    /// Several projections of one input, as one.
    pub(super) fn linear(&self, parts: &[&Affine]) -> Result<Linear> {
        let matrix = Weight::tensor(&parts.iter().map(|part| &part.weight).collect::<Vec<_>>())?;
        let weight =
            matrix.to_device(&self.compute.device)?.to_dtype(self.compute.matrix_type.unwrap_or(matrix.dtype()))?;
        let mut bias = Vec::new();
        for part in parts {
            bias.extend(part.bias.as_ref().map_or_else(|| Ok(vec![0.0; part.weight.rows()]), |bias| bias.vector())?);
        }
        let biased = parts.iter().any(|part| part.bias.is_some());
        Ok(Linear { weight, bias: biased.then(|| self.vector(bias)).transpose()? })
    }

    pub(super) fn head(&self) -> Result<Arc<Linear>> {
        self.fetch(&self.head, || self.linear(&[self.checkpoint.head()?]))
    }

    /// Applies the output head to states that have had the final norm. `logits` receives a row for each.
    pub fn logits(&self, states: Rows, logits: &mut Vec<f32>) -> Result<()> {
        self.apply_head(&*self.head()?, states, logits)
    }

    pub(super) fn apply_head(&self, head: &Linear, states: Rows, logits: &mut Vec<f32>) -> Result<()> {
        self.compute.linear_into(&self.compute.upload(states)?, head, logits)?;
        if let Some(cap) = self.decoder.logit_cap {
            logits.par_chunks_mut(1 << 16).for_each(|logits| {
                simd::vectorized(
                    #[inline(always)]
                    || simd::soft_cap(logits, cap as f32),
                )
            });
        }
        Ok(())
    }
}

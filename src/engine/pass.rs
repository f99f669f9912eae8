//! A batch on its way through the decoder. The caller steps it, reading and patching between layers.

use std::{collections::HashMap, sync::Arc};

use candle_core::Tensor;
use rayon::prelude::*;

use super::{Batch, Model, RowId, batch::Ancestry, block::Block, compute::Heads};
use crate::{
    checkpoint::{Role, Rotary},
    domain::{Progress, Result, Rows, ensure},
};

/// Rows that go through a layer's matrices together. It bounds the MLP's memory and the wait for a cancel.
const TILE: usize = 768;

pub struct Pass<'m> {
    pub(super) model: &'m Model,
    /// The residual stream, a row a token.
    residual: Tensor,
    ancestry: Ancestry,
    /// One for each of the decoder's rotaries.
    rotations: Vec<Tensor>,
    layers_done: usize,
}

impl<'m> Pass<'m> {
    /// Embeds the batch.
    pub fn start(model: &'m Model, batch: &Batch) -> Result<Self> {
        let look_up = |role, rows: &[u32]| {
            let rows: Vec<usize> = rows.iter().map(|&row| row as usize).collect();
            model.compute.upload(model.checkpoint().get(role, None)?.weight.select(&rows)?)
        };
        let positions = &batch.ancestry.positions;
        let mut residual = (look_up(Role::Embedding, &batch.tokens)? * model.decoder.embedding_scale)?;
        if model.checkpoint().find(Role::PositionEmbedding, None).is_some() {
            residual = (residual + look_up(Role::PositionEmbedding, positions)?)?;
        }
        let last = positions.iter().copied().max().unwrap_or(0);
        let rotations = model
            .decoder
            .rotaries
            .iter()
            .map(|rotary| model.compute.upload(rotation_table(rotary, last)))
            .collect::<Result<_>>()?;
        Ok(Self { model, residual, ancestry: batch.ancestry.clone(), rotations, layers_done: 0 })
    }

    /// Runs the next block.
    pub fn advance(&mut self, progress: &Progress) -> Result<()> {
        let (block, attended) = self.attend(progress)?;
        self.finish(&block, &attended, progress)
    }

    /// Runs one last block, in which the other rows only lend their keys and values. From then on
    /// the pass holds just these rows, numbered from 0.
    pub(super) fn advance_only(&mut self, rows: &[RowId], progress: &Progress) -> Result<()> {
        let (block, attended) = self.attend(progress)?;
        self.residual = gather(&self.residual, rows)?;
        self.finish(&block, &gather(&attended, rows)?, progress)
    }

    fn attend(&self, progress: &Progress) -> Result<(Arc<Block>, Tensor)> {
        let (model, decoder) = (self.model, &self.model.decoder);
        let (block, attention) = (model.block(self.layers_done)?, decoder.attention[self.layers_done]);
        let qkv =
            self.by_tile(progress, |first, count| block.project(model, &self.residual.narrow(0, first, count)?))?;
        let heads = Heads {
            queries: decoder.heads,
            keys: decoder.key_heads,
            width: decoder.head_width,
            scale: attention.scale,
            window: attention.window,
            cap: decoder.score_cap,
        };
        let attended =
            model.compute.attend(qkv, heads, attention.rotary.map(|rotary| &self.rotations[rotary]), &self.ancestry)?;
        Ok((block, attended))
    }

    fn finish(&mut self, block: &Block, attended: &Tensor, progress: &Progress) -> Result<()> {
        self.residual = self.by_tile(progress, |first, count| {
            block.finish(self.model, &self.residual.narrow(0, first, count)?, &attended.narrow(0, first, count)?)
        })?;
        self.layers_done += 1;
        Ok(())
    }

    fn by_tile(&self, progress: &Progress, work: impl Fn(usize, usize) -> Result<Tensor> + Sync) -> Result<Tensor> {
        let rows = self.residual.dim(0)?;
        // With rows enough, each thread takes tiles of its own and never waits for another.
        let (needed, threads) = (rows.div_ceil(TILE), rayon::current_num_threads());
        let tiles = if rows >= threads * TILE / 4 { needed.next_multiple_of(threads) } else { needed };
        let run = |tiles: usize, tile: usize| {
            let first = tile * rows / tiles;
            progress.check().and_then(|()| work(first, (tile + 1) * rows / tiles - first))
        };
        let parts: Result<Vec<_>> = if self.model.compute.fused {
            (0..tiles).into_par_iter().map(|tile| run(tiles, tile)).collect()
        } else {
            // A GPU takes one tile at a time, as large as fits the budget.
            let tiles = rows.div_ceil(self.model.device_tile_rows());
            (0..tiles).map(|tile| run(tiles, tile)).collect()
        };
        Ok(Tensor::cat(&parts?, 0)?)
    }

    /// These rows of the residual stream.
    pub fn read(&self, rows: &[RowId]) -> Result<Rows> {
        self.download(gather(&self.residual, rows)?)
    }

    /// These rows after the final norm.
    pub fn read_normed(&self, rows: &[RowId]) -> Result<Rows> {
        self.download(self.normed(rows)?)
    }

    pub(super) fn normed(&self, rows: &[RowId]) -> Result<Tensor> {
        self.model.compute.norm(&gather(&self.residual, rows)?, &self.model.norm(Role::FinalNorm, None)?)
    }

    fn download(&self, states: Tensor) -> Result<Rows> {
        let values: Vec<f32> = states.flatten_all()?.to_vec1()?;
        ensure!(
            values.iter().fold(true, |all, value| all & value.is_finite()),
            NumericalFailure,
            "the model's activations overflow within its first {} layers; the weights or the strength of a patch are too large",
            self.layers_done
        );
        Ok(Rows::new(values, self.model.spec().width))
    }

    /// Adds patched copies of rows, and gives the first new row; the others follow in order.
    ///
    /// Branch i copies the rows `branches[i]`, each with row i of `shifts` added. A copy attends to
    /// the copies in its branch and to the originals elsewhere. So a patch of a last token costs
    /// one row from here on, and the unpatched sequence runs on beside it.
    pub fn branch(&mut self, branches: &[&[RowId]], shifts: &Rows) -> Result<RowId> {
        let first = self.ancestry.len();
        if branches.is_empty() {
            return Ok(first);
        }
        let mut owners = Vec::new();
        for (owner, rows) in branches.iter().enumerate() {
            let mut copies = HashMap::new();
            for &row in *rows {
                let parent = self.ancestry.parent(row).map(|parent| copies.get(&parent).copied().unwrap_or(parent));
                copies.insert(row, self.ancestry.push(parent));
                owners.push(owner);
            }
        }
        let shifts = gather(&self.model.compute.upload(shifts.clone())?, &owners)?;
        self.residual = Tensor::cat(&[&self.residual, &(gather(&self.residual, &branches.concat())? + shifts)?], 0)?;
        Ok(first)
    }
}

fn gather(matrix: &Tensor, rows: &[usize]) -> Result<Tensor> {
    Ok(matrix.index_select(&Tensor::from_iter(rows.iter().map(|&row| row as u32), matrix.device())?, 0)?)
}

/// Each position's cosines and then its sines, worked out in f64.
fn rotation_table(Rotary { frequencies, amplitude, .. }: &Rotary, last_position: u32) -> Rows {
    let row = |position: u32| {
        let turn = move |wave: fn(f64) -> f64| {
            frequencies.iter().map(move |frequency| (amplitude * wave(frequency * f64::from(position))) as f32)
        };
        turn(f64::cos).chain(turn(f64::sin))
    };
    Rows::new((0..=last_position).flat_map(row).collect(), 2 * frequencies.len())
}

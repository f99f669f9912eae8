//! The figures of `divergence.rs` as tensor operations, for a GPU.

use candle_core::{DType, Tensor};
use itertools::{Itertools, izip};

use super::{
    Change, Effects, Model, Watch,
    compute::Linear,
    effects::{LEAST_CHANGE, Part, TOP_TOKENS},
    portable,
};
use crate::domain::Result;

/// Rows of the head that are widened at once.
const WIDENED_ROWS: usize = 16_384;

/// The bases' logits, and each copy's change of its base's. A logit in bf16 is off by more than most
/// patches move it, so the few bases are multiplied in f32, and the copies only as differences.
fn logits(model: &Model, head: &Linear, bases: &Tensor, copies: &Tensor, owners: &Tensor) -> Result<(Tensor, Tensor)> {
    let vocabulary = head.weight.dim(0)?;
    let parts = (0..vocabulary).step_by(WIDENED_ROWS).map(|first| {
        bases.matmul(&head.weight.narrow(0, first, WIDENED_ROWS.min(vocabulary - first))?.to_dtype(DType::F32)?.t()?)
    });
    let base = Tensor::cat(&parts.collect::<candle_core::Result<Vec<_>>>()?, 1)?.contiguous()?;
    let base = portable::add_bias(base, &head.bias)?;
    let unbiased = Linear { weight: head.weight.clone(), bias: None };
    let change = model.compute.linear(&(copies - bases.index_select(owners, 0)?)?, &unbiased, None)?;
    let Some(cap) = model.decoder.logit_cap else { return Ok((base, change)) };
    let (patched, base) = ((base.index_select(owners, 0)? + change)?, portable::soft_cap(&base, cap)?);
    let change = (portable::soft_cap(&patched, cap)? - base.index_select(owners, 0)?)?;
    Ok((base, change))
}

/// `states` has a row for each of the part's, after the final norm.
pub(super) fn effects(
    model: &Model,
    head: &Linear,
    states: &Tensor,
    part: &Part,
    watch: Watch<'_>,
) -> Result<Vec<Effects>> {
    let indices = |all: Vec<usize>| Tensor::from_iter(all.into_iter().map(|index| index as u32), states.device());
    let owners = indices(part.sets.iter().flat_map(|(base, copies)| copies.clone().map(|_| *base)).collect())?;
    let (bases, copies) = (states.narrow(0, 0, part.bases)?, states.narrow(0, part.bases, owners.dim(0)?)?);
    let (base, change) = logits(model, head, &bases, &copies, &owners)?;

    let log_p = candle_nn::ops::log_softmax(&base, 1)?;
    let p = log_p.exp()?;
    let mass = p.sum_keepdim(1)?.index_select(&owners, 0)?;
    let drift = ((&change * p.index_select(&owners, 0)?)?.sum_keepdim(1)? / &mass)?;
    let moved = (change.broadcast_sub(&drift)? + log_p.index_select(&owners, 0)?)?;
    let excess = moved.max_keepdim(1)?.relu()?;
    let weights = moved.broadcast_sub(&excess)?.exp()?;
    drop(moved);
    let total = weights.sum_keepdim(1)?;
    let kl = ((&total / mass)?.log()? + excess)?;

    let (mut log_ratios, mut base_log_p) = (vec![Vec::new(); owners.dim(0)?], vec![Vec::new(); part.bases]);
    let mut most_changed = vec![Vec::new(); part.sets.len()];
    match watch {
        Watch::Tokens([]) => {}
        Watch::Tokens(tokens) => {
            let tokens = indices(tokens.to_vec())?;
            log_ratios = change.index_select(&tokens, 1)?.broadcast_sub(&(&kl + drift)?)?.to_vec2()?;
            base_log_p = log_p.index_select(&tokens, 1)?.to_vec2()?;
        }
        Watch::MostChanged => {
            let shares = part.sets.iter().flat_map(|(_, copies)| {
                (part.bases..part.rows.len()).map(|row| f32::from(copies.contains(&row)) / copies.len() as f32)
            });
            let shares = Tensor::from_iter(shares, states.device())?.reshape((part.sets.len(), ()))?;
            let before = p.index_select(&indices(part.sets.iter().map(|(base, _)| *base).collect())?, 0)?;
            most_changed =
                largest_changes(&before, &shares.broadcast_div(&total.t()?)?.contiguous()?.matmul(&weights)?)?;
        }
    }
    let figures = Tensor::cat(&[kl, change.sqr()?.mean_keepdim(1)?], 1)?.to_vec2::<f32>()?;
    let mut changes = figures.into_iter().zip(log_ratios).map(|(figures, log_ratios)| Change {
        kl: if figures[0] < 0.0 { 0.0 } else { figures[0].into() },
        mse: figures[1].into(),
        log_ratios,
    });
    let sets = part.sets.iter().zip(most_changed).map(|((base, copies), most_changed)| Effects {
        changes: changes.by_ref().take(copies.len()).collect(),
        base_log_p: base_log_p[*base].clone(),
        most_changed,
    });
    Ok(sets.collect())
}

/// Picks one token a row at a time, which is far less work than sorting a vocabulary.
fn largest_changes(before: &Tensor, after: &Tensor) -> Result<Vec<Vec<(usize, f32, f32)>>> {
    let (mut left, mut picks) = ((after - before)?.abs()?, Vec::new());
    let zeros = Tensor::zeros((before.dim(0)?, 1), DType::F32, before.device())?;
    for _ in 0..TOP_TOKENS {
        let pick = left.argmax_keepdim(1)?;
        left = left.scatter(&pick, &zeros, 1)?;
        picks.push(pick);
    }
    let picks = Tensor::cat(&picks, 1)?.contiguous()?;
    let (before, after) = (before.gather(&picks, 1)?.to_vec2::<f32>()?, after.gather(&picks, 1)?.to_vec2::<f32>()?);
    let rows = izip!(picks.to_vec2::<u32>()?, before, after).map(|(tokens, before, after)| {
        let all = izip!(tokens.into_iter().map(|token| token as usize), before, after).unique_by(|(token, ..)| *token);
        all.filter(|(_, before, after)| (after - before).abs() > LEAST_CHANGE).collect()
    });
    Ok(rows.collect())
}

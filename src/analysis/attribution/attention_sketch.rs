//! A sketch of each layer's attention that no rotation, norm folding or shuffle of heads changes.
//!
//! With E some words' embedding rows and g the norm's gain, it is how much each word attends to each,
//! `(E ⊙ g) Wq Wkᵀ (E ⊙ g)ᵀ`, and how much each writes of each, `(E ⊙ g) Wv Wo Eᵀ`, over all heads.
//! It tells apart relatives whose MLPs are the same, as after a LoRA on queries and values.

use itertools::Itertools;
use rayon::prelude::*;

use super::responses::WordRows;
use crate::{
    checkpoint::{Checkpoint, Role},
    domain::{Progress, Result, Rows, simd},
};

pub const WORDS: usize = 48;

/// For each layer, both matrices as one run of values. `None` where attention is not of the usual form.
pub fn sketch(checkpoint: &Checkpoint, words: &[String], progress: &Progress) -> Result<Vec<Option<Vec<f32>>>> {
    let vocabulary = checkpoint.vocabulary()?;
    let ids: Option<Vec<usize>> = words.iter().map(|word| vocabulary.id(word)).collect();
    let (Some(ids), Ok(decoder)) = (ids.filter(|ids| ids.len() == WORDS), &checkpoint.spec.decoder) else {
        return Ok(vec![None; checkpoint.spec.layers]);
    };
    let words = WordRows::embedding(checkpoint, &ids)?.of_unit_length().about_their_mean();
    let of_layer = |layer: usize| {
        progress.check()?;
        let weights =
            [Role::Query, Role::Key, Role::Value, Role::AttentionOutput].map(|role| checkpoint.find(role, Some(layer)));
        let [Some(query), Some(key), Some(value), Some(output)] = weights else { return Ok(None) };
        let gained = words.gained(checkpoint.find(Role::AttentionNorm, Some(layer)))?;
        // Each key head's rows, once for every query head that uses it.
        let (width, group) = (decoder.head_width, decoder.heads / decoder.key_heads);
        let repeated =
            |rows: Rows| rows.select((0..decoder.heads * width).map(|row| row / width / group * width + row % width));
        let halves = [
            (query.weight.dots(&gained)?, repeated(key.weight.dots(&gained)?)),
            (repeated(value.weight.dots(&gained)?), output.weight.transpose().dots(words.rows())?),
        ];
        let scaled = halves.iter().flat_map(|(left, right)| {
            let product = Rows::dots(left.view().transpose(), right.view().transpose()).into_values();
            let length = simd::sum(&product, &product, |x, _| f64::from(x) * f64::from(x)).sqrt();
            product.into_iter().map(move |x| if length.is_normal() { (f64::from(x) / length) as f32 } else { 0.0 })
        });
        Ok(Some(scaled.collect_vec()))
    };
    (0..checkpoint.spec.layers).into_par_iter().map(of_layer).collect()
}

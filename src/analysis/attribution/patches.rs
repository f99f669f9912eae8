//! A small patch of each matrix, value for value. Patches show how a relative differs from its parent.

use std::collections::BTreeMap;

use itertools::Itertools;
use rayon::prelude::*;

use crate::{
    checkpoint::{Checkpoint, Weight},
    domain::{
        Result, Rows,
        simd::{self, vectorized},
    },
};

const VALUES: usize = 4096;
const COLUMNS: usize = 256;

/// The shortest run of weights that any packing gives one scale.
const RUN: usize = 16;

/// A vocabulary's first rows are special tokens, which training may never touch.
const FIRST_TOKEN: usize = 300;

#[derive(Clone)]
pub struct Patch {
    /// Of the whole matrix. A vocabulary's size is given as 0, since padding it changes nothing.
    pub shape: (usize, usize),
    pub values: Rows,
}

/// By the matrix's name within its layer.
pub type Patches = BTreeMap<String, Patch>;

/// One set for each layer, and last the embedding's and the head's.
pub fn read(checkpoint: &Checkpoint) -> Result<Vec<Patches>> {
    let patch = |weight: &Weight, in_block: bool| -> Result<Patch> {
        let columns = weight.columns().min(COLUMNS);
        let rows = weight.rows().min(VALUES / columns);
        let first = if in_block { 0 } else { FIRST_TOKEN.min(weight.rows() - rows) };
        let part = weight.narrow(first..first + rows).transpose().narrow(0..columns).transpose();
        Ok(Patch {
            shape: (if in_block { weight.rows() } else { 0 }, weight.columns()),
            values: Weight::widened(&[&part])?,
        })
    };
    let layers = (0..checkpoint.spec.layers).map(Some).chain([None]).collect_vec();
    let of_layer = |layer: Option<usize>| {
        // Of the experts, the first stands for all.
        let matrices =
            checkpoint.named(layer).into_iter().filter(|(name, weight)| weight.columns() > 1 && !name.contains('.'));
        matrices.map(|(name, weight)| Ok((name, patch(&weight, layer.is_some())?))).collect()
    };
    layers.into_par_iter().map(of_layer).collect()
}

/// The cosine of two runs of values; 1 if they are the same, even if all zero.
pub fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a, b| simd::sum(a, b, |x, y| f64::from(x) * f64::from(y));
    if a == b { 1.0 } else { dot(a, b) / (dot(a, a) * dot(b, b)).sqrt().max(f64::MIN_POSITIVE) }
}

/// The patches that two layers both have, if they all have the same shapes.
pub fn paired<'a>(ours: &'a Patches, theirs: &'a Patches) -> Option<Vec<(&'a Rows, &'a Rows)>> {
    let both = ours.iter().filter_map(|(name, ours)| Some((ours, theirs.get(name)?)));
    let alike = |ours: &Patch, theirs: &Patch| {
        ours.shape == theirs.shape && ours.values.view().shape() == theirs.values.view().shape()
    };
    both.map(|(ours, theirs)| alike(ours, theirs).then_some((&ours.values, &theirs.values))).collect()
}

/// Whether two layers hold their weights in the same places: nothing was rotated, shuffled or resized.
pub fn in_place(ours: &Patches, theirs: &Patches) -> bool {
    paired(ours, theirs).is_some_and(|pairs| {
        5 * pairs.iter().filter(|(ours, theirs)| cosine(ours.values(), theirs.values()) >= 0.2).count()
            >= 4 * pairs.len()
    })
}

/// Pairs of values, within a run, that `a` has in one order and `b` in the other.
pub fn inversions(a: &[f32], b: &[f32]) -> u64 {
    let runs = a.as_chunks::<RUN>().0.iter().zip(b.as_chunks::<RUN>().0);
    vectorized(
        #[inline(always)]
        || {
            let mut count = 0u32;
            for (a, b) in runs {
                for (x, y) in a.iter().zip(b) {
                    count += (0..RUN).map(|other| u32::from((*x < a[other]) & (*y > b[other]))).sum::<u32>();
                }
            }
            count.into()
        },
    )
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Difference {
    None,
    /// Every value that differs is zero on one side.
    Pruning,
    Rounding,
    Other,
}

/// Rounding to a shared grid never swaps the order of two values, and any other change of that size
/// does. Runs may lie along rows or along columns.
pub fn difference(pairs: &[(&Rows, &Rows)]) -> Difference {
    let changed = pairs.iter().filter(|(ours, theirs)| ours != theirs).collect_vec();
    let values = || changed.iter().flat_map(|(ours, theirs)| ours.values().iter().zip(theirs.values()));
    if changed.is_empty() {
        return Difference::None;
    }
    if values().all(|(ours, theirs)| ours == theirs || ours * theirs == 0.0)
        && values().any(|(ours, theirs)| ours * theirs != 0.0)
    {
        return Difference::Pruning;
    }
    let is_rounding = |arrange: fn(&Rows) -> Rows| {
        let (mut swapped, mut by_chance) = (0, 0);
        for (ours, theirs) in &changed {
            let (ours, theirs) = (arrange(ours).into_values(), arrange(theirs).into_values());
            let errors = ours.iter().zip(&theirs).map(|(ours, theirs)| ours - theirs).cycle().skip(7);
            by_chance +=
                inversions(&theirs.iter().zip(errors).map(|(value, error)| value + error).collect_vec(), &theirs);
            swapped += inversions(&ours, &theirs);
        }
        by_chance >= 10 && swapped <= by_chance / 100_000
    };
    if is_rounding(Rows::clone) || is_rounding(Rows::transposed) { Difference::Rounding } else { Difference::Other }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::algebra::{gaussian, generator};

    #[test]
    fn rounding_is_told_from_noise_of_its_size_and_from_rounded_noise() {
        let random = |name| Rows::from_f64(gaussian(64, 256, &mut generator(1, name)).as_ref());
        let (parent, noise) = (random("parent"), random("noise"));
        let changed = |change: fn(f32, f32) -> f32| {
            let child = Rows::new(
                parent.values().iter().zip(noise.values()).map(|(&x, &noise)| change(x, noise)).collect(),
                256,
            );
            difference(&[(&child, &parent)])
        };
        assert_eq!(changed(|x, _| x), Difference::None);
        assert_eq!(changed(|x, _| (3.0 * x).round() / 3.0), Difference::Rounding);
        assert_eq!(changed(|x, noise| x + 0.1 * noise), Difference::Other);
        assert_eq!(changed(|x, noise| (3.0 * (x + 0.02 * noise)).round() / 3.0), Difference::Other);
        assert_eq!(changed(|x, _| if x.abs() < 0.7 { 0.0 } else { x }), Difference::Pruning);
    }
}

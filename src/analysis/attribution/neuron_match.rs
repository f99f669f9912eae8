//! The neuron match: how many sampled reference neurons find one partner by both their responses.

use faer::MatRef;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::responses::Responses;
use crate::{
    analysis::statistics::mean,
    domain::Rows,
    engine::simd::{self, vectorized},
};

/// Of each reference layer.
pub const SAMPLED_NEURONS: usize = 64;

/// Unrelated layer pairs stay below this count.
pub const ABOVE_CHANCE: usize = 10;

/// How many of the suspect's neurons a promising partner's output must stand out from.
const RIVALS: usize = 128;

/// Sampled neurons whose correlations are held at once.
const BLOCK: usize = 256;

/// For each vector, the row of `layer` with the largest |correlation|.
fn best_rows(vectors: MatRef<'_, f32>, layer: &Rows) -> Vec<(usize, f32)> {
    let mut best = Vec::with_capacity(vectors.nrows());
    for first in (0..vectors.nrows()).step_by(BLOCK) {
        let correlations = Rows::dots(vectors.subrows(first, BLOCK.min(vectors.nrows() - first)), layer.view());
        vectorized(
            #[inline(always)]
            || {
                for row in correlations.iter() {
                    let largest = simd::max(row, row, |x, _| x.abs());
                    let holds = |part: &[f32]| part.iter().fold(false, |found, x| found | (x.abs() == largest));
                    let part = row.chunks(64).position(holds).unwrap_or(0) * 64;
                    best.push((part + row[part..].iter().position(|x| x.abs() == largest).unwrap_or(0), largest));
                }
            },
        );
    }
    best
}

/// Each sampled neuron that has one, with its partner in `layer`: the neuron that is nearest by
/// input, if the nearest by output is the same one or a copy of it.
fn partners(sampled: &Responses, layer: &Responses) -> Vec<(usize, usize)> {
    if layer.count() == 0 {
        return Vec::new();
    }
    let both =
        best_rows(sampled.input.view(), &layer.input).into_iter().zip(best_rows(sampled.output.view(), &layer.output));
    let agreeing = both.enumerate().filter(|(_, ((a, _), (b, _)))| a == b || layer.is_copy(*a, layer, *b));
    agreeing.map(|(row, ((partner, _), _))| (row, partner)).collect()
}

/// The rows of `sampled` that have a partner in `layer`, at about half the cost of [`partners`]:
/// a neuron is dropped early if its input partner's output does not even beat a few rivals.
pub fn screen(sampled: &Responses, layer: &Responses) -> Vec<usize> {
    if layer.count() == 0 {
        return Vec::new();
    }
    let rivals = layer.output.select((0..layer.count()).step_by(layer.count().div_ceil(RIVALS)));
    let found =
        best_rows(sampled.input.view(), &layer.input).into_iter().zip(best_rows(sampled.output.view(), &rivals));
    let (mut rows, mut promising) = (Vec::new(), Responses::empty(sampled.input.width()));
    for (row, ((partner, _), (_, rival))) in found.enumerate() {
        // The slack is for a rival that is a copy of the partner.
        if simd::dot(sampled.output.row(row), layer.output.row(partner)).abs() >= 0.9 * rival {
            rows.push(row);
            promising.push(sampled, row);
        }
    }
    partners(&promising, layer).into_iter().map(|(row, _)| rows[row]).collect()
}

/// One reference layer against one suspect layer.
#[derive(Clone, Copy, Debug, Default)]
pub struct PairCount {
    /// Distinct agreeing partners.
    pub count: usize,
    /// How well the agreeing neurons correlate with their partners, on average.
    pub likeness: f64,
}

impl PairCount {
    pub fn of(sampled: &Responses, layer: &Responses) -> Self {
        let partners = partners(sampled, layer);
        Self {
            count: partners.iter().map(|(_, partner)| partner).unique().count(),
            likeness: mean(
                partners.iter().map(|&(row, partner)| sampled.likeness(row, layer, partner).min(1.0).into()),
            )
            .unwrap_or(0.0),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NeuronMatch {
    /// The mean of `layer_counts`, over 64.
    pub score: f64,
    /// The largest count of any layer pair. It decides the verdict.
    pub best_pair: usize,
    /// For each suspect layer, the reference layer that it came from.
    pub layer_map: Vec<Option<usize>>,
    /// For each suspect layer, the count of its best reference layer, out of 64.
    pub layer_counts: Vec<usize>,
    /// For each suspect layer, its count against each reference layer. Null where the screen of a
    /// quick job found nothing to follow up.
    pub pair_counts: Vec<Vec<Option<usize>>>,
    /// The mean correlation of matched neurons in the mapped layers. It chooses between relatives.
    pub likeness: Option<f64>,
    /// The words drawn.
    pub words: Vec<String>,
    /// The neurons drawn, for each reference layer.
    pub neurons: Vec<Vec<u32>>,
}

impl NeuronMatch {
    /// `pairs` has a row a suspect layer and a column a reference layer.
    pub fn new(pairs: &[Vec<Option<PairCount>>], words: Vec<String>, neurons: Vec<Vec<u32>>) -> Self {
        let best = pairs.iter().enumerate().map(|(layer, row)| {
            let counted = row.iter().enumerate().filter_map(|(source, pair)| Some((source, (*pair)?)));
            // A reference that repeats a layer ties with itself; the nearest depth is then the likeliest source.
            counted.max_by(|(i, a), (j, b)| {
                a.count
                    .cmp(&b.count)
                    .then(a.likeness.total_cmp(&b.likeness))
                    .then(j.abs_diff(layer).cmp(&i.abs_diff(layer)))
            })
        });
        let best = best.collect_vec();
        let layer_counts = best.iter().map(|best| best.map_or(0, |(_, pair)| pair.count)).collect_vec();
        let mapped = best.iter().map(|best| best.filter(|(_, pair)| pair.count >= ABOVE_CHANCE)).collect_vec();
        Self {
            score: layer_counts.iter().sum::<usize>() as f64 / (SAMPLED_NEURONS * layer_counts.len()) as f64,
            best_pair: layer_counts.iter().copied().max().unwrap_or(0),
            layer_map: mapped.iter().map(|best| best.map(|(source, _)| source)).collect(),
            layer_counts,
            pair_counts: pairs.iter().map(|row| row.iter().map(|pair| pair.map(|pair| pair.count)).collect()).collect(),
            likeness: mean(mapped.iter().flatten().map(|(_, pair)| pair.likeness)),
            words,
            neurons,
        }
    }
}

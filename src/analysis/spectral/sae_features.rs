//! Concept directions from a sparse autoencoder's features, with no subtraction of states.

use std::collections::BTreeMap;

use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    ConceptFigures, Figures, Spectrum,
    extraction::{Bench, Directions, Extraction, Gauge},
};
use crate::{
    datasets::{Gate, Sae, SaeFormat, Scaling},
    domain::{Progress, Result, Rows, simd},
};

/// Words whose dense activations are held at once.
const BLOCK: usize = 128;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SaeFigures {
    pub format: SaeFormat,
    /// The block after which states were read. Null for the embedding.
    pub layer: Option<usize>,
    pub features: usize,
    /// How many features a word switches on, on average. Far from the autoencoder's own figure, it is the wrong layer or model.
    pub mean_active_features: f64,
    pub by_top_k: Vec<TopK>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TopK {
    pub k: usize,
    /// Of the signed sum of each concept's k decoder vectors.
    #[serde(flatten)]
    pub figures: ConceptFigures,
    /// For each concept, largest |difference| first.
    pub top_features: BTreeMap<String, Vec<Feature>>,
    pub shared_features: Vec<SharedFeature>,
    pub without_shared: WithoutShared,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Feature {
    pub feature: usize,
    /// Its mean activation on second words less that on first words.
    pub difference: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SharedFeature {
    pub feature: usize,
    pub concepts: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct WithoutShared {
    pub gini: Option<f64>,
    pub scm: Option<f64>,
    pub concepts: BTreeMap<String, Figures>,
    /// The concepts that are left with no feature.
    pub wholly_shared: Vec<String>,
}

/// Each state's active features, with their activations.
pub fn encode(sae: &Sae, states: &Rows, progress: &Progress) -> Result<Vec<Vec<(usize, f32)>>> {
    let mut inputs = states.clone();
    inputs.iter_mut().for_each(|state| prepare(sae, state));
    let blocks = (0..inputs.count()).into_par_iter().step_by(BLOCK).map(|first| {
        progress.check()?;
        let products = Rows::dots(inputs.slice(first..inputs.count().min(first + BLOCK)), sae.encoder.view());
        Ok(products.iter().map(|products| activate(sae, products)).collect_vec())
    });
    Ok(blocks.collect::<Result<Vec<_>>>()?.concat())
}

fn prepare(sae: &Sae, state: &mut [f32]) {
    let width = state.len() as f32;
    if sae.centres || sae.scaling == Scaling::LayerNorm {
        let mean = state.iter().sum::<f32>() / width;
        state.iter_mut().for_each(|x| *x -= mean);
    }
    let scale = match sae.scaling {
        Scaling::By(scale) => scale,
        Scaling::ToConstantNorm => (width / simd::dot(state, state).max(f32::MIN_POSITIVE * width)).sqrt(),
        Scaling::LayerNorm => ((simd::dot(state, state) / (width - 1.0)).sqrt() + 1e-5).recip(),
    };
    state.iter_mut().zip(&sae.offset).for_each(|(x, offset)| *x = *x * scale - offset);
}

fn activate(sae: &Sae, products: &[f32]) -> Vec<(usize, f32)> {
    let positive = products
        .iter()
        .zip(&sae.bias)
        .map(|(product, bias)| product + bias)
        .enumerate()
        .filter(|(_, value)| *value > 0.0);
    match &sae.gate {
        Gate::Jump(thresholds) => positive.filter(|&(feature, value)| value > thresholds[feature]).collect(),
        Gate::TopK { k, scale } => positive
            .map(|(feature, value)| (feature, value * scale[feature]))
            .k_largest_by(products.len().min(*k), |a, b| a.1.total_cmp(&b.1))
            .collect(),
        Gate::Gated { scale, magnitude_bias } => positive
            .map(|(feature, _)| (feature, products[feature] * scale[feature] + magnitude_bias[feature]))
            .filter(|(_, value)| *value > 0.0)
            .collect(),
    }
}

struct TopFeatures<'a> {
    sae: &'a Sae,
    spectrum: &'a Spectrum,
    active: &'a [Vec<(usize, f32)>],
    k: usize,
}

impl TopFeatures<'_> {
    fn rank(&self, pairs: &[[usize; 2]]) -> Vec<Feature> {
        let mut sums = vec![0.0; self.sae.bias.len()];
        for (&word, sign) in pairs.iter().flatten().zip([-1.0, 1.0].into_iter().cycle()) {
            self.active[word].iter().for_each(|&(feature, value)| sums[feature] += sign * f64::from(value));
        }
        let differing = sums
            .iter()
            .enumerate()
            .filter(|(_, sum)| sum.abs() > 1e-9)
            .map(|(feature, sum)| Feature { feature, difference: sum / pairs.len() as f64 });
        differing.k_largest_by(self.k, |a, b| a.difference.abs().total_cmp(&b.difference.abs())).collect()
    }

    fn combine<'f>(&self, features: impl IntoIterator<Item = &'f Feature>) -> Vec<f32> {
        let mut sum = Rows::zeros(1, self.sae.decoder.width());
        features.into_iter().for_each(|one| {
            simd::add_scaled(sum.row_mut(0), one.difference.signum() as f32, self.sae.decoder.row(one.feature))
        });
        self.spectrum.coordinates(&sum).into_values()
    }
}

impl Extraction for TopFeatures<'_> {
    const FIRST_DRAWS: usize = 200;

    fn direction(&self, pairs: &[[usize; 2]]) -> Result<Option<Vec<f32>>> {
        Ok(Some(self.combine(&self.rank(pairs))))
    }
}

/// `states` has each word's last token, after `depth` blocks.
pub fn measure(
    sae: &Sae,
    depth: usize,
    states: &Rows,
    top_ks: &[usize],
    bench: &Bench<'_>,
    progress: &Progress,
) -> Result<(SaeFigures, Vec<Directions>)> {
    let (active, gauge) = (encode(sae, states, progress)?, Gauge::new(bench.spectrum, false));
    let each = top_ks.iter().enumerate().map(|(index, &k)| {
        let extraction = TopFeatures { sae, spectrum: bench.spectrum, active: &active, k };
        let (figures, directions) = bench.measure(&extraction, &progress.part(index, top_ks.len()))?;
        let usable = bench.lexicon.concepts.iter().filter(|(concept, _)| figures.concepts.contains_key(&concept.name));
        let top_features: BTreeMap<_, _> =
            usable.map(|(concept, pairs)| (concept.name.clone(), extraction.rank(pairs))).collect();
        let users = top_features
            .iter()
            .flat_map(|(name, features)| features.iter().map(|one| (one.feature, name.clone())))
            .into_group_map();
        let alone = |features: &[Feature]| {
            gauge.measure(&extraction.combine(features.iter().filter(|one| users[&one.feature].len() == 1)))
        };
        let concepts: BTreeMap<_, _> =
            top_features.iter().filter_map(|(name, features)| Some((name.clone(), alone(features)?))).collect();
        let wholly_shared = top_features.keys().filter(|name| !concepts.contains_key(*name)).cloned().collect();
        let (gini, scm) = Figures::mean(concepts.values()).map(|mean| (mean.gini, mean.scm)).unzip();
        let shared = users
            .into_iter()
            .filter(|(_, concepts)| concepts.len() > 1)
            .sorted()
            .map(|(feature, concepts)| SharedFeature { feature, concepts });
        Ok((
            TopK {
                k,
                figures,
                top_features,
                shared_features: shared.collect(),
                without_shared: WithoutShared { gini, scm, concepts, wholly_shared },
            },
            directions,
        ))
    });
    let (by_top_k, directions) = each.collect::<Result<Vec<_>>>()?.into_iter().unzip();
    let mean_active_features = active.iter().map(Vec::len).sum::<usize>() as f64 / active.len() as f64;
    Ok((
        SaeFigures {
            format: sae.format,
            layer: depth.checked_sub(1),
            features: sae.bias.len(),
            mean_active_features,
            by_top_k,
        },
        directions,
    ))
}

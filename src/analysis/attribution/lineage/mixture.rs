//! Finds a merge: each of the suspect's layers as a weighted sum of several references' layers.

use faer::Mat;
use itertools::Itertools;

use crate::{
    analysis::{algebra::Eigen, attribution::patches::inversions, statistics::mean},
    domain::{Result, simd},
};

/// A source with less of a share than this is left out, unless it makes most of some layer.
const LEAST_SHARE: f64 = 0.02;

/// A merge leaves at most this much of what the best single source leaves unexplained. The mean of k
/// siblings is nearer their base than each is, by 1 / k, and that is no merge.
const MOST_LEFT: f64 = 0.12;

/// One suspect layer, and the same values of each source that has a layer like it.
pub struct Layer {
    pub target: Vec<f32>,
    pub sources: Vec<Option<Vec<f32>>>,
}

pub struct Mixture {
    /// The sources in it, with their shares of the whole, largest first.
    pub shares: Vec<(usize, f64)>,
    /// The same for each layer. Empty where no source explains it.
    pub layers: Vec<Vec<(usize, f64)>>,
}

/// The least-squares fit of one layer.
struct Fit {
    weights: Vec<(usize, f64)>,
    /// The share of the target's energy that is left.
    left: f64,
    /// False if some sources are the same here, so that the layer says nothing about their shares.
    tells_apart: bool,
}

impl Fit {
    /// `gram` has the dot products of the sources and, last, the target.
    fn new(layer: &Layer, gram: &Mat<f64>, chosen: &[usize]) -> Result<Self> {
        let (target, present) = (
            layer.sources.len(),
            chosen.iter().copied().filter(|&source| layer.sources[source].is_some()).collect_vec(),
        );
        if present.is_empty() || gram[(target, target)] == 0.0 {
            return Ok(Self { weights: Vec::new(), left: f64::from(gram[(target, target)] > 0.0), tells_apart: true });
        }
        let eigen =
            Eigen::of(Mat::from_fn(present.len(), present.len(), |i, j| gram[(present[i], present[j])]).as_ref())?;
        let overlaps = Mat::from_fn(present.len(), 1, |i, _| gram[(present[i], target)]);
        let weights = eigen.apply(eigen.rank(), f64::recip) * &overlaps;
        Ok(Self {
            left: (1.0 - (overlaps.transpose() * &weights)[(0, 0)] / gram[(target, target)]).max(0.0),
            tells_apart: eigen.rank() == present.len(),
            weights: present.into_iter().zip(weights.col(0).iter().copied()).collect(),
        })
    }

    /// The weights as shares of their sum, unless they explain little.
    fn shares(&self) -> Vec<(usize, f64)> {
        let total: f64 = self.weights.iter().map(|(_, weight)| weight).sum();
        self.weights
            .iter()
            .filter(|_| self.left < 0.8 && total > 0.0)
            .map(|&(source, weight)| (source, weight / total))
            .collect()
    }

    fn inversions(&self, layer: &Layer) -> u64 {
        let mut fitted = vec![0.0; layer.target.len()];
        for &(source, weight) in &self.weights {
            simd::add_scaled(&mut fitted, weight as f32, layer.sources[source].as_deref().unwrap_or_default());
        }
        inversions(&layer.target, &fitted)
    }
}

fn share_in(shares: &[(usize, f64)], source: usize) -> f64 {
    shares.iter().find(|(other, _)| *other == source).map_or(0.0, |(_, share)| *share)
}

/// Sources come nearest first. With `raw`, the values are weights, and a merge that was then quantised
/// is known by the order of its values, which rounding keeps.
pub fn unmix(layers: &[Layer], raw: bool) -> Result<Option<Mixture>> {
    let count = layers.first().map_or(0, |layer| layer.sources.len());
    let gram = |layer: &Layer| {
        let vector = |index: usize| {
            layer.sources.get(index).map_or(&layer.target[..], |source| source.as_deref().unwrap_or_default())
        };
        let dot = |a: &[f32], b: &[f32]| {
            if a.len() == b.len() { simd::sum(a, b, |x, y| f64::from(x) * f64::from(y)) } else { 0.0 }
        };
        Mat::from_fn(count + 1, count + 1, |i, j| dot(vector(i), vector(j)))
    };
    let grams = layers.iter().map(gram).collect_vec();
    let fit = |chosen: &[usize]| {
        layers.iter().zip(&grams).map(|(layer, gram)| Fit::new(layer, gram, chosen)).collect::<Result<Vec<_>>>()
    };
    let is_a_copy = |source: usize| {
        (0..source).any(|earlier| {
            layers
                .iter()
                .all(|layer| layer.sources[source].is_none() || layer.sources[source] == layer.sources[earlier])
        })
    };
    let mut chosen = (0..count).filter(|&source| !is_a_copy(source)).collect_vec();
    let (fits, shares) = loop {
        if chosen.len() < 2 {
            return Ok(None);
        }
        let fits = fit(&chosen)?;
        let telling = fits
            .iter()
            .filter(|fit| fit.tells_apart)
            .map(Fit::shares)
            .filter(|shares| !shares.is_empty())
            .collect_vec();
        let overall = |source| mean(telling.iter().map(|shares| share_in(shares, source))).unwrap_or(0.0);
        let shares = chosen.iter().map(|&source| (source, overall(source))).collect_vec();
        let is_slight = |(source, share): &&(usize, f64)| {
            share.abs() < LEAST_SHARE && telling.iter().all(|shares| share_in(shares, *source) < 0.8)
        };
        match shares.iter().rev().filter(is_slight).min_by(|a, b| a.1.abs().total_cmp(&b.1.abs())) {
            Some((slightest, _)) => chosen.retain(|source| source != slightest),
            None => break (fits, shares),
        }
    };
    let left = |fits: &[Fit]| fits.iter().map(|fit| fit.left).sum::<f64>();
    let swapped = |fits: &[Fit]| fits.iter().zip(layers).map(|(fit, layer)| fit.inversions(layer)).sum::<u64>() as f64;
    let singles = (0..count).map(|source| fit(&[source])).collect::<Result<Vec<_>>>()?;
    let Some(single) = singles.iter().min_by(|a, b| left(a).total_cmp(&left(b))) else { return Ok(None) };
    let explains = left(single) > 1e-12 && left(&fits) <= MOST_LEFT * left(single);
    let keeps_order = || raw && swapped(&fits) + 3.0 <= MOST_LEFT * swapped(single);
    // One positive share and one negative is the other way round: the reference is a merge of the suspect.
    let is_merge = shares.iter().filter(|(_, share)| *share > 0.0).count() >= 2 && (explains || keeps_order());
    let largest_first = |shares: Vec<(usize, f64)>| shares.into_iter().sorted_by(|a, b| b.1.total_cmp(&a.1)).collect();
    Ok(is_merge.then(|| Mixture {
        shares: largest_first(shares),
        layers: fits.iter().map(Fit::shares).map(largest_first).collect(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        analysis::algebra::{gaussian, generator},
        domain::Rows,
    };

    /// A base and four fine-tunes of it, and the target as their weighted sum.
    fn shares(weights: [f32; 5], sources: &[usize], round: fn(f32) -> f32) -> Option<Vec<(usize, f64)>> {
        let layer = |seed| {
            let random = Rows::from_f64(gaussian(5, 30_000, &mut generator(seed, "models")).as_ref());
            let model = |index: usize| {
                random
                    .row(0)
                    .iter()
                    .zip(random.row(index))
                    .map(|(base, own)| if index > 0 { base + 0.05 * own } else { *base })
                    .collect_vec()
            };
            let mut target = vec![0.0; 30_000];
            weights
                .iter()
                .enumerate()
                .for_each(|(index, weight)| simd::add_scaled(&mut target, *weight, &model(index)));
            Layer {
                target: target.into_iter().map(round).collect(),
                sources: sources.iter().map(|&index| Some(model(index))).collect(),
            }
        };
        let found = unmix(&(0..8).map(layer).collect_vec(), true).unwrap()?;
        Some(found.shares.into_iter().map(|(source, share)| (sources[source], (share * 20.0).round() / 20.0)).collect())
    }

    #[test]
    fn a_merge_gives_its_shares_even_once_quantised_and_no_bystander_gets_one() {
        for round in [|x| x, |x: f32| (3.0 * x).round() / 3.0] {
            assert_eq!(shares([0.3, 0.7, 0.0, 0.0, 0.0], &[1, 0, 0, 2, 3], round), Some(vec![(1, 0.7), (0, 0.3)]));
        }
    }

    #[test]
    fn a_base_is_no_merge_of_its_fine_tunes_nor_a_fine_tune_of_its_base_and_its_siblings() {
        assert_eq!(shares([1.0, 0.0, 0.0, 0.0, 0.0], &[1, 2, 3, 4], |x| x), None);
        assert_eq!(shares([0.0, 1.0, 0.0, 0.0, 0.0], &[0, 2, 3, 4], |x| x), None);
    }
}

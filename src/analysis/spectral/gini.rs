//! Where a direction's energy lies in the spectrum.
//!
//! C is the cumulative share of its squared coordinates, and V that of the eigenvalues.

use itertools::Itertools;
use rand_distr::{Distribution, StandardNormal};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Spectrum;
use crate::analysis::{
    algebra::generator,
    statistics::{mean, middle_95},
};

const GAUSSIAN_DIRECTIONS: usize = 5000;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Figures {
    /// The trapezoid area of C - V over V, from the origin. Below 0, energy lies in low-variance directions.
    pub gini: f64,
    /// The spectral centre of mass: V at the first C ≥ 1/2.
    pub scm: f64,
    /// C at the spectrum's `curve_counts`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub curve: Vec<f32>,
}

/// What many directions that mean nothing score.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct NullFigures {
    /// Their means.
    #[serde(flatten)]
    pub mean: Figures,
    pub draws: usize,
    /// Where the middle 95% of single draws lie.
    pub gini_range: [f64; 2],
    pub scm_range: [f64; 2],
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub curve_range: Vec<[f32; 2]>,
}

/// Measures directions given by their coordinates in the eigenbasis.
pub struct Gauge<'a> {
    variance: &'a [f64],
    /// Empty for no curves.
    counts: Vec<usize>,
}

impl<'a> Gauge<'a> {
    pub fn new(spectrum: &'a Spectrum, curves: bool) -> Self {
        Self { variance: &spectrum.variance, counts: if curves { spectrum.curve_counts() } else { Vec::new() } }
    }

    /// `None` for the zero vector, which has no direction.
    pub fn measure(&self, coordinates: &[f32]) -> Option<Figures> {
        let total = coordinates.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>();
        let (mut energy, mut before, mut area, mut scm) = (0.0, (0.0, 0.0), 0.0, None);
        let (mut counts, mut curve) = (self.counts.iter().peekable(), Vec::with_capacity(self.counts.len()));
        for (count, (&x, &variance)) in (1..).zip(coordinates.iter().zip(self.variance)) {
            energy += f64::from(x).powi(2) / total;
            area += (variance - before.1) * (energy - variance + before.0 - before.1) / 2.0;
            before = (energy, variance);
            scm = scm.or((energy >= 0.5).then_some(variance));
            curve.extend(counts.next_if_eq(&&count).map(|_| energy as f32));
        }
        Some(Figures { gini: area, scm: scm?, curve })
    }

    /// Gaussian directions, which are Gaussian in the eigenbasis too.
    pub fn random_directions(&self, seed: u64) -> Vec<Figures> {
        let draw = |index| {
            StandardNormal
                .sample_iter(generator(seed, &format!("direction {index}")))
                .take(self.variance.len())
                .collect_vec()
        };
        (0..GAUSSIAN_DIRECTIONS).into_par_iter().filter_map(|index| self.measure(&draw(index))).collect()
    }
}

impl Figures {
    pub fn mean<'a>(all: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let all = all.into_iter().collect_vec();
        let of = |value: &dyn Fn(&Self) -> f64| mean(all.iter().map(|figures| value(figures)));
        let curve = (0..all.first()?.curve.len())
            .filter_map(|point| of(&|figures| figures.curve[point].into()))
            .map(|energy| energy as f32)
            .collect();
        Some(Self { gini: of(&|figures| figures.gini)?, scm: of(&|figures| figures.scm)?, curve })
    }
}

impl NullFigures {
    pub fn of<'a>(draws: impl IntoIterator<Item = &'a Figures>) -> Option<Self> {
        let draws = draws.into_iter().collect_vec();
        let mean = Figures::mean(draws.iter().copied())?;
        let range = |value: &dyn Fn(&Figures) -> f64| middle_95(draws.iter().map(|figures| value(figures)).collect());
        let curve_range = (0..mean.curve.len())
            .map(|point| range(&|figures| figures.curve[point].into()).map(|energy| energy as f32))
            .collect();
        Some(Self {
            draws: draws.len(),
            gini_range: range(&|figures| figures.gini),
            scm_range: range(&|figures| figures.scm),
            curve_range,
            mean,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::Rows;

    #[test]
    fn gini_and_scm_of_single_eigenvectors_are_known() {
        // V is 0.5, 0.8 and 1. All energy in one eigenvector gives 1/2 - (V before it + V after it) / 2.
        let spectrum = Spectrum::new(3, vec![5.0, 3.0, 2.0], Rows::zeros(3, 3));
        let gauge = Gauge::new(&spectrum, true);
        for (coordinates, gini, scm) in
            [([2.0, 0.0, 0.0], 0.25, 0.5), ([0.0, -1.0, 0.0], -0.15, 0.8), ([0.0, 0.0, 1.0], -0.4, 1.0)]
        {
            let figures = gauge.measure(&coordinates).unwrap();
            assert!((figures.gini - gini).abs() < 1e-12 && (figures.scm - scm).abs() < 1e-12, "{figures:?}");
        }
        let like_the_spectrum = gauge.measure(&[5f32.sqrt(), 3f32.sqrt(), 2f32.sqrt()]).unwrap();
        assert!(like_the_spectrum.gini.abs() < 1e-7 && (like_the_spectrum.curve[1] - 0.8).abs() < 1e-6);
        assert!(gauge.measure(&[0.0; 3]).is_none());
    }
}

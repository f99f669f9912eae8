//! Means, intervals and tests. Every p-value is two-sided.

use itertools::Itertools;
use rand::RngExt;
use serde::{Deserialize, Serialize};
use statrs::{
    distribution::{ContinuousCDF, StudentsT},
    stats_tests::{
        Alternative,
        mannwhitneyu::{MannWhitneyUMethod, mannwhitneyu},
    },
};
use utoipa::ToSchema;

use super::algebra::generator;

const RESAMPLES: usize = 2000;

/// `None` for no values.
pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0usize), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / count as f64)
}

/// `None` where the quotient is not a number that could be shown.
pub fn ratio(numerator: f64, denominator: f64) -> Option<f64> {
    Some(numerator / denominator).filter(|quotient| quotient.is_finite())
}

/// The mean and the sample standard deviation. `None` for fewer than two values.
pub fn mean_and_deviation(values: &[f64]) -> Option<(f64, f64)> {
    let mean = mean(values.iter().copied())?;
    let variance = ratio(values.iter().map(|value| (value - mean).powi(2)).sum(), values.len() as f64 - 1.0)?;
    Some((mean, variance.sqrt()))
}

/// Student's 95% interval for the mean.
pub fn mean_interval(values: &[f64]) -> Option<[f64; 2]> {
    let (mean, deviation) = mean_and_deviation(values)?;
    let count = values.len() as f64;
    let reach = StudentsT::new(0.0, 1.0, count - 1.0).ok()?.inverse_cdf(0.975) * deviation / count.sqrt();
    Some([mean - reach, mean + reach])
}

/// Linear between the two nearest values. There must be at least one.
pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    let place = share * (values.len() - 1) as f64;
    let (_, &mut below, rest) = values.select_nth_unstable_by(place as usize, f64::total_cmp);
    below + place.fract() * (rest.iter().copied().reduce(f64::min).unwrap_or(below) - below)
}

pub fn middle_95(values: Vec<f64>) -> [f64; 2] {
    [quantile(values.clone(), 0.025), quantile(values, 0.975)]
}

/// The 95% percentile interval of a statistic of `count` items, which it is given by index.
pub fn bootstrap(count: usize, seed: u64, statistic: impl Fn(&[usize]) -> f64) -> [f64; 2] {
    let mut random = generator(seed, "bootstrap");
    middle_95(
        (0..RESAMPLES).map(|_| statistic(&(0..count).map(|_| random.random_range(0..count)).collect_vec())).collect(),
    )
}

/// How many draws lie at or past a value, on the side that has fewer.
pub fn beyond(value: f64, draws: impl Iterator<Item = f64>) -> usize {
    let (below, above) = draws
        .fold((0, 0), |(below, above), draw| (below + usize::from(draw <= value), above + usize::from(draw >= value)));
    below.min(above)
}

/// It counts the value among the draws, so it is never 0.
pub fn monte_carlo_p(value: f64, draws: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = draws.len();
    (2.0 * (beyond(value, draws) + 1) as f64 / (count + 1) as f64).min(1.0)
}

/// Holm's correction for the number of tests.
pub fn holm(p: &[f64]) -> Vec<f64> {
    let (mut corrected, mut highest) = (p.to_vec(), 0.0f64);
    for (rank, test) in (0..p.len()).sorted_by(|&a, &b| p[a].total_cmp(&p[b])).enumerate() {
        highest = highest.max((p.len() - rank) as f64 * p[test]);
        corrected[test] = highest.min(1.0);
    }
    corrected
}

/// Exact if either sample has at most 8 values and none tie, as SciPy has it.
pub fn mann_whitney(a: &[f64], b: &[f64]) -> Option<f64> {
    let (u, p) =
        mannwhitneyu(a, b, MannWhitneyUMethod::AsymptoticInclContinuityCorrection, Alternative::TwoSided).ok()?;
    let (small, large) = (a.len().min(b.len()), a.len().max(b.len()));
    if small > 8 || !a.iter().chain(b).map(|value| value.to_bits()).all_unique() {
        return p.is_finite().then_some(p);
    }
    // The library's exact test takes the wrong tail. The number of arrangements with each U is a
    // coefficient of the product of (1 - q^(large + i)) / (1 - q^i) for i up to `small`.
    let mut ways = vec![0i128; small * large + 1];
    ways[0] = 1;
    for i in 1..=small {
        (large + i..ways.len()).rev().for_each(|u| ways[u] -= ways[u - large - i]);
        (i..ways.len()).for_each(|u| ways[u] += ways[u - i]);
    }
    let tail: i128 = ways[..=(u as usize).min(small * large - u as usize)].iter().sum();
    Some((2.0 * tail as f64 / ways.iter().sum::<i128>() as f64).min(1.0))
}

/// Whether a value could be one more of these normal draws.
pub fn prediction_p(value: f64, draws: &[f64]) -> Option<f64> {
    let (mean, deviation) = mean_and_deviation(draws)?;
    t_test_p(ratio(value - mean, deviation * (1.0 + (draws.len() as f64).recip()).sqrt())?, draws.len() - 1)
}

fn t_test_p(t: f64, freedom: usize) -> Option<f64> {
    Some(2.0 * StudentsT::new(0.0, 1.0, freedom as f64).ok()?.sf(t.abs()))
}

/// A mean with its 95% bootstrap interval.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Estimate {
    pub mean: f64,
    /// Null for a single value.
    pub interval: Option<[f64; 2]>,
}

impl Estimate {
    pub fn of(values: &[f64], seed: u64) -> Option<Self> {
        let resampled = |chosen: &[usize]| chosen.iter().map(|&at| values[at]).sum::<f64>() / values.len() as f64;
        Some(Self {
            mean: mean(values.iter().copied())?,
            interval: (values.len() > 1).then(|| bootstrap(values.len(), seed, resampled)),
        })
    }
}

/// A paired t-test. Its figures are null where the differences do not vary.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PairedTest {
    pub n: usize,
    pub difference: Estimate,
    pub t: Option<f64>,
    pub p: Option<f64>,
    /// The mean difference over the differences' standard deviation.
    pub cohens_d: Option<f64>,
}

impl PairedTest {
    pub fn of(a: &[f64], b: &[f64], seed: u64) -> Option<Self> {
        let differences = a.iter().zip_eq(b).map(|(a, b)| a - b).collect_vec();
        let (n, cohens_d) =
            (differences.len(), mean_and_deviation(&differences).and_then(|(mean, deviation)| ratio(mean, deviation)));
        let t = cohens_d.map(|d| d * (n as f64).sqrt());
        Some(Self {
            n,
            difference: Estimate::of(&differences, seed)?,
            t,
            p: t.and_then(|t| t_test_p(t, n - 1)),
            cohens_d,
        })
    }
}

/// Pearson's correlation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Correlation {
    pub n: usize,
    pub r: f64,
    pub p: f64,
}

impl Correlation {
    /// `None` for under three points, or if either side is constant.
    pub fn of(points: impl IntoIterator<Item = (f64, f64)>) -> Option<Self> {
        let (x, y): (Vec<_>, Vec<_>) = points.into_iter().unzip();
        let (n, (x_mean, x_deviation), (y_mean, y_deviation)) =
            (x.len(), mean_and_deviation(&x)?, mean_and_deviation(&y)?);
        if n < 3 || x.iter().all_equal() || y.iter().all_equal() {
            return None;
        }
        let covariance = x.iter().zip(&y).map(|(x, y)| (x - x_mean) * (y - y_mean)).sum::<f64>() / (n - 1) as f64;
        let r = ratio(covariance, x_deviation * y_deviation)?.clamp(-1.0, 1.0);
        let t = ratio(r * ((n - 2) as f64).sqrt(), (1.0 - r * r).sqrt());
        Some(Self { n, r, p: t.map_or(Some(0.0), |t| t_test_p(t, n - 2))? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: [f64; 6] = [1.2, 3.4, 2.2, 5.1, 4.0, 3.3];
    const B: [f64; 6] = [0.7, 2.0, 2.5, 3.0, 2.9, 1.1];

    #[test]
    fn tests_agree_with_scipy() {
        let (paired, correlation) =
            (PairedTest::of(&A, &B, 0).unwrap(), Correlation::of(A.into_iter().zip(B)).unwrap());
        let many = |values: [f64; 6]| values.repeat(3);
        let ours = [
            paired.t.unwrap(),
            paired.p.unwrap(),
            correlation.r,
            correlation.p,
            mann_whitney(&A, &B).unwrap(),
            mann_whitney(&many(A), &many(B)).unwrap(),
            quantile(A.into(), 0.3),
        ];
        // ttest_rel, pearsonr, mannwhitneyu without and with ties, and quantile.
        for (ours, expected) in
            ours.into_iter().zip([2.9815592, 0.030744652, 0.71149982, 0.11284226, 0.093073593, 0.0017715765, 2.75])
        {
            assert!((ours / expected - 1.0).abs() < 1e-6, "{ours} is not {expected}");
        }
    }

    #[test]
    fn samples_that_do_not_overlap_have_the_smallest_exact_p() {
        // Two of the 35 arrangements of three and four values are this extreme.
        let (low, high) = ([1.0, 2.0, 3.0], [4.0, 5.0, 6.0, 7.0]);
        assert_eq!([mann_whitney(&low, &high), mann_whitney(&high, &low)], [Some(2.0 / 35.0); 2]);
    }

    #[test]
    fn holm_steps_down_and_never_reorders() {
        assert_eq!(holm(&[0.25, 0.015625, 0.1875, 0.75]), [0.5625, 0.0625, 0.5625, 0.75]);
    }

    #[test]
    fn the_interval_uses_students_t() {
        // Mean 3 and standard error sqrt(1/2); t at 0.975 with 4 degrees of freedom is 2.776445.
        let [low, high] = mean_interval(&[1.0, 2.0, 3.0, 4.0, 5.0]).unwrap();
        assert!((low - 1.036_757).abs() < 1e-5 && (high - 4.963_243).abs() < 1e-5);
        assert_eq!(mean_interval(&[1.0]), None);
    }
}

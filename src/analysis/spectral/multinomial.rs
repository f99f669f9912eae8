//! Multinomial logistic regression on standardised features.

use std::collections::VecDeque;

use faer::{Accum, Mat, Par, linalg::matmul::matmul};
use itertools::Itertools;

use crate::{
    analysis::algebra::Eigen,
    domain::{
        Progress, Result, Rows,
        simd::{self, vectorized},
    },
};

const MAX_STEPS: usize = 2000;
const MEMORY: usize = 10;

/// On the largest entry of the mean loss's gradient, in the whitened coordinates.
const TOLERANCE: f64 = 1e-4;

/// Examples that go through both products of a gradient while they are in the cache.
const BLOCK: usize = 256;

/// Fits the minimum of `‖W‖² / 2 + C · Σ cross-entropy`, with free intercepts, and gives the
/// predicted class of each test example.
pub fn fit_and_predict(
    mut train: Rows,
    labels: &[usize],
    classes: usize,
    mut test: Rows,
    c: f64,
    progress: &Progress,
) -> Result<Vec<usize>> {
    standardise(&mut train, &mut test);
    // A change of variables, so the optimum is the same: correlated features would take many times the steps.
    let (count, width) = (train.count() as f64, train.width());
    let eigen = Eigen::of(Rows::dots(train.view().transpose(), train.view().transpose()).to_f64().as_ref())?;
    let scales =
        eigen.values.iter().map(|value| (value.max(0.0) / count + 50.0 / (c * count)).sqrt().recip()).collect_vec();
    let whiten =
        Rows::from_f64(Mat::from_fn(width, width, |row, column| eigen.vectors[(column, row)] * scales[row]).as_ref());
    let with_intercept = |rows: &Rows| {
        Rows::new(
            Rows::dots(rows.view(), whiten.view()).iter().flat_map(|row| row.iter().copied().chain([1.0])).collect(),
            width + 1,
        )
    };
    let (train, test) = (with_intercept(&train), with_intercept(&test));
    let penalties = scales.iter().map(|scale| scale * scale / (c * count)).chain([0.0]).collect_vec();

    let narrow = |weights: &[f64]| Rows::new(weights.iter().map(|&weight| weight as f32).collect(), width + 1);
    let fitted = minimise(vec![0.0; classes * (width + 1)], |weights| {
        progress.check()?;
        let (loss, gradient) = cross_entropy(&train, labels, &narrow(weights));
        let penalised = || weights.iter().zip(penalties.iter().cycle());
        let gradient = gradient
            .values()
            .iter()
            .zip(penalised())
            .map(|(&slope, (weight, penalty))| f64::from(slope) / count + penalty * weight)
            .collect();
        Ok((loss / count + penalised().map(|(weight, penalty)| penalty * weight * weight / 2.0).sum::<f64>(), gradient))
    })?;
    Ok(Rows::dots(test.view(), narrow(&fitted).view())
        .iter()
        .filter_map(|scores| scores.iter().position_max_by(|a, b| a.total_cmp(b)))
        .collect())
}

/// To the training examples' mean 0 and deviation 1.
fn standardise(train: &mut Rows, test: &mut Rows) {
    let share = (train.count() as f32).recip();
    let (mut mean, mut variance) = (vec![0.0; train.width()], vec![0.0f32; train.width()]);
    train.iter().for_each(|row| simd::add_scaled(&mut mean, share, row));
    train.iter_mut().chain(test.iter_mut()).for_each(|row| simd::add_scaled(row, -1.0, &mean));
    train.iter().for_each(|row| variance.iter_mut().zip(row).for_each(|(variance, x)| *variance += share * x * x));
    let scales =
        variance.iter().map(|&variance| if variance > 0.0 { variance.sqrt().recip() } else { 1.0 }).collect_vec();
    train
        .iter_mut()
        .chain(test.iter_mut())
        .for_each(|row| row.iter_mut().zip(&scales).for_each(|(x, scale)| *x *= scale));
}

/// The summed loss and its gradient. `weights` has a row a class.
fn cross_entropy(examples: &Rows, labels: &[usize], weights: &Rows) -> (f64, Rows) {
    let (mut loss, mut gradient) = (0.0, Rows::zeros(weights.count(), weights.width()));
    for (index, labels) in labels.chunks(BLOCK).enumerate() {
        let block = examples.slice(index * BLOCK..index * BLOCK + labels.len());
        let mut errors = Rows::dots(block, weights.view());
        vectorized(
            #[inline(always)]
            || {
                for (scores, &label) in errors.iter_mut().zip(labels) {
                    let highest = scores.iter().fold(f32::NEG_INFINITY, |a, &b| if b > a { b } else { a });
                    let own = scores[label] - highest;
                    for score in scores.iter_mut() {
                        *score = simd::exp((*score - highest).max(-40.0));
                    }
                    let total: f32 = scores.iter().sum();
                    loss += f64::from(total.ln() - own);
                    for score in scores.iter_mut() {
                        *score /= total;
                    }
                    scores[label] -= 1.0;
                }
            },
        );
        matmul(gradient.view_mut(), Accum::Add, errors.view().transpose(), block, 1.0, Par::Seq);
    }
    (loss, gradient)
}

/// L-BFGS with a backtracking line search. It also ends where f32 rounding hides any further descent.
fn minimise(mut point: Vec<f64>, evaluate: impl Fn(&[f64]) -> Result<(f64, Vec<f64>)>) -> Result<Vec<f64>> {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let along = |from: &[f64], share: f64, direction: &[f64]| {
        from.iter().zip(direction).map(|(x, d)| x + share * d).collect_vec()
    };
    let (mut value, mut gradient) = evaluate(&point)?;
    let mut history: VecDeque<(Vec<f64>, Vec<f64>, f64)> = VecDeque::new();
    'descent: for _ in 0..MAX_STEPS {
        if gradient.iter().all(|slope| slope.abs() < TOLERANCE) {
            break;
        }
        let (mut direction, mut shares) = (gradient.clone(), Vec::new());
        for (step, change, curvature) in history.iter().rev() {
            shares.push(dot(step, &direction) / curvature);
            direction = along(&direction, -shares[shares.len() - 1], change);
        }
        let scale = history.back().map_or(1.0, |(_, change, curvature)| curvature / dot(change, change));
        direction.iter_mut().for_each(|d| *d *= scale);
        for ((step, change, curvature), share) in history.iter().zip(shares.iter().rev()) {
            direction = along(&direction, share - dot(change, &direction) / curvature, step);
        }
        for length in (0..20).map(|halvings| 0.5f64.powi(halvings)) {
            let next = along(&point, -length, &direction);
            let (next_value, next_gradient) = evaluate(&next)?;
            if next_value < value - 1e-4 * length * dot(&gradient, &direction) {
                let (step, change) = (along(&next, -1.0, &point), along(&next_gradient, -1.0, &gradient));
                let curvature = dot(&step, &change);
                history.extend((curvature > 0.0).then_some((step, change, curvature)));
                history.drain(..history.len().saturating_sub(MEMORY));
                (point, value, gradient) = (next, next_value, next_gradient);
                continue 'descent;
            }
        }
        break;
    }
    Ok(point)
}

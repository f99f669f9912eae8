//! Two-class logistic regression on few examples of many dimensions.

use faer::{
    Accum, Col, Mat, Par,
    dyn_stack::{MemBuffer, MemStack},
    linalg::{
        cholesky::llt,
        matmul::triangular::{BlockStructure, matmul},
    },
};

use crate::domain::{Code, Result, Rows, simd};

const MAX_STEPS: usize = 100;

/// Newton's method converges so fast that after a step this small, about its square is left.
const TOLERANCE: f64 = 3e-2;

/// The minimum of `‖w‖² / 2 + C · Σ log-loss`, with a free intercept.
pub struct Logistic {
    pub weights: Vec<f32>,
    pub intercept: f32,
}

impl Logistic {
    /// Newton's method with `w = Xᵀα`, so that each step solves a system of the examples' size.
    pub fn fit(mut examples: Rows, labels: &[bool], c: f64) -> Result<Self> {
        let (count, mut mean) = (examples.count(), vec![0.0; examples.width()]);
        examples.iter().for_each(|example| simd::add_scaled(&mut mean, (count as f32).recip(), example));
        examples.iter_mut().for_each(|example| simd::add_scaled(example, -1.0, &mean));
        let (mut gram, whole, view) = (Mat::<f32>::zeros(count, count), BlockStructure::Rectangular, examples.view());
        matmul(
            &mut gram,
            BlockStructure::TriangularLower,
            Accum::Replace,
            view,
            whole,
            view.transpose(),
            whole,
            1.0,
            Par::Seq,
        );
        let sign = |example: usize| if labels[example] { 1.0 } else { -1.0 };
        let objective = |alpha: &Col<f64>, intercept: f64, scores: &Col<f64>| {
            let loss = |margin: f64| (-margin.abs()).exp().ln_1p() + (-margin).max(0.0);
            (0..count).map(|i| alpha[i] * (scores[i] - intercept) / 2.0 + c * loss(sign(i) * scores[i])).sum::<f64>()
        };

        let (mut alpha, mut intercept, mut scores) = (Col::<f64>::zeros(count), 0.0, Col::<f64>::zeros(count));
        let mut scratch =
            MemBuffer::new(llt::factor::cholesky_in_place_scratch::<f64>(count, Par::Seq, Default::default()));
        // From zero, margins would grow by only about 1 a step. The first step starts from a guess of them.
        let margin = (c * f64::from(gram.diagonal().column_vector().sum()) / (30 * count) as f64).ln_1p();
        let (mut guess, mut system) =
            (Some(Col::from_fn(count, |i| sign(i) * margin)), Mat::<f64>::zeros(count, count));
        for _ in 0..MAX_STEPS {
            let (guessed, around) = (guess.is_some(), guess.take().unwrap_or_else(|| scores.clone()));
            // Solves (K + W⁻¹/C) α + b = z with Σα = 0, for the working responses z and weights W.
            let wrong = Col::from_fn(count, |i| (1.0 + (sign(i) * around[i]).clamp(-30.0, 30.0).exp()).recip());
            let slack = Col::from_fn(count, |i| (c * wrong[i] * (1.0 - wrong[i])).recip());
            let targets = Col::from_fn(count, |i| around[i] + sign(i) / (1.0 - wrong[i]));
            for column in 0..count {
                let below = system.col_as_slice_mut(column)[column..].iter_mut();
                below.zip(&gram.col_as_slice(column)[column..]).for_each(|(wide, &value)| *wide = value.into());
            }
            (0..count).for_each(|i| system[(i, i)] += slack[i]);
            llt::factor::cholesky_in_place(
                system.as_mut(),
                Default::default(),
                Par::Seq,
                MemStack::new(&mut scratch),
                Default::default(),
            )
            .map_err(|_| Code::NumericalFailure.because("a probe cannot be fitted with so large a c; lower it"))?;
            let mut solved = Mat::from_fn(count, 2, |i, column| if column == 0 { targets[i] } else { 1.0 });
            llt::solve::solve_in_place(system.as_ref(), solved.as_mut(), Par::Seq, MemStack::new(&mut scratch));
            let next_intercept = solved.col(0).sum() / solved.col(1).sum();
            let next_alpha = solved.col(0) - solved.col(1) * next_intercept;
            let next_scores = Col::from_fn(count, |i| targets[i] - slack[i] * next_alpha[i]);

            let (before, moved) = (objective(&alpha, intercept, &scores), (&next_scores - &scores).norm_max());
            let partway = |share: f64| {
                (
                    &alpha + (&next_alpha - &alpha) * share,
                    intercept + (next_intercept - intercept) * share,
                    &scores + (&next_scores - &scores) * share,
                )
            };
            let mut steps = (0..30).map(|halvings| partway(0.5f64.powi(halvings)));
            let step = steps.find(|(alpha, intercept, scores)| objective(alpha, *intercept, scores) <= before);
            let settled = !guessed && (step.is_none() || moved < TOLERANCE);
            if let Some(step) = step {
                (alpha, intercept, scores) = step;
            }
            if settled {
                break;
            }
        }
        let mut weights = vec![0.0; examples.width()];
        examples
            .iter()
            .zip(alpha.iter())
            .for_each(|(example, &alpha)| simd::add_scaled(&mut weights, alpha as f32, example));
        Ok(Self { intercept: intercept as f32 - simd::dot(&weights, &mean), weights })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::algebra::{gaussian, generator};

    #[test]
    fn the_gradient_vanishes_at_the_fit_whether_or_not_the_classes_separate() {
        for (count, width, scale) in [(60, 3, 1.0), (20, 50, 30.0)] {
            let examples = Rows::from_f64(
                (gaussian(count, width, &mut generator(1, "test")) * scale + Mat::<f64>::ones(count, width) * 5.0)
                    .as_ref(),
            );
            let labels: Vec<bool> = (0..count).map(|i| i % 3 == 0).collect();
            let fit = Logistic::fit(examples.clone(), &labels, 2.0).unwrap();
            let (mut gradient, mut of_intercept) = (fit.weights.clone(), 0.0);
            for (example, &label) in examples.iter().zip(&labels) {
                let error = 1.0 / (1.0 + (-simd::dot(&fit.weights, example) - fit.intercept).exp()) - f32::from(label);
                simd::add_scaled(&mut gradient, 2.0 * error, example);
                of_intercept += error;
            }
            assert!(
                simd::dot(&gradient, &gradient) < 1e-4 * simd::dot(&fit.weights, &fit.weights)
                    && of_intercept.abs() < 1e-3,
                "{gradient:?}"
            );
        }
    }
}

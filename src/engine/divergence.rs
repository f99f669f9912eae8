//! How far a patch moves the next-token distribution, on the CPU.

use itertools::Itertools;
use rayon::prelude::*;

use super::{
    Change, Effects, Watch,
    effects::{LEAST_CHANGE, Part, TOP_TOKENS},
};
use crate::domain::simd::{self, vectorized};

/// Patched rows that one task takes.
const ROWS_A_TASK: usize = 16;
/// The least log-probability that counts. It keeps products out of the slow subnormal range.
const FLOOR: f32 = -60.0;

/// `logits` has a row for each of the part's.
pub(super) fn effects(logits: &[f32], part: &Part, watch: Watch<'_>) -> Vec<Effects> {
    let vocabulary = logits.len() / part.rows.len();
    let baselines: Vec<_> = logits.par_chunks(vocabulary).take(part.bases).map(Baseline::new).collect();
    let sets = part.sets.par_iter();
    sets.map(|(base, rows)| baselines[*base].effects(&logits[rows.start * vocabulary..rows.end * vocabulary], watch))
        .collect()
}

/// An unpatched next-token distribution.
struct Baseline {
    logits: Vec<f32>,
    log_p: Vec<f32>,
    p: Vec<f32>,
    /// `Σ p` as rounded, so that no change gives a KL of exactly 0.
    mass: f64,
}

struct Divergence {
    /// `KL(base ‖ patched)`.
    kl: f64,
    /// The mean squared change of the raw logits.
    mse: f64,
    /// What the patched weights must be divided by to be probabilities.
    total: f64,
    /// A token's log-probability changes by its logit's change less this.
    log_normaliser: f64,
}

impl Baseline {
    fn new(logits: &[f32]) -> Self {
        vectorized(
            #[inline(always)]
            || {
                let highest = simd::max(logits, logits, |x, _| x);
                let log_total = simd::sum(logits, logits, |x, _| simd::exp(x - highest).into()).ln() as f32;
                let (mut log_p, mut p) = (logits.to_vec(), logits.to_vec());
                for (log_p, p) in log_p.iter_mut().zip(&mut p) {
                    *log_p = *log_p - highest - log_total;
                    *p = simd::exp(log_p.max(FLOOR));
                }
                Self { mass: simd::sum(&p, &p, |p, _| p.into()), logits: logits.to_vec(), log_p, p }
            },
        )
    }

    fn effects(&self, patched: &[f32], watch: Watch<'_>) -> Effects {
        let (vocabulary, tokens) = (self.p.len(), watch.tokens());
        let (share, averaged) = (vocabulary as f64 / patched.len() as f64, matches!(watch, Watch::MostChanged));
        let tasks = patched.par_chunks(ROWS_A_TASK * vocabulary).map(|rows| {
            let (mut weights, mut mean_p) = (vec![0.0; vocabulary], vec![0.0; vocabulary * usize::from(averaged)]);
            let changes = rows.chunks(vocabulary).map(|row| {
                let Divergence { kl, mse, total, log_normaliser } = self.compare(row, &mut weights);
                simd::add_scaled(&mut mean_p, (share / total) as f32, &weights);
                let log_ratio = |&token: &usize| (f64::from(row[token] - self.logits[token]) - log_normaliser) as f32;
                Change { kl, mse, log_ratios: tokens.iter().map(log_ratio).collect() }
            });
            (changes.collect_vec(), mean_p)
        });
        let (changes, mut parts): (Vec<_>, Vec<_>) = tasks.unzip();
        let mut mean_p = parts.pop().unwrap_or_default();
        parts.iter().for_each(|part| simd::add_scaled(&mut mean_p, 1.0, part));
        Effects {
            changes: changes.into_iter().flatten().collect(),
            base_log_p: tokens.iter().map(|&token| self.log_p[token]).collect(),
            most_changed: self
                .most_changed(&mean_p)
                .into_iter()
                .map(|token| (token, self.p[token], mean_p[token]))
                .collect(),
        }
    }

    /// With δ the change of the logits, `KL = log Σ p · exp(δ - E_p[δ])`. Centring δ first keeps
    /// small divergences exact when all logits move together. `weights` receives the patched
    /// distribution, up to a factor.
    fn compare(&self, patched: &[f32], weights: &mut [f32]) -> Divergence {
        vectorized(
            #[inline(always)]
            || {
                let work = weights;
                for ((change, patched), base) in work.iter_mut().zip(patched).zip(&self.logits) {
                    *change = patched - base;
                }
                let mse = simd::sum(work, work, |change, _| (change * change).into()) / patched.len() as f64;
                let drift = simd::sum(work, &self.p, |change, p| f64::from(change) * f64::from(p)) / self.mass;
                let centre = drift as f32;
                let excess = simd::max(work, &self.log_p, |change, log_p| log_p + (change - centre)).max(0.0);
                for (value, log_p) in work.iter_mut().zip(&self.log_p) {
                    *value = simd::exp((log_p + (*value - centre - excess)).max(FLOOR));
                }
                let total = simd::sum(work, work, |value, _| value.into());
                let kl = (total / self.mass).ln() + f64::from(excess) + f64::from(centre) - drift;
                Divergence { kl: if kl < 0.0 { 0.0 } else { kl }, mse, total, log_normaliser: kl + drift }
            },
        )
    }

    /// The tokens whose probability differs most in `patched_p`, most changed first.
    fn most_changed(&self, patched_p: &[f32]) -> Vec<usize> {
        let mut top: Vec<(f32, usize)> = Vec::new();
        let mut least = LEAST_CHANGE;
        for (token, (base, patched)) in self.p.iter().zip(patched_p).enumerate() {
            let change = (patched - base).abs();
            if change > least {
                top.insert(top.partition_point(|&(other, _)| other >= change), (change, token));
                top.truncate(TOP_TOKENS);
                least = top.get(TOP_TOKENS - 1).map_or(least, |&(change, _)| change);
            }
        }
        top.into_iter().map(|(_, token)| token).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain_kl(base: &[f32], patched: &[f32]) -> f64 {
        let log_softmax = |logits: &[f32]| {
            let total = logits.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
            logits.iter().map(|&x| f64::from(x) - total).collect::<Vec<_>>()
        };
        log_softmax(base).iter().zip(log_softmax(patched)).map(|(p, q)| p.exp() * (p - q)).sum()
    }

    #[test]
    fn kl_agrees_with_the_plain_formula_from_tiny_to_huge_changes() {
        let base: Vec<f32> = (0..1001).map(|i| (i as f32 * 0.7).sin() * 9.0 - 100.0).collect();
        for size in [0.0, 1e-2, 1.0, 200.0] {
            let patched: Vec<f32> =
                base.iter().enumerate().map(|(i, x)| x + 32.0 + size * (i as f32 * 1.3).cos()).collect();
            let (ours, expected) =
                (Baseline::new(&base).compare(&patched, &mut vec![0.0; 1001]), plain_kl(&base, &patched));
            assert!((ours.kl - expected).abs() <= 1e-7 + 1e-5 * expected, "{size}: {} against {expected}", ours.kl);
        }
    }

    #[test]
    fn the_most_changed_tokens_come_first() {
        let (baseline, mut p) = (Baseline::new(&[0.0, 0.0, 1.0]), [0.0; 3]);
        let Divergence { mse, total, .. } = baseline.compare(&[3.0, 0.0, 1.0], &mut p);
        assert_eq!(mse, 3.0);
        assert_eq!(baseline.most_changed(&p.map(|weight| weight / total as f32)), [0, 2, 1]);
    }
}
